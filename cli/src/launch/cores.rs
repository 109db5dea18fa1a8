//! Shares out the cores that this process may use.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// An equal share of the cores for each of `ranks`, or nothing if there are too few.
pub fn shares(ranks: usize) -> Vec<CpuSet> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        cores.entry(first_sibling(cpu).unwrap_or(cpu)).or_default().push(cpu);
    }
    let set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    divide(cores.into_values().collect(), ranks).into_iter().map(set).collect()
}

/// Divides `cores`, each a list of hardware threads. A core is split between ranks only if it must be.
fn divide(mut cores: Vec<Vec<usize>>, ranks: usize) -> Vec<Vec<usize>> {
    if cores.len() < ranks {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    match cores.len() / ranks {
        0 => Vec::new(),
        share => cores.chunks(share).take(ranks).map(<[_]>::concat).collect(),
    }
}

/// The lowest hardware thread of the core that `cpu` belongs to.
fn first_sibling(cpu: usize) -> Option<usize> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()?;
    list.trim().split([',', '-']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_while_there_are_enough() {
        let cores = || vec![vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        assert_eq!(divide(cores(), 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(divide(cores(), 3), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(divide(cores(), 5), [[0], [4], [1], [5], [2]]);
        assert!(divide(cores(), 9).is_empty());
    }
}
