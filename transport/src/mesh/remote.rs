//! Reads a payload straight out of a peer's own memory: one copy, by the kernel, where shared memory takes two.
//!
//! It needs the permission that a debugger would. Where the system withholds that, nothing here is used.

use std::io;
use std::os::fd::AsFd;

use crate::frame::Run;

/// A process whose memory this one may read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pid: libc::pid_t,
    /// Where it keeps `secret`. Each read checks that, since a process id outlives its process.
    secret_address: usize,
    secret: u64,
}

impl Remote {
    /// The process at the other end of the Unix `socket`, if `secret` can be read at `secret_address` in it.
    pub fn probe(socket: impl AsFd, secret_address: usize, secret: u64) -> Option<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut length = size_of_val(&peer) as libc::socklen_t;
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
        // SAFETY: the option is a `ucred`, and the length says so. A process in another namespace has the id 0.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
        };
        let remote = Self { pid: peer.pid, secret_address, secret };
        // SAFETY: nothing is written to an empty run.
        unsafe { remote.read(0, Run { data: std::ptr::dangling_mut(), bytes: 0 }) }.is_ok().then_some(remote)
    }

    /// Fills `destination` from `address` in the other process.
    ///
    /// # Safety
    /// `destination` is writable.
    pub unsafe fn read(&self, address: usize, destination: Run) -> io::Result<()> {
        let mut secret = 0u64;
        let vector = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let ours = [vector(destination.data, destination.bytes), vector((&raw mut secret).cast(), 8)];
        let theirs = [(address, destination.bytes), (self.secret_address, 8)];
        let theirs = theirs.map(|(address, bytes)| vector(std::ptr::without_provenance_mut(address), bytes));
        // SAFETY: only `ours` is written, and the kernel checks `theirs`.
        match unsafe { libc::process_vm_readv(self.pid, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            read if read as usize == destination.bytes + 8 && secret == self.secret => Ok(()),
            _ => Err(io::Error::other("the sender's memory has gone")),
        }
    }
}
