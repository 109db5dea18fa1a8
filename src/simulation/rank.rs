//! Stands in for a rank's caller and its driver: it takes the real [`Engine`] through the calls, and then through
//! the real [`Closing`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_algorithms::{CostModel, Topology};
use allhands_transport::roster::Roster;
use allhands_transport::watch::{Warning, Watch};
use allhands_transport::{Membership, Mesh, Pipe};
use parking_lot::Mutex;

use super::network::{Cause, SharedNetwork, Thread};
use super::order::Prepared;
use super::random::Random;
use super::scenario::{Mishap, Scenario};
use super::watcher::Watcher;
use crate::collective::{Engine, Planner, Status, Task};
use crate::error::{Names, Reporter, STALL_INTERVAL};
use crate::progress::{Closing, Step};
use crate::settings::Settings;
use crate::{Algorithm, Error};

/// A live process. Dropping it closes its sockets, as its death would.
pub struct Rank<'a> {
    pub watcher: Arc<Mutex<Watcher>>,
    pub reporter: Reporter,
    scenario: &'a Scenario,
    network: SharedNetwork,
    random: Random,
    phase: Phase,
    engine: Engine,
    /// Stands for the start of virtual time.
    epoch: Instant,
}

enum Phase {
    /// Between calls, until this time.
    Computing(Duration),
    Calling(Box<Calling>),
    Closing(Closing),
    /// It has said goodbye, at this time.
    Leaving(Duration),
}

struct Calling {
    task: Task,
    prepared: Prepared,
    steps: usize,
    idle_since: Option<Duration>,
}

/// What one rank saw.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    /// When each call began, and with which algorithm.
    pub begun: Vec<(Duration, Algorithm)>,
    /// The output of each call that succeeded.
    pub results: Vec<Vec<u32>>,
    /// When and how the next one failed.
    pub failure: Option<(Duration, Error)>,
    /// The fault that stood at the close, if no call had met it.
    pub late_failure: Option<Error>,
    /// When it had closed its group, and which ranks it then took for gone.
    pub closed: Option<Duration>,
    pub departed: Vec<usize>,
    pub warnings: Vec<(Duration, Warning)>,
    /// When the process ended.
    pub ended: Option<Duration>,
}

impl<'a> Rank<'a> {
    pub fn new(
        rank: usize,
        scenario: &'a Scenario,
        network: &SharedNetwork,
        pipes: Vec<(usize, Box<dyn Pipe>)>,
    ) -> Self {
        let woken = network.clone();
        let notify = Box::new(move || woken.lock().signal(Thread::Caller(rank), Duration::ZERO));
        let membership = Membership::new(0, (0..scenario.size()).collect(), 0, rank, notify);
        let membership = Arc::new(membership.expect("the rank is a member"));
        let mesh = Mesh::over_pipes(membership.clone(), pipes).expect("descriptors are to be had");
        let watcher = Arc::new(Mutex::new(Watcher::new(membership.clone(), scenario, network.clone())));

        let names = Names { roster: Arc::new(Roster { job: 0, members: Vec::new() }), membership, group: None };
        let (told, group) = (watcher.clone(), names.membership.clone());
        let reporter = Reporter {
            names,
            report: Arc::new(move |report| told.lock().with(|watch, now| watch.report(&group, report, now))),
        };
        let planner = Planner {
            caller: scenario.caller(rank),
            topology: Topology::new(&scenario.hosts, true, false),
            costs: CostModel::default(),
            forced: scenario.forced,
            reproducible: scenario.reproducible,
            lends: false,
            codecs: None,
        };
        let engine = Engine::new(
            mesh,
            planner,
            &Settings { cache_entries: scenario.cache_entries, ..Default::default() },
            reporter.clone(),
        );
        let random = Random(network.lock().random.word());
        let phase = Phase::Computing(Duration::ZERO);
        Self { watcher, reporter, scenario, network: network.clone(), random, phase, engine, epoch: Instant::now() }
    }

    /// How far it has got, as the number of a call and the steps taken in it. Its close counts as one more call.
    pub fn position(&self, log: &Log) -> (usize, usize) {
        match &self.phase {
            Phase::Computing(_) if log.results.len() == 1 && !self.watcher.lock().watch().is_established() => (0, 0),
            Phase::Computing(_) => (log.results.len(), 0),
            Phase::Calling(calling) => (log.results.len(), calling.steps),
            Phase::Closing(_) | Phase::Leaving(_) => (log.results.len(), usize::MAX),
        }
    }

    /// Does one thing, and sets the alarm for the next. It notes in `log` when the process ends.
    pub fn wake(&mut self, now: Duration, cause: Cause, log: &mut Log) {
        let due = match self.phase {
            Phase::Computing(until) if now < until => until,
            // A group is handed to its user once its neighbours would notice its death.
            Phase::Computing(_) if self.position(log).0 < log.results.len() => now + Duration::from_millis(1),
            Phase::Computing(_) => self.begin(now, log),
            Phase::Calling(_) => self.step(now, cause, log),
            Phase::Closing(_) => self.close(now, log),
            Phase::Leaving(_) if self.watcher.lock().may_exit() => *log.ended.insert(now),
            Phase::Leaving(since) => now + ((now - since) / 4).clamp(self.scenario.latency, STALL_INTERVAL),
        };
        self.network.lock().set_alarm(Thread::Caller(self.group().rank()), due);
    }

    fn group(&self) -> &Membership {
        &self.reporter.names.membership
    }

    fn begin(&mut self, now: Duration, log: &mut Log) -> Duration {
        let rank = self.group().rank();
        let Some(order) = self.scenario.orders_of(rank).get(log.results.len()).filter(|_| log.failure.is_none()) else {
            self.phase = Phase::Closing(Closing::new(self.reporter.clone(), self.scenario.timeout, self.epoch + now));
            return now;
        };
        let prepared = order.prepare(self.scenario.caller(rank), &mut self.random);
        match self.engine.begin(&prepared.call, self.scenario.timeout) {
            Ok(task) => {
                log.begun.push((now, self.engine.algorithm()));
                self.phase = Phase::Calling(Box::new(Calling { task, prepared, steps: 0, idle_since: None }));
            }
            Err(error) => log.failure = Some((now, error)),
        }
        now
    }

    fn step(&mut self, now: Duration, cause: Cause, log: &mut Log) -> Duration {
        let Phase::Calling(calling) = &mut self.phase else { unreachable!("only a call has steps") };
        let Calling { task, prepared, steps, idle_since } = &mut **calling;
        *steps += 1;
        match self.engine.step(task, &prepared.call) {
            Ok(Status::Idle) => {
                return now + self.engine.handle_stall(task, &prepared.call, now - *idle_since.get_or_insert(now));
            }
            Ok(_) if cause == Cause::Alarm && idle_since.is_some() => panic!("the engine slept when it had work"),
            Ok(Status::Moved) => {
                *idle_since = None;
                return now + self.random.time(self.scenario.step_time);
            }
            Ok(Status::Done) => log.results.push(prepared.result()),
            Err(error) => log.failure = Some((now, error)),
        }
        let Scenario { mishap, victim, call, computing_time, .. } = *self.scenario;
        let is_absent = (mishap, victim, call) == (Mishap::Absence, self.group().rank(), log.results.len());
        let until = now + if is_absent { self.scenario.long_time() } else { self.random.time(computing_time) };
        self.phase = Phase::Computing(until);
        if is_absent { now } else { until }
    }

    /// One poll of the close.
    fn close(&mut self, now: Duration, log: &mut Log) -> Duration {
        let Phase::Closing(closing) = &mut self.phase else { unreachable!("the rank is closing") };
        if let Step::Sleep(limit) = closing.poll(&mut self.engine, None, self.epoch + now) {
            return now + limit.max(self.scenario.latency);
        }
        let fault = self.group().fault().filter(|_| log.failure.is_none());
        log.late_failure = fault.map(|fault| self.reporter.names.explain("close", &fault));
        let mut watcher = self.watcher.lock();
        log.departed = (0..self.scenario.size()).filter(|&rank| watcher.watch().has_departed(rank)).collect();
        (log.closed, log.warnings) = (Some(now), watcher.warnings.clone());
        watcher.with(Watch::say_goodbye);
        self.phase = Phase::Leaving(now);
        now
    }
}
