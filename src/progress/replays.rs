//! Finds the calls that graphs are replaying. The host is not told of a launch, so it watches their flags.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::worker::Need;
use crate::collective::Call;
use crate::device::{self, QueuedCall};

/// A group's calls that are in graphs, in the order they were captured.
pub(super) struct Replays {
    calls: Vec<Captured>,
    /// The place after that of the last call replayed, where the next usually is.
    next: usize,
    last_replay: Instant,
}

pub(super) struct Captured {
    pub call: Call,
    pub queued: Arc<QueuedCall>,
    pub timeout: Duration,
}

impl Replays {
    pub fn new() -> Self {
        Self { calls: Vec::new(), next: 0, last_replay: Instant::now() }
    }

    pub fn add(&mut self, call: Captured) {
        self.calls.push(call);
    }

    /// A call that a graph has reached since it was last returned, or else when to ask again. No call may be running.
    pub fn poll(&mut self) -> Result<&Captured, Need> {
        let mut places = (self.next..self.calls.len()).chain(0..self.next);
        if let Some(place) = places.find(|&place| self.calls[place].queued.take_replay()) {
            (self.next, self.last_replay) = (place + 1, Instant::now());
            return Ok(&self.calls[place]);
        }
        let interval = device::poll_interval(self.last_replay.elapsed());
        if !interval.is_zero() {
            // The other reference is the graph's.
            self.calls.retain(|call| Arc::strong_count(&call.queued) > 1);
            self.next = 0;
        }
        Err(if self.calls.is_empty() { Need::Nothing } else { Need::Within(interval) })
    }

    pub fn calls(&self) -> impl Iterator<Item = &QueuedCall> {
        self.calls.iter().map(|call| &*call.queued)
    }
}
