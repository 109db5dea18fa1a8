//! The shared memory that one rank writes its frames into, and the other ranks of its host read.
//!
//! ```text
//! |             control                         |         payloads               |         |
//! | flags | a line per reader | a queue per reader | arena | a spare place per reader | windows |
//! ```
//!
//! A payload that is too large for its cell is in the arena, once for all its readers, or in the windows, where a
//! device's copies put it. A reader's spare place takes the copy that it may [ask for](CopyRequest). The file is
//! sparse, and only the control part is always mapped, so what is not used costs neither memory nor address space.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use super::cell::Frame;
use super::mapping::{GrowingMap, LazyWindows, OUTSIDE, Windows, check_size, map};
use super::queue::{Cell, Queue};
use super::signals::{CopyRequest, SleepFlag};
use crate::frame::{MAX_FRAME_BYTES, Run};
use crate::mesh::error::LinkErrorKind;
use crate::os;

/// Processors fetch cache lines in pairs, so words with different writers are kept this far apart.
pub const LINE_BYTES: usize = 128;
/// The length of each reader's queue.
pub const CELLS: u32 = 32;
pub const ARENA_BYTES: usize = 8 * MAX_FRAME_BYTES;
const QUEUE_BYTES: usize = CELLS as usize * size_of::<Cell<Frame>>();
/// A multiple of every page size in use.
const PAGE_BYTES: usize = 64 << 10;

/// The first line of an outbox, which all readers look at and which is seldom written.
#[repr(C)]
pub struct Flags {
    /// Whoever takes it must wake the owner through their socket.
    pub asleep: SleepFlag,
    /// Non-zero once the owner has taken back the memory that it lent, because its call failed.
    pub recalled: AtomicU32,
    /// Non-zero once any reader has made a [`CopyRequest`]. Until then the owner need not look at those.
    pub copies_wanted: AtomicU32,
    /// A random word, and its address in the owner. Reading the one at the other shows that a process is the owner.
    pub secret: AtomicU64,
    pub secret_address: AtomicU64,
}

/// The line through which one reader answers the owner.
#[repr(C)]
struct ReaderLine {
    cursor: AtomicU32,
    copy_request: CopyRequest,
}

/// Where things are in an outbox. It is the same for all ranks of a host in one lane.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    readers: usize,
    window_bytes: usize,
}

impl Layout {
    pub fn new(readers: usize, window_bytes: usize) -> Self {
        Self { readers, window_bytes: window_bytes.next_multiple_of(PAGE_BYTES) }
    }

    /// The arena, followed by the spare places.
    pub fn payloads(self) -> Range<usize> {
        let start = (self.queues() + self.readers * QUEUE_BYTES).next_multiple_of(PAGE_BYTES);
        start..start + Self::spare_place(self.readers)
    }

    /// The offset of a reader's spare place within the payloads.
    pub fn spare_place(reader: usize) -> usize {
        ARENA_BYTES + reader * MAX_FRAME_BYTES
    }

    fn queues(self) -> usize {
        (LINE_BYTES * (1 + self.readers)).next_multiple_of(QUEUE_BYTES)
    }

    fn windows(self) -> Range<usize> {
        let start = self.payloads().end;
        start..start + self.window_bytes
    }
}

/// One process's mappings of an outbox. Another process can write any of it at any time, so it is reached only through
/// atomics and raw pointers, and every offset read from it is checked.
pub struct Outbox {
    pub control: Arc<Control>,
    pub payloads: GrowingMap,
    windows: LazyWindows,
}

impl Outbox {
    /// Makes an outbox, with the descriptor that lets readers map it.
    pub fn create(layout: Layout) -> io::Result<(Self, OwnedFd)> {
        let file = os::create_sealed_memory(layout.windows().end as u64)?;
        let outbox = Self::open(&file, layout)?;
        let flags = outbox.control.flags();
        flags.secret.store(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?, Relaxed);
        flags.secret_address.store(flags.secret.as_ptr().addr() as u64, Relaxed);
        Ok((outbox, file))
    }

    /// Maps an outbox.
    pub fn open(file: &OwnedFd, layout: Layout) -> io::Result<Self> {
        check_size(file, layout.windows().end)?;
        Ok(Self {
            control: Arc::new(Control { mapping: map(file, 0, layout.payloads().start)?, layout }),
            payloads: GrowingMap::new(file, layout.payloads())?,
            windows: LazyWindows::new(file, layout.windows())?,
        })
    }

    /// The windows, if there are any. The first call maps them.
    pub fn windows(&mut self) -> Result<Option<&Windows>, LinkErrorKind> {
        self.windows.map()
    }

    /// The address of the `bytes` at `offset` in the windows.
    pub fn reach_in_windows(&mut self, offset: usize, bytes: usize) -> Result<*mut u8, LinkErrorKind> {
        let windows = self.windows()?.map(Windows::run).filter(|all| offset.saturating_add(bytes) <= all.bytes);
        Ok(windows.ok_or(OUTSIDE)?.data.wrapping_add(offset))
    }

    /// The offset of `run` in the windows, if it lies there.
    pub fn offset_in_windows(&self, run: Run) -> Option<usize> {
        let windows = self.windows.if_mapped()?.run();
        let offset = run.data.addr().checked_sub(windows.data.addr())?;
        (offset.saturating_add(run.bytes) <= windows.bytes).then_some(offset)
    }
}

/// The part of an outbox that is always mapped, and never moves.
pub struct Control {
    mapping: MmapRaw,
    layout: Layout,
}

impl Control {
    #[inline(always)]
    pub fn flags(&self) -> &Flags {
        // SAFETY: the first line is mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    pub fn copy_request(&self, reader: usize) -> &CopyRequest {
        &self.line(reader).copy_request
    }

    /// The queue of frames for `reader`.
    ///
    /// # Safety
    /// It is used only while this value lives.
    pub unsafe fn queue(&self, reader: usize) -> Queue<Frame, CELLS> {
        // SAFETY: `line` has checked that the layout has this reader, and the caller keeps the mapping.
        unsafe { Queue::new(self.first_cell(reader).cast(), &self.line(reader).cursor) }
    }

    /// The flags, and the line and the queue of `reader`.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn words(&self, reader: usize) -> [Run; 3] {
        [
            Run { data: self.mapping.as_mut_ptr(), bytes: size_of::<Flags>() },
            Run { data: std::ptr::from_ref(self.line(reader)).cast_mut().cast(), bytes: size_of::<ReaderLine>() },
            Run { data: self.first_cell(reader), bytes: QUEUE_BYTES },
        ]
    }

    fn line(&self, reader: usize) -> &ReaderLine {
        assert!(reader < self.layout.readers);
        // SAFETY: the layout has an aligned line for each reader here, and any bits are valid atomics.
        unsafe { &*self.mapping.as_ptr().add(LINE_BYTES * (1 + reader)).cast() }
    }

    fn first_cell(&self, reader: usize) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.layout.queues() + reader * QUEUE_BYTES)
    }
}

/// Whether the system lets this process make shared memory, and grow its mapping.
pub fn can_share_memory() -> bool {
    Outbox::create(Layout::new(1, 0)).is_ok_and(|(mut outbox, _)| outbox.payloads.reach(0, PAGE_BYTES).is_ok())
}
