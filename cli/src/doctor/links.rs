//! Measures a link between every two hosts, and from each host's first rank to its others.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use allhands::{Builder, Group, LinkKind, Transport};
use allhands_transport::os;
use anyhow::Result;
use rustix::net::{getpeername, getsockname};
use serde::{Deserialize, Serialize};

use crate::survey::{self, Survey};

/// A pair has fewer TCP connections than this.
const MAX_CONNECTIONS: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub struct Link {
    /// The lower first.
    pub ranks: [usize; 2],
    /// Their hosts' places in the list of hosts.
    pub hosts: [usize; 2],
    pub transport: Option<String>,
    /// The two ends of a TCP connection.
    pub addresses: Option<[String; 2]>,
    pub latency_us: Option<f64>,
    /// In each direction, while both are in use.
    pub bytes_per_second: Option<f64>,
    pub error: Option<String>,
}

/// Takes this rank's turns, and returns the links of which it is the lower end.
pub fn probe(survey: &Survey, transport: Option<Transport>) -> Result<Vec<Link>> {
    let (rank, hosts) = (survey.rank(), &survey.hosts);
    let host = hosts.iter().position(|ranks| ranks.contains(&rank)).unwrap_or_default();
    let peers: Vec<_> = match hosts[host].split_first() {
        Some((&first, others)) if first == rank => {
            let remote = partners(host, hosts.len()).map(|partner| (hosts[partner][0], partner));
            others.iter().map(|&other| (other, host)).chain(remote).collect()
        }
        _ => vec![(hosts[host][0], host)],
    };

    let mut links = Vec::new();
    for (peer, peer_host) in peers {
        let mut builder = survey.pair(peer, "probe")?;
        if let Some(transport) = transport {
            builder = builder.transport(transport);
        }
        let mut link = Link { ranks: [rank, peer], hosts: [host, peer_host], ..Link::default() };
        link.error = link.measure(builder).err().map(|error| renumber(&error.to_string(), link.ranks));
        links.extend((rank < peer).then_some(link));
    }
    Ok(links)
}

/// The other hosts, in an order in which each meets one other at a time: in turn t, those that add up to t.
fn partners(host: usize, hosts: usize) -> impl Iterator<Item = usize> {
    (0..hosts).map(move |turn| (turn + hosts - host) % hosts).filter(move |&partner| partner != host)
}

/// Rewrites the error of a pair, whose ranks are 0 and 1, with the `ranks` that they have in the job.
fn renumber(text: &str, ranks: [usize; 2]) -> String {
    let renumbered = text.split("rank ").enumerate().map(|(index, part)| match part.as_bytes() {
        [digit @ (b'0' | b'1'), ..] if index > 0 => format!("{}{}", ranks[usize::from(digit - b'0')], &part[1..]),
        _ => part.into(),
    });
    renumbered.collect::<Vec<_>>().join("rank ")
}

impl Link {
    fn measure(&mut self, builder: Builder) -> allhands::Result<()> {
        let earlier = connections();
        let pair = builder.connect()?;
        let is_shared = pair.link(1 - pair.rank()) == Some(LinkKind::SharedMemory);
        self.transport = Some(if is_shared { "shm" } else { "tcp" }.into());
        self.addresses = ends(&pair, &earlier)?.filter(|_| !is_shared);
        self.latency_us = Some(survey::exchange_seconds(&pair)? * 1e6);
        let (bytes, seconds) = survey::transfer(&pair)?;
        self.bytes_per_second = Some(bytes as f64 / seconds);
        pair.close()
    }
}

/// The addresses over which a pair has connected: those of a socket that is new at both ends.
fn ends(pair: &Group, earlier: &BTreeSet<[SocketAddr; 2]>) -> allhands::Result<Option<[String; 2]>> {
    let new = &connections() - earlier;
    let mut own_ports = [[0; 2]; MAX_CONNECTIONS];
    own_ports.iter_mut().zip(&new).for_each(|(ports, ends)| *ports = ends.map(|end| end.port()));
    let mut ports = [own_ports; 2];
    pair.all_gather(&own_ports, ports.as_flattened_mut())?;
    let shared = new.iter().find(|[near, far]| ports[1 - pair.rank()].contains(&[far.port(), near.port()]));
    Ok(shared.map(|ends| ends.map(|end| end.ip().to_canonical().to_string())))
}

/// The near and far address of each of this process's network connections.
fn connections() -> BTreeSet<[SocketAddr; 2]> {
    let ends = |descriptor| {
        // SAFETY: the descriptor is only asked for its addresses, which is harmless even if it has just been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        Some([getsockname(socket).ok()?.try_into().ok()?, getpeername(socket).ok()??.try_into().ok()?])
    };
    os::open_descriptors().into_iter().filter_map(ends).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_ranks_of_the_job() {
        let text = renumber("rank 0 cannot reach rank 1 (node1) at 10.0.0.1", [1, 12]);
        assert_eq!(text, "rank 1 cannot reach rank 12 (node1) at 10.0.0.1");
    }
}
