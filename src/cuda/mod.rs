//! Buffers on CUDA devices.
//!
//! Every call of a [`Group`](crate::Group) takes cudarc's slices and views, or a [`RawBuffer`](crate::RawBuffer) on a
//! device, wherever it takes a host buffer. Ranks may mix the two.
//!
//! ```no_run
//! use allhands::cuda::{self, cudarc::driver::CudaContext};
//! use allhands::{Group, Op};
//!
//! let world = Group::from_env()?;
//! let stream = CudaContext::new(world.rank() % cuda::device_count()?)?.default_stream();
//! let mut gradients = stream.alloc_zeros::<f32>(1 << 20)?;
//! world.all_reduce(&mut gradients, Op::Avg)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A call sees all that was queued on a buffer's stream before the call was made, and has finished with the buffer when
//! it ends. It never synchronises a device, and leaves the thread's current context as it was.
//!
//! A started call can instead be [queued](crate::Work::is_queued) on the stream, and the calls of a group
//! [for graphs](crate::Group::for_graphs) are captured.
//!
//! The functions here are collectives among the devices of one process, which need no group. See [`Devices`].

mod devices;
mod functions;
mod list;
mod replicate;
mod slices;

/// The version of cudarc whose types calls take. They follow its version, not this crate's promise of stability.
pub use cudarc;

pub use self::devices::Devices;
pub(crate) use self::devices::Prepared;
pub use self::functions::{all_gather, all_reduce, all_reduce_into, broadcast, is_available, reduce, reduce_scatter};
pub(crate) use self::list::List;
pub use self::replicate::{Source, replicate};
pub use self::slices::StreamOrdered;
use crate::Result;

/// Loads the driver and counts its devices, of which there is then at least one. Call it before anything of cudarc's,
/// which panics where there is no driver.
///
/// # Errors
/// [`ErrorKind::Device`](crate::ErrorKind::Device), saying what is missing.
pub fn device_count() -> Result<usize> {
    crate::device::device_count()
}
