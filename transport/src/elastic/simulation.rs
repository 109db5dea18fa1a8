//! Runs the agreement on virtual time, through deaths, stops, splits, lost links, leavers and newcomers.
//!
//! `ALLHANDS_TEST_SEEDS` says how many seeds to run. A rank's program and its groups' barriers are modelled here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::agreement::{Agreement, Outcome, Readiness};
use super::epoch::{Epoch, Id, Process, Quorum, Stage};
use super::message::{Body, Message, Refusal};
use super::proposal::MAX_WAITING;
use crate::roster::Member;

const TICK: Duration = Duration::from_millis(50);
/// In ticks: how long there is trouble, how long the job then has to settle, and how long a live rank is waited for.
const TROUBLE: u32 = 200;
const SETTLING: u32 = 2000;
const PATIENCE: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    Knocking,
    /// In the barrier that follows its stage, since this tick.
    Forming(u32),
    Working,
    Changing,
    /// It was refused as a minority, or interrupted, and will try again.
    Refused,
    /// It was replaced, or refused as a newcomer, and has exited.
    Evicted,
    Gone,
}

impl Program {
    fn has_ended(self) -> bool {
        matches!(self, Self::Evicted | Self::Gone)
    }
}

struct Rank {
    me: Process,
    agreement: Agreement,
    program: Program,
    epoch: Epoch,
    stage: Stage,
    left: BTreeSet<Id>,
    side: usize,
    stopped_until: u32,
}

struct World {
    random: TestRng,
    needs_majority: bool,
    record: Member,
    start: Instant,
    tick: u32,
    /// A rank's identity is its index plus one.
    ranks: Vec<Rank>,
    links: BTreeSet<(usize, usize)>,
    /// Pairs that cannot reach each other, though they may be on one side.
    cuts: BTreeSet<(usize, usize)>,
    in_flight: Vec<(usize, usize, Message)>,
    /// For each epoch and barrier, who has entered it.
    barriers: BTreeMap<(u128, bool), BTreeSet<usize>>,
    /// For each number, the epochs that any rank has been told to enter.
    epochs: BTreeMap<u64, BTreeMap<u128, Epoch>>,
    directory: Epoch,
    /// How many ranks that counted have been killed.
    losses: usize,
}

fn index(id: Id) -> usize {
    id as usize - 1
}

fn process(index: usize, record: &Member, votes: bool) -> Process {
    Process { id: index as Id + 1, agent: record.clone(), member: record.clone(), votes, is_new: !votes }
}

impl World {
    fn new(seed: u64, needs_majority: bool) -> Self {
        let seed = [seed.wrapping_mul(0x9e37_79b9_7f4a_7c15), 1, 2, 3].map(u64::to_le_bytes);
        let mut world = Self {
            random: TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened()),
            needs_majority,
            record: Member::of_this_process(Vec::new(), None),
            start: Instant::now(),
            tick: 0,
            ranks: Vec::new(),
            links: BTreeSet::new(),
            cuts: BTreeSet::new(),
            in_flight: Vec::new(),
            barriers: BTreeMap::new(),
            epochs: BTreeMap::new(),
            directory: Epoch::default(),
            losses: 0,
        };
        let processes = Vec::from_iter((0..1 + world.below(7)).map(|index| process(index, &world.record, true)));
        world.directory = Epoch { number: 1, id: 1, processes: processes.clone(), declined: Vec::new() };
        processes.into_iter().for_each(|me| world.add(me, world.directory.clone(), Program::Working));
        world
    }

    fn add(&mut self, me: Process, epoch: Epoch, program: Program) {
        let agreement = Agreement::new(me.clone(), epoch.clone(), self.needs_majority);
        let (stage, left) = (Stage::Formed, BTreeSet::new());
        self.ranks.push(Rank { me, agreement, program, epoch, stage, left, side: 0, stopped_until: 0 });
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random.next_u32() as usize % bound
    }

    fn now(&self) -> Instant {
        self.start + TICK * self.tick
    }

    fn is_running(&self, rank: usize) -> bool {
        !self.ranks[rank].program.has_ended() && self.ranks[rank].stopped_until <= self.tick
    }

    fn is_cut(&self, one: usize, other: usize) -> bool {
        self.ranks[one].side != self.ranks[other].side || self.cuts.contains(&(one, other))
    }

    fn members(&self, rank: usize) -> Vec<usize> {
        self.ranks[rank].epoch.processes.iter().map(|process| index(process.id)).collect()
    }

    /// Whether all members of the group of `rank` can be reached, and are in it with a program that `fits`.
    fn are_all(&self, rank: usize, fits: fn(Program) -> bool) -> bool {
        let Rank { epoch, side, .. } = &self.ranks[rank];
        let mut members = self.members(rank).into_iter().map(|member| &self.ranks[member]);
        members.all(|member| member.epoch.id == epoch.id && fits(member.program) && member.side == *side)
    }

    fn is_whole(&self, rank: usize) -> bool {
        self.are_all(rank, |program| program == Program::Working)
    }

    fn has_failed(&self, rank: usize) -> bool {
        !self.are_all(rank, |program| matches!(program, Program::Working | Program::Forming(_)))
    }

    /// `is_harsh` adds the troubles that can leave no majority.
    fn run(mut self, is_harsh: bool) -> Self {
        while self.tick < TROUBLE || self.tick < TROUBLE + SETTLING && !self.is_settled() {
            self.tick += 1;
            if self.tick < TROUBLE && self.below(6) == 0 {
                self.make_trouble(is_harsh);
            } else if self.tick == TROUBLE {
                self.cuts.clear();
                self.ranks.iter_mut().for_each(|rank| rank.side = 0);
            }
            self.deliver();
            for rank in 0..self.ranks.len() {
                if self.is_running(rank) {
                    self.serve_links(rank);
                    self.run_program(rank);
                }
            }
        }
        self
    }

    fn is_settled(&self) -> bool {
        (0..self.ranks.len()).all(|rank| match self.ranks[rank].program {
            Program::Working => self.is_whole(rank),
            program => program.has_ended(),
        })
    }

    fn make_trouble(&mut self, is_harsh: bool) {
        let rank = self.below(self.ranks.len());
        match self.below(if is_harsh { 11 } else { 5 }) {
            _ if self.ranks[rank].program.has_ended() => {}
            0 if self.ranks.len() < 14 => {
                self.add(process(self.ranks.len(), &self.record, false), Epoch::default(), Program::Knocking);
            }
            1 => self.drop_links(|one, other| one == rank || other == rank),
            2 if self.ranks[rank].program == Program::Knocking => self.end(rank),
            3 if self.ranks[rank].program == Program::Working
                && self.is_whole(rank)
                && self.members(rank).len() > 3 =>
            {
                // The call in which it says so may fail on any of the others.
                for member in self.members(rank) {
                    if !is_harsh || self.below(2) == 0 {
                        self.ranks[member].left.insert(rank as Id + 1);
                    }
                }
                self.end(rank);
            }
            4 if is_harsh || self.losses == 0 && self.members(rank).len() > 4 && self.is_whole(rank) => {
                self.losses += 1;
                self.end(rank);
            }
            5 => self.ranks[rank].stopped_until = self.tick + self.below(2 * PATIENCE as usize) as u32,
            6 => (0..self.ranks.len()).for_each(|rank| self.ranks[rank].side = self.below(2)),
            7 => self.ranks.iter_mut().for_each(|rank| rank.side = 0),
            8 if self.ranks[rank].program == Program::Changing => {
                self.ranks[rank].agreement.cancel();
                self.ranks[rank].program = Program::Refused;
            }
            9 | 10 => {
                let other = self.below(self.ranks.len());
                self.cuts.extend([(rank, other), (other, rank)].into_iter().filter(|_| rank != other));
            }
            _ => {}
        }
    }

    fn end(&mut self, rank: usize) {
        self.ranks[rank].program = Program::Gone;
        self.drop_links(|one, other| one == rank || other == rank);
    }

    fn drop_links(&mut self, is_lost: impl Fn(usize, usize) -> bool) {
        self.in_flight.retain(|&(from, to, _)| !is_lost(from, to));
        for (one, other) in self.links.clone().into_iter().filter(|&(one, other)| is_lost(one, other)) {
            self.links.remove(&(one, other));
            self.ranks[one].agreement.unlinked(other as Id + 1);
        }
    }

    /// Messages arrive late and in any order.
    fn deliver(&mut self) {
        let lost = BTreeSet::from_iter(self.links.iter().copied().filter(|&(one, other)| self.is_cut(one, other)));
        if !lost.is_empty() {
            self.drop_links(|one, other| lost.contains(&(one, other)));
        }
        for (from, to, message) in std::mem::take(&mut self.in_flight) {
            if self.is_running(to) && self.below(3) > 0 {
                let now = self.now();
                self.ranks[to].agreement.receive(from as Id + 1, message, now);
            } else {
                self.in_flight.push((from, to, message));
            }
        }
    }

    fn serve_links(&mut self, rank: usize) {
        let now = self.now();
        for peer in Vec::from_iter(self.ranks[rank].agreement.wanted().iter().map(|peer| index(peer.id))) {
            let is_silent = self.is_cut(rank, peer);
            if self.ranks[peer].program.has_ended() || is_silent && self.below(3) == 0 {
                self.ranks[rank].agreement.give_up_on(peer as Id + 1, now);
            } else if !is_silent && self.is_running(peer) && self.links.insert((rank, peer)) {
                self.links.insert((peer, rank));
                self.ranks[rank].agreement.linked(peer as Id + 1, now);
                self.ranks[peer].agreement.linked(rank as Id + 1, now);
            }
        }
        self.ranks[rank].agreement.advance(now);
        for (peer, message) in self.ranks[rank].agreement.take_outbox() {
            if self.links.contains(&(rank, index(peer))) {
                self.in_flight.push((rank, index(peer), message));
            }
        }
    }

    fn run_program(&mut self, rank: usize) {
        let has_waiting = |member: usize| self.ranks[member].agreement.waiting() > 0;
        let must_change =
            self.has_failed(rank) || self.is_whole(rank) && self.members(rank).into_iter().any(has_waiting);
        let is_quick = self.below(4) == 0;
        match self.ranks[rank].program {
            Program::Working if must_change && is_quick => self.begin(rank),
            Program::Refused if self.tick.is_multiple_of(20) => self.begin(rank),
            Program::Forming(since) => self.form(rank, since),
            Program::Knocking | Program::Changing => self.await_outcome(rank),
            _ => {}
        }
    }

    fn begin(&mut self, rank: usize) {
        let now = self.now();
        let Rank { me, agreement, program, stage, left, .. } = &mut self.ranks[rank];
        let (doubted, deadline) = (BTreeSet::new(), now + TICK * PATIENCE);
        agreement.begin(Readiness { me: me.clone(), stage: *stage, left: left.clone(), doubted, deadline }, now);
        *program = Program::Changing;
    }

    fn await_outcome(&mut self, rank: usize) {
        let now = self.now();
        let own = &mut self.ranks[rank];
        match own.agreement.take_outcome() {
            Some(Outcome::Next(epoch)) => {
                self.epochs.entry(epoch.number).or_default().insert(epoch.id, epoch.clone());
                (own.program, own.epoch, own.stage) = (Program::Forming(self.tick), epoch, Stage::Agreed);
                own.left.clear();
            }
            Some(Outcome::Minority(_)) => own.program = Program::Refused,
            Some(Outcome::Replaced | Outcome::Refused(_)) => {
                self.end(rank);
                self.ranks[rank].program = Program::Evicted;
            }
            _ if self.tick.is_multiple_of(10) => own.agreement.knock(self.directory.processes.clone(), now),
            _ => {}
        }
    }

    /// A barrier passes on a rank only once all have entered it, and may fail on some although it passes on others.
    fn form(&mut self, rank: usize, since: u32) {
        let (members, Rank { epoch, stage, side, .. }) = (self.members(rank), &self.ranks[rank]);
        let is_last = *stage == Stage::Linked || epoch.processes.iter().all(|process| process.votes);
        let is_broken =
            members.iter().any(|&member| self.ranks[member].program.has_ended() || self.ranks[member].side != *side);
        let entered = self.barriers.entry((epoch.id, *stage == Stage::Linked)).or_default();
        entered.insert(rank);
        let is_full = entered.len() == members.len();
        match self.below(3) {
            0 if is_full && is_last => {
                (self.ranks[rank].stage, self.ranks[rank].program) = (Stage::Formed, Program::Working);
                self.directory = self.ranks[rank].epoch.clone();
            }
            0 if is_full => self.ranks[rank].stage = Stage::Linked,
            1 if is_broken || self.tick > since + PATIENCE => self.begin(rank),
            _ => {}
        }
    }

    /// A rank that could be in a working group, with all troubles over, and is not.
    fn find_stuck(&self) -> Option<usize> {
        (0..self.ranks.len()).find(|&rank| {
            let Rank { epoch, stage, program, left, .. } = &self.ranks[rank];
            let is_present =
                |id| !self.ranks[index(id)].program.has_ended() && self.ranks[index(id)].epoch.id == epoch.id;
            let quorum = Quorum { needs_majority: self.needs_majority, stage: *stage, left };
            match program {
                Program::Working => !self.is_whole(rank),
                Program::Knocking => self.is_listed_and_working(),
                _ => !program.has_ended() && quorum.check(epoch, is_present).is_ok(),
            }
        })
    }

    fn is_listed_and_working(&self) -> bool {
        self.directory.processes.iter().all(|process| self.ranks[index(process.id)].program == Program::Working)
    }

    fn has_split(&self) -> bool {
        self.epochs.values().any(|epochs| epochs.len() > 1)
    }

    fn count(&self, program: Program) -> usize {
        self.ranks.iter().filter(|rank| rank.program == program).count()
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("ALLHANDS_TEST_SEEDS").map_or(100, |count| count.parse().unwrap())
}

#[test]
fn with_the_majority_rule_no_epoch_has_two_successors() {
    let (mut changes, mut survived) = (0, 0);
    for seed in seeds() {
        let world = World::new(seed, true).run(true);
        assert!(!world.has_split(), "seed {seed}");
        assert_eq!(world.find_stuck(), None, "seed {seed}");
        changes += world.epochs.len();
        survived += usize::from(world.is_settled() && world.count(Program::Working) > 0);
    }
    println!("{changes} changes; {survived} of {} jobs kept a majority", seeds().end);
    assert!(changes > seeds().count() && survived > seeds().count() / 4, "too little happened");
}

#[test]
fn without_it_the_same_troubles_split_jobs_and_every_side_goes_on() {
    let mut splits = 0;
    for seed in seeds() {
        let world = World::new(seed, false).run(true);
        assert_eq!(world.find_stuck(), None, "seed {seed}");
        splits += usize::from(world.has_split());
    }
    assert!(splits > 0);
}

#[test]
fn a_job_that_keeps_most_of_its_ranks_ends_as_one_group_with_every_newcomer() {
    for (seed, needs_majority) in seeds().flat_map(|seed| [(seed, true), (seed, false)]) {
        let world = World::new(seed, needs_majority).run(false);
        let programs = Vec::from_iter(world.ranks.iter().map(|rank| rank.program));
        assert!(world.is_settled() && !world.has_split(), "seed {seed}: {programs:?}");
        assert_eq!(world.count(Program::Evicted), 0, "seed {seed}: {programs:?}");
        assert_eq!(world.directory.processes.len(), world.count(Program::Working), "seed {seed}");
    }
}

#[test]
fn only_so_many_newcomers_may_wait() {
    let mut world = World::new(0, true);
    let (record, now, member) = (world.record.clone(), world.now(), &mut world.ranks[0].agreement);
    let mut knock = |index| {
        let newcomer = process(index, &record, false);
        let message = Message { epoch: (0, 0), ballot: Default::default(), body: Body::Knock(newcomer.clone().into()) };
        member.receive(newcomer.id, message, now);
        member.take_outbox().pop().map(|(_, message)| message.body)
    };
    assert!((100..100 + MAX_WAITING).chain([100]).all(|index| knock(index).is_none()));
    assert!(matches!(knock(99), Some(Body::Refuse(Refusal::Full))));
    assert_eq!(member.waiting(), MAX_WAITING);
}
