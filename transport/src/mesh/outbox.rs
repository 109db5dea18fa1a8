//! The shared memory that one rank writes and the other ranks of its host read.
//!
//! ```text
//! | asleep, recalled, secret | a cursor per reader | a mailbox per reader | arena | windows |
//! ```
//!
//! A frame is announced by a slot in its reader's mailbox. A small payload sits in the slot, so that it arrives in the
//! cache line that the reader is polling; a large one sits in the arena, once for all its readers, or in the windows,
//! where device copies put it. The file is sparse: only the pages that get used cost memory.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs;

use crate::frame::{MAX_FRAME_BYTES, Run};
use crate::os;

/// Processors fetch cache lines in pairs, so words with different writers are kept this far apart.
pub(super) const LINE_BYTES: usize = 128;
pub(super) const SLOTS: u32 = 32;
pub(super) const INLINE_BYTES: usize = 96;
pub(super) const ARENA_BYTES: usize = 8 * MAX_FRAME_BYTES;
/// A multiple of every page size in use.
const PAGE_BYTES: usize = 64 << 10;

/// One entry of a mailbox. The writer fills it and then sets `turn`.
#[repr(C, align(128))]
pub(super) struct Slot {
    /// How many frames have been sent to this reader, this one included.
    pub turn: AtomicU32,
    pub bytes: u32,
    pub number: u64,
    pub signature: [u64; 2],
    /// The payload if it fits. Else its offset in the outbox and zero, or zero and its address in the sender.
    pub body: [u64; INLINE_BYTES / 8],
}

/// The first line of an outbox.
#[repr(C)]
pub(super) struct Front {
    /// Non-zero while the owner sleeps. Whoever clears it must ring the owner's bell.
    pub asleep: AtomicU32,
    /// Non-zero once the owner has taken back the memory that it lent, since its call failed.
    pub recalled: AtomicU32,
    /// A random word, and its address in the owner. Reading the one at the other shows that a process is the owner.
    pub secret: AtomicU64,
    pub secret_address: AtomicU64,
}

/// Where things are in an outbox. It is the same for all ranks of a host in one lane.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    readers: usize,
    window_bytes: usize,
}

impl Layout {
    pub fn new(readers: usize, window_bytes: usize) -> Self {
        Self { readers, window_bytes: window_bytes.next_multiple_of(PAGE_BYTES) }
    }

    fn mailboxes(self) -> usize {
        (LINE_BYTES * (1 + self.readers)).next_multiple_of(PAGE_BYTES)
    }

    pub fn arena(self) -> usize {
        (self.mailboxes() + self.readers * SLOTS as usize * size_of::<Slot>()).next_multiple_of(PAGE_BYTES)
    }

    fn windows(self) -> Range<usize> {
        let start = self.arena() + ARENA_BYTES;
        start..start + self.window_bytes
    }
}

/// A mapping of an outbox. Another process can write any of it at any time, so it is reached only through atomics and
/// raw pointers, and every offset read from it is checked.
#[derive(Debug)]
pub(super) struct Outbox {
    map: MmapRaw,
    layout: Layout,
}

impl Outbox {
    /// Makes an outbox, with the descriptor that lets readers map it.
    pub fn create(layout: Layout) -> io::Result<(Self, OwnedFd)> {
        let file = os::create_sealed_memory(layout.windows().end as u64)?;
        let outbox = Self::open(&file, layout)?;
        let front = outbox.front();
        front.secret.store(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?, Relaxed);
        front.secret_address.store(front.secret.as_ptr().addr() as u64, Relaxed);
        Ok((outbox, file))
    }

    /// Maps an outbox. One that could shrink is refused, since touching a lost page raises SIGBUS.
    pub fn open(file: &OwnedFd, layout: Layout) -> io::Result<Self> {
        let bytes = layout.windows().end;
        if !os::is_sealed(file)? || fs::fstat(file)?.st_size != bytes as i64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is unsealed or of another size"));
        }
        let map = MmapOptions::new().len(bytes).map_raw(file.as_raw_fd())?;
        os::keep_from_children(&map)?;
        Ok(Self { map, layout })
    }

    #[inline]
    pub fn front(&self) -> &Front {
        // SAFETY: the first line is mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// How many frames `reader` has released.
    #[inline]
    pub fn cursor(&self, reader: usize) -> &AtomicU32 {
        assert!(reader < self.layout.readers);
        // SAFETY: the layout has a line for each reader here.
        unsafe { &*self.map.as_ptr().add(LINE_BYTES * (1 + reader)).cast() }
    }

    /// The first of `reader`'s [`SLOTS`] slots.
    pub fn mailbox(&self, reader: usize) -> *mut Slot {
        assert!(reader < self.layout.readers);
        self.at(self.layout.mailboxes()).cast::<Slot>().wrapping_add(reader * SLOTS as usize)
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// The payload that a slot points to, if it lies within the mapping.
    #[inline]
    pub fn payload(&self, offset: u64, bytes: usize) -> Option<*const u8> {
        let end = offset.checked_add(bytes as u64)?;
        (end <= self.map.len() as u64).then(|| self.at(offset as usize).cast_const())
    }

    /// The offset of `run`, if it lies in the windows.
    pub fn offset_in_windows(&self, run: Run) -> Option<usize> {
        let offset = run.data.addr().checked_sub(self.map.as_ptr().addr())?;
        let windows = self.layout.windows();
        (windows.contains(&offset) && run.bytes <= windows.end - offset).then_some(offset)
    }
}

/// The part of an outbox that is set aside for staging. What is sent from there can be lent rather than copied.
/// The memory stays mapped as long as this handle lives.
#[derive(Clone, Debug)]
pub struct Windows(pub(super) Arc<Outbox>);

impl Windows {
    /// The memory, which is aligned to a page.
    pub fn run(&self) -> Run {
        let range = self.0.layout.windows();
        Run { data: self.0.at(range.start), bytes: range.len() }
    }
}

/// Whether the system lets this process make shared memory.
pub fn can_share_memory() -> bool {
    Outbox::create(Layout::new(1, 0)).is_ok()
}
