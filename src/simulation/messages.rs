//! Random sends and receives, which the real [`Matcher`] runs beside a rank's collectives.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::Mesh;

use super::random::Random;
use crate::Result;
use crate::buffer::Writable;
use crate::completion::Completion;
use crate::error::Reporter;
use crate::insight::{MessageLog, Meter};
use crate::message::{Matcher, Transfer};
use crate::settings::Settings;

/// So many elements are too many to be sent before their receive is there.
const ANNOUNCED_COUNT: usize = 8200;

/// One send and its receive. Its elements are `u32`.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    tag: u64,
    /// Whether the receive names no sender. Its tag is then its own.
    is_from_any: bool,
    count: usize,
    /// Before which call the send and the receive are posted.
    pub posted_at: [usize; 2],
    /// Whether the sender leaves the send to its close, instead of waiting for it.
    is_detached: bool,
    salt: u64,
}

/// One rank's part in the messages of a scenario.
pub struct Messages {
    pub matcher: Matcher,
    reporter: Reporter,
    posted: Vec<Posted>,
}

struct Posted {
    index: usize,
    message: Message,
    buffer: Vec<u32>,
    completion: Arc<Completion>,
}

impl Message {
    /// A few messages among `size` ranks that make so many `calls`. Large ones need `has_room` in the links.
    pub fn plan(size: usize, calls: usize, has_room: bool, random: &mut Random) -> Vec<Self> {
        // Each rank posts all its sends at once, and all its receives, so those of one tag match in this order.
        let times: Vec<_> = (0..size).map(|_| [(); 2].map(|()| 1 + random.below(calls))).collect();
        let count = if size > 1 && random.one_in(2) { 1 + random.below(8) } else { 0 };
        let message = |index| {
            let from = random.skewed(size - 1);
            let (to, is_from_any) = ((from + 1 + random.skewed(size - 2)) % size, random.one_in(4));
            Self {
                from,
                to,
                tag: if is_from_any { 2 + index as u64 } else { random.below(2) as u64 },
                is_from_any,
                count: random.skewed(40) + if has_room && random.one_in(4) { ANNOUNCED_COUNT } else { 0 },
                posted_at: [times[from][0], times[to][1]],
                is_detached: random.one_in(2),
                salt: random.word(),
            }
        };
        (0..count).map(message).collect()
    }

    /// The ranks with which `rank` exchanges any of `messages`.
    pub fn peers(messages: &[Self], rank: usize) -> BTreeSet<usize> {
        let own = messages.iter().filter(|message| [message.from, message.to].contains(&rank));
        own.map(|message| message.from + message.to - rank).collect()
    }

    fn data(&self) -> Vec<u32> {
        let mut random = Random(self.salt);
        (0..self.count).map(|_| random.word() as u32).collect()
    }
}

impl Messages {
    pub fn new(mesh: Mesh, reporter: &Reporter) -> Self {
        let log = MessageLog::new(Arc::new(Meter::new(reporter.names.membership.clone(), false, None)));
        let device_options = crate::device::Options::new(&Settings::default(), Arc::default());
        Self {
            matcher: Matcher::new(mesh, reporter.clone(), log, device_options),
            reporter: reporter.clone(),
            posted: Vec::new(),
        }
    }

    /// Posts this rank's sends and receives among `messages` that come before the `call` of this number.
    pub fn post(&mut self, messages: &[Message], call: usize, timeout: Duration) {
        let group = &self.reporter.names.membership;
        for (index, &message) in messages.iter().enumerate() {
            let Message { from, to, tag, is_from_any, count, posted_at, .. } = message;
            let (mut buffer, is_send) = (message.data(), from == group.rank());
            let transfer = if is_send && posted_at[0] == call {
                Transfer::send(group, buffer.view_mut(), to, tag)
            } else if to == group.rank() && posted_at[1] == call {
                buffer = vec![0; count + index % 2];
                Transfer::receive(group, buffer.view_mut(), (!is_from_any).then_some(from), tag)
            } else {
                continue;
            };
            let completion = Arc::new(Completion::new(1, timeout));
            self.matcher.post([transfer.expect("the arguments are valid")], &completion);
            self.posted.push(Posted { index, message, buffer, completion });
        }
    }

    /// Starts the timeouts of those that this rank waits for.
    pub fn begin_wait(&self, now: Instant) {
        self.awaited().for_each(|completion| completion.begin_wait(now));
    }

    pub fn is_waiting(&self) -> bool {
        self.awaited().any(|completion| !completion.is_done())
    }

    /// How each has ended, once none is unfinished. See [`Log::transfers`](super::log::Log::transfers).
    pub fn outcomes(&self) -> Vec<(usize, Result<bool>)> {
        let outcome = |Posted { index, message, buffer, completion }: &Posted| {
            assert!(completion.is_done(), "a transfer was dropped");
            let is_send = message.from == self.reporter.names.membership.rank();
            let is_right = |received: crate::Received| {
                (is_send || (received.from, received.count) == (message.from, message.count))
                    && buffer[..message.count] == message.data()
            };
            (*index, completion.result().map(is_right))
        };
        self.posted.iter().map(outcome).collect()
    }

    fn awaited(&self) -> impl Iterator<Item = &Completion> {
        let rank = self.reporter.names.membership.rank();
        let awaited = self.posted.iter().filter(move |posted| posted.message.to == rank || !posted.message.is_detached);
        awaited.map(|posted| &*posted.completion)
    }
}
