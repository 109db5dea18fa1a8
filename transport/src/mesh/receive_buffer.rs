//! Memory of a link's own for an incoming payload.

use std::io;

use memmap2::MmapMut;

/// The largest buffer that comes from the allocator. Larger ones are mappings of their own, because an allocator tends
/// to keep what is freed, and an idle group is to give its memory back to the system.
const MAX_HEAP_BYTES: usize = 16 << 10;

/// Grows to the largest payload that it has been asked to hold.
pub(super) enum ReceiveBuffer {
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

impl ReceiveBuffer {
    pub const EMPTY: Self = Self::Heap(Vec::new());

    /// At least `bytes` of writable memory. It is the same memory as last time, unless that was too small.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> io::Result<*mut u8> {
        match self {
            Self::Heap(memory) if bytes <= memory.len() => Ok(memory.as_mut_ptr()),
            Self::Mapped(memory) if bytes <= memory.len() => Ok(memory.as_mut_ptr()),
            _ => self.grow(bytes),
        }
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> io::Result<*mut u8> {
        *self = Self::EMPTY;
        *self = if bytes <= MAX_HEAP_BYTES {
            Self::Heap(vec![0; bytes])
        } else {
            let explain = |error: io::Error| {
                io::Error::new(error.kind(), format!("cannot allocate {bytes} bytes to receive into: {error}"))
            };
            Self::Mapped(MmapMut::map_anon(bytes.next_power_of_two()).map_err(explain)?)
        };
        self.reserve(bytes)
    }
}
