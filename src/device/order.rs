//! Shows the driver the order of a group's calls on different streams.
//!
//! The flags alone would keep that order, but the driver cannot see it there, and might schedule a later call's wait
//! where it holds up an earlier call. In a graph, ranks could also replay two calls in different orders.

use super::context::Event;
use super::copies::DeviceStream;
use crate::Result;

#[derive(Default)]
pub(super) struct CallOrder {
    last: Option<LastCall>,
}

struct LastCall {
    end: Event,
    /// It is only compared, and may have been destroyed.
    stream: DeviceStream,
    capture_id: Option<u64>,
}

impl CallOrder {
    /// Has `add_call` put a call on `stream`, behind the last call if that is in the same capture or both are in none.
    pub fn append(
        &mut self,
        stream: DeviceStream,
        capture_id: Option<u64>,
        add_call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let last = self.last.take().filter(|last| last.capture_id == capture_id);
        if let Some(last) = last.as_ref().filter(|last| !last.stream.is(stream)) {
            stream.wait_for_event(&last.end)?;
        }
        add_call()?;
        let spare = last.filter(|last| last.stream.device.ordinal == stream.device.ordinal);
        let end = spare.map_or_else(|| Event::new(stream.device), |last| Ok(last.end))?;
        // SAFETY: the stream is live, and of the event's device.
        unsafe { end.record(stream.handle()) }?;
        self.last = Some(LastCall { end, stream, capture_id });
        Ok(())
    }
}
