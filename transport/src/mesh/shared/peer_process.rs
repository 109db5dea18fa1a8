//! Reads a payload straight out of a peer's own memory: one copy, by the kernel, where shared memory takes two.
//!
//! It needs the permission that a debugger would. Where the system withholds that, senders copy their payloads.

use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use rustix::process::Pid;

use crate::copy::{SLOW_DISTANCES, slow_distance};
use crate::frame::Run;
use crate::os;
use crate::pool::ThreadPool;

/// A process whose memory this one may read.
#[derive(Clone, Copy, Debug)]
pub struct PeerProcess {
    pid: Pid,
    /// Where it keeps `secret`. Each read checks that, since a process id outlives its process.
    secret_address: usize,
    secret: u64,
}

impl PeerProcess {
    /// The process at the other end of the Unix `socket`, if `secret` can be read at `secret_address` in it.
    pub fn probe(socket: impl AsFd, secret_address: usize, secret: u64) -> Option<Self> {
        let process = Self { pid: os::peer_process(socket.as_fd())?, secret_address, secret };
        // SAFETY: nothing is written to an empty run.
        unsafe { process.read(0, Run { data: std::ptr::dangling_mut(), bytes: 0 }) }.is_ok().then_some(process)
    }

    /// Fills `runs` from `address` in the other process, sharing the work with `pool`.
    ///
    /// # Safety
    /// `runs` are writable.
    pub unsafe fn read_runs(&self, address: usize, runs: &[Run], pool: &ThreadPool) -> io::Result<()> {
        let failure = OnceLock::new();
        pool.split(Run::total(runs), |part| {
            let mut address = address.wrapping_add(part.start);
            for run in Run::slice(runs, part) {
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { self.read(address, run) } {
                    return drop(failure.set(error));
                }
                address = address.wrapping_add(run.bytes);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Fills `destination` from `address` in the other process.
    ///
    /// # Safety
    /// `destination` is writable.
    unsafe fn read(&self, address: usize, destination: Run) -> io::Result<()> {
        let shift = slow_distance(address, destination.data).filter(|&shift| shift < destination.bytes);
        // SAFETY: the caller's promise.
        unsafe { self.read_shifted(address, destination, shift.unwrap_or(0)) }
    }

    /// Avoids a [slow distance](slow_distance) between source and destination: the kernel puts all but the first
    /// `shift` bytes that much too low, and they are then moved up.
    unsafe fn read_shifted(&self, address: usize, Run { data, bytes }: Run, shift: usize) -> io::Result<()> {
        let (mut head, mut secret) = ([0u8; SLOW_DISTANCES.end], 0u64);
        let parts = [
            (address, Run { data: head[..shift].as_mut_ptr(), bytes: shift }),
            (address.wrapping_add(shift), Run { data, bytes: bytes - shift }),
            (self.secret_address, Run { data: (&raw mut secret).cast(), bytes: 8 }),
        ];
        // SAFETY: one run is the caller's to write, and the others are locals.
        if unsafe { os::read_process_memory(self.pid, parts) }? != bytes + 8 || secret != self.secret {
            return Err(io::Error::other("the sender's memory has gone"));
        }
        if shift > 0 {
            // SAFETY: both copies stay within the destination.
            unsafe {
                data.copy_to(data.add(shift), bytes - shift);
                data.copy_from_nonoverlapping(head.as_ptr(), shift);
            }
        }
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux", not(allhands_portable)))]
mod tests {
    use super::*;

    #[test]
    fn a_shifted_read_is_exact_and_stays_in_its_destination() {
        if !os::can_read_process_memory() {
            return;
        }
        let (secret, source) = (7u64, Vec::from_iter((0..9000u32).map(|at| (at % 251) as u8 + 1)));
        let process = PeerProcess {
            pid: rustix::process::getpid(),
            secret_address: (&raw const secret).expose_provenance(),
            secret,
        };
        for (shift, bytes) in [(0, 100), (1, 2), (16, 17), (16, 8192), (31, 8999)] {
            let mut destination = vec![0; bytes + 2];
            let run = Run { data: destination[1..].as_mut_ptr(), bytes };
            // SAFETY: the run lies within the vector.
            unsafe { process.read_shifted(source.as_ptr().expose_provenance(), run, shift) }.unwrap();
            assert!(destination == [&[0], &source[..bytes], &[0]].concat(), "{bytes} bytes shifted by {shift}");
        }
    }
}
