//! What it costs running ranks to form a group, and how many TCP connections each then needs for an allreduce.
//!
//! `bench/scale` runs it at several sizes. All ranks must be on one host.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use allhands::{Group, Op};
use allhands_transport::os;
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

    let mut connections = [tcp_connections()];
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

/// How many of this process's descriptors are connected to a network address.
fn tcp_connections() -> usize {
    let peer = |descriptor| {
        // SAFETY: the descriptor is only asked for an address, which is harmless even if it has just been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        SocketAddr::try_from(rustix::net::getpeername(socket).ok()??).ok()
    };
    os::open_descriptors().into_iter().filter_map(peer).count()
}
