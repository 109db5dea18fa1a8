//! Buffers that the other ranks of a host read where they lie.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use allhands_transport::Allocation;
use bytemuck::Pod;

use crate::buffer::{Readable, View, Writable};
use crate::{Error, Result};

/// A slice in memory that the other ranks of this host can read, so that collectives need not copy it for them.
///
/// It belongs to no group. Any call takes it or any part of it, whatever buffers the other ranks pass, and gives the
/// same bits as with a `Vec`. Other ranks never write it, and none succeeds with what it read after this rank's call
/// had ended. Its pages are first touched on use, so keep a buffer rather than make one for each call.
///
/// A forked child can read the buffer, even once its parent has dropped it, and what the child writes stays its own.
/// On other pages it sees its parent's later writes.
///
/// ```
/// use allhands::{Op, SharedBuffer};
///
/// allhands::testing::run(2, |world| {
///     let mut gradients = SharedBuffer::<f32>::zeroed(1 << 20).unwrap();
///     gradients.fill(world.rank() as f32);
///     world.all_reduce(&mut gradients, Op::Avg).unwrap();
///     assert_eq!(gradients[7], 0.5);
/// });
/// ```
pub struct SharedBuffer<T> {
    allocation: Allocation,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Pod> SharedBuffer<T> {
    /// A buffer of `len` zeros. Where the system cannot share memory it is an ordinary one.
    ///
    /// # Errors
    /// If the size overflows, `T` is aligned to more than 4 KiB, or the system refuses the memory.
    pub fn zeroed(len: usize) -> Result<Self> {
        const SMALLEST_PAGE_BYTES: usize = 4096;
        let Some(bytes) = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok()) else {
            return Err(Error::invalid(format!("the size of {len} elements of {} bytes overflows", size_of::<T>())));
        };
        if align_of::<T>() > SMALLEST_PAGE_BYTES {
            return Err(Error::invalid(format!("a shared buffer cannot be aligned to {} bytes", align_of::<T>())));
        }
        let allocation = Allocation::new(bytes);
        let allocation = allocation.map_err(|error| Error::system(&format!("allocate {bytes} bytes"), &error))?;
        Ok(Self { allocation, len, elements: PhantomData })
    }

    /// Whether other ranks can read it. They cannot on systems other than Linux, or in a child that has inherited it.
    pub fn is_shared(&self) -> bool {
        self.allocation.is_shared()
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is aligned and this long, any bytes are a `T`, and other processes only read it.
        unsafe { slice::from_raw_parts(self.allocation.data().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. A peer that still reads after a call has failed does so through a mapping of its own, by
        // raw pointers, and throws away what it got.
        unsafe { slice::from_raw_parts_mut(self.allocation.data().cast(), self.len) }
    }
}

impl<T: Pod> Readable for SharedBuffer<T> {
    #[inline]
    fn view(&self) -> View {
        <[T]>::view(self)
    }
}

impl<T: Pod> Writable for SharedBuffer<T> {
    #[inline]
    fn view_mut(&mut self) -> View {
        <[T]>::view_mut(self)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        <[T]>::fmt(self, formatter)
    }
}
