//! Reads a group's counters and writes its flight record. None of it needs the engine, so it works while a call is stuck.

use allhands_algorithms::Algorithm;

use super::collectives::Collectives;
use super::context::Context;
use super::messages::Messages;
use crate::collective::Counters;
use crate::insight::{Message, Record, Stats};
use crate::{Error, Result, unwind};

/// A view of all the parts of one group.
pub(crate) struct Inspector<'a> {
    pub(super) context: &'a Context,
    pub(super) collectives: &'a Collectives,
    pub(super) messages: &'a Messages,
    pub(super) cache_counters: &'a Counters,
}

impl Inspector<'_> {
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.collectives.last_algorithm()
    }

    pub fn stats(&self) -> Stats {
        if self.context.is_inherited() { Stats::default() } else { self.stats_with(&self.messages.inspect().1) }
    }

    pub fn flight_record(&self) -> Result<String> {
        self.context.check_process()?;
        Ok(self.record(self.context.first_error.get().or_else(|| self.fault())).to_json())
    }

    /// Call this before a user is given `error`.
    #[cold]
    pub(super) fn record_error(&self, error: &Error) {
        self.context.note_error(error);
        self.write_flight_record();
    }

    /// Writes the flight record of a group that has failed while no user was waiting. That is often the case on the
    /// rank that is to blame, such as one that never made the call.
    pub(super) fn record_fault(&self) {
        if self.context.settings.flight_recorder.is_some() {
            if let Some(error) = self.fault() {
                self.context.note_error(&error);
            }
            self.write_flight_record();
        }
    }

    /// Writes the flight record, if there is a directory for it and an error that it does not have yet.
    #[cold]
    pub(super) fn write_flight_record(&self) {
        let directory = self.context.settings.flight_recorder.as_ref();
        let Some(directory) = directory.filter(|_| !self.context.is_inherited()) else { return };
        let write = |error: &Error| match self.record(Some(error.clone())).write(directory) {
            Ok(path) => tracing::warn!(?path, "wrote a flight record"),
            Err(error) => tracing::error!(%error, ?directory, "the flight record cannot be written"),
        };
        // The log's subscriber is a user's code. Its panic must not end the progress thread, or unwind through a wait.
        self.context.first_error.write_once(|error| _ = unwind::catch(|| write(error)));
    }

    fn fault(&self) -> Option<Error> {
        self.context.membership().fault().map(|fault| self.context.reporter.names.describe(&fault))
    }

    fn record(&self, error: Option<Error>) -> Record<'_> {
        let (ended_messages, unfinished_messages) = self.messages.inspect();
        let (names, meter) = (&self.context.reporter.names, &self.context.meter);
        let (stats, queued) = (self.stats_with(&unfinished_messages), self.collectives.not_begun());
        Record { names, meter, stats, error, queued, ended_messages, unfinished_messages }
    }

    fn stats_with(&self, unfinished: &[Message]) -> Stats {
        let mut stats = self.context.meter.read(unfinished);
        stats.cache = self.cache_counters.read();
        stats.suspected = self.context.runtime.endpoint.suspected(self.context.membership());
        stats
    }
}
