//! An address that a process can give out long before it serves a store there.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::listeners::Listeners;
use super::options::NetOptions;
use crate::fork::Guarded;

/// A port that is bound but refuses connections, and that nothing else can take unless it is [lent](Self::lend).
#[derive(Debug)]
pub struct Reservation {
    socket: Guarded<Socket>,
    address: SocketAddr,
}

impl Reservation {
    /// Takes a port that `options` allow, at the address that a rank would offer first. See [`Listeners::bind`].
    pub fn new(options: &NetOptions, store_route: Option<IpAddr>) -> io::Result<Self> {
        let any_port = NetOptions { ports: None, tcp_only: true, ..options.clone() };
        let host = Listeners::bind(&any_port, store_route, false)?.member().addresses[0].ip();
        let everywhere = if host.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Guarded::new(Socket::new(Domain::for_address((host, 0).into()), Type::STREAM, None)?);
        let mut ports = options.ports.clone().unwrap_or(0..=0);
        if !ports.any(|port| socket.bind(&SocketAddr::new(everywhere, port).into()).is_ok()) {
            return Err(io::Error::new(ErrorKind::AddrInUse, "none is free; see ALLHANDS_PORTS"));
        }
        let port = socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable)?.port();
        Ok(Self { socket, address: SocketAddr::new(host, port) })
    }

    /// Where others will find the store.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Lets a server take the port, or stops letting one.
    pub fn lend(&self, is_lent: bool) -> io::Result<()> {
        self.socket.set_reuse_address(is_lent)
    }
}
