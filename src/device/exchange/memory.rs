//! A group's exchange buffers, and how far this rank is from being able to use them.

use std::mem;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use allhands_transport::fork;

use super::buffer::{BufferName, ExchangeBuffer, HALF_BYTES, OpenBuffer};
use super::lists::Lists;
use super::notice::{Notice, State};
use crate::device::api::{DeviceAddress, Library};
use crate::device::background;
use crate::device::fence::is_any_stream_stuck;
use crate::device::options::Options;

/// What the callers' threads and the one that runs a group's calls share. Only [`Setup`](super::Setup) calls the driver
/// for it. It is dropped once no kernel uses it, and never waits for the device if the group queues calls.
pub(crate) struct ExchangeMemory {
    pub(in crate::device) rank: usize,
    pub(in crate::device) ranks: usize,
    pub(in crate::device) counters: Arc<ExchangeCounters>,
    pub(super) options: Options,
    pub(super) own: OnceLock<Own>,
    /// Every rank's buffer, this one's included, once its token has been read.
    pub(super) opened: OnceLock<Opened>,
    pub(super) is_refused: AtomicBool,
    fork_generation: u64,
}

/// For a group's statistics.
#[derive(Default)]
pub(crate) struct ExchangeCounters {
    pub bytes: AtomicU64,
    pub calls: AtomicU64,
}

pub(super) struct Own {
    pub lists: Lists,
    pub buffer: Arc<ExchangeBuffer>,
}

pub(super) struct Opened {
    pub buffers: Vec<OpenBuffer>,
    pub is_one_device: bool,
    /// Whether a peer in another process has this rank's device.
    pub takes_turns: bool,
}

/// The memory of a rank that can publish and collect.
#[derive(Clone, Copy)]
pub(in crate::device) struct Ready<'a> {
    pub lists: &'a Lists,
    pub rank: usize,
    pub(super) opened: &'a Opened,
}

impl ExchangeMemory {
    /// That of `rank` among so many `ranks`. It allocates nothing yet.
    pub fn new(options: &Options, (rank, ranks): (usize, usize), counters: &Arc<ExchangeCounters>) -> Arc<Self> {
        fork::count_forks();
        Arc::new(Self {
            rank,
            ranks,
            counters: counters.clone(),
            options: options.clone(),
            own: OnceLock::new(),
            opened: OnceLock::new(),
            is_refused: false.into(),
            fork_generation: fork::generation(),
        })
    }

    /// Once this has given anything, it always does.
    pub(in crate::device) fn ready(&self) -> Option<Ready<'_>> {
        Some(Ready { lists: &self.own.get()?.lists, rank: self.rank, opened: self.opened.get()? })
    }

    /// Whether it is known that a peer in another process has this rank's device.
    pub(in crate::device) fn takes_turns(&self) -> bool {
        self.opened.get().is_some_and(|opened| opened.takes_turns)
    }

    /// Whether some rank has found that the group can never use its devices' memory.
    pub(super) fn is_refused(&self) -> bool {
        self.is_refused.load(SeqCst)
    }

    /// This rank's notice in a call on `device`, in which it has `published` in that half or not at all.
    pub(in crate::device) fn notice(&self, device: Option<usize>, published: Option<usize>) -> Notice {
        let uuid = || Library::loaded()?.uuids.get(device?).copied();
        let (state, buffer) = match self.own.get() {
            Some(own) if published.is_some() => (State::PUBLISHED, own.buffer.name),
            _ if self.is_refused() => return Notice { state: State::REFUSES, ..Notice::NONE },
            Some(own) => (State::ALLOCATED, own.buffer.name),
            None => match uuid() {
                Some(uuid) => (State::ON_DEVICE, BufferName::of_device(uuid)),
                None => return Notice::NONE,
            },
        };
        Notice { state, half: published.unwrap_or(0) as u32, buffer }
    }

    /// Whether closing the group may wait for the device, as it does when it unpins memory.
    pub(super) fn may_wait_for_device(&self) -> bool {
        !self.options.queues_calls && !is_any_stream_stuck()
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }
}

impl Drop for ExchangeMemory {
    fn drop(&mut self) {
        let Some(own) = self.own.take() else { return };
        let parts = (self.opened.take(), own);
        self.counters.bytes.store(0, Relaxed);
        if self.is_inherited() {
            mem::forget(parts);
        } else if !self.may_wait_for_device() {
            background::drop_later(parts);
        }
    }
}

impl Ready<'_> {
    pub(super) fn ranks(self) -> usize {
        self.opened.buffers.len()
    }

    /// Where the `half` of the buffer of `rank` begins.
    pub(super) fn half(self, rank: usize, half: usize) -> DeviceAddress {
        self.opened.buffers[rank].address() + (half % 2 * HALF_BYTES) as DeviceAddress
    }
}
