//! Abstract Unix sockets, and TCP's options and counters.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::c_int;
use rustix::net::RecvFlags;
use rustix::process::Pid;
use socket2::{SockAddr, Socket};

use crate::os::SendState;

/// Makes the descriptors that come with a message close-on-exec.
pub const RECEIVE_CLOSE_ON_EXEC: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// The address of a Unix socket that leaves no file behind.
pub fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

/// The process at the other end of a Unix socket, unless it is in a PID namespace that this one cannot see.
pub fn peer_process(socket: BorrowedFd<'_>) -> Option<Pid> {
    // SAFETY: the struct is all integers.
    let peer: libc::ucred = unsafe { option(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED) }.ok()?;
    Pid::from_raw(peer.pid)
}

/// Chooses Reno's congestion control, as every process may.
pub fn use_reno(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_congestion(b"reno")
}

/// Makes writes wait while the socket holds `bytes` that it has not yet sent.
pub fn limit_unsent_bytes(socket: &Socket, bytes: u32) -> io::Result<()> {
    socket.set_tcp_notsent_lowat(bytes)
}

/// Makes the connection fail once data or a keep-alive has gone unacknowledged for `limit`.
pub fn set_user_timeout(socket: &Socket, limit: Option<Duration>) -> io::Result<()> {
    socket.set_tcp_user_timeout(limit)
}

/// How long ago the peer's host last sent or acknowledged anything.
pub fn silent_for(socket: &Socket) -> io::Result<Duration> {
    // SAFETY: the struct is all integers.
    let info: libc::tcp_info = unsafe { option(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO) }?;
    Ok(Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()))
}

/// Caps the pause between TCP's tries, at 1 to 120 s. Kernels before 6.15 refuse.
pub fn cap_back_off(socket: &Socket, cap: Duration) -> io::Result<()> {
    const TCP_RTO_MAX_MS: c_int = 44;
    let milliseconds = c_int::try_from(cap.as_millis()).unwrap_or(c_int::MAX);
    let (value, bytes) = ((&raw const milliseconds).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads one int.
    if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, bytes) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// After how many unanswered probes of a closed window TCP gives up.
pub fn tcp_retries() -> Option<u32> {
    std::fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").ok()?.trim().parse().ok()
}

/// What a TCP connection is sending.
pub fn send_state(socket: &Socket) -> io::Result<SendState> {
    /// The kernel's `tcp_info` as of Linux 5.4. Some C libraries declare only its start.
    #[repr(C)]
    struct TcpInfo {
        _states: [u8; 2],
        retransmits: u8,
        probes: u8,
        _up_to_unacked: [u32; 5],
        unacked: u32,
        _up_to_bytes_acked: [u32; 23],
        bytes_acked: u64,
        _up_to_notsent_bytes: [u32; 4],
        notsent_bytes: u32,
        _up_to_snd_wnd: [u32; 20],
        snd_wnd: u32,
    }
    // SAFETY: the struct is all integers.
    let info: TcpInfo = unsafe { option(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO) }?;
    Ok(SendState {
        acknowledged_bytes: info.bytes_acked,
        unanswered_tries: info.retransmits.max(info.probes),
        has_data_in_flight: info.unacked > 0,
        has_unsent_data: info.notsent_bytes > 0,
        is_window_open: info.snd_wnd > 0,
    })
}

/// Reads a socket option. What an older kernel does not write is zero.
///
/// # Safety
/// Any bits are a valid `T`.
unsafe fn option<T>(socket: c_int, level: c_int, name: c_int) -> io::Result<T> {
    // SAFETY: the caller's promise.
    let mut value: T = unsafe { std::mem::zeroed() };
    let mut bytes = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes`.
    if unsafe { libc::getsockopt(socket, level, name, (&raw mut value).cast(), &raw mut bytes) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(value)
}
