//! Shares out the cores that this process may use.

use std::collections::BTreeMap;
use std::thread;

use allhands_transport::os;

/// An equal share of the hardware threads for each of `ranks`, or nothing if there are too few.
pub fn shares(ranks: usize) -> Vec<Vec<usize>> {
    divide(cores(), ranks)
}

/// How many threads each of `ranks` can keep busy with arithmetic. As in torch's own default, a core counts once,
/// however many hardware threads it has. A container's limit on processor time counts too.
pub fn threads_each(ranks: usize) -> usize {
    let limit = thread::available_parallelism().map_or(1, usize::from);
    let usable = match cores().len() {
        0 => limit,
        count => count.min(limit),
    };
    (usable / ranks).max(1)
}

/// The hardware threads of each core. It is empty where the system does not tell.
fn cores() -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in os::allowed_cpus() {
        cores.entry(os::first_sibling(cpu).unwrap_or(cpu)).or_default().push(cpu);
    }
    cores.into_values().collect()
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
