//! A rank's one presence on the network, which all its groups share.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use crate::fault::Fault;
use crate::membership::Membership;
use crate::mesh::{Mesh, MeshOptions};
use crate::net::{Connection, Connector, DialFailure, Lane, Outcome, Route};
use crate::roster::Roster;
use crate::watch::links::Links;
use crate::watch::{Action, Loss, Report, SILENCE, Watch};
use crate::{fork, lock};

const WAKER: Token = Token(usize::MAX);
const CONNECTOR: Token = Token(usize::MAX - 1);
/// How long a goodbye may take to reach the neighbours' hosts.
const GOODBYE_PATIENCE: Duration = Duration::from_secs(2);
/// How long a rank may be unable to accept a link before its waiting calls fail.
const LOCKOUT_PATIENCE: Duration = Duration::from_secs(3);
/// How long a rank that found a mismatch waits for the other side to know of it.
const TELLING_PATIENCE: Duration = Duration::from_millis(500);
/// How many links may wait for groups that this rank has not entered yet, for each rank of the roster.
const EARLY_LINKS_PER_RANK: usize = 64;

/// Owns the listeners and the watch, and the thread that serves them. That thread never blocks on anything else and
/// runs none of its user's code, so it answers for a rank that is busy. Dropping the endpoint says goodbye.
pub struct Endpoint {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    generation: u64,
}

struct Shared {
    control: Mutex<Control>,
    changed: Condvar,
    waker: Waker,
}

struct Control {
    roster: Arc<Roster>,
    rank: usize,
    connector: Connector,
    watch: Watch,
    links: Links,
    registry: Registry,
    /// Links from members that entered their group before this rank did.
    early: Vec<(Route, Connection)>,
    stopping: bool,
}

impl Endpoint {
    /// Starts the endpoint of `rank`, and enters the group of all ranks. See [`Membership::new`] for `notify`.
    pub fn start(
        roster: Arc<Roster>,
        rank: usize,
        connector: Connector,
        notify: Box<dyn Fn() + Send + Sync>,
    ) -> io::Result<(Self, Arc<Membership>)> {
        let size = roster.members.len();
        let world = Membership::new(0, (0..size).collect(), 0, rank, notify).ok_or(io::ErrorKind::InvalidInput)?;
        let world = Arc::new(world);
        let mut watch = Watch::new(rank, size);
        watch.enter(world.clone());

        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        registry.register(&mut SourceFd(&connector.as_fd().as_raw_fd()), CONNECTOR, Interest::READABLE)?;
        let waker = Waker::new(&registry, WAKER)?;
        let (links, early) = Default::default();
        let control = Control { roster, rank, connector, watch, links, registry, early, stopping: false };
        let shared = Arc::new(Shared { control: Mutex::new(control), changed: Condvar::new(), waker });
        let served = shared.clone();
        let thread = crate::sync::spawn_thread("allhands-watch", move || served.serve(poll))?;
        Ok((Self { shared, thread: Mutex::new(Some(thread)), generation: fork::generation() }, world))
    }

    /// Waits up to `patience` for the links by which the neighbours would notice this rank's death.
    pub fn await_watch(&self, patience: Duration) {
        let control = lock(&self.shared.control);
        drop(self.shared.changed.wait_timeout_while(control, patience, |control| !control.watch.is_established()));
    }

    /// Enters a child of `parent` with these `members`, numbered as in the roster, unless this rank is not among them.
    /// `attempts` counts the children of `parent` that had the same members. An attempt that others are known to have
    /// [given up](Watch::was_given_up) is skipped, so a rank that missed it meets them in the next.
    pub fn enter(
        &self,
        parent: &Membership,
        members: Vec<usize>,
        attempts: &mut u64,
        notify: Box<dyn Fn() + Send + Sync>,
    ) -> Option<Arc<Membership>> {
        self.shared.with(|control| {
            while control.watch.was_given_up(Membership::derive_id(parent.id, &members, *attempts)) {
                *attempts += 1;
            }
            let group = Arc::new(Membership::new(parent.id, members, *attempts, control.rank, notify)?);
            *attempts += 1;
            control.watch.enter(group.clone());
            for (route, connection) in std::mem::take(&mut control.early) {
                control.hand_over(route, connection);
            }
            Some(group)
        })
    }

    /// Makes the mesh of one of a group's lanes.
    pub fn mesh(&self, group: &Arc<Membership>, lane: Lane, options: MeshOptions) -> io::Result<Mesh> {
        let control = lock(&self.shared.control);
        let local = (0..group.members().len()).filter(|&rank| control.is_local(group.members()[rank])).collect();
        let (shared, dialler) = (Arc::downgrade(&self.shared), group.clone());
        let dial = move |rank: usize, lane, local| {
            let route = Route { group: dialler.id, lane, peer: dialler.members()[rank] };
            if let Some(shared) = shared.upgrade() {
                shared.with(|control| control.connector.dial(route, local, SILENCE));
            }
        };
        Mesh::new(group.clone(), lane, local, options, Box::new(dial))
    }

    /// Tells the watch about `group`. A fault that follows at once has reached `group` when this returns, and one
    /// that [differs](Report::Differs) has reached the other rank too, unless that does not answer.
    pub fn report(&self, group: &Arc<Membership>, report: Report) {
        let told = if let Report::Differs(rank, _) = report { Some(group.members()[rank]) } else { None };
        self.shared.with(|control| {
            if matches!(report, Report::Closed) {
                control.connector.forget_group(group.id);
                group.clear();
            }
            let now = Instant::now();
            // Only a message's sender dials. If this rank cannot accept that link, nobody else can tell.
            if report.is_of_a_wait()
                && let Some(error) = control.connector.accept_failure(LOCKOUT_PATIENCE, now)
            {
                let fault = Fault::exhausted(group.rank(), "accepting", error);
                control.watch.report(group, Report::Failed(fault), now);
            }
            control.watch.report(group, report, now);
        });
        if let Some(peer) = told {
            let is_untold = |control: &mut Control| control.watch.awaits_answer(peer, group.id);
            drop(self.shared.changed.wait_timeout_while(lock(&self.shared.control), TELLING_PATIENCE, is_untold));
        }
    }

    /// Whether the roster's `member` is known to have left or died.
    pub fn has_departed(&self, member: usize) -> bool {
        lock(&self.shared.control).watch.has_departed(member)
    }

    /// Says goodbye and stops the thread. In a forked child it does nothing.
    pub fn close(&self) {
        if self.generation != fork::generation() {
            return;
        }
        if let Some(thread) = lock(&self.thread).take() {
            self.shared.with(|control| control.stopping = true);
            // A panic there has been printed already, and must not spread to a `Drop`.
            let _ = thread.join();
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    /// Changes the control state from a caller's thread.
    fn with<T>(&self, change: impl FnOnce(&mut Control) -> T) -> T {
        let mut control = lock(&self.control);
        let result = change(&mut control);
        control.act();
        // The thread's next deadline may have moved. This fails only when it is already woken.
        let _ = self.waker.wake();
        result
    }

    fn serve(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(256);
        loop {
            let mut control = lock(&self.control);
            if control.stopping {
                return control.leave();
            }
            let deadline = control.advance(events.iter().map(|event| event.token().0));
            drop(control);
            self.changed.notify_all();
            // Being stopped and continued interrupts the wait. What came meanwhile must be read before any timer fires,
            // since timers blame ranks for want of news.
            let patience = || deadline.map(|due| due.saturating_duration_since(Instant::now()));
            while poll.poll(&mut events, patience()).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
        }
    }
}

impl Control {
    /// Serves the connector and the links to `ready` peers, and returns when it next has work.
    fn advance(&mut self, ready: impl Iterator<Item = usize>) -> Option<Instant> {
        let now = Instant::now();
        let mut messages = Vec::new();
        for peer in ready {
            let end = self.links.receive(peer, &mut messages);
            messages.drain(..).for_each(|message| self.watch.receive(peer, message, now));
            if let Err((loss, reason)) = end {
                self.watch.link_lost(peer, loss, &reason, now);
            }
        }
        for peer in self.links.audit(now) {
            self.watch.link_lost(peer, Loss::Silent, "its host does not answer", now);
        }
        self.watch.tick(now);
        self.act();

        let mut outcomes = Vec::new();
        self.connector.advance(now, &mut outcomes);
        outcomes.into_iter().for_each(|outcome| self.take(outcome, now));
        self.act();
        [self.watch.next_deadline(), self.links.next_deadline(), self.connector.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn take(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Connected(Route { lane: Lane::Watch, peer, .. }, connection) => {
                match self.links.open(peer, connection, &self.registry) {
                    Ok(()) => self.watch.link_opened(peer),
                    Err(error) => self.watch.link_lost(peer, Loss::Local, &error.to_string(), now),
                }
            }
            Outcome::Connected(route, connection) => self.hand_over(route, connection),
            Outcome::Failed(Route { lane: Lane::Watch, peer, .. }, error) => {
                let loss = match error.kind {
                    DialFailure::Refused | DialFailure::Rejected => Loss::Reset,
                    DialFailure::Silent => Loss::Silent,
                    DialFailure::Local => Loss::Local,
                };
                self.watch.link_lost(peer, loss, &error.reason(), now);
            }
            Outcome::Failed(route, error) => {
                if let Some(group) = self.watch.group(route.group).cloned()
                    && let Some(rank) = group.rank_of(route.peer)
                {
                    let report = match error.kind {
                        DialFailure::Local => {
                            Report::Failed(Fault::Exhausted { rank: group.rank(), reason: error.reason() })
                        }
                        _ => Report::Broken(rank, error.reason()),
                    };
                    self.watch.report(&group, report, now);
                }
            }
        }
    }

    fn hand_over(&mut self, route: Route, connection: Connection) {
        if let Some(group) = self.watch.group(route.group) {
            if let Some(rank) = group.rank_of(route.peer) {
                group.deliver(route.lane, rank, connection);
            }
            return;
        }
        // A group that has ended will never be entered.
        let Self { early, watch, connector, .. } = self;
        early.push((route, connection));
        let excess = early.len().saturating_sub(EARLY_LINKS_PER_RANK * self.roster.members.len());
        early.drain(..excess).for_each(|(route, _)| connector.hang_up(route));
        early.extract_if(.., |(route, _)| watch.has_ended(route.group)).for_each(|(route, _)| connector.hang_up(route));
    }

    /// Does what the watch asks for.
    fn act(&mut self) {
        let route = |peer| Route { group: 0, lane: Lane::Watch, peer };
        let mut failures = Vec::new();
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(peer) => self.connector.dial(route(peer), self.is_local(peer), SILENCE),
                Action::Send(peers, message) => self.links.send(&peers, &message),
                Action::Offer(peers, message) => self.links.offer(peers, &message),
                Action::HangUp(peer) => {
                    self.links.close(peer);
                    self.connector.hang_up(route(peer));
                }
                Action::Fail(group, fault) => failures.push((group, fault)),
            }
        }
        self.links.flush();
        failures.into_iter().for_each(|(group, fault)| group.fail(fault));
    }

    fn is_local(&self, member: usize) -> bool {
        self.roster.shares_memory(self.rank, member)
    }

    fn leave(&mut self) {
        self.watch.say_goodbye();
        self.act();
        let deadline = Instant::now() + GOODBYE_PATIENCE;
        while !self.links.finish() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }
}
