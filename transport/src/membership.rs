//! One rank's place in one group: what its callers and its endpoint both need to see.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::fault::Fault;
use crate::journal::Journal;
use crate::lock;
use crate::net::{Connection, Lane};

/// One rank's place in one group. Its methods number ranks within the group.
pub struct Membership {
    pub(crate) id: u128,
    pub(crate) parent: u128,
    rank: usize,
    /// Each member's rank in the roster.
    members: Vec<usize>,
    ranks_by_member: HashMap<usize, usize>,
    journal: Journal,
    /// Calls with this number or a later one fail. It mirrors `state`, for a check that takes no lock.
    first_failed_call: AtomicU64,
    /// Rises with every change to `state` that a lane must look at.
    news: AtomicU64,
    state: Mutex<State>,
    notify: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    is_told: bool,
    /// The members that closed the group, with the number of calls that each finished.
    left: BTreeMap<usize, u64>,
    /// Of those that finished the fewest, the first to be heard of. The others may have left because it did.
    first_leaver: Option<Fault>,
    /// How many calls each probed member last said that it had finished.
    progress: HashMap<usize, u64>,
    arrivals: Vec<(Lane, usize, Connection)>,
    wakers: Vec<Arc<mio::Waker>>,
}

impl Membership {
    /// The place of `member` among `members`, both numbered as in the roster, or `None` if it is not one of them.
    /// Ranks that pass the same `parent`, `members` and `attempt` are in the same group. `notify` is called, on any
    /// thread, after a fault, a departure or a new link for messages; it must not block.
    pub fn new(
        parent: u128,
        members: Vec<usize>,
        attempt: u64,
        member: usize,
        notify: Box<dyn Fn() + Send + Sync>,
    ) -> Option<Self> {
        let ranks_by_member: HashMap<_, _> = members.iter().copied().zip(0..).collect();
        Some(Self {
            id: Self::derive_id(parent, &members, attempt),
            parent,
            rank: *ranks_by_member.get(&member)?,
            members,
            ranks_by_member,
            journal: Journal::new(),
            first_failed_call: u64::MAX.into(),
            news: 0.into(),
            state: Mutex::default(),
            notify,
        })
    }

    /// The identity of the group that [`new`](Self::new) makes from these arguments.
    pub(crate) fn derive_id(parent: u128, members: &[usize], attempt: u64) -> u128 {
        let mut hash = Sha256::new().chain_update(parent.to_le_bytes()).chain_update(attempt.to_le_bytes());
        members.iter().for_each(|&member| hash.update((member as u64).to_le_bytes()));
        u128::from_le_bytes(bytemuck::pod_read_unaligned(&hash.finalize()[..16]))
    }

    /// The group's identity, which is the same on all members.
    pub fn id(&self) -> u128 {
        self.id
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Each member's rank in the roster.
    #[inline]
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// The rank in this group of the roster's `member`.
    pub fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks_by_member.get(&member).copied()
    }

    /// The group's calls.
    #[inline]
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Why the call of this number cannot finish, if that is known.
    #[inline]
    pub fn obstacle(&self, number: u64) -> Option<Fault> {
        if number < self.first_failed_call.load(Relaxed) { None } else { self.find_obstacle() }
    }

    #[cold]
    fn find_obstacle(&self) -> Option<Fault> {
        let state = lock(&self.state);
        // A rank that left because of the fault is not the one to blame, even if it left an earlier call unfinished.
        state.fault.clone().or_else(|| state.first_leaver.clone())
    }

    /// The fault that ended the group. A member that merely left is none.
    pub fn fault(&self) -> Option<Fault> {
        lock(&self.state).fault.clone()
    }

    /// Notes that the user has been told of the [`fault`](Self::fault).
    pub fn mark_told(&self) {
        lock(&self.state).is_told = true;
    }

    /// Whether [`mark_told`](Self::mark_told) has been called.
    pub fn is_told(&self) -> bool {
        lock(&self.state).is_told
    }

    /// Whether this is a child of `parent` that has not finished its first call, the barrier in which it forms.
    pub fn is_forming_from(&self, parent: &Self) -> bool {
        self.parent == parent.id && self.journal.finished() == 0
    }

    /// Whether it is still in its first call, the barrier in which it forms, and that has not failed.
    pub(crate) fn is_forming(&self) -> bool {
        self.journal.finished() == 0 && self.obstacle(0).is_none()
    }

    /// How many calls `rank` finished, if it has closed the group.
    pub fn left(&self, rank: usize) -> Option<u64> {
        lock(&self.state).left.get(&rank).copied()
    }

    /// How many calls `rank` is known to have finished.
    pub fn progress(&self, rank: usize) -> u64 {
        let state = lock(&self.state);
        state.left.get(&rank).or(state.progress.get(&rank)).copied().unwrap_or(0)
    }

    /// A count that rises with every fault, departure and new link.
    #[inline]
    pub fn news(&self) -> u64 {
        self.news.load(Acquire)
    }

    /// Records `fault` on this rank and wakes its callers. The first cause stands.
    pub fn fail(&self, fault: Fault) {
        let mut state = lock(&self.state);
        let before = self.first_failed_call.fetch_min(fault.first_failed_call(), Relaxed);
        match fault {
            Fault::Left { rank, calls } => {
                state.left.entry(rank).or_insert(calls);
                if calls < before {
                    state.first_leaver = Some(fault);
                }
            }
            fault => _ = state.fault.get_or_insert(fault),
        }
        self.announce(&state);
        drop(state);
        (self.notify)();
    }

    /// Whether a link for `lane` is waiting for a mesh to take it.
    pub fn has_arrival(&self, lane: Lane) -> bool {
        lock(&self.state).arrivals.iter().any(|arrival| arrival.0.with_stripe(0) == lane)
    }

    pub(crate) fn note_progress(&self, rank: usize, calls: u64) {
        let mut state = lock(&self.state);
        if state.progress.insert(rank, calls) != Some(calls) {
            self.announce(&state);
        }
    }

    pub(crate) fn deliver(&self, lane: Lane, rank: usize, connection: Connection) {
        let mut state = lock(&self.state);
        state.arrivals.push((lane, rank, connection));
        self.announce(&state);
        drop(state);
        if lane.with_stripe(0) == Lane::Message {
            (self.notify)();
        }
    }

    pub(crate) fn take_arrivals(&self, lane: Lane) -> Vec<(Lane, usize, Connection)> {
        let mut state = lock(&self.state);
        state.arrivals.extract_if(.., |arrival| arrival.0.with_stripe(0) == lane).collect()
    }

    pub(crate) fn add_waker(&self, waker: Arc<mio::Waker>) {
        lock(&self.state).wakers.push(waker);
    }

    /// Closes every descriptor that is held here.
    pub(crate) fn clear(&self) {
        let mut state = lock(&self.state);
        state.arrivals.clear();
        state.wakers.clear();
    }

    fn announce(&self, state: &State) {
        self.news.fetch_add(1, Release);
        for waker in &state.wakers {
            // Writing to an eventfd fails only when it is already signalled.
            let _ = waker.wake();
        }
    }
}
