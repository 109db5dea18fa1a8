//! One non-blocking byte stream to a peer.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{BackOff, Monitor, tls};
use crate::fork::Guarded;
use crate::os;

/// The most that one of several streams holds and has not yet sent.
const UNSENT_BYTES: u32 = 128 << 10;

/// A non-blocking stream: TCP without Nagle's delay, TLS over TCP, or a Unix socket.
///
/// Reads and writes never raise `SIGPIPE` and never return `Interrupted`.
///
/// With TLS, `write` may keep a bounded amount back, and `flush` returns `WouldBlock` until all of it is in the socket.
/// `read` returns `WouldBlock` only once the socket itself has. A read that fills its buffer may leave data in the
/// TLS session, where no poll can see it, so read again before waiting.
#[derive(Debug)]
pub struct Connection {
    socket: RawSocket,
    local: bool,
    tls: Option<tls::Session>,
}

impl Connection {
    /// Two ends of a Unix stream within this process, with no handshake.
    pub fn local_pair() -> io::Result<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::new(one, true)?, Self::new(other, true)?))
    }

    /// Wraps a TCP stream as it is, with no handshake.
    pub fn from_tcp(stream: std::net::TcpStream) -> io::Result<Self> {
        Self::new(stream.into(), false)
    }

    /// Wraps a socket that is already close-on-exec.
    pub(super) fn new(socket: Socket, local: bool) -> io::Result<Self> {
        let socket = RawSocket(Arc::new(Guarded::new(socket)));
        socket.0.set_nonblocking(true)?;
        if !local {
            socket.0.set_tcp_nodelay(true)?;
        }
        Ok(Self { socket, local, tls: None })
    }

    /// Whether this is a Unix socket, which can carry descriptors.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// The address of this end of a TCP connection.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        let address = self.socket().local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Sets a TCP connection up for bulk data, as one of `streams` that share each large frame. A setting that the
    /// system refuses costs only speed.
    pub fn tune_for_data(&self, streams: usize) {
        match self.local_address() {
            // BBR, if that is the default, would pace its packets, which on loopback only slows them.
            Ok(address) if address.ip().is_loopback() => _ = os::use_reno(self.socket()),
            // A stream that queued much of the next frame would take bandwidth from the one that is still awaited.
            Ok(_) if streams > 1 => _ = os::limit_unsent_bytes(self.socket(), UNSENT_BYTES),
            _ => {}
        }
    }

    /// How much the socket holds that the peer's kernel has not acknowledged. On a Unix socket it is the memory
    /// taken by what the peer has not read.
    pub fn unacknowledged_bytes(&self) -> io::Result<usize> {
        os::unacknowledged_bytes(self.socket())
    }

    /// Makes the connection fail once the peer's host has not answered for `limit`, or two seconds if that is more.
    /// Does nothing on a Unix socket.
    ///
    /// The peer's kernel answers for a busy or stopped process, but only while its receive buffer has room: use
    /// this on connections that carry little.
    pub fn watch_for_silence(&self, limit: Duration) -> io::Result<()> {
        if self.local {
            return Ok(());
        }
        // The kernel takes whole seconds up to 32767 for keep-alive, and an int of milliseconds for the timeout.
        let part = |divisor: u64| Duration::from_secs((limit.as_secs() / divisor).clamp(1, 32767));
        self.socket().set_tcp_keepalive(&TcpKeepalive::new().with_time(part(3)).with_interval(part(10)))?;
        let limit = limit.clamp(Duration::from_secs(2), Duration::from_millis(i32::MAX as u64));
        os::set_user_timeout(self.socket(), Some(limit))
    }

    /// How long ago the peer's host last sent or acknowledged anything, a keep-alive included. TCP only.
    pub fn silent_for(&self) -> io::Result<Duration> {
        os::silent_for(self.socket())
    }

    /// After [`watch_for_silence`](Self::watch_for_silence): makes the connection outlast an outage instead, and go on
    /// soon after it. Keep-alive stays on, to learn whether the peer has dropped the connection meanwhile.
    pub(super) fn outlast_silence(&self) {
        // A kernel that has no cap on the back-off refuses only that part.
        let _ = BackOff::Shortest.apply(self.socket());
    }

    /// Undoes [`watch_for_silence`](Self::watch_for_silence), and what follows it.
    pub fn tolerate_silence(&self) -> io::Result<()> {
        if self.local {
            return Ok(());
        }
        self.socket().set_keepalive(false)?;
        let _ = BackOff::Default.apply(self.socket());
        os::set_user_timeout(self.socket(), None)
    }

    /// A view of a TCP connection for another thread.
    pub fn monitor(&self) -> Option<Monitor> {
        (!self.local).then(|| Monitor(Arc::downgrade(&self.socket.0)))
    }

    /// Blocks until the socket is ready for `interest` or has failed. Returns `TimedOut` at `deadline`.
    pub fn wait(&self, interest: Interest, deadline: Instant) -> io::Result<()> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, interest.is_readable());
        flags.set(PollFlags::OUT, interest.is_writable());
        let ready = retry_on_intr(|| {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            rustix::event::poll(&mut [PollFd::new(self, flags)], left.as_ref())
        })?;
        if ready == 0 { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }

    /// Sends one byte over a Unix socket, and with it a copy of `descriptor`.
    pub fn send_byte_with_fd(&self, byte: u8, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.require_local()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        retry_on_intr(|| rustix::net::sendmsg(self, &[IoSlice::new(&[byte])], &mut control, NO_SIGNAL))?;
        Ok(())
    }

    /// Receives what [`send_byte_with_fd`](Self::send_byte_with_fd) sent. The descriptor is close-on-exec, and is
    /// `None` if this process had no room for it. The end of the stream is `UnexpectedEof`.
    pub fn receive_byte_with_fd(&self) -> io::Result<(u8, Option<OwnedFd>)> {
        self.require_local()?;
        let mut byte = [0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(self, &mut [IoSliceMut::new(&mut byte)], &mut control, os::RECEIVE_CLOSE_ON_EXEC)
        })?;
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((byte[0], descriptor))
    }

    /// Starts or continues the TLS handshake, and gives the session's keying material when it is done.
    pub(super) fn establish_tls(&mut self, config: &tls::Config, dialler: bool) -> io::Result<[u8; 32]> {
        match &mut self.tls {
            Some(session) => session,
            none => none.insert(config.session(dialler)?),
        }
        .establish(&mut self.socket)
    }

    /// Marks the end of the handshake, during which nothing beyond it may be taken from the socket.
    pub(super) fn allow_read_ahead(&mut self) {
        if let Some(session) = &mut self.tls {
            session.allow_read_ahead();
        }
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket.0
    }

    fn require_local(&self) -> io::Result<()> {
        if self.local { Ok(()) } else { Err(Errno::OPNOTSUPP.into()) }
    }
}

impl Read for Connection {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.read(buffer),
            Some(session) => session.read(&mut self.socket, &mut [IoSliceMut::new(buffer)]),
        }
    }

    #[inline]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.read_vectored(buffers),
            Some(session) => session.read(&mut self.socket, buffers),
        }
    }
}

impl Write for Connection {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.write(bytes),
            Some(session) => session.write(&mut self.socket, &[IoSlice::new(bytes)]),
        }
    }

    #[inline]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.write_vectored(slices),
            Some(session) => session.write(&mut self.socket, slices),
        }
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |session| session.flush(&mut self.socket))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.0.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.0.as_raw_fd()
    }
}

impl mio::event::Source for Connection {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).register(registry, token, interest)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).reregister(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).deregister(registry)
    }
}

/// The socket beneath any encryption.
#[derive(Debug)]
struct RawSocket(Arc<Guarded<Socket>>);

/// A vectored call with more slices than this, `IOV_MAX`, is refused.
const MAX_SLICES: usize = 1024;

/// POSIX has this flag, but rustix does not name it on every system.
const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);

/// Up to here, copying a header and its payload into one piece is quicker than having the kernel fetch a list of two.
const JOINED_BYTES: usize = 1280;
/// From here a read first polls. Trying an empty socket takes its lock, which slows the delivery of a long frame by up
/// to half. Polling takes none, but is one more system call.
const POLLED_FROM_BYTES: usize = 64 << 10;

impl Read for RawSocket {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| rustix::net::recv(&self.0, &mut *buffer, RecvFlags::empty()))?.0)
    }

    #[inline]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if let [head, rest] = buffers
            && head.len() + rest.len() <= JOINED_BYTES
        {
            let mut joined = [0; JOINED_BYTES];
            let bytes = self.read(&mut joined[..head.len() + rest.len()])?;
            return (&joined[..bytes]).read_vectored(buffers);
        }
        if buffers.iter().map(|buffer| buffer.len()).sum::<usize>() >= POLLED_FROM_BYTES {
            let mut socket = [PollFd::new(&self.0, PollFlags::IN)];
            if rustix::event::poll(&mut socket, Some(&Timespec::default())) == Ok(0) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        let count = buffers.len().min(MAX_SLICES);
        let mut control = RecvAncillaryBuffer::default();
        let receive = || rustix::net::recvmsg(&self.0, &mut buffers[..count], &mut control, RecvFlags::empty());
        Ok(retry_on_intr(receive)?.bytes)
    }
}

impl Write for RawSocket {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| rustix::net::send(&self.0, bytes, NO_SIGNAL))?)
    }

    #[inline]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if let [head, rest] = slices
            && head.len() + rest.len() <= JOINED_BYTES
        {
            let mut joined = [0; JOINED_BYTES];
            let bytes = (&mut joined[..]).write_vectored(slices)?;
            return self.write(&joined[..bytes]);
        }
        let slices = &slices[..slices.len().min(MAX_SLICES)];
        let mut control = SendAncillaryBuffer::default();
        Ok(retry_on_intr(|| rustix::net::sendmsg(&self.0, slices, &mut control, NO_SIGNAL))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
