//! Counts and times a group's calls.
//!
//! Counts have one writer at a time, and so need no lock. Times are behind one, which is taken only where a clock has
//! been read: once a wait is long, or with timing on. Nobody holds it while waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use allhands_transport::{KEPT_CALLS, Membership};
use parking_lot::Mutex;

use super::timeline::Track;
use super::{CallStats, Stats};
use crate::{Collective, Error};

/// The kinds of call are the collectives, and then these.
const SENDS: usize = Collective::ALL.len();
const RECEIVES: usize = SENDS + 1;
const KINDS: usize = RECEIVES + 1;

/// One rank's measurements in one group.
pub(crate) struct Meter {
    counts: [Count; KINDS],
    pub(super) is_timing: bool,
    /// Whether the current collective is in a long wait, or is timed: whether its end must take the lock.
    is_measuring: AtomicBool,
    times: Mutex<Times>,
    membership: Arc<Membership>,
    pub track: Option<Track>,
}

#[derive(Default)]
struct Count {
    calls: AtomicU64,
    bytes: AtomicU64,
}

struct Times {
    kinds: [Spent; KINDS],
    waited_for: Vec<Duration>,
    /// The latest collectives that have any times, each with its number, in the places that the journal gives them.
    recent: Vec<(u64, Spent)>,
    /// When the current collective began, if it is timed.
    began: Option<Instant>,
    /// The collective that is in a long wait, and up to when that has been counted.
    wait: Option<(Collective, Instant)>,
    /// Whom it waits for, in rising order.
    awaited: Vec<usize>,
}

/// A send or a receive, as it stands or as it ended.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub is_send: bool,
    /// Missing in a receive from anyone, until it is matched.
    pub peer: Option<usize>,
    pub tag: u64,
    pub bytes: usize,
    /// How long a caller has been held up by it.
    pub waited: Duration,
    pub has_failed: bool,
}

/// How long something waited for other ranks, and how long it took if it was timed.
#[derive(Clone, Copy, Default)]
pub(super) struct Spent {
    pub waited: Duration,
    pub time: Duration,
}

impl Meter {
    /// A `track` turns timing on.
    pub fn new(membership: Arc<Membership>, is_timing: bool, track: Option<Track>) -> Self {
        let (size, is_timing) = (membership.members().len(), is_timing || track.is_some());
        let times = Times {
            kinds: Default::default(),
            waited_for: vec![Duration::ZERO; size],
            recent: vec![Default::default(); KEPT_CALLS as usize],
            began: None,
            wait: None,
            awaited: Vec::with_capacity(size),
        };
        Self {
            counts: Default::default(),
            is_timing,
            is_measuring: false.into(),
            times: times.into(),
            membership,
            track,
        }
    }

    /// A collective has got its number.
    #[inline]
    pub fn begin(&self) {
        if self.is_timing {
            self.start_clock();
        }
    }

    /// The collective has not moved `since`, and now waits for `ranks`, in rising order. Call this again whenever they
    /// may have changed.
    #[cold]
    pub fn wait(&self, collective: Collective, since: Instant, ranks: &[usize]) {
        let (now, times) = (Instant::now(), &mut *self.times.lock());
        let from = if times.wait.is_some() { now } else { since };
        self.count_wait(times, now);
        if times.awaited != ranks {
            ranks.clone_into(&mut times.awaited);
            self.track.iter().for_each(|track| track.wait(from, &times.awaited));
        }
        times.wait = Some((collective, from));
        self.is_measuring.store(true, Relaxed);
    }

    /// The collective has moved.
    #[inline]
    pub fn resume(&self) {
        if self.is_measuring.load(Relaxed) {
            self.end_wait();
        }
    }

    /// The collective has succeeded, with a size of `bytes`.
    #[inline]
    pub fn finish(&self, collective: Collective, bytes: usize) {
        self.counts[collective as usize].add(bytes);
        if self.is_measuring.load(Relaxed) {
            self.stop_clock(collective, None);
        }
    }

    /// The collective has failed. The ranks that it was waiting for are remembered.
    #[cold]
    pub fn fail(&self, collective: Collective, error: &Error) {
        self.stop_clock(collective, Some(error));
    }

    /// A send or a receive has ended, after `time` if it was timed.
    #[inline]
    pub(super) fn end_message(&self, message: &Message, time: Option<Duration>) {
        let kind = if message.is_send { SENDS } else { RECEIVES };
        if !message.has_failed {
            self.counts[kind].add(message.bytes);
        }
        if time.is_some() || !message.waited.is_zero() {
            let mut times = self.times.lock();
            times.kinds[kind].time += time.unwrap_or_default();
            times.kinds[kind].waited += message.waited;
            if let Some(peer) = message.peer {
                times.waited_for[peer] += message.waited;
            }
        }
    }

    /// The totals so far, with the waits of the `unfinished` messages. The cache is left out.
    pub fn read(&self, unfinished: &[Message]) -> Stats {
        let times = &mut *self.times.lock();
        self.count_wait(times, Instant::now());
        let mut kinds: [_; KINDS] = std::array::from_fn(|kind| CallStats {
            calls: self.counts[kind].calls.load(Relaxed),
            bytes: self.counts[kind].bytes.load(Relaxed),
            waited: times.kinds[kind].waited,
            time: self.is_timing.then_some(times.kinds[kind].time),
        });
        let (mut waited_for, mut waiting_for) = (times.waited_for.clone(), times.awaited.clone());
        for message in unfinished.iter().filter(|message| !message.waited.is_zero()) {
            kinds[if message.is_send { SENDS } else { RECEIVES }].waited += message.waited;
            if let Some(peer) = message.peer {
                waited_for[peer] += message.waited;
                waiting_for.push(peer);
            }
        }
        waiting_for.sort_unstable();
        waiting_for.dedup();
        let [collectives @ .., sends, receives] = kinds;
        Stats { collectives, sends, receives, waited_for, waiting_for, ..Stats::default() }
    }

    /// The times of the collective of this number, which the journal still has.
    pub(super) fn spent(&self, number: u64) -> Spent {
        let (owner, spent) = self.times.lock().recent[(number % KEPT_CALLS) as usize];
        if owner == number { spent } else { Spent::default() }
    }

    #[cold]
    fn start_clock(&self) {
        let now = Instant::now();
        self.times.lock().began = Some(now);
        self.is_measuring.store(true, Relaxed);
        if let (Some(track), Some(stamp)) = (&self.track, self.membership.journal().latest()) {
            track.begin_call(now, stamp);
        }
    }

    #[cold]
    fn end_wait(&self) {
        let times = &mut *self.times.lock();
        if times.wait.is_some() {
            let now = Instant::now();
            self.count_wait(times, now);
            self.track.iter().for_each(|track| track.wait(now, &[]));
            times.wait = None;
            times.awaited.clear();
            self.is_measuring.store(times.began.is_some(), Relaxed);
        }
    }

    #[cold]
    fn stop_clock(&self, collective: Collective, error: Option<&Error>) {
        let (now, times) = (Instant::now(), &mut *self.times.lock());
        self.count_wait(times, now);
        times.wait = None;
        if error.is_none() {
            times.awaited.clear();
        }
        if let Some(began) = times.began.take() {
            self.accounts(times, collective).into_iter().for_each(|spent| spent.time += now - began);
            self.track.iter().for_each(|track| track.end_call(now, error));
        }
        self.is_measuring.store(false, Relaxed);
    }

    /// Counts the current wait up to `now`. One for no rank is for this rank's own device, and is not counted.
    fn count_wait(&self, times: &mut Times, now: Instant) {
        let Some((collective, counted)) = &mut times.wait else { return };
        let (collective, waited) = (*collective, now - *counted);
        *counted += waited;
        if !times.awaited.is_empty() {
            times.awaited.iter().for_each(|&rank| times.waited_for[rank] += waited);
            self.accounts(times, collective).into_iter().for_each(|spent| spent.waited += waited);
        }
    }

    /// Where the times of the current collective go: to its kind, and to the call itself.
    fn accounts<'a>(&self, times: &'a mut Times, collective: Collective) -> [&'a mut Spent; 2] {
        let number = self.membership.journal().begun().saturating_sub(1);
        let own = &mut times.recent[(number % KEPT_CALLS) as usize];
        if own.0 != number {
            *own = (number, Spent::default());
        }
        [&mut times.kinds[collective as usize], &mut own.1]
    }
}

impl Count {
    #[inline]
    fn add(&self, bytes: usize) {
        add(&self.calls, 1);
        add(&self.bytes, bytes as u64);
    }
}

/// Adds to a counter that has one writer at a time, and so needs no locked instruction.
#[inline]
pub(crate) fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}
