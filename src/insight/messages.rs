//! A group's recent sends and receives. They have no numbers that ranks share, and so are not in the journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use allhands_transport::KEPT_CALLS;

use super::meter::{Message, Meter};
use crate::Error;

/// The sends and receives that have ended last. It belongs to the matcher.
pub(crate) struct MessageLog {
    meter: Arc<Meter>,
    ended: VecDeque<Message>,
}

/// What a message carries from its beginning to its end, if it is timed.
#[derive(Clone, Copy)]
pub(crate) struct Timer {
    began: Instant,
    /// Its slice of the timeline.
    slice: Option<u64>,
}

impl MessageLog {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self { meter, ended: VecDeque::with_capacity(KEPT_CALLS as usize) }
    }

    /// The message with this `label` has been posted.
    #[inline]
    pub fn begin(&self, label: impl ToString) -> Option<Timer> {
        self.meter.is_timing.then(|| {
            let began = Instant::now();
            let slice = self.meter.track.as_ref().and_then(|track| track.begin_message(began, label.to_string()));
            Timer { began, slice }
        })
    }

    #[inline]
    pub fn end(&mut self, message: Message, timer: Option<Timer>, error: Option<&Error>) {
        let message = Message { has_failed: error.is_some(), ..message };
        let time = timer.map(|Timer { began, slice }| {
            let now = Instant::now();
            if let (Some(track), Some(slice)) = (&self.meter.track, slice) {
                track.end_message(now, slice, error);
            }
            now - began
        });
        self.meter.end_message(&message, time);
        if self.ended.len() == KEPT_CALLS as usize {
            self.ended.pop_front();
        }
        self.ended.push_back(message);
    }

    /// Oldest first.
    pub fn ended(&self) -> Vec<Message> {
        self.ended.iter().copied().collect()
    }
}
