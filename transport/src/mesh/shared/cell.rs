//! How a frame is written in a cell of a queue.

use super::queue::Cell;
use crate::frame::{Header, Run, Stamp};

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
}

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
                Some(place) => body.cast::<[u64; 2]>().write(place.encode()),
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

    /// Where the payload of a longer frame is, unless the cell names no such place. The offset is not checked.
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
            _ => None,
        }
    }
}

impl Place {
    fn encode(self) -> [u64; 2] {
        match self {
            Self::Arena(offset) => [0, offset as u64],
            Self::Windows(offset) => [1, offset as u64],
            Self::Private(address) => [2, address as u64],
        }
    }
}
