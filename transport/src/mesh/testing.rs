//! Shared memory with all its ends in one thread, for tests and the fuzzer.
#![cfg_attr(any(not(target_os = "linux"), allhands_portable), allow(dead_code))]

use std::sync::Arc;

use super::{Mesh, MeshOptions};
use crate::frame::Run;
use crate::membership::Membership;
use crate::net::{Connection, Lane};
use crate::pool::ThreadPool;

#[doc(hidden)]
impl Mesh {
    /// The ranks of a group in which rank 0 shares memory with each of the others. Every link has already passed
    /// `count` frames each way.
    pub fn sharing<const SIZE: usize>(count: u32, window_bytes: usize) -> [Self; SIZE] {
        let ranks = || Vec::from_iter(0..SIZE);
        let mut meshes = std::array::from_fn(|rank| {
            let group = Membership::new(0, ranks(), 0, rank, Box::new(|| {})).expect("the rank is a member");
            let options = MeshOptions { window_bytes, pool: Arc::new(ThreadPool::new(1)), streams: vec![1; SIZE] };
            let mesh = Self::new(Arc::new(group), Lane::Collective, ranks(), options, Box::new(|_, _, _| {}));
            mesh.expect("descriptors are to be had")
        });
        for peer in 1..SIZE {
            let ends = [(0, peer), (peer, 0)];
            let sockets: [_; 2] = Connection::local_pair().expect("sockets are to be had").into();
            for ((rank, other), socket) in ends.into_iter().zip(sockets) {
                meshes[rank].dialler.membership.deliver(Lane::Collective, other, socket);
            }
            while ends.iter().any(|&(rank, other)| meshes[rank].is_shared(other).is_none()) {
                ends.iter().for_each(|&(rank, other)| _ = meshes[rank].header(other).expect("the link holds"));
            }
            for (rank, other) in ends {
                meshes[rank].links[other].shared_mut().expect("memory can be shared here").skip(count);
            }
        }
        meshes
    }

    /// What a faulty `peer` could spoil in this rank's outbox: the flags, its own line and its queue.
    pub fn control_words(&self, peer: usize) -> [Run; 3] {
        self.host.outbox().expect("memory is shared").control.words(peer)
    }

    /// Behaves from now on as if the kernel no longer let this rank read the memory of `peer`.
    pub fn lose_access_to(&mut self, peer: usize) {
        self.links[peer].shared_mut().expect("memory is shared").incoming.process = None;
    }
}
