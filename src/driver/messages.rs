//! Who runs a group's sends and receives: any caller for a moment, and the progress thread whenever a link stirs.
//!
//! Peers may send at any time, so a thread that is done with the mailroom always leaves it armed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::{Fault, net};

use super::runtime::Need;
use super::{Driver, INTERRUPT_INTERVAL};
use crate::Result;
use crate::engine::{CALLER_SPIN, Pace};
use crate::insight::MessageLog;
use crate::mail::{Letter, Mailroom};
use crate::work::Completion;

impl Driver {
    /// Posts sends and receives that end as one call. Their buffers must be left alone until the completion is done.
    /// With `will_wait`, the caller promises to wait for it next.
    pub fn post<const N: usize>(&self, letters: [Letter; N], will_wait: bool) -> Result<Arc<Completion>> {
        self.check_process()?;
        self.check_not_calling_back("send or receive")?;
        self.bury_orphans();
        let completion = Arc::new(Completion::new(N));
        let mut guard = self.mailroom.lock();
        self.check_open()?;
        let mailroom =
            self.open_mailroom(&mut guard).map_err(|fault| self.reporter.names.explain(&letters[0], &fault))?;
        let letters = letters.map(|letter| letter.ending_in(completion.clone(), &mailroom.log));
        self.contain_mail(mailroom, |mailroom| letters.into_iter().for_each(|letter| mailroom.post(letter)));
        if !will_wait {
            self.leave_mailroom(mailroom);
        }
        Ok(completion)
    }

    /// Works on this thread until `completion` is done or nothing has moved for a while.
    pub(super) fn help_messages(&self, completion: &Completion, deadline: Option<Instant>) {
        let mut pace = Pace::new(self.runtime.crowded);
        let start = Instant::now();
        let until = deadline.map_or(start + INTERRUPT_INTERVAL, |deadline| deadline.min(start + INTERRUPT_INTERVAL));
        loop {
            let mut guard = self.mailroom.lock();
            let Some(mailroom) = &mut *guard else { return };
            mailroom.mesh.disarm();
            let moved = self.pump(mailroom);
            if completion.is_done() || moved && Instant::now() >= until {
                return self.leave_mailroom(mailroom);
            }
            drop(guard);
            if moved {
                pace.reset();
                continue;
            }
            let is_spinning = pace.spin(CALLER_SPIN);
            pace.long_since().inspect(|&since| _ = completion.awaited_since.set(since));
            if !is_spinning {
                return self.mailroom.lock().iter_mut().for_each(|mailroom| self.leave_mailroom(mailroom));
            }
        }
    }

    /// Does one pass on the progress thread. If it is `drowsy`, it also prepares for that thread's sleep.
    pub(super) fn serve_messages(&self, drowsy: bool) -> Need {
        let mut guard = self.mailroom.lock();
        let is_wanted = || drowsy && self.membership().has_arrival(net::Lane::Message) && self.check_open().is_ok();
        if guard.is_none() && !is_wanted() {
            return Need::Nothing;
        }
        let Ok(mailroom) = self.open_mailroom(&mut guard) else { return Need::Nothing };
        if drowsy {
            mailroom.mesh.sleep(Duration::ZERO);
            mailroom.mesh.arm();
        }
        match (self.pump(mailroom), mailroom.is_busy()) {
            (true, _) => Need::Now,
            (false, true) if drowsy => {
                Need::Within(self.contain_mail(mailroom, |mailroom| mailroom.tend(Instant::now())))
            }
            (false, true) => Need::Within(Duration::ZERO),
            (false, false) => Need::Nothing,
        }
    }

    fn leave_mailroom(&self, mailroom: &mut Mailroom) {
        // The first try may bring up the link whose memory there is to arm, so each try arms anew.
        let unfinished = (0..2).all(|_| {
            mailroom.mesh.arm();
            self.pump(mailroom)
        });
        if unfinished || mailroom.is_busy() {
            self.runtime.wake();
        }
    }

    fn pump(&self, mailroom: &mut Mailroom) -> bool {
        self.contain_mail(mailroom, Mailroom::pump)
    }

    /// As [`contain`](Self::contain), but a panic also ends every letter, since a later pass may not get that far.
    fn contain_mail<T: Default>(&self, mailroom: &mut Mailroom, work: impl FnOnce(&mut Mailroom) -> T) -> T {
        self.contain(|| work(mailroom)).unwrap_or_else(|fault| {
            let _ = self.contain(|| mailroom.fail_all(&fault));
            T::default()
        })
    }

    /// A mailroom that cannot be made fails the group, since peers may be waiting for this rank's messages.
    fn open_mailroom<'a>(&self, slot: &'a mut Option<Mailroom>) -> Result<&'a mut Mailroom, Fault> {
        if let Some(mailroom) = slot {
            return Ok(mailroom);
        }
        let mesh = self.runtime.mesh(self.membership(), &self.settings, net::Lane::Message, 0);
        let mesh = mesh.and_then(|mesh| self.runtime.worker.alarm.watch(&mesh).map(|()| mesh));
        let fail = |error| self.reporter.fail(Fault::exhausted(self.caller.rank, "setting up for messages", &error));
        let mesh = mesh.map_err(fail)?;
        let mailroom = slot.insert(Mailroom::new(mesh, self.reporter.clone(), MessageLog::new(self.meter.clone())));
        mailroom.staging = crate::device::Options::new(&self.settings, &self.cache_counters);
        Ok(mailroom)
    }
}
