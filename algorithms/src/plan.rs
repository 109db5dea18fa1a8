//! The choice of an algorithm, and its result.

use crate::cost::Phases;
use crate::load::ceil_log2;
use crate::recipe::Recipe;
use crate::segments::Segments;
use crate::topology::LinkKind;
use crate::{Algorithm, CheckError, Collective, CostModel, Order, Request, Schedule, Topology};

/// Up to this many ranks, [`Order::RoundOnce`] is worth a link to every peer.
const ROUND_ONCE_RANKS: usize = 16;
/// A rank may always have this many TCP peers,
const FEW_TCP_PEERS: usize = 16;
/// or this many for each doubling of the group.
const TCP_PEERS_PER_DOUBLING: usize = 4;
/// A link in shared memory costs a handshake, a socket and a mapping, so those are limited too.
const MAPPED_PEERS: usize = 32;
/// An all-to-all can only keep to that by sending its data several times over. With larger blocks it need not.
const FORWARDED_BLOCK_BYTES: u64 = 4096;

/// How one call is run. Every rank that makes the same request gets the same plan.
#[derive(Clone, Debug)]
pub struct Plan {
    request: Request,
    recipe: Recipe,
    segments: Segments,
    rounds: usize,
    seconds: f64,
}

impl CostModel {
    /// Picks the plan that is predicted to be fastest among those that suit the request.
    ///
    /// It never fails, builds no schedule, and gives the same answer on every machine.
    pub fn choose(&self, request: &Request, topology: &Topology) -> Plan {
        let request = request.normalised(topology.ranks());
        let able = || Recipe::all(request.collective).filter(|recipe| recipe.serves(&request));
        let forced = request.forced.filter(|&forced| able().any(|recipe| recipe.algorithm() == forced));
        let eligible = able().filter(|recipe| match forced {
            Some(forced) => recipe.algorithm() == forced,
            None => recipe.algorithm() != Algorithm::Hierarchical || topology.has_levels(),
        });
        let best = eligible
            .map(|recipe| (self.drawbacks(&recipe, &request, topology), self.plan(recipe, &request, topology, 1)))
            .min_by(|(a, first), (b, second)| a.cmp(b).then(first.seconds.total_cmp(&second.seconds)))
            .map(|(_, plan)| plan)
            .expect("a direct form serves every request");
        // Threads change only the segments, so that a result's bits do not depend on spare cores.
        if topology.threads == 1 { best } else { self.plan(best.recipe, &request, topology, topology.threads) }
    }

    /// Prices `recipe` at its best segment size for this many `threads`.
    pub(crate) fn plan(&self, recipe: Recipe, request: &Request, topology: &Topology, threads: usize) -> Plan {
        let phases = Phases::of(&recipe, topology);
        let (segments, seconds) =
            Segments::candidates(request, topology, recipe.blocks(topology), phases.pipelining(), threads)
                .map(|segments| (segments, self.seconds(request.collective, &phases, &segments, topology)))
                .min_by(|(_, first), (_, second)| first.total_cmp(second))
                .expect("there is always one way to cut a message");
        Plan { request: *request, recipe, segments, rounds: recipe.rounds(topology), seconds }
    }

    fn drawbacks(&self, recipe: &Recipe, request: &Request, topology: &Topology) -> Drawbacks {
        let ranks = topology.ranks();
        let peer_limit = FEW_TCP_PEERS.max(TCP_PEERS_PER_DOUBLING * ceil_log2(ranks));
        let phases = Phases::of(recipe, topology);
        let needs_every_peer =
            request.collective == Collective::AllToAll && request.bytes / ranks as u64 > FORWARDED_BLOCK_BYTES;
        let rounds_for_a_pair = match request.collective {
            Collective::AllReduce if request.bytes > self.link(LinkKind::slowest(topology)).exchange_bytes => 2,
            _ => 1,
        };
        Drawbacks {
            rounds_often: matches!(request.order, Order::RoundOnce | Order::OneMakerRoundOnce)
                && ranks <= ROUND_ONCE_RANKS
                && !recipe.rounds_once(),
            many_connections: !needs_every_peer
                && (phases.tcp_peers() > peer_limit || phases.mapped_peers() > MAPPED_PEERS),
            slow_for_a_pair: ranks == 2 && recipe.rounds(topology) != rounds_for_a_pair,
        }
    }
}

/// What counts against a recipe before its predicted time does, gravest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    rounds_often: bool,
    many_connections: bool,
    /// Between two ranks the model barely tells forms apart. Caches decide, so a measured threshold is used.
    slow_for_a_pair: bool,
}

impl Plan {
    /// The algorithm that was chosen.
    pub fn algorithm(&self) -> Algorithm {
        self.recipe.algorithm()
    }

    /// The part of `rank`, in the topology for which the plan was chosen.
    ///
    /// # Panics
    ///
    /// If the topology has no such rank.
    pub fn schedule(&self, rank: usize, topology: &Topology) -> Schedule {
        assert!(rank < topology.ranks(), "rank {rank} is outside a group of {}", topology.ranks());
        self.recipe.schedule(&self.request, rank, topology)
    }

    /// Builds every rank's schedule and proves them with [`check`](crate::check).
    pub fn check(&self, topology: &Topology) -> Result<(), CheckError> {
        let schedules: Vec<_> = (0..topology.ranks()).map(|rank| self.schedule(rank, topology)).collect();
        crate::check(&self.request, &schedules, self.in_flight())
    }

    /// The size of a segment of one block: a whole number of elements, and at least one.
    pub fn segment_bytes(&self) -> usize {
        self.segments.bytes
    }

    /// How many segments go through each round before any goes on to the next.
    pub fn in_flight(&self) -> usize {
        self.segments.in_flight
    }

    /// The cost model's prediction of the call's time.
    pub fn predicted_seconds(&self) -> f64 {
        self.seconds
    }

    /// How many rounds each segment goes through. One rank may take part in fewer.
    pub fn rounds(&self) -> usize {
        self.rounds
    }

    /// How many bytes `rank` sends, counting a frame once for each of its peers and taking blocks as equal. It is 0
    /// with [`Sizes::Private`](crate::Sizes::Private), where the plan knows no sizes.
    ///
    /// # Panics
    ///
    /// If the topology has no such rank.
    pub fn bytes_sent(&self, rank: usize, topology: &Topology) -> u64 {
        let schedule = self.schedule(rank, topology);
        let sends = schedule.rounds.iter().flat_map(|round| &round.sends);
        let blocks: usize = sends.map(|send| send.blocks.numbers().count() * send.peers.len()).sum();
        u64::try_from(u128::from(self.request.bytes) * blocks as u128 / schedule.blocks as u128).unwrap_or(u64::MAX)
    }
}
