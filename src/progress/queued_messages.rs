//! Follows a group's messages from when they are put on their streams until those have passed them.
//!
//! Streams wait for these messages, here or at a peer, so their matcher must not get stuck in the driver while a stream
//! waits. It has a thread of its own, since the rank's and the collectives' threads both stage calls. And its own
//! staged messages take turns with the calls that [hold](super::holds) streams, in the order they were made:
//!
//! - While anything is staged, a receive is put on its stream only once its message has arrived.
//! - No staged message begins while the rank holds a stream and the group has messages that are not staged.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::WORKER_SPIN;
use super::context::Context;
use super::holds::Hold;
use super::worker::{Need, Worker};
use crate::completion::Completion;
use crate::device::{self, MessageQueue, QueuedMessage, WaitingStream};
use crate::message::{Matcher, Transfer};
use crate::{Error, ErrorKind, Result};

pub(super) struct QueuedMessages {
    context: Arc<Context>,
    pub worker: Arc<Worker>,
    /// Only callers lock it. It is gone once the group is closed.
    queue: Mutex<Option<MessageQueue>>,
    /// No driver function is called under this lock.
    followed: Mutex<Vec<Followed>>,
}

/// The stream's side of a message, which is one part of the call that ends in `completion`.
struct Followed {
    message: Arc<QueuedMessage>,
    completion: Arc<Completion>,
    /// What callers wait for, which for an early receive is its arrival.
    awaited: Arc<Completion>,
    /// When it was first found to wait for its stream, since an earlier message last ended.
    stalled_since: Option<Instant>,
    /// When a caller was last found to be waiting for it with a limit beyond its timeout.
    extended_at: Option<Instant>,
    _hold: Option<(Hold, WaitingStream)>,
}

impl QueuedMessages {
    pub fn start(context: Arc<Context>, options: device::Options) -> io::Result<Self> {
        let worker = Arc::new(Worker::start("allhands-match", WORKER_SPIN, context.runtime.crowded)?);
        Ok(Self { context, worker, queue: Mutex::new(Some(MessageQueue::new(options))), followed: Mutex::default() })
    }

    /// The pinned memory for `transfer`, unless it cannot be queued.
    pub fn prepare(&self, transfer: &Transfer) -> Option<Arc<QueuedMessage>> {
        let buffer = transfer.queueable_buffer()?;
        // A staged message shows the error, where a queued one would hide it.
        if self.context.membership().fault().is_some() || self.context.draining.error().is_some() {
            return None;
        }
        let prepared = self.queue.lock().as_mut()?.prepare(buffer, transfer.is_send);
        prepared.inspect_err(|reason| tracing::debug!(%transfer, %reason, "staged, not queued")).ok()
    }

    /// Makes each of `messages` a part of the call that ends in `completion`, and says whether they may go on their
    /// streams now. If so, [`put`](Self::put) or [`withdraw`](Self::withdraw) must follow.
    pub fn admit(
        &self,
        messages: &[Arc<QueuedMessage>],
        completion: &Arc<Completion>,
        awaited: &Arc<Completion>,
    ) -> Result<bool> {
        let holds_stream = |message: &QueuedMessage| !message.is_send && message.outcome().is_none();
        let _waiting = messages.iter().any(|message| holds_stream(message)).then(WaitingStream::once_nothing_is_freed);
        let mut followed = self.followed.lock();
        self.context.check_open()?;
        // A staged call's copies could land behind the wait in a hardware queue, and the sender may need them first.
        if messages.iter().any(|message| holds_stream(message)) && device::is_anything_staged() {
            return Ok(false);
        }
        followed.extend(messages.iter().map(|message| Followed {
            message: message.clone(),
            completion: completion.clone(),
            awaited: awaited.clone(),
            stalled_since: None,
            extended_at: None,
            _hold: holds_stream(message).then(|| (self.context.runtime.holds.add(), WaitingStream::new())),
        }));
        Ok(true)
    }

    /// Forgets the messages of a call that was admitted and could not be posted.
    pub fn withdraw(&self, completion: &Arc<Completion>) {
        self.followed.lock().retain(|followed| !Arc::ptr_eq(&followed.completion, completion));
    }

    /// Puts `message` on its stream. Its transfer ends in `completion`.
    ///
    /// # Safety
    /// It has been admitted and not put, and its buffer lasts until its stream has passed it.
    pub unsafe fn put(&self, message: &QueuedMessage, completion: &Completion) {
        if !message.is_send {
            // The stream waits in a thread's place, so the timeout runs.
            completion.begin_wait(*completion.awaited_since.get_or_init(Instant::now));
        }
        self.worker.wakeup.wake();
        let fail = |error: &Error| _ = self.context.reporter.raise(error.kind(), &format!("met {error}"));
        // SAFETY: an admitted message is kept until it is done or drained, and the caller vouches for the rest.
        unsafe { message.put(fail) };
    }

    /// Ends the messages that have failed or that their streams have passed, and says whether there were any.
    pub fn step(&self) -> bool {
        let fault = self.context.membership().fault();
        let mut is_any = false;
        let has_ended = |Followed { message, stalled_since, .. }: &mut Followed| {
            // A stream that passes earlier messages is not stuck, however far the host has run ahead of it.
            stalled_since.take_if(|_| is_any);
            let has_ended =
                message.outcome().is_some_and(|outcome| outcome.is_err() || message.is_done() || fault.is_some());
            is_any |= has_ended;
            has_ended
        };
        let ended: Vec<_> = self.followed.lock().extract_if(.., has_ended).collect();
        for Followed { message, completion, .. } in ended {
            let error = match (message.outcome(), &fault) {
                (Some(Err(error)), _) => error.clone(),
                (_, Some(fault)) if !message.is_done() => self.context.reporter.names.explain("receive", fault),
                _ => {
                    // The caller's next message must find this one's memory free.
                    drop(message);
                    completion.complete(Ok(None));
                    continue;
                }
            };
            self.context.draining.fail(message, completion, error);
        }
        is_any
    }

    /// Times out the receives that have their messages or that their streams have not reached, and says when to look
    /// at them again. The matcher does that for the other messages.
    pub fn handle_stalls(&self) -> Need {
        let (now, mut need, mut overdue) = (Instant::now(), Need::Nothing, None::<Duration>);
        let holds = &self.context.runtime.holds;
        let factor = holds.stream_timeout_factor();
        for Followed { message, awaited, stalled_since, extended_at, .. } in self.followed.lock().iter_mut() {
            let has_arrived = message.outcome().is_some();
            if has_arrived || message.is_unreached_receive() {
                let since = *stalled_since.get_or_insert(now);
                // Until then the matcher is busy with it, and so comes back here.
                if has_arrived {
                    need = need.min(Need::Within(device::poll_interval(now - since)));
                }
                if !awaited.is_done() && awaited.waited(now).is_none() {
                    *extended_at = Some(now);
                }
                let stalled = now - extended_at.map_or(since, |extended_at| since.max(extended_at));
                overdue = overdue.or(Some(awaited.timeout).filter(|&timeout| stalled / factor >= timeout));
            } else if !message.is_send {
                *stalled_since = None;
                holds.note_stall();
            }
        }
        if let Some(timeout) = overdue {
            self.context.reporter.raise(ErrorKind::Timeout, &device::stuck(timeout));
        }
        need
    }

    /// Whether one of the staged messages of `matcher` may begin to use the driver.
    pub fn may_stage(&self, matcher: &mut Matcher) -> bool {
        !(self.context.runtime.holds.is_any() && (self.has_any_on_streams() || matcher.has_host_transfers()))
    }

    /// An early receive is on no stream until it is put, and so counts neither here nor in the next method.
    pub fn has_any_on_streams(&self) -> bool {
        !self.followed.lock().is_empty()
    }

    /// Whether a stream has yet to pass a receive.
    pub fn has_receives_on_streams(&self) -> bool {
        self.followed.lock().iter().any(|followed| !followed.message.is_send)
    }

    /// Ends the worker. No message may be left, nor be admitted any more.
    pub fn stop(&self) {
        self.worker.stop();
        // A caller that has the queue may be blocked in the driver.
        drop(self.queue.try_lock().and_then(|mut queue| queue.take()));
    }
}
