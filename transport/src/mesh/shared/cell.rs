//! How a frame is written in a cell of a queue.

use super::queue::Cell;
use crate::frame::{Header, MAX_FRAME_BYTES, Run, Stamp};
use crate::heap::{self, HEAP_BYTES};

/// The largest payload that travels in its cell.
pub const INLINE_BYTES: usize = 96;

/// What follows a cell's sequence number. It is packed so that `bytes` shares a word with that number, which leaves
/// the other fields aligned. The peer can write it at any time, so it is only ever reached through raw pointers.
#[repr(C, packed(4))]
pub struct Frame {
    bytes: u32,
    number: u64,
    signature: [u64; 2],
    /// The payload if it fits, and otherwise its [`Place`].
    body: [u64; INLINE_BYTES / 8],
}

const _: () = assert!(size_of::<Cell<Frame>>() == 128 && std::mem::offset_of!(Cell<Frame>, contents) == 4);

/// Where a payload is that does not fit in its cell.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// At this offset in the sender's arena.
    Arena(usize),
    /// At this offset in the sender's windows.
    Windows(usize),
    /// At this address in the sender's own memory.
    Private(usize),
    /// In these parts of the sender's heap.
    Heap(Extents),
}

/// As many parts of a heap as a cell can list. Each is one word: its offset, and below that its length less one.
#[derive(Clone, Copy, Debug)]
pub struct Extents {
    count: usize,
    words: [u64; MOST_EXTENTS],
}

/// A place's kind and one number come first in a cell's body.
const MOST_EXTENTS: usize = INLINE_BYTES / 8 - 2;
const LENGTH_BITS: u32 = MAX_FRAME_BYTES.ilog2();

const _: () = assert!(MAX_FRAME_BYTES.is_power_of_two() && HEAP_BYTES.ilog2() + LENGTH_BITS <= u64::BITS);

impl Frame {
    /// Writes a frame whose payload is at `place` or, without one, is `runs`.
    ///
    /// # Safety
    /// `frame` is the contents of a cell. Without a place, `runs` are readable and fit in it.
    #[inline(always)]
    pub unsafe fn write(frame: *mut Self, header: Header, place: Option<Place>, runs: &[Run]) {
        // SAFETY: the caller's promise.
        unsafe {
            let body = (&raw mut (*frame).body).cast::<u8>();
            match place {
                Some(place) => place.write(body.cast()),
                None => Run::placed(runs)
                    .for_each(|(offset, run)| run.data.copy_to_nonoverlapping(body.add(offset), run.bytes)),
            }
            (*frame).bytes = header.bytes as u32;
            (*frame).number = header.stamp.number;
            (*frame).signature = header.stamp.signature;
        }
    }

    /// Reads each field once, so that what the caller checks is what it uses even if the peer writes meanwhile.
    ///
    /// # Safety
    /// `frame` is the contents of a cell.
    #[inline(always)]
    pub unsafe fn header(frame: *const Self) -> Header {
        // SAFETY: the caller's promise, and any bits are valid in these fields.
        unsafe {
            let signature = (&raw const (*frame).signature).cast::<u64>();
            let stamp = Stamp {
                number: (&raw const (*frame).number).read_volatile(),
                signature: [signature.read_volatile(), signature.add(1).read_volatile()],
            };
            Header { stamp, bytes: (&raw const (*frame).bytes).read_volatile() as usize }
        }
    }

    /// The payload of a frame of at most [`INLINE_BYTES`].
    #[inline(always)]
    pub fn inline_payload(frame: *const Self) -> *const u8 {
        frame.cast::<u8>().wrapping_add(std::mem::offset_of!(Self, body))
    }

    /// Where the payload of a longer frame is, unless the cell names no such place. Offsets are not checked.
    ///
    /// # Safety
    /// `frame` is the contents of a cell.
    #[inline]
    pub unsafe fn place(frame: *const Self) -> Option<Place> {
        let body = Self::inline_payload(frame).cast::<u64>();
        // SAFETY: the caller's promise, and any bits are valid in the body.
        let (kind, at) = unsafe { (body.read_volatile(), body.add(1).read_volatile()) };
        let at = usize::try_from(at).ok()?;
        match kind {
            0 => Some(Place::Arena(at)),
            1 => Some(Place::Windows(at)),
            2 => Some(Place::Private(at)),
            3 if at <= MOST_EXTENTS => {
                // SAFETY: as above.
                let words = unsafe { body.add(2).cast::<[u64; MOST_EXTENTS]>().read_volatile() };
                Some(Place::Heap(Extents { count: at, words }))
            }
            _ => None,
        }
    }
}

impl Place {
    /// # Safety
    /// `body` is that of a cell.
    #[inline]
    unsafe fn write(&self, body: *mut u64) {
        let (kind, at) = match self {
            Self::Arena(offset) => (0, offset),
            Self::Windows(offset) => (1, offset),
            Self::Private(address) => (2, address),
            Self::Heap(Extents { count, words }) => {
                // SAFETY: the caller's promise.
                unsafe { body.add(2).cast::<[u64; MOST_EXTENTS]>().write(*words) };
                (3, count)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { body.cast::<[u64; 2]>().write([kind, *at as u64]) };
    }
}

impl Extents {
    /// The parts of this process's heap that the `runs` of one frame are, if they all lie there and are few enough.
    pub fn of(runs: &[Run]) -> Option<Self> {
        let mut words = [0; MOST_EXTENTS];
        for (word, &run) in words.get_mut(..runs.len())?.iter_mut().zip(runs) {
            *word = (heap::offset_of(run)? as u64) << LENGTH_BITS | run.bytes.checked_sub(1)? as u64;
        }
        Some(Self { count: runs.len(), words })
    }

    /// The offset and the length of each.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> {
        let extent = |&word: &u64| ((word >> LENGTH_BITS) as usize, word as usize % MAX_FRAME_BYTES + 1);
        self.words[..self.count].iter().map(extent)
    }
}
