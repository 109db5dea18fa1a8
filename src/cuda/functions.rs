//! The calls of [`Devices`] as functions, which find their state in the process's cache.

use super::devices::Devices;
use super::list::List;
use crate::Result;
use crate::buffer::{Buffer, BufferMut};
use crate::reduce::Reduction;

/// Whether the functions of this module would take `buffers` as a list: one or more of one type and length, each on a
/// different device that exists, in its primary context, and on a stream that is not capturing a graph.
pub fn is_available(buffers: &[impl Buffer]) -> bool {
    List::readable("is_available", buffers).and_then(List::with_usable_streams).is_ok()
}

/// [`Devices::broadcast`] with cached state.
pub fn broadcast(buffers: &mut [impl BufferMut], root: usize) -> Result<()> {
    Devices::of(&List::readable("broadcast", buffers)?)?.broadcast(buffers, root)
}

/// [`Devices::reduce`] with cached state.
pub fn reduce(buffers: &mut [impl BufferMut], op: impl Into<Reduction>, root: usize) -> Result<()> {
    Devices::of(&List::readable("reduce", buffers)?)?.reduce(buffers, op, root)
}

/// [`Devices::all_reduce`] with cached state.
pub fn all_reduce(buffers: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
    Devices::of(&List::readable("all_reduce", buffers)?)?.all_reduce(buffers, op)
}

/// [`Devices::all_reduce_into`] with cached state.
pub fn all_reduce_into(inputs: &[impl Buffer], outputs: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
    Devices::of(&List::readable("all_reduce", inputs)?)?.all_reduce_into(inputs, outputs, op)
}

/// [`Devices::all_gather`] with cached state.
pub fn all_gather(inputs: &[impl Buffer], outputs: &mut [impl BufferMut]) -> Result<()> {
    Devices::of(&List::readable("all_gather", inputs)?)?.all_gather(inputs, outputs)
}

/// [`Devices::reduce_scatter`] with cached state.
pub fn reduce_scatter(inputs: &[impl Buffer], outputs: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
    Devices::of(&List::readable("reduce_scatter", inputs)?)?.reduce_scatter(inputs, outputs, op)
}
