//! What a group can tell about itself.

use std::time::Duration;

use super::exporter::Exporter;
use crate::progress::Purpose;
use crate::settings::Settings;
use crate::{Group, Op, Result, Stats, insight};

/// Seeing inside a group. The manual (`docs/diagnosing.md`) also has the timeline, which needs no call.
impl Group {
    /// This rank's counters. Any thread may read them, also while a call is stuck. In a forked child they are empty.
    ///
    /// ```
    /// # use allhands::{Collective, Op};
    /// allhands::testing::run(2, |group| {
    ///     group.all_reduce(&mut [0f32; 256], Op::Sum).unwrap();
    ///     assert_eq!(group.stats().collective(Collective::AllReduce).bytes, 1024);
    ///     println!("{}", group.stats());
    /// });
    /// ```
    pub fn stats(&self) -> Stats {
        self.communicator.inspect().stats()
    }

    /// For each rank, how long it has held up the others since the group formed: the longest that any one rank has
    /// waited for it, less the time that it has waited itself. A rank that only passes a delay on, as in a ring or a
    /// tree, therefore gets none of it. This is a collective call, and every rank gets the same answer.
    pub fn delays(&self) -> Result<Vec<Duration>> {
        let (stats, size) = (self.stats(), self.size());
        let mut nanoseconds = vec![0; 2 * size];
        nanoseconds.iter_mut().zip(&stats.waited_for).for_each(|(slot, time)| *slot = time.as_nanos() as u64);
        nanoseconds[size + self.rank()] = stats.waited().as_nanos() as u64;
        self.all_reduce(&mut nanoseconds, Op::Max).map_err(|error| error.within("delays"))?;
        Ok(insight::delays(&nanoseconds[..size], &nanoseconds[size..]))
    }

    /// This rank's recent calls, their states, the group's error and whom it is waiting for, as versioned JSON. Any
    /// thread may ask, also while a call is stuck. [`Builder::flight_recorder`](crate::Builder::flight_recorder) has it
    /// written on failure.
    ///
    /// # Errors
    /// In a forked child.
    pub fn flight_record(&self) -> Result<String> {
        self.communicator.inspect().flight_record()
    }

    /// Starts the timeline, if the settings ask for one. All ranks of the first group call this once it has formed.
    pub(crate) fn start_timeline(&self, timeout: Duration) -> Result<()> {
        let context = self.context();
        let (runtime, settings) = (&context.runtime, &context.settings);
        let (Some(backlog), Some(directory)) = (&runtime.backlog, &settings.timeline) else { return Ok(()) };
        // Rank 0 gets a link from every rank, and must not run out of descriptors for the sake of their stripes.
        let settings = Settings { streams: Some(1), flight_recorder: None, timing: false, ..settings.clone() };
        let group = self.with_timeout(timeout).derive(&Vec::from_iter(0..self.size()), settings, Purpose::Internal)?;
        let exporter = Exporter::start(group, &context.reporter.names, backlog.clone(), directory)?;
        runtime.close_internal_with(|| exporter.finish());
        Ok(())
    }
}
