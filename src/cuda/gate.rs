//! Orders a call behind the work on its caller's streams.
//!
//! A copy that is queued behind a stuck stream can never be cancelled, so its call could never end. No copy is
//! therefore queued until the caller's streams are seen to have got past the point at which the call was made.

use std::sync::Mutex;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::driver::{Device, Event, failure};
use crate::{Place, Result};

/// Stands for the stream of a buffer outside the primary context, whose work no event of ours could follow.
pub(super) const FOREIGN_STREAM: usize = usize::MAX;

/// The events of calls that gave up on their streams.
static ABANDONED: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// Opens once the work that some streams had when it was made is done.
#[derive(Default)]
pub(crate) struct Gate(Vec<Latch>);

/// It holds its event until it is dropped.
struct Latch(Option<Event>);

impl Gate {
    /// A gate behind what is queued now at each of `places`, whose streams must be live.
    pub fn new(places: &[Place]) -> Result<Self> {
        let mut latches = Vec::new();
        for (index, place) in places.iter().enumerate() {
            let (&Place::Cuda { device: ordinal, stream }, false) = (place, places[..index].contains(place)) else {
                continue;
            };
            let device = Device::get(ordinal)?;
            if stream == FOREIGN_STREAM {
                return Err(failure(format!("a buffer on CUDA device {ordinal} is not in its primary context")));
            }
            let stream = stream as sys::CUstream;
            if is_capturing(device, stream)? {
                let reason = "a call cannot be part of a graph, so make it outside the capture";
                return Err(failure(format!("the stream on CUDA device {ordinal} is capturing a graph; {reason}")));
            }
            // SAFETY: a buffer's stream lives as long as the buffer.
            if !device.ask("querying the buffer's stream", || unsafe { sys::cuStreamQuery(stream) })? {
                let event = Event::new(device)?;
                // SAFETY: as above.
                unsafe { event.record(stream) }?;
                latches.push(Latch(Some(event)));
            }
        }
        Ok(Self(latches))
    }

    #[inline]
    pub fn is_open(&self) -> Result<bool> {
        self.0.iter().flat_map(|latch| &latch.0).try_fold(true, |open, event| Ok(open && event.has_fired()?))
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        if let Some(event) = self.0.take().filter(is_pending)
            && let Ok(mut abandoned) = ABANDONED.lock()
        {
            abandoned.retain(is_pending);
            abandoned.push(event);
        }
    }
}

/// Whether a stream that some call gave up on has still not moved.
pub(super) fn is_any_stream_stuck() -> bool {
    ABANDONED.lock().is_ok_and(|abandoned| abandoned.iter().any(is_pending))
}

/// Whether work on `stream` would go into a graph, or spoil one.
pub(super) fn is_capturing(device: Device, stream: sys::CUstream) -> Result<bool> {
    let _visit = device.visit()?;
    let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a buffer's stream lives as long as the buffer.
    match unsafe { sys::cuStreamIsCapturing(stream, &mut capture) } {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(true),
        status => device.check(status, "querying the buffer's stream")?,
    }
    Ok(capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

fn is_pending(event: &Event) -> bool {
    event.has_fired() == Ok(false)
}
