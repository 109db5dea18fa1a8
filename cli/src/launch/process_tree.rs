//! The ranks and all that they start, kept together so that none outlives the launcher.

use std::ffi::c_int;
use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr;

use allhands_transport::os;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// A process group. Dropping it kills every process in it, and every descendant that has left it.
///
/// The group's leader is a guard, which kills the group if this process dies without dropping anything.
pub struct ProcessTree {
    guard: Pid,
    /// The guard waits for this to close.
    _lifeline: PipeWriter,
    /// Children that this process had before, as after a shell's `exec`. They are left alone.
    earlier_children: Vec<Pid>,
}

impl ProcessTree {
    pub fn new() -> io::Result<Self> {
        let earlier_children = os::children();
        // Orphaned descendants become children of this process, where they can be found.
        os::adopt_orphans()?;
        let (watched, lifeline) = io::pipe()?;
        // SAFETY: the child runs only `guard`, which is fit to follow a fork.
        let pid = match unsafe { libc::fork() } {
            0 => guard(watched.as_raw_fd(), lifeline.as_raw_fd()),
            pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?,
        };
        process::setpgid(Some(pid), Some(pid))?;
        Ok(Self { guard: pid, _lifeline: lifeline, earlier_children })
    }

    /// Starts a member and returns its process id.
    pub fn spawn(&self, command: &mut Command) -> io::Result<u32> {
        // This covers a rank that leaves the group, and a guard that is killed along with the launcher.
        os::end_with_parent(command);
        Ok(command.process_group(self.guard.as_raw_pid()).spawn()?.id())
    }

    /// Signals the group, and the children that have left it, as a rank started through `timeout` or `setsid` has.
    pub fn signal(&self, signal: c_int) {
        let Some(signal) = Signal::from_named_raw(signal) else { return };
        _ = process::kill_process_group(self.guard, signal);
        for child in self.members() {
            match process::getpgid(Some(child)) {
                Ok(group) if group == self.guard => {}
                Ok(group) if group == child => _ = process::kill_process_group(group, signal),
                _ => _ = process::kill_process(child, signal),
            }
        }
    }

    /// The process id and status of a child that has ended, if one has.
    pub fn reap(&mut self) -> Option<(u32, ExitStatus)> {
        let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
        self.earlier_children.retain(|&child| child != pid);
        Some((pid.as_raw_pid() as u32, ExitStatus::from_raw(status.as_raw())))
    }

    fn members(&self) -> Vec<Pid> {
        os::children().into_iter().filter(|child| !self.earlier_children.contains(child)).collect()
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        _ = process::kill_process_group(self.guard, Signal::KILL);
        // Each generation that dies hands its children to this process.
        loop {
            let mut killed = self.members();
            killed.retain(|&child| process::kill_process(child, Signal::KILL).is_ok());
            if killed.is_empty() {
                return;
            }
            killed.into_iter().for_each(|child| _ = process::waitpid(Some(child), WaitOptions::empty()));
        }
    }
}

/// The guard's whole program: it waits for `watched` to end, and kills its group. It makes only async-signal-safe calls.
fn guard(watched: RawFd, lifeline: RawFd) -> ! {
    // SAFETY: the pointers are to locals, and no owner of `lifeline` is dropped in this process.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        libc::close(lifeline);
        libc::read(watched, [0u8].as_mut_ptr().cast(), 1);
        libc::kill(-libc::getpid(), libc::SIGKILL);
        libc::_exit(0)
    }
}
