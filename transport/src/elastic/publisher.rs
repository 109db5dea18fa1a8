//! Keeps the directory up to date, without ever waiting for a store that may have gone silent.
//!
//! In a store, rank 0 of each epoch writes the listing. At an address there is no store that outlives a rank, so on
//! each host whichever member can take the port serves one.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::directory::{Directory, Listing};
use crate::store::TcpStoreServer;
use crate::sync::spawn_thread;

/// How often a write that failed is repeated, and a port that was taken is tried.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Publisher {
    directory: Directory,
    server: Option<TcpStoreServer>,
    /// Leads to the thread that writes, which ends when this is dropped.
    writer: Option<Sender<Vec<u8>>>,
    /// A record that could not be passed to the writer, and when that was tried.
    unwritten: Option<(Vec<u8>, Instant)>,
}

impl Publisher {
    pub fn new(directory: Directory) -> Self {
        Self { directory, server: None, writer: None, unwritten: None }
    }

    /// Writes `listing`, if that falls to `rank`.
    pub fn publish(&mut self, listing: &Listing, rank: usize) {
        if rank == 0 || self.directory.address().is_some() {
            self.try_writing(self.directory.seal(listing));
        }
    }

    /// Takes over the port if another member has let go of it. It is cheap enough to call at every step.
    pub fn retry(&mut self) {
        if let Some((record, _)) = self.unwritten.take_if(|(_, tried)| tried.elapsed() >= RETRY_INTERVAL) {
            self.try_writing(record);
        }
    }

    fn try_writing(&mut self, record: Vec<u8>) {
        self.unwritten = match self.writer() {
            Ok(writer) => writer.send(record).err().map(|unsent| unsent.0),
            Err(_) => Some(record),
        }
        .map(|record| (record, Instant::now()));
    }

    fn writer(&mut self) -> io::Result<&Sender<Vec<u8>>> {
        if let (Some((host, port)), None) = (self.directory.address(), &self.server) {
            self.server = Some(TcpStoreServer::bind(host, port, &self.directory.credentials)?);
        }
        let writer = self.writer.take().map_or_else(|| start_writer(self.directory.clone()), Ok)?;
        Ok(self.writer.insert(writer))
    }
}

fn start_writer(directory: Directory) -> io::Result<Sender<Vec<u8>>> {
    let (sender, records) = mpsc::channel();
    spawn_thread("allhands-list", move || write_latest(&directory, &records)).map(|_| sender)
}

fn write_latest(directory: &Directory, records: &Receiver<Vec<u8>>) {
    let (mut record, mut failures) = (Vec::new(), 0u64);
    loop {
        match records.recv_timeout(if failures > 0 { RETRY_INTERVAL } else { Duration::MAX }) {
            Ok(next) => record = records.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let Err(error) = directory.write(&record) else {
            failures = 0;
            continue;
        };
        failures += 1;
        // The first may only mean that this rank is leaving, and has closed its server.
        if failures == 2 {
            tracing::warn!(%error, "cannot tell newcomers where the job's ranks are; will keep trying");
        }
    }
}
