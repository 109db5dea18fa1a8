//! The message protocol's way in for the fuzzer. It is no part of the stable API.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::roster::Roster;
use allhands_transport::watch::Report;
use allhands_transport::{Membership, Mesh, Pipe};

pub use super::frames::{CREDIT_BYTES, EAGER_BYTES, Envelope, Frame, OVERHEAD_BYTES};
use super::matcher::Matcher;
use super::transfer::Transfer;
use crate::Result;
use crate::buffer::Writable;
use crate::completion::{Completion, Received};
use crate::error::{Names, Reporter};
use crate::insight::{MessageLog, Meter};

const TIMEOUT: Duration = Duration::from_secs(1);

/// The sends and receives of rank 0 in a group of two, whose rank 1 is a pipe.
pub struct Rank {
    /// It is dropped first, since it refers to the buffers.
    matcher: Matcher,
    group: Arc<Membership>,
    calls: Vec<(Arc<Completion>, Vec<u8>)>,
    now: Instant,
}

impl Rank {
    /// In place of a watch, a fault fails the group at once.
    pub fn new(peer: Box<dyn Pipe>) -> Self {
        let group = Arc::new(Membership::new(0, vec![0, 1], 0, 0, Box::new(|| {})).expect("rank 0 is a member"));
        let mesh = Mesh::over_pipes(group.clone(), vec![(1, peer)]).expect("descriptors are to be had");
        let (roster, failed) = (Arc::new(Roster { job: 0, members: Vec::new() }), group.clone());
        let report = move |report| {
            if let Report::Failed(fault) | Report::GaveUp(fault) | Report::Differs(_, fault) = report {
                failed.fail(fault);
            }
        };
        let names = Names { roster, membership: group.clone(), group: None };
        let log = MessageLog::new(Arc::new(Meter::new(group.clone(), false, None)));
        let matcher = Matcher::new(mesh, Reporter { names, report: Arc::new(report) }, log, Default::default());
        Self { matcher, group, calls: Vec::new(), now: Instant::now() }
    }

    /// Starts to send `buffer`.
    pub fn send(&mut self, mut buffer: Vec<u8>, tag: u64) {
        self.post(Transfer::send(&self.group, buffer.view_mut(), 1, tag), buffer);
    }

    /// Starts to receive into `buffer`, from rank 1 or from anyone.
    pub fn receive(&mut self, mut buffer: Vec<u8>, from_anyone: bool, tag: u64) {
        self.post(Transfer::receive(&self.group, buffer.view_mut(), (!from_anyone).then_some(1), tag), buffer);
    }

    /// Gives the link a turn, and says whether anything moved.
    pub fn step(&mut self) -> bool {
        self.matcher.step()
    }

    /// Closes, and returns each call's result and buffer. Panics if the close does not end them all, given time.
    pub fn close(mut self) -> Vec<(Result<Received>, Vec<u8>)> {
        self.matcher.begin_closing();
        for _ in 0..3 {
            while self.step() {}
            self.matcher.handle_stalls(self.now);
            self.now += TIMEOUT;
        }
        assert!(self.calls.iter().all(|(completion, _)| completion.is_done()), "a close hangs");
        self.calls.into_iter().map(|(completion, buffer)| (completion.result(), buffer)).collect()
    }

    fn post(&mut self, transfer: Result<Transfer>, buffer: Vec<u8>) {
        let completion = Arc::new(Completion::new(1, TIMEOUT));
        self.calls.push((completion.clone(), buffer));
        self.matcher.post([transfer.expect("the arguments are good")], &completion);
    }
}
