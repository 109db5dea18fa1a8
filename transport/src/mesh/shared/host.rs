//! This rank's side of a lane's shared memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::arena::Arena;
use super::copier::Copier;
use super::outbox::{Layout, Outbox};
use crate::fork::Guarded;
use crate::frame::Run;
use crate::mesh::error::LinkErrorKind;
use crate::pool::ThreadPool;
use crate::{heap, os};

/// The ranks that may share memory with this one, and the outbox that it writes for them.
pub struct Host {
    /// Sorted, and with this rank among them. A rank's index here is its index as a reader in every outbox.
    ranks: Vec<usize>,
    pub own_index: usize,
    pub layout: Layout,
    /// Made on first use. After one failure it is not tried again.
    own: Option<Option<(Outbox, Guarded<OwnedFd>)>>,
    pub arena: Arena,
    copier: Copier,
    /// The process's heap. Holding it keeps allocations in the file that peers were given.
    heap: Option<Arc<OwnedFd>>,
}

impl Host {
    pub fn new(ranks: Vec<usize>, rank: usize, window_bytes: usize) -> Self {
        let (own_index, layout) = (ranks.binary_search(&rank).unwrap_or(0), Layout::new(ranks.len(), window_bytes));
        Self { ranks, own_index, layout, own: None, arena: Arena::default(), copier: Copier::new(), heap: None }
    }

    pub fn has(&self, rank: usize) -> bool {
        self.index_of(rank).is_some()
    }

    pub fn index_of(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    /// This rank's outbox, if it has been made.
    #[inline]
    pub fn outbox(&self) -> Option<&Outbox> {
        Some(&self.own.as_ref()?.as_ref()?.0)
    }

    /// This rank's outbox and its file. They are made if there is anyone to read them and that was not yet tried.
    pub fn create_outbox(&mut self) -> Option<&mut (Outbox, Guarded<OwnedFd>)> {
        let (layout, is_wanted) = (self.layout, self.ranks.len() > 1);
        let create = || match Outbox::create(layout) {
            Ok((outbox, file)) => Some((outbox, Guarded::new(file))),
            Err(error) => {
                tracing::warn!(%error, "cannot make shared memory; ranks of this host will use sockets");
                None
            }
        };
        self.own.get_or_insert_with(|| is_wanted.then(create).flatten()).as_mut()
    }

    /// The file of this process's heap, for a peer to map.
    pub fn heap(&mut self) -> Option<&OwnedFd> {
        self.heap = heap::file().ok();
        self.heap.as_deref()
    }

    /// Copies `runs`, which are `bytes` long, to a free part of the arena, and returns its offset. There is none until
    /// enough earlier frames are released. The caller must then [`Arena::occupy`] the part for each reader.
    ///
    /// # Safety
    /// `runs` are readable.
    #[inline]
    pub unsafe fn copy_to_arena(
        &mut self,
        runs: &[Run],
        bytes: usize,
        is_released: impl Fn(usize, u32) -> bool,
        pool: &ThreadPool,
    ) -> Result<Option<usize>, LinkErrorKind> {
        let (Some(start), Some(Some((outbox, _)))) = (self.arena.find(bytes, is_released), &mut self.own) else {
            return Ok(None);
        };
        let destination = outbox.payloads.reach(start, bytes)?;
        for (offset, run) in Run::placed(runs) {
            // SAFETY: the part is mapped, and nobody reads it.
            unsafe { self.copier.copy(run.data, destination.add(offset), run.bytes, pool) };
        }
        Ok(Some(start))
    }

    /// Frees the pages of the arena and of the spare places, and this rank's mapping of them, unless a reader has yet
    /// to release a payload in the arena. Says whether they are free. No loan may be open.
    pub fn trim(&mut self, is_released: impl Fn(usize, u32) -> bool) -> bool {
        self.arena.forget_released(is_released);
        let is_unused = self.arena.frames().next().is_none();
        if let Some(Some((outbox, file))) = &mut self.own
            && is_unused
            && outbox.payloads.is_grown()
        {
            // This takes the pages from the readers' mappings too. If the system refuses, they only stay in use.
            let _ = os::discard_pages(file, self.layout.payloads());
            outbox.payloads.shrink();
        }
        is_unused
    }
}
