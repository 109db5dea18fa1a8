//! Devices, their primary contexts, and events.
//!
//! cudarc's own wrappers leave their context current, and synchronise the device to make a stream. These do neither.
//! They ignore errors when they are dropped, since the driver may have shut down by then.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use super::api::{self, Api, Library, RawContext, RawEvent, Status, Stream, device_error};
use crate::{Error, Result};

/// A device and its primary context, which is retained for the life of the process.
#[derive(Clone, Copy)]
pub(crate) struct Device {
    pub ordinal: usize,
    pub context: RawContext,
    pub(super) handle: c_int,
    api: &'static Api,
}

/// While it lives, a device's context is this thread's current one. It must be dropped on the same thread.
pub(crate) struct ContextGuard {
    api: &'static Api,
    previous_capture_mode: c_uint,
}

/// A point in a stream's work.
pub(super) struct Event {
    pub device: Device,
    handle: RawEvent,
}

impl Device {
    /// Fails if there is no driver, or it has no device of this `ordinal`.
    pub(super) fn check_ordinal(ordinal: usize) -> Result<()> {
        match api::device_count()? {
            count if ordinal < count => Ok(()),
            count => Err(device_error(format!("there is no CUDA device {ordinal}; this process sees {count}"))),
        }
    }

    /// The device of this `ordinal`, which is opened on first use.
    pub fn get(ordinal: usize) -> Result<Self> {
        static OPENED: OnceLock<Vec<OnceLock<Device>>> = OnceLock::new();
        Self::check_ordinal(ordinal)?;
        let Library { api, device_count, .. } = Library::get()?;
        let opened = &OPENED.get_or_init(|| vec![OnceLock::new(); *device_count])[ordinal];
        if let Some(&device) = opened.get() {
            return Ok(device);
        }
        let mut device = Self { ordinal, context: RawContext::default(), handle: 0, api };
        // SAFETY: the driver has started, and both results are written to a local.
        let status = unsafe {
            (api.cuDeviceGet(&mut device.handle, ordinal as c_int))
                .and_then(|| api.cuDevicePrimaryCtxRetain(&mut device.context, device.handle))
        };
        device.check(status, "opening it")?;
        Ok(*opened.get_or_init(|| device))
    }

    /// Makes the context current until the guard is dropped. Meanwhile this thread's calls do not invalidate a graph
    /// that is being captured on some other stream, as by default they would.
    pub fn enter(self) -> Result<ContextGuard> {
        // SAFETY: the context is never released.
        self.check(unsafe { self.api.cuCtxPushCurrent_v2(self.context) }, "entering its context")?;
        let mut mode = api::CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps `mode` with a value of this thread's.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) };
        Ok(ContextGuard { api: self.api, previous_capture_mode: mode })
    }

    /// Makes driver calls in the device's context. An error says that it came while `doing` something.
    pub(super) fn call(self, doing: &str, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        let _entered = self.enter()?;
        self.check(call(self.api), doing)
    }

    /// As [`call`](Self::call), for a query whose answer may be "not yet".
    pub(super) fn query(self, doing: &str, query: impl FnOnce(&Api) -> Status) -> Result<bool> {
        let _entered = self.enter()?;
        match query(self.api) {
            Status::NOT_READY => Ok(false),
            status => self.check(status, doing).map(|()| true),
        }
    }

    /// Whether work on `stream` would go into a graph, or invalidate one.
    ///
    /// # Safety
    /// `stream` is a live stream of this device.
    pub unsafe fn is_capturing(self, stream: Stream) -> Result<bool> {
        let (_entered, mut capture) = (self.enter()?, api::CAPTURE_STATUS_NONE);
        // SAFETY: the stream is live, and the result is written to a local.
        match unsafe { self.api.cuStreamIsCapturing(stream, &mut capture) } {
            // The default stream would synchronise with a stream that is capturing.
            Status::STREAM_CAPTURE_IMPLICIT => Ok(true),
            status => self.check(status, "querying the buffer's stream").map(|()| capture != api::CAPTURE_STATUS_NONE),
        }
    }

    /// Whether its context has met an error that ends all its work, or the driver has shut down. Every call then fails.
    pub(super) fn is_dead(self) -> bool {
        let mut event = RawEvent::default();
        // SAFETY: the event is written to a local, and used only if it was made.
        let probe = |api: &Api| unsafe {
            match api.cuEventCreate(&mut event, api::EVENT_DISABLE_TIMING) {
                Status::OUT_OF_MEMORY => Status::SUCCESS,
                status => status.and_then(|| (api.cuEventQuery(event), api.cuEventDestroy_v2(event)).0),
            }
        };
        self.call("probing it", probe).is_err()
    }

    /// Whether this device could reach the memory of the one with this `ordinal`, for which it makes no context.
    pub(super) fn can_reach(self, ordinal: usize) -> bool {
        let (mut owner, mut can) = (0, 0);
        // SAFETY: the results are written to locals.
        let asked = self.call("asking for peer access", |api| unsafe {
            api.cuDeviceGet(&mut owner, ordinal as c_int)
                .and_then(|| api.cuDeviceCanAccessPeer(&mut can, self.handle, owner))
        });
        ordinal == self.ordinal || asked.is_ok() && can != 0
    }

    /// Lets this device reach the memory of `owner`, and says whether it now can.
    pub(super) fn enable_peer_access(self, owner: Self) -> bool {
        // SAFETY: both devices are open.
        let enable = |api: &Api| match unsafe { api.cuCtxEnablePeerAccess(owner.context, 0) } {
            Status::PEER_ACCESS_ALREADY_ENABLED => Status::SUCCESS,
            status => status,
        };
        owner.ordinal == self.ordinal
            || self.can_reach(owner.ordinal) && self.call("enabling peer access", enable).is_ok()
    }

    /// The error for a call that returned `status` while `doing` something.
    #[cold]
    pub fn error(self, status: Status, doing: &str) -> Error {
        device_error(format!("an error on CUDA device {} while {doing}: {}", self.ordinal, self.api.describe(status)))
    }

    fn check(self, status: Status, doing: &str) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.error(status, doing)) }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: these undo the two calls of `Device::enter`, on the same thread.
        unsafe {
            self.api.cuThreadExchangeStreamCaptureMode(&mut self.previous_capture_mode);
            self.api.cuCtxPopCurrent_v2(&mut RawContext::default());
        }
    }
}

impl Event {
    pub fn new(device: Device) -> Result<Self> {
        let mut handle = RawEvent::default();
        // SAFETY: the result is written to a local.
        device.call("making an event", |api| unsafe { api.cuEventCreate(&mut handle, api::EVENT_DISABLE_TIMING) })?;
        Ok(Self { device, handle })
    }

    /// Puts the event behind all that is queued on `stream`.
    ///
    /// # Safety
    /// `stream` is a live stream of the event's device.
    pub unsafe fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        self.device.call("recording an event", |api| unsafe { api.cuEventRecord(self.handle, stream) })
    }

    pub fn handle(&self) -> RawEvent {
        self.handle
    }

    /// Whether the stream has done all that was queued before the event.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.device.query("waiting for a stream", |api| unsafe { api.cuEventQuery(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live. If it is not done yet, the driver frees it once it is.
        let _ = self.device.call("destroying an event", |api| unsafe { api.cuEventDestroy_v2(self.handle) });
    }
}

/// Drops `value`, and then gives this thread its current context back: cudarc's slices bind their own when dropped.
pub(crate) fn drop_keeping_context<T>(value: T) {
    let mut context = RawContext::default();
    // SAFETY: the result is written to a local.
    let library =
        Library::loaded().filter(|library| unsafe { library.api.cuCtxGetCurrent(&mut context) } == Status::SUCCESS);
    drop(value);
    if let Some(library) = library {
        // SAFETY: it was this thread's context, or null for none.
        unsafe { library.api.cuCtxSetCurrent(context) };
    }
}
