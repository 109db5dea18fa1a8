//! How much a TCP socket has yet to deliver.
//!
//! POSIX has no way to ask, but closing loses data unless it waits for that, so this is not left to Linux alone: each
//! system that has a call of its own is asked in its own way.

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

/// How much the socket holds that the peer's kernel has not acknowledged.
pub fn unacknowledged_bytes(socket: &Socket) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    if ask(socket.as_raw_fd(), &mut bytes).ok_or(io::ErrorKind::Unsupported)? < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(usize::try_from(bytes).unwrap_or(0))
}

/// Returns the status of the system's call, if it has one.
#[allow(unreachable_code, unused_variables, reason = "each system compiles at most one of the calls")]
fn ask(socket: c_int, bytes: &mut c_int) -> Option<c_int> {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    // SAFETY: SIOCOUTQ, which Linux defines as TIOCOUTQ, writes one int.
    return Some(unsafe { libc::ioctl(socket, libc::TIOCOUTQ, bytes) });

    #[cfg(any(target_os = "freebsd", target_os = "netbsd"))]
    // SAFETY: FIONWRITE writes one int.
    return Some(unsafe { libc::ioctl(socket, libc::FIONWRITE, bytes) });

    #[cfg(target_vendor = "apple")]
    {
        let (value, mut length) = (std::ptr::from_mut(bytes).cast(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `length`.
        return Some(unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_NWRITE, value, &mut length) });
    }
    None
}
