//! Copies and reads that tell the processor what to do with its caches.

#[cfg(target_arch = "x86_64")]
const LINE_BYTES: usize = 64;
/// See [`slow_distance`].
pub(crate) const SLOW_DISTANCES: std::ops::Range<usize> = 1..32;
/// Shorter copies are always left to the C library.
#[cfg(target_arch = "x86_64")]
const LONG_BYTES: usize = 2048;

/// How far ahead of a copy its lines are asked for.
#[cfg(target_arch = "x86_64")]
const PREFETCH_BYTES: usize = 512;

/// Whether this is an AMD processor with AVX, whose copies need care.
///
/// The C library and the kernel make long copies with `rep movsb`. There that runs at as little as a third of the speed
/// when source and destination are aligned differently, as a user's buffer and shared memory usually are.
#[inline]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static IS_AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            // SAFETY: all x86-64 processors have the instruction.
            #[allow(unused_unsafe, reason = "older compilers need it")]
            let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
            vendor.ebx.to_le_bytes() == *b"Auth" && is_x86_feature_detected!("avx")
        });
        *IS_AMD
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a copy leaves its result in the processor's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CachePolicy {
    /// It does, for whoever reads it next.
    Keep,
    /// It writes straight to memory. The lines that it overwrites are not fetched first, which saves a third of the
    /// traffic when the destination is too large to stay in cache anyway.
    Bypass,
}

/// Copies `bytes` from `source` to `destination`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize, cache_policy: CachePolicy) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= LONG_BYTES {
        if cache_policy == CachePolicy::Bypass {
            // SAFETY: the caller's promise.
            return unsafe { stream(source, destination, bytes) };
        } else if is_amd() {
            // SAFETY: the caller's promise, and AVX was detected.
            return unsafe { by_vectors(source, destination, bytes) };
        }
    }
    let _ = cache_policy;
    // SAFETY: the caller's promise.
    unsafe { destination.copy_from_nonoverlapping(source, bytes) };
}

/// As [`copy`], for at least a line, with non-temporal stores.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(source: *const u8, destination: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
    // SAFETY: the caller's promise. The fence orders the stores before whatever publishes the result, and all x86-64
    // processors have SSE2.
    unsafe {
        by_lines::<__m128i>(source, destination, bytes, |_| {}, |place, vector| _mm_stream_si128(place, vector));
        _mm_sfence();
    }
}

/// As [`copy`], for at least a line. The stores are volatile so that the loop is not turned back into a library call.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn by_vectors(source: *const u8, destination: *mut u8, bytes: usize) {
    use std::arch::x86_64::__m256i;
    // Lines beyond the end are left alone, since another core may be using them.
    let prefetch_ahead = |offset: usize| {
        let ahead = offset + PREFETCH_BYTES;
        if ahead < bytes {
            prefetch(source.wrapping_add(ahead), 1);
            prefetch_for_writing(destination.wrapping_add(ahead));
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        by_lines::<__m256i>(source, destination, bytes, prefetch_ahead, |place, vector| place.write_volatile(vector))
    };
}

/// As [`copy`], for at least a line. It tells `begin_line` the offset of each of the destination's whole lines, and
/// passes the line's vectors to `store`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn by_lines<Vector>(
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
    begin_line: impl Fn(usize),
    store: impl Fn(*mut Vector, Vector),
) {
    let start = destination.addr().wrapping_neg() % LINE_BYTES;
    let end = bytes - (bytes - start) % LINE_BYTES;
    // SAFETY: every offset is within `bytes`.
    unsafe {
        destination.copy_from_nonoverlapping(source, start);
        for line in (start..end).step_by(LINE_BYTES) {
            begin_line(line);
            let (from, to) = (source.add(line).cast::<Vector>(), destination.add(line).cast::<Vector>());
            for index in 0..LINE_BYTES / size_of::<Vector>() {
                store(to.add(index), from.add(index).read_unaligned());
            }
        }
        destination.add(end).copy_from_nonoverlapping(source.add(end), bytes - end);
    }
}

/// How far `destination` lies beyond `source` within a page, if that makes the kernel's copy slow. On AMD processors,
/// 1 to 31 bytes slow it to a sixth, and two buffers that were allocated one after the other are often 16 apart.
pub(crate) fn slow_distance(source: usize, destination: *const u8) -> Option<usize> {
    let distance = destination.addr().wrapping_sub(source) % 4096;
    (is_amd() && SLOW_DISTANCES.contains(&distance)).then_some(distance)
}

/// Starts fetching the first of `bytes` at `data`. A short payload ends before the processor's own prefetcher has
/// caught on, and would otherwise come from another core's cache one miss at a time.
#[inline]
pub(crate) fn prefetch(data: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes.div_ceil(LINE_BYTES).min(32)).map(|line| line * LINE_BYTES) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch accesses nothing, and all x86-64 processors have SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(data.wrapping_add(offset).cast()) };
    }
    let _ = (data, bytes);
}

/// Moves the `bytes` at `data` from this core's own caches to the one that all share, if the processor can.
#[inline]
pub fn demote(data: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(LINE_BYTES).map(|offset| data.wrapping_add(offset)) {
        // SAFETY: it is a hint that accesses nothing, and x86-64 processors that lack it ignore it.
        unsafe { std::arch::asm!("cldemote [{}]", in(reg) line, options(readonly, nostack, preserves_flags)) };
    }
    let _ = (data, bytes);
}

/// Starts taking the line at `data` from other cores, so that a store to it will not have to wait.
#[inline(always)]
pub(crate) fn prefetch_for_writing(data: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, and x86-64 processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) data, options(readonly, nostack, preserves_flags));
    }
    let _ = data;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_is_exact_at_every_alignment() {
        let source: Vec<u8> = (0..5000u32).map(|at| (at % 251) as u8 + 1).collect();
        for (start, bytes) in (0..64).flat_map(|start| (4090..4170).map(move |bytes| (start, bytes))) {
            let cache_policy = if bytes % 2 == 0 { CachePolicy::Bypass } else { CachePolicy::Keep };
            let mut destination = vec![0; 5000];
            // SAFETY: both ranges lie within their vectors.
            unsafe { copy(source[3..].as_ptr(), destination[start..].as_mut_ptr(), bytes, cache_policy) };
            let mut expected = vec![0; 5000];
            expected[start..start + bytes].copy_from_slice(&source[3..3 + bytes]);
            assert!(destination == expected, "{bytes} bytes at {start}");
        }
    }
}
