//! Reads a payload straight out of a peer's own memory: one copy, by the kernel, where shared memory takes two.
//!
//! It needs the permission that a debugger would. Where the system withholds that, nothing here is used.

use std::io;
use std::os::fd::AsFd;

use rustix::process::Pid;

use crate::frame::Run;
use crate::os;

/// A process whose memory this one may read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pid: Pid,
    /// Where it keeps `secret`. Each read checks that, since a process id outlives its process.
    secret_address: usize,
    secret: u64,
}

impl Remote {
    /// The process at the other end of the Unix `socket`, if `secret` can be read at `secret_address` in it.
    pub fn probe(socket: impl AsFd, secret_address: usize, secret: u64) -> Option<Self> {
        let remote = Self { pid: os::peer_process(socket.as_fd())?, secret_address, secret };
        // SAFETY: nothing is written to an empty run.
        unsafe { remote.read(0, Run { data: std::ptr::dangling_mut(), bytes: 0 }) }.is_ok().then_some(remote)
    }

    /// Fills `destination` from `address` in the other process.
    ///
    /// # Safety
    /// `destination` is writable.
    pub unsafe fn read(&self, address: usize, destination: Run) -> io::Result<()> {
        let mut secret = 0u64;
        let parts = [(address, destination), (self.secret_address, Run { data: (&raw mut secret).cast(), bytes: 8 })];
        // SAFETY: one run is the caller's to write, and the other is a local.
        match unsafe { os::read_process_memory(self.pid, parts) }? {
            read if read == destination.bytes + 8 && secret == self.secret => Ok(()),
            _ => Err(io::Error::other("the sender's memory has gone")),
        }
    }
}
