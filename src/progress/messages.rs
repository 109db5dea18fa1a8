//! Who runs a group's sends and receives: any caller for a moment, and the progress thread whenever a link stirs.
//!
//! Peers may send at any time, so a thread that is done with the matcher always leaves it armed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::{Fault, net};

use super::backoff::{Backoff, CALLER_SPIN};
use super::runtime::Need;
use super::{Driver, INTERRUPT_INTERVAL};
use crate::Result;
use crate::completion::Completion;
use crate::insight::MessageLog;
use crate::message::{Matcher, Transfer};

impl Driver {
    /// Posts sends and receives that end as one call. Their buffers must be left alone until the completion is done.
    /// With `will_wait`, the caller promises to wait for it next.
    pub fn post<const N: usize>(&self, transfers: [Transfer; N], will_wait: bool) -> Result<Arc<Completion>> {
        self.check_process()?;
        self.check_not_calling_back("send or receive")?;
        self.bury_orphans();
        let completion = Arc::new(Completion::new(N));
        let mut guard = self.matcher.lock();
        self.check_open()?;
        let matcher =
            self.open_matcher(&mut guard).map_err(|fault| self.reporter.names.explain(&transfers[0], &fault))?;
        let transfers = transfers.map(|transfer| transfer.ending_in(completion.clone(), &matcher.log));
        self.contain_mail(matcher, |matcher| transfers.into_iter().for_each(|transfer| matcher.post(transfer)));
        if !will_wait {
            self.leave_matcher(matcher);
        }
        Ok(completion)
    }

    /// Works on this thread until `completion` is done or nothing has moved for a while.
    pub(super) fn help_messages(&self, completion: &Completion, deadline: Option<Instant>) {
        let mut backoff = Backoff::new(self.runtime.crowded);
        let start = Instant::now();
        let until = deadline.map_or(start + INTERRUPT_INTERVAL, |deadline| deadline.min(start + INTERRUPT_INTERVAL));
        loop {
            let mut guard = self.matcher.lock();
            let Some(matcher) = &mut *guard else { return };
            matcher.mesh.waiting().disarm();
            let moved = self.pump(matcher);
            if completion.is_done() || moved && Instant::now() >= until {
                return self.leave_matcher(matcher);
            }
            drop(guard);
            if moved {
                backoff.reset();
                continue;
            }
            let is_spinning = backoff.spin(CALLER_SPIN);
            backoff.long_since().inspect(|&since| _ = completion.awaited_since.set(since));
            if !is_spinning {
                return self.matcher.lock().iter_mut().for_each(|matcher| self.leave_matcher(matcher));
            }
        }
    }

    /// Does one pass on the progress thread. If it is `drowsy`, it also prepares for that thread's sleep.
    pub(super) fn serve_messages(&self, drowsy: bool) -> Need {
        let mut guard = self.matcher.lock();
        let is_wanted = || drowsy && self.membership().has_arrival(net::Lane::Message) && self.check_open().is_ok();
        if guard.is_none() && !is_wanted() {
            return Need::Nothing;
        }
        let Ok(matcher) = self.open_matcher(&mut guard) else { return Need::Nothing };
        if drowsy {
            matcher.mesh.waiting().sleep(Duration::ZERO);
            matcher.mesh.waiting().arm();
        }
        match (self.pump(matcher), matcher.is_busy()) {
            (true, _) => Need::Now,
            (false, true) if drowsy => Need::Within(self.contain_mail(matcher, |matcher| matcher.tend(Instant::now()))),
            (false, true) => Need::Within(Duration::ZERO),
            (false, false) => Need::Nothing,
        }
    }

    fn leave_matcher(&self, matcher: &mut Matcher) {
        // The first try may bring up the link whose memory there is to arm, so each try arms anew.
        let unfinished = (0..2).all(|_| {
            matcher.mesh.waiting().arm();
            self.pump(matcher)
        });
        if unfinished || matcher.is_busy() {
            self.runtime.wake();
        }
    }

    fn pump(&self, matcher: &mut Matcher) -> bool {
        self.contain_mail(matcher, Matcher::pump)
    }

    /// As [`contain`](Self::contain), but a panic also ends every transfer, since a later pass may not get that far.
    fn contain_mail<T: Default>(&self, matcher: &mut Matcher, work: impl FnOnce(&mut Matcher) -> T) -> T {
        self.contain(|| work(matcher)).unwrap_or_else(|fault| {
            let _ = self.contain(|| matcher.fail_all(&fault));
            T::default()
        })
    }

    /// A matcher that cannot be made fails the group, since peers may be waiting for this rank's messages.
    fn open_matcher<'a>(&self, slot: &'a mut Option<Matcher>) -> Result<&'a mut Matcher, Fault> {
        if let Some(matcher) = slot {
            return Ok(matcher);
        }
        let mesh = self.runtime.mesh(self.membership(), &self.settings, net::Lane::Message, 0);
        let mesh = mesh.and_then(|mesh| self.runtime.worker.selector.register(&mesh).map(|()| mesh));
        let fail = |error| self.reporter.fail(Fault::exhausted(self.caller.rank, "setting up for messages", &error));
        let mesh = mesh.map_err(fail)?;
        let matcher = slot.insert(Matcher::new(mesh, self.reporter.clone(), MessageLog::new(self.meter.clone())));
        matcher.staging = crate::device::Options::new(&self.settings, self.cache_counters.pinned_bytes.clone());
        Ok(matcher)
    }
}
