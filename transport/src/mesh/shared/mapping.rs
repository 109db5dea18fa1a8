//! Parts of a shared file that take address space only while they are used.
//!
//! An unused part keeps a mapping of one page. That can be extended without the file's descriptor, so a rank need not
//! keep one open for each of its peers.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};

use crate::frame::Run;
use crate::heap::HEAP_BYTES;
use crate::mesh::error::LinkErrorKind;
use crate::os;

/// The length of an unused part's mapping, which the system rounds up to a page.
const UNUSED_BYTES: usize = 1;
/// A mapping that grows at all grows to at least this.
const MIN_GROWN_BYTES: usize = 64 << 10;

/// Maps `bytes` of `file` from `offset`, for this process and not for children that it forks.
pub fn map(file: &OwnedFd, offset: usize, bytes: usize) -> io::Result<MmapRaw> {
    let mapping = MmapOptions::new().offset(offset as u64).len(bytes).map_raw(file.as_raw_fd())?;
    os::keep_from_children(&mapping)?;
    Ok(mapping)
}

/// Refuses a peer's `file` unless it is `bytes` long for good, since touching a lost page raises SIGBUS.
pub fn check_size(file: &OwnedFd, bytes: usize) -> io::Result<()> {
    if !os::is_sealed(file)? || rustix::fs::fstat(file)?.st_size != bytes as i64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is unsealed or of another size"));
    }
    Ok(())
}

/// A mapping of as much of a part's beginning as has been needed.
pub struct GrowingMap {
    mapping: MmapRaw,
    limit_bytes: usize,
}

impl GrowingMap {
    /// `part` lies within `file`, begins at a page and is not empty.
    pub fn new(file: &OwnedFd, part: Range<usize>) -> io::Result<Self> {
        Ok(Self { mapping: map(file, part.start, UNUSED_BYTES)?, limit_bytes: part.len() })
    }

    /// Maps a peer's heap, for reading only. That may come to take any amount of address space, so a process with a
    /// limit on that refuses, and its peer copies.
    pub fn of_heap(file: &OwnedFd) -> io::Result<Self> {
        if getrlimit(Resource::As).current.is_some() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        check_size(file, HEAP_BYTES)?;
        let mapping = MmapOptions::new().len(UNUSED_BYTES).map_raw_read_only(file)?;
        os::keep_from_children(&mapping)?;
        let _ = os::keep_from_core_dumps(&mapping);
        Ok(Self { mapping, limit_bytes: HEAP_BYTES })
    }

    /// The address of the `bytes` at `offset`. If the mapping has to grow it may move, which ends the validity of
    /// every address that was given before.
    #[inline]
    pub fn reach(&mut self, offset: usize, bytes: usize) -> Result<*mut u8, LinkErrorKind> {
        let end = offset.saturating_add(bytes);
        if end > self.mapping.len() {
            self.grow(end)?;
        }
        Ok(self.mapping.as_mut_ptr().wrapping_add(offset))
    }

    /// Whether anything has been reached since the mapping was made or shrunk.
    pub fn is_grown(&self) -> bool {
        self.mapping.len() > UNUSED_BYTES
    }

    /// Gives the address space back, which ends the validity of every address that was given.
    pub fn shrink(&mut self) {
        if self.is_grown() {
            // SAFETY: the new length is within the part. If the system refuses, the mapping stays as it is.
            let _ = unsafe { os::resize_mapping(&mut self.mapping, UNUSED_BYTES) };
        }
    }

    #[cold]
    fn grow(&mut self, end: usize) -> Result<(), LinkErrorKind> {
        if end > self.limit_bytes {
            return Err(OUTSIDE);
        }
        let bytes = end.next_power_of_two().max(MIN_GROWN_BYTES).min(self.limit_bytes);
        // SAFETY: the new length is within the part, and the file is sealed against shrinking.
        unsafe { os::resize_mapping(&mut self.mapping, bytes) }.map_err(|error| {
            let text = format!("cannot map {bytes} bytes of shared memory ({error}); see the limit in `ulimit -v`");
            io::Error::new(error.kind(), text).into()
        })
    }
}

/// The error for a payload that a peer says is where none can be.
pub const OUTSIDE: LinkErrorKind = LinkErrorKind::Corrupt("a frame lies outside the shared memory");

/// The part of an outbox that is set aside for staging a device's data. What is sent from there can be lent rather
/// than copied. The memory stays mapped, at the same address, for as long as this handle lives.
#[derive(Clone, Debug)]
pub struct Windows(Arc<MmapRaw>);

impl Windows {
    /// The memory, which is aligned to a page.
    pub fn run(&self) -> Run {
        Run { data: self.0.as_mut_ptr(), bytes: self.0.len() }
    }
}

/// Windows that are mapped, all at once, when they are first used.
pub struct LazyWindows {
    unused: Option<GrowingMap>,
    mapped: Option<Windows>,
}

impl LazyWindows {
    /// `part` lies within `file` and begins at a page. If it is empty, there are no windows.
    pub fn new(file: &OwnedFd, part: Range<usize>) -> io::Result<Self> {
        Ok(Self { unused: (!part.is_empty()).then(|| GrowingMap::new(file, part)).transpose()?, mapped: None })
    }

    /// The windows, if there are any.
    pub fn map(&mut self) -> Result<Option<&Windows>, LinkErrorKind> {
        if let Some(unused) = &mut self.unused {
            unused.reach(0, unused.limit_bytes)?;
            self.mapped = self.unused.take().map(|whole| Windows(Arc::new(whole.mapping)));
        }
        Ok(self.mapped.as_ref())
    }

    /// The windows, if they have been used.
    pub fn if_mapped(&self) -> Option<&Windows> {
        self.mapped.as_ref()
    }
}
