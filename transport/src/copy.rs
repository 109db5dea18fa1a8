//! Copies and reads that tell the processor what to do with its caches.

const LINE_BYTES: usize = 64;

/// Where a copy leaves its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// In the cache, for whoever reads it next.
    Cache,
    /// In memory. The lines that it overwrites are not fetched first, which saves a third of the traffic when the
    /// destination is too large to stay in cache anyway.
    Memory,
}

/// Copies `bytes` from `source` to `destination`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize, landing: Landing) {
    #[cfg(target_arch = "x86_64")]
    if landing == Landing::Memory && bytes >= 64 * LINE_BYTES {
        // SAFETY: the caller's promise.
        return unsafe { stream(source, destination, bytes) };
    }
    let _ = landing;
    // SAFETY: the caller's promise.
    unsafe { destination.copy_from_nonoverlapping(source, bytes) };
}

/// As [`copy`], for at least a line, with non-temporal stores.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(source: *const u8, destination: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let start = destination.addr().wrapping_neg() % LINE_BYTES;
    let end = bytes - (bytes - start) % LINE_BYTES;
    // SAFETY: every offset is within `bytes`, the streamed lines are aligned, and the fence orders them before
    // whatever publishes the result. All x86-64 processors have SSE2.
    unsafe {
        destination.copy_from_nonoverlapping(source, start);
        for offset in (start..end).step_by(LINE_BYTES) {
            let line = source.add(offset).cast::<[__m128i; 4]>().read_unaligned();
            for (index, quarter) in line.into_iter().enumerate() {
                _mm_stream_si128(destination.add(offset).cast::<__m128i>().add(index), quarter);
            }
        }
        destination.add(end).copy_from_nonoverlapping(source.add(end), bytes - end);
        _mm_sfence();
    }
}

/// Starts fetching the first of `bytes` at `data`. A short payload ends before the processor's own prefetcher has
/// caught on, and would otherwise come from another core's cache one miss at a time.
#[inline]
pub(crate) fn prefetch(data: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..(bytes / LINE_BYTES).min(32)).map(|line| line * LINE_BYTES) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch accesses nothing, and all x86-64 processors have SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(data.wrapping_add(offset).cast()) };
    }
    let _ = (data, bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_to_memory_is_exact_at_every_alignment() {
        let source: Vec<u8> = (0..5000u32).map(|at| (at % 251) as u8 + 1).collect();
        for (start, bytes) in (0..LINE_BYTES).flat_map(|start| (4090..4170).map(move |bytes| (start, bytes))) {
            let mut destination = vec![0; 5000];
            // SAFETY: both ranges lie within their vectors.
            unsafe { copy(source[3..].as_ptr(), destination[start..].as_mut_ptr(), bytes, Landing::Memory) };
            let mut expected = vec![0; 5000];
            expected[start..start + bytes].copy_from_slice(&source[3..3 + bytes]);
            assert!(destination == expected, "{bytes} bytes at {start}");
        }
    }
}
