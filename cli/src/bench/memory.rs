//! The buffers that are measured, on the host or on a device.

use std::fs;

use allhands::BufferMut;
use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

impl Device {
    pub fn check(self) -> Result<()> {
        ensure!(
            self == Self::Cpu || allhands::capabilities().cuda_devices > 0,
            "--device cuda needs an NVIDIA driver (libcuda.so) and a visible GPU, and none was found"
        );
        Ok(())
    }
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

impl<T: Pod> Memory for Vec<T> {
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

/// How much memory this host can give without swapping.
pub fn available_bytes() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    kibibytes.parse::<u64>().ok()?.checked_mul(1024)
}
