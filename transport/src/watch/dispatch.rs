//! Hands each message and timer to the part of the watch that it concerns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::events::Action;
use super::message::Message;
use super::state::{Groups, Inquiries, Links, Outages, Suspicions, Timer, Watch};

impl Watch {
    /// Starts dialling the neighbours of `rank`. `hosts` has a key for each rank of the roster, which is equal for the
    /// ranks of one host. With a `silence_limit` of [`Duration::MAX`], silence alone never ends anything.
    pub fn new(rank: usize, hosts: impl IntoIterator<Item = impl Ord>, silence_limit: Duration) -> Self {
        let mut lowest_ranks = BTreeMap::new();
        let hosts = hosts.into_iter().zip(0..).map(|(key, rank)| *lowest_ranks.entry(key).or_insert(rank)).collect();
        let mut watch = Self {
            rank,
            hosts,
            silence_limit,
            links: Links::default(),
            outages: Outages::default(),
            suspicions: Suspicions::default(),
            departed: BTreeMap::new(),
            warnings: BTreeSet::new(),
            groups: Groups::default(),
            inquiries: Inquiries::default(),
            leaving: None,
            timers: Vec::new(),
            actions: VecDeque::new(),
        };
        watch.dial_neighbours();
        watch
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.iter().map(|(due, _)| *due).min()
    }

    /// Takes a message that came on the link to `peer`.
    pub fn receive(&mut self, peer: usize, message: Message, now: Instant) {
        if !self.links.note_message_from(peer) {
            return;
        }
        match message {
            Message::Departed(ranks) => self.take_departed(peer, ranks, now),
            Message::Suspicions(suspicions) => self.merge_suspicions(Some(peer), suspicions, now),
            Message::Closed { origin, group, rank, last } => self.take_closed(Some(peer), origin, group, rank, last),
            Message::Failed { origin, groups, fault } => self.take_failed(Some(peer), origin, groups, fault),
            Message::Probe { group, parent, stamp } => self.answer_probe(peer, group, parent, stamp),
            Message::Census { group, asker, serial } => self.answer_census(peer, group, asker, serial),
            Message::Answer(answer) => self.take_answer(answer, now),
            Message::Ping => self.send(peer, Message::Pong),
            Message::Pong => self.outages.last_pong = Some(now),
            Message::Credit(_) => {}
        }
    }

    /// Does what has fallen due. Pass on all that has arrived first, since timers blame ranks for want of news.
    pub fn tick(&mut self, now: Instant) {
        while let Some(index) = self.timers.iter().position(|(due, _)| *due <= now) {
            match self.timers.remove(index).1 {
                Timer::Redial(peer) => self.redial(peer),
                // A rank that has said goodbye has no groups, and passes no judgement on others.
                _ if self.leaving.is_some() => {}
                Timer::DialNeighbours => self.dial_neighbours(),
                Timer::Suspect(peer) => self.suspect(peer, now),
                Timer::DeclareDead(peer, how) => self.declare_dead(peer, how, now),
                Timer::PassLimit(peer) => self.pass_limit(peer, now),
                Timer::GiveUpPeer(peer) => self.give_up_peer(peer, now),
                Timer::GiveUpStart { peer, reason } => self.give_up_start(peer, reason, now),
                Timer::GiveUpLink { group, peer, reason } => self.give_up_link(group, peer, reason, now),
                Timer::AssumeClosed { group, rank } => self.assume_closed(group, rank),
                Timer::AssumeFinished { group, rank } => self.assume_finished(group, rank),
                Timer::AskDirectly(group) => self.ask_directly(group),
                Timer::EndCensus(group) => self.end_census(group, now),
                Timer::ReviewWarnings => self.review_warnings(now),
            }
        }
    }
}
