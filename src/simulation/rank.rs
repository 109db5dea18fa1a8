//! Stands in for a rank's caller. It makes its calls and messages, recovers from a death as the manual says, takes its
//! groups through the real [`Closing`], and says goodbye.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::Membership;
use allhands_transport::net::Lane;
use allhands_transport::watch::{Report, Watch};
use parking_lot::Mutex;

use super::group::{self, Calling, Group, Progress};
use super::log::Log;
use super::messages::{Message, Messages};
use super::network::{Cause, SharedNetwork, Thread};
use super::order::Order;
use super::random::Random;
use super::scenario::{Mishap, Scenario};
use super::watcher::Watcher;
use crate::error::{Reporter, STALL_INTERVAL};
use crate::progress::{CloseStatus, Closing};
use crate::{Error, ErrorKind};

/// A live process. Dropping it closes its sockets, as its death would.
pub struct Rank<'a> {
    pub watcher: Arc<Mutex<Watcher>>,
    pub reporter: Reporter,
    rank: usize,
    scenario: &'a Scenario,
    network: SharedNetwork,
    random: Random,
    phase: Phase,
    /// The group of all ranks, and then any that is formed in recovery. Those that are closed are gone.
    groups: Vec<Group>,
    /// Those of the first group, if this rank has any and that is not closed.
    messages: Option<Messages>,
    /// How often it has tried to form a group of these members.
    attempts: BTreeMap<Vec<usize>, u64>,
    /// Stands for the start of virtual time.
    epoch: Instant,
}

enum Phase {
    /// Between calls, until this time.
    Computing(Duration),
    Calling(Box<Calling>),
    AwaitingMessages,
    /// In the barrier that forms the survivors' group.
    Recovering(Box<Calling>),
    /// Its close waits for the messages that are unfinished.
    FinishingMessages,
    /// Of its last group.
    Closing(Closing),
    /// It said goodbye at this time.
    Leaving(Duration),
}

impl<'a> Rank<'a> {
    pub fn new(rank: usize, scenario: &'a Scenario, network: &SharedNetwork) -> Self {
        let world = Membership::new(0, (0..scenario.size()).collect(), 0, rank, waker(rank, network));
        let world = Arc::new(world.expect("the rank is a member"));
        let watcher = Arc::new(Mutex::new(Watcher::new(world.clone(), scenario, network.clone())));
        let group = Group::new(world.clone(), scenario, &watcher, network);
        let peers = Some(Message::peers(&scenario.messages, rank)).filter(|peers| !peers.is_empty());
        let mesh = peers.map(|peers| group::mesh(&world, Lane::Message, peers.into_iter(), scenario, network));
        Self {
            watcher,
            reporter: group.reporter.clone(),
            rank,
            scenario,
            network: network.clone(),
            random: Random(network.lock().random.word()),
            phase: Phase::Computing(Duration::ZERO),
            messages: mesh.map(|mesh| Messages::new(mesh, &group.reporter)),
            groups: vec![group],
            attempts: BTreeMap::new(),
            epoch: Instant::now(),
        }
    }

    /// How far it has got, as the number of a call and the steps taken in it. Its close counts as one more call.
    pub fn position(&self, log: &Log) -> (usize, usize) {
        match &self.phase {
            Phase::Computing(_) if log.results.len() == 1 && !self.watcher.lock().watch().is_established() => (0, 0),
            Phase::Computing(_) => (log.results.len(), 0),
            Phase::Calling(calling) => (log.results.len(), calling.steps),
            _ => (log.results.len(), usize::MAX),
        }
    }

    /// Does one thing, and sets the alarm for the next. It notes in `log` when the process ends.
    pub fn wake(&mut self, now: Duration, cause: Cause, log: &mut Log) {
        let messages_due = self.serve_messages(now);
        let due = self.advance(now, cause, log);
        self.network.lock().set_alarm(Thread::Caller(self.rank), messages_due.map_or(due, |other| other.min(due)));
    }

    /// Does what the progress thread would, and says when that is next due.
    fn serve_messages(&mut self, now: Duration) -> Option<Duration> {
        // Once the close has the mesh, frames are thrown away.
        let is_served = !matches!(self.phase, Phase::Closing(_)) || self.groups.len() > 1;
        let matcher = &mut self.messages.as_mut().filter(|_| is_served)?.matcher;
        if matcher.step() {
            return Some(now + self.random.time(self.scenario.step_time));
        }
        matcher.is_busy().then(|| now + matcher.handle_stalls(self.epoch + now))
    }

    /// Takes the caller's next step, and says when the one after is due.
    fn advance(&mut self, now: Duration, cause: Cause, log: &mut Log) -> Duration {
        match &mut self.phase {
            &mut Phase::Computing(until) if now < until => return until,
            // A group is handed to its user once its neighbours would notice its death.
            Phase::Computing(_) => match self.position(log).0 < log.results.len() {
                true => return now + Duration::from_millis(1),
                false => self.begin_call(now, log),
            },
            Phase::Calling(calling) | Phase::Recovering(calling) => {
                match self.groups.last_mut().expect("a call has a group").step(calling, now, cause) {
                    Progress::Moved => return now + self.random.time(self.scenario.step_time),
                    Progress::Idle(pause) => return now + pause,
                    Progress::Done(outcome) if self.groups.len() > 1 => self.end_attempt(outcome.err(), now, log),
                    Progress::Done(outcome) => self.end_call(outcome, now, log),
                }
            }
            Phase::AwaitingMessages if self.messages.as_ref().is_some_and(Messages::is_waiting) => {
                return now + STALL_INTERVAL;
            }
            Phase::AwaitingMessages => self.begin_close(now),
            Phase::FinishingMessages if self.messages.as_ref().is_some_and(|it| it.matcher.is_busy()) => {
                return now + STALL_INTERVAL;
            }
            Phase::FinishingMessages => {
                log.transfers = self.messages.iter().flat_map(Messages::outcomes).collect();
                self.phase =
                    Phase::Closing(Closing::new(self.reporter.clone(), self.scenario.timeout, self.epoch + now));
            }
            Phase::Closing(closing) => {
                let mesh = self.messages.as_mut().filter(|_| self.groups.len() == 1).map(|it| &mut it.matcher.mesh);
                let group = self.groups.last_mut().expect("a close has a group");
                match closing.poll(&mut group.engine, mesh, self.epoch + now) {
                    CloseStatus::Sleep(limit) => return now + limit.max(self.scenario.latency),
                    CloseStatus::Done(_) => self.end_close(now, log),
                }
            }
            Phase::Leaving(_) if self.watcher.lock().may_exit() => log.ended = Some(now),
            &mut Phase::Leaving(since) => {
                return now + ((now - since) / 4).clamp(self.scenario.latency, STALL_INTERVAL);
            }
        }
        now
    }

    fn begin_call(&mut self, now: Duration, log: &mut Log) {
        let (&Scenario { timeout, ref messages, .. }, number) = (self.scenario, log.results.len());
        if let Some((_, error)) = &log.failure {
            return if error.kind() == ErrorKind::Died { self.begin_attempt(now, log) } else { self.begin_close(now) };
        }
        let Some(order) = self.scenario.orders_of(self.rank).get(number) else {
            if number < self.scenario.orders.len() {
                return self.begin_close(now);
            }
            self.messages.iter().for_each(|messages| messages.begin_wait(self.epoch + now));
            return self.phase = Phase::AwaitingMessages;
        };
        self.messages.iter_mut().for_each(|own| own.post(messages, number, timeout));
        match self.groups[0].begin(order, timeout, &mut self.random) {
            Ok(calling) => {
                log.begun.push((now, self.groups[0].engine.algorithm()));
                self.phase = Phase::Calling(calling);
            }
            Err(error) => log.failure = Some((now, error)),
        }
    }

    fn end_call(&mut self, outcome: crate::Result<Vec<u32>>, now: Duration, log: &mut Log) {
        match outcome {
            Ok(result) => log.results.push(result),
            Err(error) => log.failure = Some((now, error)),
        }
        let Scenario { mishap, victim, call, computing_time, .. } = *self.scenario;
        let is_absent = (mishap, victim, call) == (Mishap::Absence, self.rank, log.results.len());
        let pause = if is_absent { self.scenario.long_time() } else { self.random.time(computing_time) };
        self.phase = Phase::Computing(now + pause);
    }

    /// As `world.subgroup(&world.survivors())`.
    fn begin_attempt(&mut self, now: Duration, log: &mut Log) {
        let (world, notify) = (self.groups[0].membership(), waker(self.rank, &self.network));
        let membership = self.watcher.lock().with(|watch, now| {
            let survives = |&rank: &usize| world.left(rank).is_none() && !watch.has_departed(rank);
            let members: Vec<_> = (0..self.scenario.size()).filter(survives).collect();
            watch.enter_child(world, members.clone(), self.attempts.entry(members).or_default(), notify, now)
        });
        let membership = membership.expect("a rank counts itself a survivor");
        let order = Order::forming(membership.members().len());
        let mut group = Group::new(membership, self.scenario, &self.watcher, &self.network);
        let outcome = group.begin(&order, self.scenario.timeout, &mut self.random);
        self.groups.push(group);
        match outcome {
            Ok(calling) => self.phase = Phase::Recovering(calling),
            Err(error) => self.end_attempt(Some(error), now, log),
        }
    }

    fn end_attempt(&mut self, error: Option<Error>, now: Duration, log: &mut Log) {
        let Some(error) = error else {
            log.recovery = Some(Ok(self.groups[1].membership().members().into()));
            return self.begin_close(now);
        };
        self.groups.drain(1..).for_each(|group| (group.reporter.report)(Report::Closed));
        if matches!(error.kind(), ErrorKind::Died | ErrorKind::Left) {
            self.phase = Phase::Computing(now + self.random.time(self.scenario.step_time));
        } else {
            log.recovery = Some(Err(error));
            self.begin_close(now);
        }
    }

    /// Begins to close the last group.
    fn begin_close(&mut self, now: Duration) {
        self.phase = match &self.groups[..] {
            [_, group] => Phase::Closing(Closing::new(group.reporter.clone(), self.scenario.timeout, self.epoch + now)),
            _ => {
                self.messages.iter_mut().for_each(|messages| messages.matcher.begin_closing());
                Phase::FinishingMessages
            }
        };
    }

    fn end_close(&mut self, now: Duration, log: &mut Log) {
        self.groups.pop();
        if !self.groups.is_empty() {
            return self.begin_close(now);
        }
        self.messages = None;
        let fault = self.reporter.names.membership.fault().filter(|_| log.failure.is_none());
        log.late_failure = fault.map(|fault| self.reporter.names.explain("close", &fault));
        let mut watcher = self.watcher.lock();
        log.departed = (0..self.scenario.size()).filter(|&rank| watcher.watch().has_departed(rank)).collect();
        (log.closed, log.warnings) = (Some(now), mem::take(&mut watcher.warnings));
        watcher.with(Watch::say_goodbye);
        self.phase = Phase::Leaving(now);
    }
}

fn waker(rank: usize, network: &SharedNetwork) -> Box<dyn Fn() + Send + Sync> {
    let network = network.clone();
    Box::new(move || network.lock().signal(Thread::Caller(rank), Duration::ZERO))
}
