//! Runs a user's function as a kernel.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use bytemuck::Pod;

use super::term::{TILE_BYTES, Term};
use crate::DType;

/// A user's function with its element type erased.
pub(super) struct Custom {
    pub is_ordered: bool,
    pub type_name: &'static str,
    dtype: Option<DType>,
    element_bytes: usize,
    alignment: usize,
    function: Box<Function>,
}

/// Folds a number of right elements into the left ones. Both lists must be aligned, initialised and used by nothing
/// else; a closure cannot be marked `unsafe`.
type Function = dyn Fn(*mut u8, *const u8, usize) + Send + Sync;

#[repr(align(64))]
struct Tiles([MaybeUninit<u8>; 2 * TILE_BYTES]);

impl Custom {
    pub fn new<T: Pod>(function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static, is_ordered: bool) -> Self {
        // SAFETY: only `Custom::fold` calls this closure, and keeps to the contract of `Function`. Any bytes are a `T`.
        let erased = move |left: *mut u8, right: *const u8, count| unsafe {
            function(slice::from_raw_parts_mut(left.cast(), count), slice::from_raw_parts(right.cast(), count));
        };
        Self {
            type_name: std::any::type_name::<T>(),
            dtype: DType::of::<T>(),
            alignment: align_of::<T>(),
            ..Self::untyped(size_of::<T>(), is_ordered, erased)
        }
    }

    pub fn untyped(
        element_bytes: usize,
        is_ordered: bool,
        function: impl Fn(*mut u8, *const u8, usize) + Send + Sync + 'static,
    ) -> Self {
        let (type_name, alignment) = ("untyped elements", align_of::<Tiles>());
        Self { is_ordered, type_name, dtype: None, element_bytes, alignment, function: Box::new(function) }
    }

    /// Whether the function fits such elements. Types that are no numbers are told apart only by size, which is sound
    /// because any bytes make a valid `Pod`.
    #[inline]
    pub fn takes(&self, dtype: Option<DType>, element_bytes: usize) -> bool {
        self.dtype == dtype && self.element_bytes == element_bytes
    }

    /// Folds through two private tiles, because a slice must be aligned and must not change under its holder.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::fold`](super::Kernel::fold), with elements that the function [takes](Self::takes).
    #[inline(never)]
    pub unsafe fn fold(&self, destination: *mut u8, terms: &[Term], count: usize) {
        let Self { element_bytes, alignment, .. } = *self;
        let Some(fitting) = TILE_BYTES.checked_div(element_bytes) else { return };
        let tile_count = fitting.max(1);
        let tile_bytes = tile_count * element_bytes;

        let mut stack = Tiles([MaybeUninit::uninit(); 2 * TILE_BYTES]);
        let mut heap: Vec<u8>;
        let left: *mut u8 = if fitting > 0 && alignment <= align_of::<Tiles>() {
            stack.0.as_mut_ptr().cast()
        } else {
            heap = Vec::with_capacity(2 * tile_bytes + alignment);
            heap.as_mut_ptr().map_addr(|address| address.next_multiple_of(alignment))
        };

        for start in (0..count).step_by(tile_count) {
            let length = tile_count.min(count - start);
            let (offset, bytes) = (start * element_bytes, length * element_bytes);
            // SAFETY: the tiles are aligned, disjoint and hold `tile_count` elements each, and each is filled before
            // the function sees it. The caller vouches for the terms and the destination, and this part of every term
            // has been read by the time the destination is written.
            unsafe {
                let right = left.add(tile_bytes);
                ptr::copy_nonoverlapping(terms[0].data.add(offset), left, bytes);
                for term in &terms[1..] {
                    ptr::copy_nonoverlapping(term.data.add(offset), right, bytes);
                    (self.function)(left, right, length);
                }
                ptr::copy_nonoverlapping(left, destination.add(offset), bytes);
            }
        }
    }
}
