//! One copy of a buffer on each of several devices.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaSlice, DeviceRepr};

use super::devices::Devices;
use super::list;
use crate::device::{Device, Status};
use crate::error::Failed;
use crate::{Error, Result};

/// What [`replicate`] copies. A slice on the host or on a device converts into it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Source<'a, T> {
    /// Data that is copied to every device.
    Host(&'a [T]),
    /// A buffer on the first device, which is returned as it is.
    Device(CudaSlice<T>),
}

/// Returns a buffer on each of `devices` that holds what `source` does. New ones belong to the default stream.
///
/// ```no_run
/// use allhands::cuda::{self, cudarc::driver::CudaContext};
///
/// let devices = (0..cuda::device_count()?).map(CudaContext::new).collect::<Result<Vec<_>, _>>()?;
/// let weights = cuda::replicate(&[0.5f32; 1024][..], &devices)?;
/// assert_eq!(weights.len(), devices.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If `devices` is empty or has a device twice, a source on a device is not on the first, or CUDA fails. The source is
/// given back.
pub fn replicate<'a, T: Pod + DeviceRepr>(
    source: impl Into<Source<'a, T>>,
    devices: &[Arc<CudaContext>],
) -> Result<Vec<CudaSlice<T>>, Failed<Source<'a, T>>> {
    let mut source = source.into();
    match (copies(&mut source, devices), source) {
        (Ok(copies), Source::Host(_)) => Ok(copies),
        (Ok(copies), Source::Device(first)) => Ok(std::iter::once(first).chain(copies).collect()),
        (Err(error), source) => Err(Failed { error: error.within("replicate"), buffers: source }),
    }
}

/// The buffers for all of `contexts` that do not have `source` already.
fn copies<T: Pod + DeviceRepr>(source: &mut Source<T>, contexts: &[Arc<CudaContext>]) -> Result<Vec<CudaSlice<T>>> {
    let ordinals: Vec<_> = contexts.iter().map(|context| context.ordinal()).collect();
    list::check_devices(&ordinals).map_err(Error::invalid)?;
    if let Source::Device(first) = source
        && first.ordinal() != ordinals[0]
    {
        let (found, wanted) = (first.ordinal(), ordinals[0]);
        return Err(Error::invalid(format!("the source is on device {found}, but the first listed is {wanted}")));
    }
    let devices = Devices::cached(&ordinals)?;
    // cudarc makes current whichever context it uses, and dropping this guard undoes that.
    let _entered = Device::get(ordinals[0])?.enter()?;
    let allocate = |count, contexts: &[Arc<CudaContext>]| {
        let allocate = |context: &Arc<CudaContext>| {
            let device = Device::get(context.ordinal())?;
            // SAFETY: the buffer is filled before anyone sees it.
            unsafe { context.default_stream().alloc::<T>(count) }
                .map_err(|error| device.error(Status(error.0 as u32), "allocating"))
        };
        contexts.iter().map(allocate).collect::<Result<Vec<_>>>()
    };
    match source {
        Source::Host(data) => {
            let mut copies = allocate(data.len(), contexts)?;
            let (device, stream) = (Device::get(ordinals[0])?, contexts[0].default_stream());
            // The data may be pinned, and then the copy outlasts its call.
            let copied = stream.memcpy_htod(*data, &mut copies[0]).and_then(|()| stream.synchronize());
            copied.map_err(|error| device.error(Status(error.0 as u32), "copying from the host"))?;
            devices.broadcast(&mut copies, 0).map(|()| copies)
        }
        Source::Device(first) => {
            let mut copies = allocate(first.len(), &contexts[1..])?;
            let mut all: Vec<_> = std::iter::once(first).chain(&mut copies).collect();
            devices.broadcast(&mut all, 0).map(|()| copies)
        }
    }
}

impl<'a, T> From<&'a [T]> for Source<'a, T> {
    fn from(data: &'a [T]) -> Self {
        Self::Host(data)
    }
}

impl<'a, T> From<&'a Vec<T>> for Source<'a, T> {
    fn from(data: &'a Vec<T>) -> Self {
        Self::Host(data)
    }
}

impl<T> From<CudaSlice<T>> for Source<'_, T> {
    fn from(buffer: CudaSlice<T>) -> Self {
        Self::Device(buffer)
    }
}
