//! Keeps a group's calls in order on the device, whatever their streams.
//!
//! They all have the same windows, so a call must not download before the last has uploaded. The driver must also see
//! the order, or it might schedule a later call's wait where that holds up an earlier call. In a graph, ranks could
//! replay two calls in different orders.

use super::context::Event;
use super::copies::DeviceStream;
use crate::Result;

#[derive(Default)]
pub(super) struct CallOrder {
    last: Option<LastCall>,
}

struct LastCall {
    end: Event,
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
        // Equal handles need not be one stream: the per-thread default has one, and a destroyed stream's is reused.
        if let Some(last) = &last {
            stream.wait_for_event(&last.end)?;
        }
        add_call()?;
        let spare = last.filter(|last| last.end.device.ordinal == stream.device.ordinal);
        let end = spare.map_or_else(|| Event::new(stream.device), |last| Ok(last.end))?;
        // SAFETY: the stream is live, and of the event's device.
        unsafe { end.record(stream.handle()) }?;
        self.last = Some(LastCall { end, capture_id });
        Ok(())
    }
}
