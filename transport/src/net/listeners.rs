//! The sockets on which a rank waits for its peers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Socket, Type};

use super::addresses;
use super::connection::Connection;
use super::negotiation::{is_exhaustion, nonce};
use super::options::NetOptions;
use crate::fork::Guarded;
use crate::os;
use crate::roster::Member;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// A rank's TCP and Unix listeners. Peers that dial before a [`Connector`](super::Connector) takes them over
/// wait in the backlog.
#[derive(Debug)]
pub struct Listeners {
    tcp: Listener,
    unix: Option<Listener>,
    member: Member,
}

impl Listeners {
    /// Starts to listen. `store_route` is this host's address on its connection to the store, if it has one.
    /// With `loopback_only`, or with no address that another host could dial, the TCP port is on loopback alone.
    ///
    /// # Errors
    ///
    /// If a setting cannot be met, or the process is out of descriptors.
    pub fn bind(options: &NetOptions, store_route: Option<IpAddr>, loopback_only: bool) -> io::Result<Self> {
        Self::bind_avoiding(&[], options, store_route, loopback_only)
    }

    /// As [`bind`](Self::bind), but of a range of ports, the `avoided` ones are tried last.
    pub(crate) fn bind_avoiding(
        avoided: &[u16],
        options: &NetOptions,
        store_route: Option<IpAddr>,
        loopback_only: bool,
    ) -> io::Result<Self> {
        let store_route = store_route.map(|address| address.to_canonical());
        let interfaces = addresses::interfaces()?;
        let named = addresses::of_named(&interfaces, options.interface.as_deref().unwrap_or(""), store_route)?;
        let advertised = addresses::advertised(options.advertise.as_deref().unwrap_or(""))?;
        let offered =
            advertised.or_else(|| named.clone()).unwrap_or_else(|| addresses::of_all(&interfaces, store_route));
        let mut offered = if loopback_only { Vec::new() } else { addresses::for_other_hosts(offered) };

        let bind = if offered.is_empty() { Listener::loopback } else { Listener::everywhere };
        let mut tcp = bind_in_range(options.ports.clone().unwrap_or(0..=0), avoided, bind)?;
        tcp.only_at = named;
        let address = tcp.address()?;
        if offered.is_empty() {
            offered.push(address.ip());
        }
        let at_port = |ip| SocketAddr::new(ip, address.port());
        let rails = tcp.only_at.as_ref().map_or_else(Vec::new, |_| addresses::one_for_each(&interfaces, &offered));
        let (offered, rails) = (offered.into_iter().map(at_port).collect(), rails.into_iter().map(at_port).collect());

        let name: String = nonce()?[..16].iter().fold("allhands-".into(), |name, byte| format!("{name}{byte:02x}"));
        let unix = match (!options.tcp_only).then(|| Listener::unix(&name)).transpose() {
            Ok(listener) => listener,
            Err(error) if is_exhaustion(&error) => return Err(error),
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            Err(error) => {
                tracing::warn!(%error, "cannot listen on a Unix socket; ranks of this host will use TCP");
                None
            }
        };
        let member = Member { rails, ..Member::of_this_process(offered, unix.is_some().then_some(name)) };
        Ok(Self { tcp, unix, member })
    }

    /// This process's record for the roster.
    pub fn member(&self) -> Member {
        self.member.clone()
    }

    /// Closes the TCP connections that wait in the backlog. A rank dials again, so this only tells one who is looking for
    /// the port's last owner that it is not here.
    pub(crate) fn turn_away_backlog(&self) {
        (0..BACKLOG).take_while(|_| self.tcp.socket.accept().is_ok()).for_each(drop);
    }

    pub(super) fn into_sockets(self, loopback_only: bool) -> io::Result<Vec<Listener>> {
        let tcp = if loopback_only { self.tcp.move_to_loopback()? } else { self.tcp };
        Ok([tcp].into_iter().chain(self.unix).collect())
    }
}

/// One non-blocking listening socket.
#[derive(Debug)]
pub struct Listener {
    socket: Guarded<Socket>,
    local: bool,
    /// If set, connections to addresses other than these and loopback are closed unread.
    only_at: Option<Vec<IpAddr>>,
}

impl Listener {
    /// Listens at `address`, where an unspecified one means every address of both families.
    pub fn tcp(address: SocketAddr) -> io::Result<Self> {
        if address.ip().is_unspecified() { Self::everywhere(address.port()) } else { Self::at(address, false) }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| ErrorKind::Unsupported.into())
    }

    /// Whether a connection is waiting to be accepted. A full descriptor table fails `accept` either way.
    pub fn has_backlog(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(&*self.socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn accept(&self) -> io::Result<Connection> {
        let (socket, _) = self.socket.accept()?;
        let connection = Connection::new(socket, self.local)?;
        if let Some(allowed) = &self.only_at {
            let dialled = connection.local_address()?.ip();
            if !dialled.is_loopback() && !allowed.contains(&dialled) {
                return Err(ErrorKind::ConnectionAborted.into());
            }
        }
        Ok(connection)
    }

    fn everywhere(port: u16) -> io::Result<Self> {
        Self::at_either(Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into(), port, false)
    }

    fn loopback(port: u16) -> io::Result<Self> {
        Self::at_either(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), port, false)
    }

    /// Falls back to the second address on a host that lacks the first one's family.
    fn at_either(first: IpAddr, second: IpAddr, port: u16, share_port: bool) -> io::Result<Self> {
        match Self::at((first, port).into(), share_port) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                Self::at((second, port).into(), share_port).map_err(|_| error)
            }
            bound => bound,
        }
    }

    fn at(address: SocketAddr, share_port: bool) -> io::Result<Self> {
        let socket = Guarded::new(Socket::new(Domain::for_address(address), Type::STREAM, None)?);
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // Connections of an earlier run may linger on the port.
        socket.set_reuse_address(true)?;
        if share_port {
            socket.set_reuse_port(true)?;
        }
        socket.bind(&address.into())?;
        socket.set_nonblocking(true)?;
        socket.listen(BACKLOG)?;
        Ok(Self { socket, local: false, only_at: None })
    }

    fn unix(name: &str) -> io::Result<Self> {
        let socket = Guarded::new(Socket::new(Domain::UNIX, Type::STREAM, None)?);
        socket.bind(&os::abstract_address(name)?)?;
        socket.set_nonblocking(true)?;
        socket.listen(BACKLOG)?;
        Ok(Self { socket, local: true, only_at: None })
    }

    /// Moves to the same port on loopback. Peers may be dialling already and would take a refusal for a death, so the
    /// new socket listens before the old one closes. Those in the old backlog are reset, and dial again.
    fn move_to_loopback(self) -> io::Result<Self> {
        let address = self.address()?;
        if address.ip().is_loopback() {
            return Ok(self);
        }
        let overlapping = self.socket.set_reuse_port(true).and_then(|()| {
            Self::at_either(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), address.port(), true)
        });
        drop(self);
        // Sandboxed kernels may not allow the overlap.
        let Ok(listener) = overlapping else { return Self::loopback(address.port()) };
        listener.socket.set_reuse_port(false)?;
        Ok(listener)
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

fn bind_in_range(
    ports: RangeInclusive<u16>,
    avoided: &[u16],
    bind: fn(u16) -> io::Result<Listener>,
) -> io::Result<Listener> {
    let (first, last) = (*ports.start(), *ports.end());
    let mut failure = io::Error::new(ErrorKind::InvalidInput, "the range is empty");
    let preferred = ports.clone().filter(|port| !avoided.contains(port));
    // Two ranks that bind one port at the same moment can both lose it, so go round twice.
    for port in preferred.chain(ports.clone()).chain(ports) {
        match bind(port) {
            Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) => failure = error,
            Err(error) => return Err(io::Error::new(error.kind(), format!("cannot listen for TCP: {error}"))),
            bound => return bound,
        }
    }
    let message = match (first, last) {
        (0, 0) => format!("cannot listen for TCP: {failure}"),
        _ => format!(
            "cannot listen on any port from {first} to {last}: {failure}; ALLHANDS_PORTS needs a port for each rank of a host"
        ),
    };
    Err(io::Error::new(failure.kind(), message))
}
