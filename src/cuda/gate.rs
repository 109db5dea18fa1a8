//! Orders a call behind the work on its caller's streams.
//!
//! A copy that is queued behind a stuck stream can never be cancelled, so its call could never end. No copy is
//! therefore queued until the caller's streams are seen to have got past the point at which the call was made.

use std::sync::Mutex;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::driver::{Device, Event, failure};
use crate::{Error, Place, Result};

/// Stands for the stream of a buffer outside the primary context, whose work no event of ours could follow.
pub(super) const FOREIGN_STREAM: usize = usize::MAX;

/// The events of calls that gave up on their streams.
static ABANDONED: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// Opens once the work that some streams had when it was made is done.
#[derive(Default)]
pub(crate) struct Gate(Option<Box<Obstacles>>);

/// Most gates have none, and then cost nothing to make or drop.
#[derive(Default)]
struct Obstacles {
    latches: Vec<Latch>,
    /// An error of the driver's. It is kept until the call is under way, where it fails the group: a refusal would
    /// leave the peers waiting.
    error: Option<Error>,
}

/// It holds its event until it is dropped.
struct Latch(Option<Event>);

impl Gate {
    /// A gate behind what is queued now at each of `places`, whose streams must be live.
    ///
    /// # Errors
    /// Only those of [`admit`].
    pub fn new(places: &[Place]) -> Result<Self> {
        let mut gate = Self::default();
        for (index, place) in places.iter().enumerate() {
            let (&Place::Cuda { device, stream }, false) = (place, places[..index].contains(place)) else { continue };
            match admit(device, stream)?.and_then(|device| Latch::new(device, stream as sys::CUstream)) {
                Ok(None) => {}
                Ok(Some(latch)) => gate.0.get_or_insert_default().latches.push(latch),
                Err(error) => _ = gate.0.get_or_insert_default().error.get_or_insert(error),
            }
        }
        Ok(gate)
    }

    /// Refuses the `places` that [`new`](Self::new) would, and puts nothing on their streams.
    pub fn check(places: impl IntoIterator<Item = Place>) -> Result<()> {
        places.into_iter().try_for_each(|place| match place {
            Place::Cuda { device, stream } => admit(device, stream).map(drop),
            Place::Host => Ok(()),
        })
    }

    #[inline]
    pub fn is_open(&self) -> Result<bool> {
        let Some(obstacles) = &self.0 else { return Ok(true) };
        if let Some(error) = &obstacles.error {
            return Err(error.clone());
        }
        obstacles.latches.iter().flat_map(|latch| &latch.0).try_fold(true, |open, event| Ok(open && event.has_fired()?))
    }
}

impl Latch {
    /// A latch behind the work on `stream`, if it has any.
    fn new(device: Device, stream: sys::CUstream) -> Result<Option<Self>> {
        // SAFETY: a buffer's stream lives as long as the buffer.
        if device.ask("querying the buffer's stream", || unsafe { sys::cuStreamQuery(stream) })? {
            return Ok(None);
        }
        let event = Event::new(device)?;
        // SAFETY: as above.
        unsafe { event.record(stream) }?;
        Ok(Some(Self(Some(event))))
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

/// The device of this `ordinal`, or the driver's error.
///
/// # Errors
/// The outer ones are the caller's mistakes: there is no such device, the context is foreign, or `stream` is capturing.
fn admit(ordinal: usize, stream: usize) -> Result<Result<Device>> {
    Device::check_ordinal(ordinal)?;
    if stream == FOREIGN_STREAM {
        return Err(failure(format!("a buffer on CUDA device {ordinal} is not in its primary context")));
    }
    match Device::get(ordinal).and_then(|device| Ok((device, is_capturing(device, stream as sys::CUstream)?))) {
        Ok((_, true)) => {
            let reason = "a call cannot be part of a graph, so make it outside the capture";
            Err(failure(format!("the stream on CUDA device {ordinal} is capturing a graph; {reason}")))
        }
        outcome => Ok(outcome.map(|(device, _)| device)),
    }
}

fn is_pending(event: &Event) -> bool {
    event.has_fired() == Ok(false)
}
