//! Runs a scenario.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::log::Log;
use super::network::{Network, SharedNetwork, Thread};
use super::random::Random;
use super::rank::Rank;
use super::scenario::{Mishap, Scenario};
use crate::ErrorKind;

/// A run that lasts longer, or wakes its threads more often, has hung.
const MOST_TIME: Duration = Duration::from_secs(600);
const MOST_WAKINGS: usize = 3_000_000;

/// All that happened in a run.
#[derive(Clone, Debug, PartialEq)]
pub struct History {
    pub logs: Vec<Log>,
    /// When the mishap struck.
    pub struck: Option<Duration>,
    /// A digest of which thread woke when.
    pub trace: u64,
}

struct World<'a> {
    scenario: &'a Scenario,
    network: SharedNetwork,
    /// Those that have ended are gone.
    ranks: Vec<Option<Rank<'a>>>,
    history: History,
    /// Until when the victim is stopped.
    thaw: Duration,
    /// The resets of watch links that are still to come: when, and on which rank.
    resets: Vec<(Duration, usize)>,
}

/// Runs `scenario` until every rank has ended, or it is clear that one never will.
pub fn run(scenario: &Scenario, random: Random) -> History {
    let (mut world, mut trace) = (World::new(scenario, random), DefaultHasher::new());
    for _ in 0..MOST_WAKINGS {
        let (next, now) = {
            let mut network = world.network.lock();
            (network.advance(), network.now)
        };
        let Some((thread, cause)) = next.filter(|_| now < MOST_TIME) else { break };
        (now, thread).hash(&mut trace);
        if thread == Thread::Caller(scenario.victim) {
            world.strike_if_due(now);
        }
        for (_, rank) in world.resets.extract_if(.., |&mut (due, _)| due <= now) {
            world.network.lock().reset_a_watch_link(rank);
        }
        let rank = thread.rank();
        let Some(process) = &mut world.ranks[rank] else { continue };
        match thread {
            _ if rank == scenario.victim && now < world.thaw => world.network.lock().signal(thread, world.thaw),
            Thread::Watcher(_) => process.watcher.lock().serve(),
            Thread::Caller(_) => process.wake(now, cause, &mut world.history.logs[rank]),
        }
        if world.history.logs[rank].ended.is_some() {
            world.end(rank, now);
        }
    }
    History { trace: trace.finish(), ..world.history }
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario, random: Random) -> Self {
        let size = scenario.size();
        let network = Network::new(scenario.latency, scenario.faults(), random);
        for rank in 0..size {
            let mut network = network.lock();
            let start = network.random.time(scenario.latency);
            network.signal(Thread::Watcher(rank), start);
            network.signal(Thread::Caller(rank), start);
        }
        let ranks = (0..size).map(|rank| Some(Rank::new(rank, scenario, &network))).collect();
        let history = History { logs: vec![Log::default(); size], struck: None, trace: 0 };
        Self { scenario, network, ranks, history, thaw: Duration::ZERO, resets: Vec::new() }
    }

    fn strike_if_due(&mut self, now: Duration) {
        let Scenario { mishap, victim, call, steps, .. } = *self.scenario;
        let Some(process) = self.ranks[victim].as_ref().filter(|_| self.history.struck.is_none()) else { return };
        if process.position(&self.history.logs[victim]) < (call, if mishap.is_sudden() { steps } else { 0 }) {
            return;
        }
        self.history.struck = Some(now);
        self.network.lock().damage(self.scenario.trouble.blockages_from(now), self.scenario.loss_odds);
        for &(delay, rank) in &self.scenario.resets {
            self.resets.push((now + delay, rank));
            self.network.lock().signal(Thread::Watcher(rank), now + delay);
        }
        match mishap {
            Mishap::Death(other) => [victim, other].into_iter().for_each(|rank| self.end(rank, now)),
            Mishap::Abort => _ = process.reporter.raise(ErrorKind::Aborted, "aborted"),
            Mishap::Pause(length) => self.thaw = now + length,
            Mishap::Freeze => self.thaw = now + self.scenario.long_time(),
            Mishap::None | Mishap::Network(_) | Mishap::Mismatch | Mishap::Absence | Mishap::Leave => {}
        }
    }

    fn end(&mut self, rank: usize, now: Duration) {
        self.history.logs[rank].ended.get_or_insert(now);
        self.ranks[rank] = None;
        self.network.lock().stop_listening(rank);
    }
}
