//! The thread that takes a rank's timeline events to rank 0's file.
//!
//! A rank sends an **update**: a byte that says whether it is the last, and then trace events. Rank 0 writes them and
//! answers with its clock, so an empty update is how a rank reads that. Only `wait_for` is used, since a blocking call
//! would run the user's interrupt hook on this thread.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::Names;
use crate::insight::short_id;
use crate::insight::timeline::{Backlog, Clock, MAX_EVENT_BYTES, Phase, TraceEvent, TraceFile};
use crate::{Error, Group, Result};

/// How often the backlog is emptied, and so how much a killed job loses.
const TICK: Duration = Duration::from_millis(200);
/// How often rank 0's clock is read, and how many times in a row.
const CLOCK_INTERVAL: Duration = Duration::from_secs(2);
const CLOCK_READINGS: usize = 8;
/// How long a rank waits for rank 0 to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rank that is done waits for the others: rank 0 for their last updates, and they for its answers.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it then waits for its disk.
const DISK_TIMEOUT: Duration = Duration::from_secs(10);
/// An update takes no further event once it has this size.
const UPDATE_BYTES: usize = 256 << 10;
const TAG: u64 = 0;

/// The running thread.
pub(crate) struct Exporter {
    group: Group,
    /// Dropping it tells the thread to finish.
    running: Sender<()>,
    /// Disconnects when the thread has ended.
    ended: Receiver<()>,
    thread: JoinHandle<()>,
}

/// The thread's state.
struct Exporting {
    group: Group,
    backlog: Arc<Backlog>,
    running: Receiver<()>,
    clock: Clock,
    /// For each row, the time of its last event.
    latest: HashMap<u64, i64>,
    job: String,
    path: PathBuf,
    /// On a rank other than 0, it is made when rank 0 cannot be reached.
    file: Option<TraceFile>,
}

impl Exporter {
    /// `group` has all ranks, and is the exporter's alone. `names` are those of the first group.
    pub fn start(group: Group, names: &Names, backlog: Arc<Backlog>, directory: &Path) -> Result<Self> {
        let (rank, job, members) = (group.rank(), short_id(names.roster.job), &names.roster.members);
        let name = if rank == 0 { format!("timeline-{job}.json") } else { format!("timeline-{job}-rank{rank}.json") };
        // It must go on to carry the last events of a rank that panics.
        let group = group.with_timeout(ANSWER_TIMEOUT).on_panic(|_| {});
        let clock = Clock::new(members[rank].machine_key != members[0].machine_key);
        let ((running, receiver), path, latest) = (channel(), directory.join(name), HashMap::new());
        let mut exporting =
            Exporting { group: group.clone(), backlog, running: receiver, clock, latest, job, path, file: None };

        if rank == 0 {
            let about = |rank, name, at| TraceEvent::new(Phase::Metadata, "", name, rank, 0, at);
            let rows = (0..group.size()).flat_map(|rank| {
                let title = about(rank, "process_name", 0).with("name", names.rank(rank));
                [title, about(rank, "process_sort_index", 1).with("sort_index", rank)]
            });
            let refused = |error| Error::system(&format!("write the timeline in {directory:?}"), &error);
            exporting.write(&rows.collect::<Vec<_>>()).map_err(refused)?;
        }
        let (ending, ended) = channel();
        let thread = allhands_transport::spawn_thread("allhands-trace", move || {
            exporting.run();
            drop(ending);
        });
        Ok(Self { group, running, ended, thread: thread.map_err(|error| Error::system("start a thread", &error))? })
    }

    /// Delivers what is left, and leaves the exporter's group. Neither a stopped rank nor a hung disk can hold it up.
    pub fn finish(self) {
        drop(self.running);
        if !disconnects(&self.ended, CLOSING_TIMEOUT) {
            self.group.abort("it waits no longer for the timeline");
        }
        if disconnects(&self.ended, DISK_TIMEOUT) {
            // A panic there has been printed already.
            let _ = self.thread.join();
        } else {
            tracing::error!("the timeline's last events are not written, since the disk does not answer");
        }
        // An error of this group only means that some ranks have written their events to files of their own.
        let _ = self.group.with_timeout(CLOSING_TIMEOUT).close();
    }
}

impl Exporting {
    fn run(mut self) {
        let outcome = if self.group.rank() == 0 { self.collect() } else { self.deliver() };
        if let Err(error) = outcome.and_then(|()| self.write_alone()) {
            self.group.abort("it cannot write the timeline");
            tracing::error!(%error, path = ?self.path, "the timeline cannot be written");
        }
    }

    /// On rank 0: writes all ranks' events, for as long as others may send any.
    fn collect(&mut self) -> io::Result<()> {
        let (mut senders, mut next_tick) = (self.group.size() - 1, Instant::now());
        // The others may have nothing to say for any length of time.
        let without_timeout = self.group.with_timeout(Duration::MAX);
        let mut buffer = vec![0u8; UPDATE_BYTES + MAX_EVENT_BYTES];
        while senders > 0 {
            let Ok(work) = without_timeout.start_receive(buffer, None, TAG) else { break };
            loop {
                if Instant::now() >= next_tick {
                    let events = self.take_events();
                    self.write(&events)?;
                    next_tick = Instant::now() + TICK;
                }
                if work.wait_for(TICK) {
                    break;
                }
            }
            let Ok((update, received)) = work.wait() else { break };
            let Some((&is_last, text)) = update[..received.count].split_first() else { break };
            // Reading the events and writing them anew keeps a peer's text from being anything but text.
            let events = serde_json::Deserializer::from_slice(text).into_iter::<TraceEvent>().map_while(Result::ok);
            self.write(&events.filter(|event| event.pid == received.from).collect::<Vec<_>>())?;
            drop(self.group.start_send([self.now()], received.from, TAG));
            (senders, buffer) = (senders - usize::from(is_last != 0), update);
        }
        Ok(())
    }

    /// On the other ranks: sends events to rank 0, for as long as it takes them.
    fn deliver(&mut self) -> io::Result<()> {
        let mut clock_read: Option<Instant> = None;
        loop {
            let is_finished = self.is_finished(if clock_read.is_some() { TICK } else { Duration::ZERO });
            if clock_read.is_none_or(|read| read.elapsed() >= CLOCK_INTERVAL) {
                if !(0..CLOCK_READINGS).all(|_| self.send(vec![0])) {
                    return Ok(());
                }
                clock_read = Some(Instant::now());
            }
            let events = self.take_events();
            let mut rest = &events[..];
            while !rest.is_empty() {
                let (mut update, mut count) = (vec![0], 0);
                while count < rest.len() && update.len() < UPDATE_BYTES {
                    rest[count].write(&mut update);
                    count += 1;
                }
                if !self.send(update) {
                    return self.write(rest);
                }
                rest = &rest[count..];
            }
            if is_finished {
                self.send(vec![1]);
                return Ok(());
            }
        }
    }

    /// Writes this rank's events to its own file, until it is done.
    fn write_alone(&mut self) -> io::Result<()> {
        let mut is_finished = self.is_finished(Duration::ZERO);
        loop {
            let events = self.take_events();
            self.write(&events)?;
            if is_finished {
                return Ok(());
            }
            is_finished = self.is_finished(TICK);
        }
    }

    /// Says whether rank 0 has written `update`.
    fn send(&mut self, update: Vec<u8>) -> bool {
        let asked = self.now();
        let Ok(work) = self.group.start_send_recv(update, 0, [0i64], 0, TAG) else { return false };
        while !work.wait_for(ANSWER_TIMEOUT) {}
        work.wait().map(|(_, [theirs], _)| self.clock.observe(asked, theirs, self.now())).is_ok()
    }

    fn write(&mut self, events: &[TraceEvent]) -> io::Result<()> {
        match &mut self.file {
            _ if events.is_empty() => Ok(()),
            Some(file) => file.append(events),
            none => none.insert(TraceFile::create(&self.path, &self.job, self.group.rank())?).append(events),
        }
    }

    /// Empties the backlog. Times in a row strictly rise, even where a new reading has set the clock back.
    fn take_events(&mut self) -> Vec<TraceEvent> {
        let events = self.backlog.take().into_iter().map(|note| {
            let at = self.clock.translate((note.at - self.backlog.epoch).as_nanos() as i64);
            let latest = self.latest.entry(note.row).or_insert(0);
            *latest = at.max(latest.saturating_add(1));
            note.into_event(self.group.rank(), *latest)
        });
        events.collect()
    }

    /// Waits up to `limit` for this rank to close its last group.
    fn is_finished(&self, limit: Duration) -> bool {
        disconnects(&self.running, limit)
    }

    fn now(&self) -> i64 {
        self.backlog.epoch.elapsed().as_nanos() as i64
    }
}

/// Waits up to `limit` for the other end of a channel to be dropped, and says whether it has been.
fn disconnects(channel: &Receiver<()>, limit: Duration) -> bool {
    channel.recv_timeout(limit) == Err(RecvTimeoutError::Disconnected)
}

#[cfg(test)]
mod tests {
    use allhands_transport::roster::{Member, Roster};
    use allhands_transport::{Membership, Stamp};
    use serde_json::Value;

    use super::*;
    use crate::insight::timeline::Track;
    use crate::testing::Harness;

    #[test]
    fn one_moment_has_one_time_on_ranks_whose_clocks_are_seconds_apart() {
        let (directory, moment) = (tempfile::tempdir().unwrap(), Instant::now());
        let path = directory.path().to_owned();
        Harness::on_hosts(&[0, 1, 2]).run(move |group| {
            let roster = Arc::new(Roster { job: 0, members: vec![Member::of_this_process(Vec::new(), None); 3] });
            let membership = Arc::new(Membership::new(0, vec![0, 1, 2], 0, group.rank(), Box::new(|| ())).unwrap());
            let (names, mut backlog) = (Names { roster, membership, group: None }, Backlog::new());
            backlog.epoch = moment - Duration::from_secs([5, 1, 9][group.rank()]);
            let backlog = Arc::new(backlog);
            Track::new(&backlog, names.clone()).begin_call(moment + Duration::from_secs(100), Stamp::default());
            Exporter::start(group, &names, backlog, &path).unwrap().finish();
        });
        let file = std::fs::read(directory.path().join("timeline-00000000.json")).unwrap();
        let events: Vec<Value> = serde_json::from_slice(&file).unwrap();
        let times = events.iter().filter(|event| event["ph"] == "B").map(|event| event["ts"].as_f64().unwrap() / 1e6);
        assert_eq!(times.map(f64::round).collect::<Vec<_>>(), [105.0; 3]);
    }
}
