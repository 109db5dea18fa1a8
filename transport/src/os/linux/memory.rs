//! Memory that processes share, or read from each other.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::{Advice, MmapMut, MmapRaw, RemapOptions};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Pid, Resource, getrlimit};

use crate::frame::Run;

/// The flag of `mmap` for a private mapping that sets no memory aside for the pages that it may come to copy.
pub const NO_RESERVE: libc::c_int = libc::MAP_NORESERVE;

/// A sparse file in memory, with no name and a size that can never change.
pub fn create_sealed_memory(bytes: u64) -> io::Result<OwnedFd> {
    let file = fs::memfd_create("allhands", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Growing a file past this limit raises SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    fs::ftruncate(&file, bytes)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Whether `file` can never shrink.
pub fn is_sealed(file: &OwnedFd) -> io::Result<bool> {
    Ok(fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK))
}

/// Leaves `mapping` out of forked children.
pub fn keep_from_children(mapping: &MmapRaw) -> io::Result<()> {
    mapping.advise(Advice::DontFork)
}

/// Leaves `mapping` out of core dumps.
pub fn keep_from_core_dumps(mapping: &MmapRaw) -> io::Result<()> {
    mapping.advise(Advice::DontDump)
}

/// Makes `mapping` cover `bytes` of its file from where it begins. It may move.
///
/// # Safety
/// The file is at least that long, and nothing uses an address in the mapping that was taken before.
pub unsafe fn resize_mapping(mapping: &mut MmapRaw, bytes: usize) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mapping.remap(bytes, RemapOptions::new().may_move(true)) }
}

/// Frees the pages of `part` of a file in memory, in every process that maps it. They read as zeros afterwards.
pub fn discard_pages(file: &OwnedFd, part: Range<usize>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fs::fallocate(file, flags, part.start as u64, part.len() as u64)?)
}

/// Asks for `mapping` to be backed by huge pages.
pub fn prefer_huge_pages(mapping: &MmapMut) -> io::Result<()> {
    mapping.advise(Advice::HugePage)
}

/// Copies into each run from the address in `process` that is paired with it, and says how many bytes came.
///
/// # Safety
/// The runs are writable.
pub unsafe fn read_process_memory<const N: usize>(process: Pid, parts: [(usize, Run); N]) -> io::Result<usize> {
    let vector = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
    let ours = parts.map(|(_, run)| vector(run.data, run.bytes));
    let theirs = parts.map(|(address, run)| vector(std::ptr::without_provenance_mut(address), run.bytes));
    // SAFETY: only `ours` is written, and the kernel checks `theirs`.
    let read =
        unsafe { libc::process_vm_readv(process.as_raw_pid(), ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}
