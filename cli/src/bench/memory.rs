//! The buffers that are measured, on the host or on a device.

use std::ops::DerefMut;
use std::sync::Arc;

use allhands::cuda::cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use allhands::{BufferMut, DType, Place, RawBuffer, SharedBuffer};
use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

/// A buffer whose bytes the host can set and see.
pub trait Memory {
    type Buffer: BufferMut;

    fn buffer(&mut self) -> &mut Self::Buffer;
    /// Has `write` set every byte.
    fn write(&mut self, write: &dyn Fn(&mut [u8])) -> Result<()>;
    fn read(&self, read: &mut dyn FnMut(&[u8])) -> Result<()>;
}

pub fn on_host<T: Pod>(count: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(count).with_context(|| format!("cannot allocate {count} elements"))?;
    elements.resize(count, T::zeroed());
    Ok(elements)
}

pub fn shared<T: Pod>(count: usize) -> Result<SharedBuffer<T>> {
    let buffer = SharedBuffer::zeroed(count)?;
    ensure!(buffer.is_shared(), "--shared: this system does not let ranks share their buffers");
    Ok(buffer)
}

/// A buffer of plain data on the host.
pub trait OnHost: BufferMut + DerefMut<Target = [Self::Element]> {
    type Element: Pod;
}

impl<T: Pod> OnHost for Vec<T> {
    type Element = T;
}

impl<T: Pod> OnHost for SharedBuffer<T> {
    type Element = T;
}

impl<B: OnHost> Memory for B {
    type Buffer = Self;

    fn buffer(&mut self) -> &mut Self {
        self
    }

    fn write(&mut self, write: &dyn Fn(&mut [u8])) -> Result<()> {
        write(bytemuck::cast_slice_mut(self));
        Ok(())
    }

    fn read(&self, read: &mut dyn FnMut(&[u8])) -> Result<()> {
        read(bytemuck::cast_slice(self));
        Ok(())
    }
}

/// Device memory. It is a [`RawBuffer`] because cudarc allocates only types that it knows, and 16-bit floats are not.
pub struct OnDevice {
    buffer: RawBuffer,
    allocation: CudaSlice<u8>,
    bytes: usize,
}

impl OnDevice {
    pub fn new(context: &Arc<CudaContext>, dtype: DType, count: usize) -> Result<Self> {
        let (stream, bytes) = (context.default_stream(), count * dtype.bytes());
        // The driver refuses an empty allocation.
        let allocation = stream.alloc_zeros(bytes.max(1));
        let allocation = allocation.with_context(|| format!("cannot allocate {bytes} bytes on the device"))?;
        let address = allocation.device_ptr(&stream).0 as *mut u8;
        let place = Place::cuda(context.ordinal(), stream.cu_stream() as usize);
        // SAFETY: the allocation outlives the buffer, and is reached only through `self`, which a call has borrowed.
        let buffer = unsafe { RawBuffer::new(&[(address, count)], dtype, place, ()) }?;
        Ok(Self { buffer, allocation, bytes })
    }
}

impl Memory for OnDevice {
    type Buffer = RawBuffer;

    fn buffer(&mut self) -> &mut RawBuffer {
        &mut self.buffer
    }

    fn write(&mut self, write: &dyn Fn(&mut [u8])) -> Result<()> {
        let mut copy = on_host(self.allocation.len())?;
        write(&mut copy[..self.bytes]);
        let stream = self.allocation.stream().clone();
        stream.memcpy_htod(&copy, &mut self.allocation)?;
        Ok(stream.synchronize()?)
    }

    fn read(&self, read: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut copy = on_host(self.allocation.len())?;
        self.allocation.stream().memcpy_dtoh(&self.allocation, &mut copy)?;
        self.allocation.stream().synchronize()?;
        read(&copy[..self.bytes]);
        Ok(())
    }
}
