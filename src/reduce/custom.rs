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
    fold: Box<ErasedFold>,
}

/// Has the contract of [`Custom::fold`]; a closure cannot be marked `unsafe`.
type ErasedFold = dyn Fn(*mut u8, &[Term], usize) + Send + Sync;

impl Custom {
    pub fn new<T: Pod>(function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static, is_ordered: bool) -> Self {
        Self {
            is_ordered,
            type_name: std::any::type_name::<T>(),
            dtype: DType::of::<T>(),
            element_bytes: size_of::<T>(),
            // SAFETY: only `Custom::fold` calls this closure, and its caller vouches for the memory.
            fold: Box::new(move |destination, terms, count| unsafe { fold(&function, destination, terms, count) }),
        }
    }

    /// Whether the function fits such elements. Types that are no numbers are told apart only by size, which is sound
    /// because any bytes make a valid `Pod`.
    #[inline]
    pub fn takes(&self, dtype: Option<DType>, element_bytes: usize) -> bool {
        self.dtype == dtype && self.element_bytes == element_bytes
    }

    /// # Safety
    ///
    /// As for [`Kernel::fold`](super::Kernel::fold), with elements that the function [takes](Self::takes).
    #[inline]
    pub unsafe fn fold(&self, destination: *mut u8, terms: &[Term], count: usize) {
        (self.fold)(destination, terms, count);
    }
}

#[repr(align(64))]
struct Tiles([MaybeUninit<u8>; 2 * TILE_BYTES]);

/// Folds through two private tiles, because a slice must be aligned and must not change under its holder.
unsafe fn fold<T: Pod>(function: &impl Fn(&mut [T], &[T]), destination: *mut u8, terms: &[Term], count: usize) {
    let element_bytes = size_of::<T>();
    let Some(fitting) = TILE_BYTES.checked_div(element_bytes) else { return };
    let tile_count = fitting.max(1);

    let mut stack = Tiles([MaybeUninit::uninit(); 2 * TILE_BYTES]);
    let mut heap: Vec<T>;
    let left: *mut T = if fitting > 0 && align_of::<T>() <= align_of::<Tiles>() {
        stack.0.as_mut_ptr().cast()
    } else {
        heap = Vec::with_capacity(2 * tile_count);
        heap.as_mut_ptr()
    };

    for start in (0..count).step_by(tile_count) {
        let length = tile_count.min(count - start);
        let (offset, bytes) = (start * element_bytes, length * element_bytes);
        // SAFETY: the tiles are aligned, disjoint and hold `tile_count` elements each; each is filled before a slice
        // of it is made, and any bytes are a `T`. The caller vouches for the terms and the destination, and this part
        // of every term has been read by the time the destination is written.
        unsafe {
            let right = left.add(tile_count);
            ptr::copy_nonoverlapping(terms[0].data.add(offset), left.cast(), bytes);
            for term in &terms[1..] {
                ptr::copy_nonoverlapping(term.data.add(offset), right.cast(), bytes);
                function(slice::from_raw_parts_mut(left, length), slice::from_raw_parts(right, length));
            }
            ptr::copy_nonoverlapping(left.cast(), destination.add(offset), bytes);
        }
    }
}
