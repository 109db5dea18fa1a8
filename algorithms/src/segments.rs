//! How large segments are and how many are in flight. Every tunable of that kind is here.

use std::iter;

use crate::topology::LinkKind;
use crate::{Collective, Request, Sizes, Topology};

const KIB: usize = 1024;

/// Small enough for a segment to stay in cache between its writer and its reader.
const SHARED_MEMORY_BYTES: usize = 128 * KIB;
/// Large messages may be staged from a device, which wants large copies.
const SHARED_MEMORY_LARGE_BYTES: usize = 512 * KIB;
/// Within a host, segments grow once a message has this many of them: they are at their largest from 16 MiB.
const GROWTH_SEGMENTS: u64 = 32;
/// The most that a segment of all blocks takes there. A rank's resident memory counts this twice for each peer.
const SHARED_MEMORY_SLICE_BYTES: usize = 2048 * KIB;
/// Large enough to hide a system call.
const TCP_BYTES: usize = 512 * KIB;
/// On loopback a message of a megabyte already gains from having two segments in flight.
const LOOPBACK_BYTES: usize = 256 * KIB;
/// The least that a pipeline's segments shrink to between hosts.
const TCP_PIPELINE_BYTES: usize = 32 * KIB;

const IN_FLIGHT_IN_SHARED_MEMORY: usize = 2;
/// On loopback this much of a block is in flight, which keeps a rank sending while its peer is busy receiving.
const LOOPBACK_FLIGHT_BYTES: usize = 1024 * KIB;
/// More, to cover a network's round trip.
const IN_FLIGHT_ACROSS_HOSTS: usize = 4;
/// A chain has no round trip to cover, and each of its ranks holds this many segments back before it forwards any.
const IN_FLIGHT_IN_A_CHAIN: usize = 2;

/// One way to cut a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segments {
    /// The size of a segment of one block.
    pub bytes: usize,
    pub in_flight: usize,
    /// How many segments the largest block has; at least one.
    pub count: u64,
    /// The size that the vector would have if every block were the largest, since the others wait for that one.
    pub vector_bytes: f64,
}

/// What a schedule gains from smaller segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pipelining {
    /// Nothing.
    None,
    /// Its levels overlap sooner.
    Levels,
    /// Its last rank starts sooner.
    Chain,
}

impl Segments {
    /// The cuts worth pricing, largest first, where `threads` share each segment. There is at least one.
    pub fn candidates(
        request: &Request,
        topology: &Topology,
        blocks: usize,
        pipelining: Pipelining,
        threads: usize,
    ) -> impl Iterator<Item = Self> + use<> {
        let kind = LinkKind::slowest(topology);
        let (smallest, target) = match kind {
            LinkKind::SharedMemory => {
                // What is only exchanged is read once, so fewer hand-overs gain more than a warm cache.
                let target = match request.collective {
                    Collective::AllGather | Collective::AllToAll => SHARED_MEMORY_LARGE_BYTES,
                    _ => grown(request.bytes, SHARED_MEMORY_BYTES, SHARED_MEMORY_LARGE_BYTES),
                };
                // Each thread has a cache of its own, and a smaller part would not repay handing it over.
                let shared = SHARED_MEMORY_BYTES.saturating_mul(threads);
                (SHARED_MEMORY_BYTES, target.max(shared).min(SHARED_MEMORY_SLICE_BYTES / blocks))
            }
            LinkKind::Loopback => (LOOPBACK_BYTES, grown(request.bytes, LOOPBACK_BYTES, TCP_BYTES)),
            LinkKind::Network => (TCP_PIPELINE_BYTES, TCP_BYTES),
        };
        let largest = target.min(request.slice_bytes / blocks);
        let block_bytes = match request.sizes {
            Sizes::Even => request.bytes.div_ceil(blocks as u64),
            Sizes::Shared { largest_bytes } => largest_bytes,
            // The sizes differ from rank to rank and the plan must not, so it assumes one full segment.
            Sizes::Private => largest as u64,
        };
        let in_flight = match kind {
            _ if pipelining == Pipelining::Chain => IN_FLIGHT_IN_A_CHAIN,
            LinkKind::SharedMemory => IN_FLIGHT_IN_SHARED_MEMORY,
            LinkKind::Loopback => LOOPBACK_FLIGHT_BYTES / target,
            LinkKind::Network => IN_FLIGHT_ACROSS_HOSTS,
        };
        let element_bytes = request.element_bytes;
        let halve =
            move |&bytes: &usize| (pipelining != Pipelining::None && bytes / 2 >= smallest).then_some(bytes / 2);
        iter::successors(Some(largest), halve).map(move |bytes| {
            let bytes = (bytes / element_bytes).max(1) * element_bytes;
            let count = block_bytes.div_ceil(bytes as u64).max(1);
            Self { bytes, in_flight, count, vector_bytes: block_bytes as f64 * blocks as f64 }
        })
    }

    /// How many times the schedule is run through, `in_flight` segments at a time.
    pub fn waves(&self) -> f64 {
        self.count.div_ceil(self.in_flight as u64) as f64
    }

    /// The fraction of the message that is in the first wave.
    pub fn wave_fraction(&self) -> f64 {
        (self.in_flight as f64 / self.count as f64).min(1.0)
    }
}

/// A power of two from `least` to `most` that grows with the message.
fn grown(message_bytes: u64, least: usize, most: usize) -> usize {
    1 << (message_bytes / GROWTH_SEGMENTS).clamp(least as u64, most as u64).ilog2()
}
