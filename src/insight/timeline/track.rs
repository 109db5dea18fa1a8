//! What a rank's groups note for the timeline, and how it becomes trace events.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use allhands_transport::Stamp;
use allhands_transport::roster::plain_text;
use parking_lot::Mutex;

use super::file::{Phase, TraceEvent};
use crate::Error;
use crate::error::{Names, list};
use crate::signature::Signature;

/// While this many notes wait for the exporter, no slice begins. Those that have begun still end.
const MAX_NOTES: usize = 1 << 16;

/// One rank's notes that the exporter has yet to take.
pub(crate) struct Backlog {
    /// The zero of this rank's clock.
    pub(crate) epoch: Instant,
    notes: Mutex<Vec<Note>>,
    left_out: AtomicU64,
    /// Numbers the rows and the messages.
    next_id: AtomicU64,
}

/// One group's rows of the timeline: one for its collectives with their waits, and one for its messages.
pub(crate) struct Track {
    backlog: Arc<Backlog>,
    /// The first row. The second follows it.
    row: u64,
    names: Names,
    is_call_open: AtomicBool,
    is_wait_open: AtomicBool,
}

/// An event whose words and place on rank 0's clock are left for the exporter to work out.
pub(crate) struct Note {
    pub at: Instant,
    pub row: u64,
    what: What,
}

enum What {
    Row(String),
    Call(Stamp),
    Wait(String),
    End(Option<Error>),
    Message(u64, String),
    MessageEnd(u64, Option<Error>),
    Failure(Error),
    LeftOut(u64),
}

impl Backlog {
    pub fn new() -> Self {
        Self { epoch: Instant::now(), notes: Mutex::default(), left_out: 0.into(), next_id: 1.into() }
    }

    pub(crate) fn take(&self) -> Vec<Note> {
        let mut notes = std::mem::take(&mut *self.notes.lock());
        if let count @ 1.. = self.left_out.swap(0, Relaxed) {
            notes.push(Note { at: Instant::now(), row: 0, what: What::LeftOut(count) });
        }
        notes
    }

    /// Notes the beginning of something if there is room, and says whether there was.
    fn begin(&self, at: Instant, row: u64, what: What) -> bool {
        let mut notes = self.notes.lock();
        let has_room = notes.len() < MAX_NOTES;
        if has_room {
            notes.push(Note { at, row, what });
        } else {
            self.left_out.fetch_add(1, Relaxed);
        }
        has_room
    }

    fn end(&self, at: Instant, row: u64, what: What) {
        self.notes.lock().push(Note { at, row, what });
    }
}

impl Track {
    pub fn new(backlog: &Arc<Backlog>, names: Names) -> Self {
        let row = backlog.next_id.fetch_add(2, Relaxed);
        let name = match &names.group {
            Some(name) => plain_text(name),
            None if row == 1 => "world".into(),
            None => format!("subgroup of {}", list(names.membership.members())),
        };
        backlog.begin(Instant::now(), row, What::Row(name));
        Self { backlog: backlog.clone(), row, names, is_call_open: false.into(), is_wait_open: false.into() }
    }

    pub fn begin_call(&self, at: Instant, stamp: Stamp) {
        self.is_call_open.store(self.backlog.begin(at, self.row, What::Call(stamp)), Relaxed);
    }

    /// From `at` on the call waits for `ranks`, or for none. They are shown as the first group numbers them.
    pub fn wait(&self, at: Instant, ranks: &[usize]) {
        if self.is_wait_open.swap(false, Relaxed) {
            self.backlog.end(at, self.row, What::End(None));
        }
        if !ranks.is_empty() && self.is_call_open.load(Relaxed) {
            let mut members: Vec<_> = ranks.iter().map(|&rank| self.names.membership.members()[rank]).collect();
            members.sort_unstable();
            self.is_wait_open.store(self.backlog.begin(at, self.row, What::Wait(list(&members))), Relaxed);
        }
    }

    pub fn end_call(&self, at: Instant, error: Option<&Error>) {
        self.wait(at, &[]);
        if self.is_call_open.swap(false, Relaxed) {
            self.backlog.end(at, self.row, What::End(error.cloned()));
        }
    }

    /// Marks the group's failure. A call that is made after it never begins, and so has no slice to show it.
    pub fn fail(&self, at: Instant, error: &Error) {
        self.backlog.begin(at, self.row, What::Failure(error.clone()));
    }

    /// Returns what [`end_message`](Self::end_message) needs, unless the message is left out.
    pub fn begin_message(&self, at: Instant, label: String) -> Option<u64> {
        let id = self.backlog.next_id.fetch_add(1, Relaxed);
        self.backlog.begin(at, self.row + 1, What::Message(id, label)).then_some(id)
    }

    pub fn end_message(&self, at: Instant, id: u64, error: Option<&Error>) {
        self.backlog.end(at, self.row + 1, What::MessageEnd(id, error.cloned()));
    }
}

impl Note {
    /// The event of `rank`, at `nanoseconds` on the timeline.
    pub fn into_event(self, rank: usize, nanoseconds: i64) -> TraceEvent {
        let event = |phase, category, name: &str| TraceEvent::new(phase, category, name, rank, self.row, nanoseconds);
        let failed = |event: TraceEvent, error: Option<Error>| match error {
            Some(error) => event.with("error", error.to_string()),
            None => event,
        };
        match self.what {
            What::Row(name) => event(Phase::Metadata, "", "thread_name").with("name", name),
            What::Call(Stamp { number, signature }) => {
                let signature = Signature(signature);
                let event = event(Phase::Begin, "collective", &signature.name());
                event.with("number", number).with("call", signature.to_string())
            }
            What::Wait(ranks) => event(Phase::Begin, "wait", &format!("waiting for {ranks}")),
            What::End(error) => failed(event(Phase::End, "", ""), error),
            What::Message(id, label) => event(Phase::BeginAside, "message", &label).numbered(id),
            What::MessageEnd(id, error) => failed(event(Phase::EndAside, "message", "").numbered(id), error),
            What::Failure(error) => failed(event(Phase::Instant, "failure", "failed"), Some(error)),
            What::LeftOut(count) => event(Phase::Instant, "gap", "slices left out").with("count", count),
        }
    }
}

#[cfg(test)]
mod tests {
    use allhands_transport::Membership;
    use allhands_transport::roster::Roster;

    use super::*;

    #[test]
    fn a_full_backlog_leaves_out_whole_slices_and_says_so() {
        let membership = Arc::new(Membership::new(0, vec![0, 1], 0, 0, Box::new(|| ())).unwrap());
        let names = Names { roster: Arc::new(Roster { job: 0, members: Vec::new() }), membership, group: None };
        let (backlog, now) = (Arc::new(Backlog::new()), Instant::now());
        let track = Track::new(&backlog, names);
        for _ in 0..MAX_NOTES {
            track.begin_call(now, Stamp::default());
            track.wait(now, &[1]);
            track.end_call(now, None);
        }
        let notes = backlog.take();
        let count = |is: fn(&What) -> bool| notes.iter().filter(|note| is(&note.what)).count();
        assert!(notes.len() <= MAX_NOTES + 3);
        assert_eq!(
            count(|what| matches!(what, What::Call(_) | What::Wait(_))),
            count(|what| matches!(what, What::End(_)))
        );
        let calls = count(|what| matches!(what, What::Call(_)));
        assert!(matches!(notes.last().unwrap().what, What::LeftOut(lost) if lost as usize == MAX_NOTES - calls));
    }
}
