//! Reading a group's counters and flight record. None of it needs the seat, so it works while a call is stuck.

use std::time::{Duration, Instant};

use super::Driver;
use crate::insight::{Message, Record};
use crate::{Error, ErrorKind, Result, Stats};

/// The matcher is only ever held briefly, unless by the very thread that asks: a waker runs under its lock.
const MAILROOM_PATIENCE: Duration = Duration::from_secs(1);

impl Driver {
    pub fn stats(&self) -> Stats {
        if self.is_inherited() { Stats::default() } else { self.stats_with(&self.messages().1) }
    }

    pub fn flight_record(&self) -> Result<String> {
        self.check_process()?;
        let error = self.failure.lock().clone();
        Ok(self.record(error.or_else(|| self.fault())).to_json())
    }

    /// Keeps the first error that a call has met, marks it on the timeline, and writes the flight record if there is a
    /// directory for it. Call it before the user hears of the error, who may exit at once.
    #[cold]
    pub(super) fn note_failure(&self, error: &Error) {
        let mut failure = self.failure.lock();
        // A rank that has left does not end the group, so a worse error may follow.
        let is_news = |known: &Error| known.kind() == ErrorKind::Left && error.kind() != ErrorKind::Left;
        if error.kind() == ErrorKind::Closed || !failure.as_ref().is_none_or(is_news) {
            return;
        }
        *failure = Some(error.clone());
        self.meter.track.iter().for_each(|track| track.fail(Instant::now(), error));
        let Some(directory) = &self.settings.flight_recorder else { return };
        match self.record(failure.clone()).write(directory) {
            Ok(path) => tracing::warn!(?path, "wrote a flight record"),
            Err(error) => tracing::error!(%error, ?directory, "the flight record cannot be written"),
        }
    }

    /// Writes the flight record of a group that has failed outside any call. The rank to blame is often such a one.
    pub(super) fn note_fault(&self) {
        if self.settings.flight_recorder.is_some() {
            self.fault().inspect(|error| self.note_failure(error));
        }
    }

    fn fault(&self) -> Option<Error> {
        self.membership().fault().map(|fault| self.reporter.names.describe(&fault))
    }

    fn record(&self, error: Option<Error>) -> Record<'_> {
        let (ended_messages, unfinished_messages) = self.messages();
        let (names, stats, queued) = (&self.reporter.names, self.stats_with(&unfinished_messages), self.queue.len());
        Record { names, meter: &self.meter, stats, error, queued, ended_messages, unfinished_messages }
    }

    fn stats_with(&self, unfinished: &[Message]) -> Stats {
        let mut stats = self.meter.read(unfinished);
        stats.cache = self.cache_counters.read();
        stats
    }

    /// The recent sends and receives that have ended, and all that have not.
    fn messages(&self) -> (Vec<Message>, Vec<Message>) {
        let mut guard = self.matcher.try_lock_for(MAILROOM_PATIENCE);
        let matcher = guard.as_mut().and_then(|guard| guard.as_mut());
        matcher.map(|matcher| (matcher.log.ended(), matcher.unfinished())).unwrap_or_default()
    }
}
