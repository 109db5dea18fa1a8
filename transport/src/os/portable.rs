//! What stands in for each call on other systems. The contracts are in `linux/`.
#![allow(missing_docs)]

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use memmap2::{MmapMut, MmapRaw};
use rustix::net::RecvFlags;
use rustix::process::Pid;
use socket2::{SockAddr, Socket};

use crate::frame::Run;
use crate::os::SendState;

/// Without shared memory, no descriptor is ever sent.
pub const RECEIVE_CLOSE_ON_EXEC: RecvFlags = RecvFlags::empty();
pub const NO_RESERVE: libc::c_int = 0;

/// Defines functions that ignore their arguments and all give the same answer.
macro_rules! answer {
    ($answer:expr; $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        $(pub fn $name($(_: $argument),*) -> $result { $answer })*
    };
}

answer! { Err(io::ErrorKind::Unsupported.into());
    fn abstract_address(&str) -> io::Result<SockAddr>;
    fn cap_back_off(&Socket, Duration) -> io::Result<()>;
    fn create_sealed_memory(u64) -> io::Result<OwnedFd>;
    fn discard_pages(&OwnedFd, Range<usize>) -> io::Result<()>;
    fn is_sealed(&OwnedFd) -> io::Result<bool>;
    fn keep_from_children(&MmapRaw) -> io::Result<()>;
    fn keep_from_core_dumps(&MmapRaw) -> io::Result<()>;
    fn limit_unsent_bytes(&Socket, u32) -> io::Result<()>;
    fn prefer_huge_pages(&MmapMut) -> io::Result<()>;
    fn rename_unless_present(&Path, &Path) -> io::Result<()>;
    fn send_state(&Socket) -> io::Result<SendState>;
    fn silent_for(&Socket) -> io::Result<Duration>;
    fn use_reno(&Socket) -> io::Result<()>;
}

// Nothing is known.
answer! { Default::default();
    fn allowed_cpus() -> Vec<usize>;
    fn available_memory_bytes() -> Option<u64>;
    fn boot_id() -> Option<String>;
    fn children() -> Vec<Pid>;
    fn first_sibling(usize) -> Option<usize>;
    fn is_main_thread() -> Option<bool>;
    fn network_namespace() -> Option<u64>;
    fn peer_process(BorrowedFd<'_>) -> Option<Pid>;
    fn tcp_buffer_limit_bytes() -> Option<u64>;
    fn tcp_retries() -> Option<u32>;
}

// These only back up something else: the launcher's process group, and keep-alive's own count of probes.
answer! { Ok(());
    fn adopt_orphans() -> io::Result<()>;
    fn set_user_timeout(&Socket, Option<Duration>) -> io::Result<()>;
}

pub fn bind_to_cpus(_: &mut Command, _: &[usize]) {}

pub fn end_with_parent(_: &mut Command) {}

pub fn open_descriptors() -> Vec<RawFd> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    fs::read_dir("/dev/fd").into_iter().flatten().flatten().filter_map(number).collect()
}

pub unsafe fn read_process_memory<const N: usize>(_: Pid, _: [(usize, Run); N]) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub unsafe fn resize_mapping(_: &mut MmapRaw, _: usize) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
