//! This process, its cores and its children.

use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use rustix::process::{self, Pid, Signal};
use rustix::thread::{self, CpuSet};

/// The hardware threads that this thread may run on, in order. Empty if unknown.
pub fn allowed_cpus() -> Vec<usize> {
    let Ok(allowed) = thread::sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

/// Confines what `command` starts to `cpus`, which are among the [`allowed_cpus`].
pub fn bind_to_cpus(command: &mut Command, cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(thread::sched_setaffinity(None, &set)?)) };
}

/// Has what `command` starts killed when the thread that started it ends.
pub fn end_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Makes descendants that lose their parent children of this process.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// This process's children. Not every kernel lists them, so this asks each process for its parent.
pub fn children() -> Vec<Pid> {
    let own = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name, in parentheses, may hold anything. The state and the parent follow it.
        (String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)? == own).then_some(pid)
    };
    // In a PID namespace that has not mounted a /proc of its own, the numbers there are of other processes.
    if !fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == own.as_str()) {
        return Vec::new();
    }
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

/// Whether this is the process's first thread, if that can be told.
pub fn is_main_thread() -> Option<bool> {
    Some(thread::gettid() == process::getpid())
}

/// The descriptors that this process had open a moment ago. Empty if unknown.
pub fn open_descriptors() -> Vec<RawFd> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(number).collect()
}
