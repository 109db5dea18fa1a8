//! What the kernel says of this host, and its file systems.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, RenameFlags};

/// A text that differs between kernels, and between boots of one.
pub fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// A number that tells this thread's network namespace from the kernel's others.
pub fn network_namespace() -> Option<u64> {
    let namespace = fs::metadata("/proc/thread-self/ns/net").or_else(|_| fs::metadata("/proc/self/ns/net"));
    Some(namespace.ok()?.ino())
}

/// The lowest hardware thread of the core that `cpu` belongs to.
pub fn first_sibling(cpu: usize) -> Option<usize> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()?;
    list.trim().split([',', '-']).next()?.parse().ok()
}

/// How much memory this host can give without swapping.
pub fn available_memory_bytes() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    kibibytes.parse::<u64>().ok()?.checked_mul(1024)
}

/// The lesser of the sizes to which a TCP connection's two buffers may grow.
pub fn tcp_buffer_limit_bytes() -> Option<u64> {
    let limit =
        |name| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).ok()?.split_whitespace().last()?.parse().ok();
    ["tcp_rmem", "tcp_wmem"].into_iter().filter_map(limit).min()
}

/// Renames a file, or fails with `AlreadyExists`.
pub fn rename_unless_present(from: &Path, to: &Path) -> io::Result<()> {
    Ok(rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}
