//! A rank's one presence on the network, which all its groups share. It gives the [`Watch`] its sockets and its clock.

mod data_links;
mod sockets;
mod warnings;
mod watch_links;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, mem};

use mio::{Events, Poll, Token, Waker};

use self::sockets::Sockets;
use crate::fault::Fault;
use crate::fork;
use crate::membership::Membership;
use crate::mesh::{Mesh, MeshOptions};
use crate::net::{Connector, Lane, Route};
use crate::roster::{Roster, plain_text};
use crate::sync::{lock, spawn_thread};
use crate::watch::{Action, Report, Watch};

const WAKER: Token = Token(usize::MAX);
/// How long a rank that found a mismatch waits for the other side to know of it.
const TELLING_PATIENCE: Duration = Duration::from_millis(500);
/// Nothing signals that a goodbye has been acknowledged, so that is polled, with pauses that grow between these two.
const SHORTEST_GOODBYE_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_GOODBYE_PAUSE: Duration = Duration::from_millis(50);
/// How long a goodbye may take without a warning. It is longer than any wait that is not for an outage.
const QUIET_GOODBYE_TIME: Duration = Duration::from_secs(3);
const INTERRUPT_POLL: Duration = Duration::from_millis(100);

/// Owns the listeners and the watch, and the thread that serves them. That thread never blocks on anything else and
/// runs none of its user's calls, so it answers for a rank that is busy. Dropping the endpoint says goodbye.
pub struct Endpoint {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    generation: u64,
}

struct Shared {
    roster: Arc<Roster>,
    rank: usize,
    state: Mutex<State>,
    changed: Condvar,
    waker: Waker,
}

struct State {
    watch: Watch,
    /// `None` once the thread has stopped, so that peers are refused rather than left waiting.
    sockets: Option<Sockets>,
    /// When the thread began to say goodbye.
    leaving_since: Option<Instant>,
    /// The message of the panic that stopped the thread.
    panic: Option<String>,
}

impl Endpoint {
    /// Starts the endpoint of `rank`, and enters the group of all ranks. A host that is silent for `silence_limit` is
    /// taken for dead. See [`Membership::new`] for `notify`.
    pub fn start(
        roster: Arc<Roster>,
        rank: usize,
        connector: Connector,
        silence_limit: Duration,
        notify: Box<dyn Fn() + Send + Sync>,
    ) -> io::Result<(Self, Arc<Membership>)> {
        let members = (0..roster.members.len()).collect();
        let world = Arc::new(Membership::new(0, members, 0, rank, notify).ok_or(io::ErrorKind::InvalidInput)?);
        let mut watch = Watch::new(rank, roster.members.iter().map(|member| member.host_key), silence_limit);
        watch.enter(world.clone(), Instant::now());

        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let sockets = Sockets::new(roster.clone(), rank, connector, poll.registry().try_clone()?, silence_limit)?;
        let state = Mutex::new(State { watch, sockets: Some(sockets), leaving_since: None, panic: None });
        let shared = Arc::new(Shared { roster, rank, state, changed: Condvar::new(), waker });
        let served = shared.clone();
        let thread = spawn_thread("allhands-watch", move || served.run(poll))?;
        Ok((Self { shared, thread: Mutex::new(Some(thread)), generation: fork::generation() }, world))
    }

    /// Waits up to `patience` for the links by which the neighbours would notice this rank's death.
    pub fn await_watch(&self, patience: Duration) {
        self.shared.wait_while(patience, |watch| !watch.is_established());
    }

    /// Enters a child of `parent` with these `members`, numbered as in the roster, unless this rank is not among them.
    /// `attempts` counts the children of `parent` that had the same members; see [`Watch::enter_child`].
    pub fn enter(
        &self,
        parent: &Membership,
        members: Vec<usize>,
        attempts: &mut u64,
        notify: Box<dyn Fn() + Send + Sync>,
    ) -> Option<Arc<Membership>> {
        self.shared.with(|State { watch, sockets, panic, .. }| {
            let group = watch.enter_child(parent, members, attempts, notify, Instant::now())?;
            if let Some(sockets) = sockets {
                sockets.hand_over_early_links(watch);
            }
            if let Some(text) = panic.clone() {
                group.fail(Fault::WatchPanicked { rank: group.rank(), text });
            }
            Some(group)
        })
    }

    /// Makes the mesh of one of a group's lanes.
    pub fn mesh(&self, group: &Arc<Membership>, lane: Lane, options: MeshOptions) -> io::Result<Mesh> {
        let is_local = |&rank: &usize| self.shared.roster.shares_memory(self.shared.rank, group.members()[rank]);
        let local = (0..group.members().len()).filter(is_local).collect();
        let (shared, dialler) = (Arc::downgrade(&self.shared), group.clone());
        let dial = move |rank: usize, lane, local| {
            let route = Route { group: dialler.id, lane, peer: dialler.members()[rank] };
            if let Some(shared) = shared.upgrade() {
                shared.with(|state| state.sockets.iter_mut().for_each(|sockets| sockets.dial(route, local)));
            }
        };
        Mesh::new(group.clone(), lane, local, options, Box::new(dial))
    }

    /// Tells the watch about `group`. A fault that follows at once has reached `group` when this returns, and one
    /// that [differs](Report::Differs) has reached the other rank too, unless that does not answer.
    pub fn report(&self, group: &Arc<Membership>, report: Report) {
        let told = if let Report::Differs(rank, _) = report { Some(group.members()[rank]) } else { None };
        self.shared.with(|State { watch, sockets, .. }| {
            let now = Instant::now();
            if matches!(report, Report::Closed) {
                sockets.iter_mut().for_each(|sockets| sockets.forget_group(group.id));
                group.clear();
            }
            if let Some(sockets) = sockets.as_mut().filter(|_| report.is_of_a_wait()) {
                sockets.look_into_wait(watch, group, now);
            }
            watch.report(group, report, now);
        });
        if let Some(peer) = told {
            self.shared.wait_while(TELLING_PATIENCE, |watch| watch.awaits_answer(peer, group.id));
        }
    }

    /// Whether the roster's `member` is known to have left or died.
    pub fn has_departed(&self, member: usize) -> bool {
        lock(&self.shared.state).watch.has_departed(member)
    }

    /// The ranks of `group` that are silent and not yet taken for dead, in rising order.
    pub fn suspected(&self, group: &Membership) -> Vec<usize> {
        let members = lock(&self.shared.state).watch.suspected(Instant::now());
        let mut ranks: Vec<_> = members.into_iter().filter_map(|member| group.rank_of(member)).collect();
        ranks.sort_unstable();
        ranks
    }

    /// Says goodbye and stops the thread. In a forked child it does nothing.
    ///
    /// During an outage that waits for the heal. It then says so, and asks now and then whether it `should_give_up`.
    pub fn close(&self, should_give_up: impl Fn() -> bool) {
        if self.generation != fork::generation() {
            return;
        }
        self.shared.with(|state| state.say_goodbye(Instant::now()));
        let has_ended_within = |patience| {
            self.shared.wait_while(patience, |_| true);
            lock(&self.shared.state).sockets.is_none()
        };
        if !has_ended_within(QUIET_GOODBYE_TIME) {
            warnings::print(&format!("rank {} waits for a silent host, to say that it is leaving", self.shared.rank));
            while !has_ended_within(INTERRUPT_POLL) {
                if should_give_up() {
                    self.shared.with(|state| state.watch.give_up_goodbye(Instant::now()));
                    break;
                }
            }
        }
        if let Some(thread) = lock(&self.thread).take() {
            // The thread contains its panics, and a `Drop` could do nothing about one.
            let _ = thread.join();
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close(|| false);
    }
}

impl Shared {
    /// Changes the state from a caller's thread.
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        state.act();
        // The thread's next deadline may have moved. This fails only when it is already woken.
        let _ = self.waker.wake();
        result
    }

    /// Waits up to `patience` while `condition` holds and the thread is there to change that.
    fn wait_while(&self, patience: Duration, condition: impl Fn(&Watch) -> bool) {
        let is_waiting = |state: &mut State| state.sockets.is_some() && condition(&state.watch);
        drop(self.changed.wait_timeout_while(lock(&self.state), patience, is_waiting));
    }

    /// The thread. A rank without it would notice no death and make no link, so a panic fails all its groups.
    fn run(&self, mut poll: Poll) {
        if let Some(text) = contain(|| self.serve(&mut poll)) {
            // The panic may have left anything half done, so telling the peers may panic too.
            contain(|| {
                lock(&self.state).announce_panic(&text);
                self.serve(&mut poll);
            });
            let mut state = lock(&self.state);
            for group in state.watch.groups() {
                contain(|| group.fail(Fault::WatchPanicked { rank: group.rank(), text: text.clone() }));
            }
            state.panic = Some(text);
        }
        lock(&self.state).sockets = None;
        self.changed.notify_all();
    }

    /// Serves the sockets until the goodbye has been said.
    fn serve(&self, poll: &mut Poll) {
        let mut events = Events::with_capacity(256);
        loop {
            let mut state = lock(&self.state);
            let State { watch, sockets: Some(sockets), leaving_since, .. } = &mut *state else { return };
            let now = Instant::now();
            let mut deadline = sockets.advance(watch, events.iter().map(|event| event.token()), now);
            if let Some(since) = *leaving_since {
                if watch.may_exit(sockets.finish_sending(), now) {
                    return;
                }
                let pause =
                    (now.saturating_duration_since(since) / 4).clamp(SHORTEST_GOODBYE_PAUSE, LONGEST_GOODBYE_PAUSE);
                deadline = deadline.into_iter().chain([now + pause]).min();
            }
            drop(state);
            self.changed.notify_all();
            // Being stopped and continued interrupts the wait. What came meanwhile must be read before any timer fires,
            // since timers blame ranks for want of news.
            let patience = || deadline.map(|due| due.saturating_duration_since(Instant::now()));
            while poll.poll(&mut events, patience()).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
        }
    }
}

impl State {
    /// Does what the watch asks for. Without sockets, all that is left of that is failing groups.
    fn act(&mut self) {
        if let Some(sockets) = &mut self.sockets {
            return sockets.act(&mut self.watch);
        }
        while let Some(action) = self.watch.next_action() {
            if let Action::Fail(group, fault) = action {
                group.fail(fault);
            }
        }
    }

    fn say_goodbye(&mut self, now: Instant) {
        if self.leaving_since.is_none() {
            self.leaving_since = Some(now);
            self.watch.say_goodbye(now);
        }
    }

    /// Fails and closes this rank's groups on all ranks, and leaves the job, so that the others can go on without it.
    fn announce_panic(&mut self, text: &str) {
        self.panic = Some(text.to_owned());
        let now = Instant::now();
        for group in self.watch.groups().cloned().collect::<Vec<_>>() {
            let fault = Fault::WatchPanicked { rank: group.rank(), text: text.to_owned() };
            self.watch.report(&group, Report::Failed(fault), now);
            self.act();
            self.watch.report(&group, Report::Closed, now);
        }
        self.say_goodbye(now);
        self.act();
    }
}

/// Runs `work`, and returns the message of its panic if it has one.
fn contain(work: impl FnOnce()) -> Option<String> {
    let payload: Box<dyn Any + Send> = catch_unwind(AssertUnwindSafe(work)).err()?;
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    let text = plain_text(text.unwrap_or("(not text)"));
    // Dropping the payload runs foreign code, which could panic again.
    mem::forget(payload);
    Some(text)
}
