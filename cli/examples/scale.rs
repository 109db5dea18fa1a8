//! What it costs running ranks to form a group, and how many TCP connections each then needs for an allreduce.
//!
//! `bench/scale` runs it at several sizes. All ranks must be on one host.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use allhands::{Group, Op};
use anyhow::{Result, ensure};

const ATTEMPTS: usize = 5;
/// A small and a large allreduce, which use different algorithms and so different links.
const COUNTS: [usize; 2] = [2, 1 << 17];

fn main() -> Result<()> {
    // The first group waits for the processes to start. Each later one shares nothing with the one before.
    let mut group = Group::from_env()?;
    let mut forming_ms = [0.0; ATTEMPTS];
    for milliseconds in &mut forming_ms {
        let builder = Group::builder(group.rank(), group.size()).address(&free_address(&group)?);
        group.barrier()?;
        let start = Instant::now();
        let next = builder.connect()?;
        *milliseconds = start.elapsed().as_secs_f64() * 1e3;
        std::mem::replace(&mut group, next).close()?;
    }

    for count in COUNTS {
        let mut values: Vec<_> = (0..count).map(|index| (group.rank() + 1) * (index + 1)).collect();
        group.all_reduce(&mut values, Op::Sum)?;
        let triangle = group.size() * (group.size() + 1) / 2;
        ensure!((1..).zip(values).all(|(factor, sum)| sum == triangle * factor), "the sum of {count} is wrong");
    }

    let mut connections = [tcp_connections()?];
    group.all_reduce(&mut connections, Op::Max)?;
    group.all_reduce(&mut forming_ms, Op::Max)?;
    forming_ms.sort_by(f64::total_cmp);
    if group.rank() == 0 {
        let (ranks, median, [connections]) = (group.size(), forming_ms[ATTEMPTS / 2], connections);
        println!("{ranks} ranks: formed in {median:.1} ms, sums right, at most {connections} TCP connections a rank");
    }
    Ok(group.close()?)
}

fn free_address(group: &Group) -> Result<String> {
    let mut port = [0];
    if group.rank() == 0 {
        port = [TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port()];
    }
    group.broadcast(&mut port, 0)?;
    Ok(format!("127.0.0.1:{}", port[0]))
}

/// How many of this process's descriptors are TCP sockets, less its listener.
fn tcp_connections() -> Result<usize> {
    let is_tcp = |entry: &fs::DirEntry| {
        let mut protocol = [0; 32];
        rustix::fs::getxattr(entry.path(), "system.sockprotoname", &mut protocol).is_ok()
            && protocol.starts_with(b"TCP")
    };
    Ok(fs::read_dir("/proc/self/fd")?.flatten().filter(is_tcp).count() - 1)
}
