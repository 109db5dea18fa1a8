//! cudarc's slices and views as buffers.

use std::mem;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};

use crate::buffer::{Place, Readable, View, Writable};
use crate::device::{Device, FOREIGN_STREAM, Stream};

// Taking an address makes the slice's stream wait for the uses that cudarc has tracked on other streams. It also gives
// a guard that would record this use, which is forgotten: a call has finished with its buffers before it returns them,
// or else `record_use` follows.
macro_rules! device_buffer {
    ($slice:ty) => {
        impl<T: Pod> Readable for $slice {
            fn view(&self) -> View {
                view::<T>(DeviceSlice::stream(self), self.len(), |stream| {
                    let (address, record) = self.device_ptr(stream);
                    mem::forget(record);
                    address
                })
            }
        }
    };
    (mut $slice:ty) => {
        device_buffer!($slice);
        impl<T: Pod> Writable for $slice {
            fn view_mut(&mut self) -> View {
                view::<T>(&DeviceSlice::stream(self).clone(), self.len(), |stream| {
                    let (address, record) = self.device_ptr_mut(stream);
                    mem::forget(record);
                    address
                })
            }
        }
    };
}

device_buffer!(mut CudaSlice<T>);
device_buffer!(mut CudaViewMut<'_, T>);
device_buffer!(CudaView<'_, T>);

/// Buffers that are used and freed in the order of their stream: a `CudaSlice`, or a pair or `Vec` of them. See
/// [`Work::wait_on_stream`](crate::Work::wait_on_stream). The trait is sealed.
pub trait StreamOrdered: RecordUse {}

impl<B: RecordUse> StreamOrdered for B {}

/// The seal of [`StreamOrdered`].
pub trait RecordUse {
    /// Tells cudarc that what is on the buffers' stream now may write them.
    #[doc(hidden)]
    fn record_use(&mut self);
}

impl<T> RecordUse for CudaSlice<T> {
    fn record_use(&mut self) {
        let stream = self.stream().clone();
        // cudarc leaves its context current.
        let _entered = Device::get(stream.context().ordinal()).and_then(Device::enter);
        drop(self.device_ptr_mut(&stream));
    }
}

impl<I: RecordUse, O: RecordUse> RecordUse for (I, O) {
    fn record_use(&mut self) {
        self.0.record_use();
        self.1.record_use();
    }
}

impl<B: RecordUse> RecordUse for Vec<B> {
    fn record_use(&mut self) {
        self.iter_mut().for_each(B::record_use);
    }
}

/// The place of the memory that `stream` works on.
pub(super) fn place_of(stream: &CudaStream) -> Place {
    let context = stream.context();
    let is_foreign = Device::get(context.ordinal()).is_ok_and(|device| !is_primary(device, context));
    let stream = if is_foreign { FOREIGN_STREAM } else { stream.cu_stream() as usize };
    Place::cuda(context.ordinal(), stream)
}

fn view<T: Pod>(stream: &Arc<CudaStream>, count: usize, address: impl FnOnce(&CudaStream) -> CUdeviceptr) -> View {
    let context = stream.context();
    // Where cudarc tracks uses, taking an address queues work, which could invalidate a capture. So a buffer that
    // cannot be used is given a null one, and its call is then refused with the reason.
    let address = Device::get(context.ordinal()).and_then(|device| {
        let _entered = device.enter()?;
        // SAFETY: the stream is borrowed, and is of this device's context.
        let is_capturing = || unsafe { device.is_capturing(Stream(stream.cu_stream() as usize)) };
        let is_usable =
            is_primary(device, context) && !(context.is_managing_stream_synchronization() && is_capturing()?);
        Ok(if is_usable { address(stream) } else { 0 })
    });
    View::new::<T>(address.unwrap_or(0) as *mut u8, count, place_of(stream))
}

fn is_primary(device: Device, context: &CudaContext) -> bool {
    device.context.0 == context.cu_ctx() as usize
}
