//! Device memory that one rank writes and the others read.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Result;
use crate::device::api::{self, DeviceAddress, IpcHandle, Library, Uuid, device_error};
use crate::device::context::Device;
use crate::device::kernels::WORKSPACE_BYTES;

/// Processes that share a device wait some 100 µs for their turn at each step, so a call should need few.
pub(super) const HALF_BYTES: usize = 64 << 20;
/// After the two halves come the workspace of the rank's kernels, and the buffer's token.
pub(super) const WORKSPACE_OFFSET: DeviceAddress = 2 * HALF_BYTES as DeviceAddress;
pub(super) const TOKEN_OFFSET: DeviceAddress = WORKSPACE_OFFSET + WORKSPACE_BYTES as DeviceAddress;
pub(super) const BUFFER_BYTES: usize = TOKEN_OFFSET as usize + size_of::<u64>();

/// The buffers of this process's ranks. The driver does not let a process open its own handles.
static BUFFERS: Mutex<Vec<Weak<ExchangeBuffer>>> = Mutex::new(Vec::new());

/// A rank's own buffer. Dropping it waits for the device.
pub(super) struct ExchangeBuffer {
    pub device: Device,
    pub address: DeviceAddress,
    pub name: BufferName,
}

/// What a peer needs to open a buffer. Any bits are a value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct BufferName {
    /// A random number.
    pub token: u64,
    pub device: Uuid,
    pub handle: IpcHandle,
}

/// A rank's buffer, as one device reaches it.
pub(super) enum OpenBuffer {
    InProcess(Arc<ExchangeBuffer>),
    Imported(Device, DeviceAddress),
}

impl ExchangeBuffer {
    /// Its workspace has yet to be cleared, and its token to be written.
    pub fn allocate(device: Device, uuid: Uuid) -> Result<Arc<Self>> {
        let (api, mut address) = (Library::kernels()?, 0);
        // SAFETY: the result is written to a local.
        device.call("allocating memory", |_| unsafe { api.cuMemAlloc_v2(&mut address, BUFFER_BYTES) })?;
        let name = BufferName { token: RandomState::new().hash_one(std::process::id()), ..BufferName::of_device(uuid) };
        let mut buffer = Self { device, address, name };
        // SAFETY: the address is that of an allocation, and the result is written to a local.
        device.call("sharing memory", |_| unsafe { api.cuIpcGetMemHandle(&mut buffer.name.handle, address) })?;
        let (buffer, mut buffers) = (Arc::new(buffer), BUFFERS.lock());
        buffers.retain(|buffer| buffer.strong_count() > 0);
        buffers.push(Arc::downgrade(&buffer));
        Ok(buffer)
    }
}

impl Drop for ExchangeBuffer {
    fn drop(&mut self) {
        // SAFETY: no kernel of this process uses it. A close waits for the other processes' last calls. After a failure
        // or at exit one may still be reading, as it may when this process is killed. NVIDIA promises nothing then, but
        // its driver has been seen to keep the memory until the last process has closed it.
        let _ =
            Library::kernels().map(|api| self.device.call("freeing", |_| unsafe { api.cuMemFree_v2(self.address) }));
    }
}

impl BufferName {
    /// Names no buffer, but only where one would be.
    pub const fn of_device(device: Uuid) -> Self {
        Self { token: 0, device, handle: IpcHandle([0; 64]) }
    }
}

impl OpenBuffer {
    pub fn new(name: &BufferName, reader: Device) -> Result<Self> {
        let known: Vec<_> = BUFFERS.lock().iter().filter_map(Weak::upgrade).collect();
        if let Some(buffer) = known.into_iter().find(|buffer| buffer.name.token == name.token) {
            let is_reachable = reader.enable_peer_access(buffer.device);
            return is_reachable
                .then_some(Self::InProcess(buffer))
                .ok_or_else(|| device_error("no peer access".into()));
        }
        let (api, mut address) = (Library::kernels()?, 0);
        // SAFETY: the driver checks the handle, and the result is written to a local.
        reader.call("opening a peer's memory", |_| unsafe {
            api.cuIpcOpenMemHandle_v2(&mut address, name.handle, api::IPC_LAZY_ENABLE_PEER_ACCESS)
        })?;
        Ok(Self::Imported(reader, address))
    }

    pub fn address(&self) -> DeviceAddress {
        match self {
            Self::InProcess(buffer) => buffer.address,
            &Self::Imported(_, address) => address,
        }
    }
}

impl Drop for OpenBuffer {
    fn drop(&mut self) {
        if let (&mut Self::Imported(device, address), Ok(api)) = (self, Library::kernels()) {
            // SAFETY: it was opened at this address, and no kernel uses it.
            let _ = device.call("closing a peer's memory", |_| unsafe { api.cuIpcCloseMemHandle(address) });
        }
    }
}
