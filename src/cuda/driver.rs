//! The driver's devices and events.
//!
//! cudarc's own wrappers leave their context current, and make streams by synchronising the device. These do neither,
//! and ignore errors when dropped, since the driver may have been unloaded by then.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};

use crate::{Error, ErrorKind, Result};

/// The names under which cudarc looks for the driver, less those that Linux does not use.
const LIBRARIES: [&CStr; 2] = [c"libcuda.so", c"libcuda.so.1"];
/// cudarc panics on a missing function, and this version has all that are used here.
const OLDEST_VERSION: i32 = 11_040;

/// Set when the driver is first asked for.
static DEVICES: OnceLock<Result<Vec<OnceLock<Device>>>> = OnceLock::new();

/// A device's primary context, which is retained for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Device {
    pub ordinal: usize,
    pub handle: sys::CUdevice,
    pub context: sys::CUcontext,
}

// SAFETY: any thread may use a context.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A time during which a device's context is this thread's current one.
pub(super) struct Visit(sys::CUstreamCaptureMode);

/// A point in a stream's work.
pub(super) struct Event {
    device: Device,
    handle: sys::CUevent,
}

// SAFETY: any thread may use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

pub(super) fn device_count() -> Result<usize> {
    devices().map(<[_]>::len)
}

/// Drops `value`, and then gives this thread its current context back: cudarc's slices bind their own when dropped.
pub(crate) fn drop_keeping_context<T>(value: T) {
    let mut context = null_mut();
    // SAFETY: the driver is loaded, and the result is written to a local.
    let is_known =
        matches!(DEVICES.get(), Some(Ok(_))) && unsafe { sys::cuCtxGetCurrent(&mut context) }.result().is_ok();
    drop(value);
    if is_known {
        // SAFETY: it was this thread's context, or null for none.
        unsafe { sys::cuCtxSetCurrent(context) };
    }
}

impl Device {
    /// Fails if there is no driver, or it has no device of this `ordinal`.
    pub fn check_ordinal(ordinal: usize) -> Result<()> {
        match device_count()? {
            count if ordinal < count => Ok(()),
            count => Err(failure(format!("there is no CUDA device {ordinal}; this process sees {count}"))),
        }
    }

    pub fn get(ordinal: usize) -> Result<Self> {
        Self::check_ordinal(ordinal)?;
        let slot = &devices()?[ordinal];
        if let Some(&device) = slot.get() {
            return Ok(device);
        }
        let mut device = Self { ordinal, handle: 0, context: null_mut() };
        // SAFETY: the driver is initialised, and both results are written to locals.
        let status = unsafe {
            match sys::cuDeviceGet(&mut device.handle, ordinal as i32) {
                CUresult::CUDA_SUCCESS => sys::cuDevicePrimaryCtxRetain(&mut device.context, device.handle),
                status => status,
            }
        };
        device.check(status, "opening it")?;
        Ok(*slot.get_or_init(|| device))
    }

    /// Makes the context current for a while. Meanwhile this thread's calls do not spoil a graph that is being captured
    /// on some other stream, as by default they would.
    pub fn visit(self) -> Result<Visit> {
        // SAFETY: the context is never released.
        self.check(unsafe { sys::cuCtxPushCurrent_v2(self.context) }, "entering its context")?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps `mode` with a value of this thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Ok(Visit(mode))
    }

    /// Makes driver calls during a [`visit`](Self::visit). An error says that it came while `doing` something.
    pub fn call(self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let _visit = self.visit()?;
        self.check(call(), doing)
    }

    /// As [`call`](Self::call), for a query whose answer may be "not yet".
    pub fn ask(self, doing: &str, query: impl FnOnce() -> CUresult) -> Result<bool> {
        let _visit = self.visit()?;
        match query() {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => self.check(status, doing).map(|()| true),
        }
    }

    pub fn check(self, status: CUresult, doing: &str) -> Result<()> {
        status.result().map_err(|error| self.error(error, doing))
    }

    #[cold]
    pub fn error(self, error: DriverError, doing: &str) -> Error {
        failure(format!("an error on CUDA device {} while {doing}: {}", self.ordinal, describe(error)))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // SAFETY: these undo the two calls that began the visit, on the same thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.0);
            sys::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

impl Event {
    pub fn new(device: Device) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the result is written to a local.
        device.call("making an event", || unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Self { device, handle })
    }

    /// Puts the event behind all that is queued on `stream`.
    ///
    /// # Safety
    /// `stream` is a live stream of the event's device.
    pub unsafe fn record(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.call("recording an event", || unsafe { sys::cuEventRecord(self.handle, stream) })
    }

    pub fn has_fired(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.device.ask("waiting for a stream", || unsafe { sys::cuEventQuery(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live. The driver frees one that has yet to fire once it has.
        let _ = self.device.call("destroying an event", || unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}

pub(super) fn failure(message: String) -> Error {
    Error::new(ErrorKind::Device, [], message)
}

fn devices() -> Result<&'static [OnceLock<Device>]> {
    let devices = DEVICES.get_or_init(|| match load() {
        Ok(count) => Ok(vec![OnceLock::new(); count]),
        Err(reason) => Err(failure(format!("CUDA is not available: {reason}"))),
    });
    devices.as_deref().map_err(Error::clone)
}

/// Opens the driver for good, and counts its devices.
fn load() -> Result<usize, String> {
    // SAFETY: the names end in a null, and opening the driver runs nothing but its own initialisers.
    if LIBRARIES.iter().all(|name| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) }.is_null()) {
        // SAFETY: after a failure, this thread's message is a string or null.
        let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy()) };
        return Err(format!("the NVIDIA driver cannot be loaded ({})", reason.unwrap_or_default()));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: every driver has these functions, and their results are written to locals.
    let started = unsafe {
        (sys::cuInit(0).result())
            .and_then(|()| sys::cuDriverGetVersion(&mut version).result())
            .and_then(|()| sys::cuDeviceGetCount(&mut count).result())
    };
    match started {
        Err(error) => Err(format!("the driver does not start: {}", describe(error))),
        Ok(()) if version < OLDEST_VERSION => {
            Err(format!("the driver is for CUDA {}.{}, and 11.4 is the oldest", version / 1000, version % 1000 / 10))
        }
        Ok(()) if count < 1 => Err("the driver sees no device".into()),
        Ok(()) => Ok(count as usize),
    }
}

/// "CUDA_ERROR_OUT_OF_MEMORY (out of memory)". The driver names the code, since it may be newer than cudarc.
fn describe(error: DriverError) -> String {
    match (error.error_name(), error.error_string()) {
        (Ok(name), Ok(text)) => format!("{} ({})", name.to_string_lossy(), text.to_string_lossy()),
        _ => format!("error {}", error.0 as u32),
    }
}
