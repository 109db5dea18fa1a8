//! Any bytes on the watch's links, among any events. The watch must not panic, name a rank that does not exist, take
//! its own rank for gone, say what cannot be read back, or leave a timer behind that would spin its thread.
#![no_main]

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::watch::{Action, Loss, Message, Report, StuckLink, Warning, Watch};
use allhands_transport::{Fault, Membership};
use arbitrary::Arbitrary;
use bytes::BytesMut;

const SIZE: usize = 5;
const RANK: usize = 2;
const HOSTS: [u8; SIZE] = [0, 0, 1, 1, 2];
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
const SUBGROUP: [usize; 3] = [4, RANK, 0];

#[derive(Arbitrary, Debug)]
enum Event {
    Bytes(Peer, Vec<u8>),
    /// A body behind its right length.
    Body(Peer, Vec<Field>),
    Answer(Peer),
    Open(Peer),
    /// The data links to these peers, and no others, have been stuck from the start.
    Stick(Vec<Peer>),
    SayGoodbye,
    Lose(Peer, u8),
    Wait {
        milliseconds: u16,
    },
    EnterSubgroup,
    Act {
        in_subgroup: bool,
        deed: Deed,
    },
}

/// A group's identity is a hash, which no fuzzer would find.
#[derive(Arbitrary, Debug)]
enum Field {
    Small(u8),
    Word(u64),
    Group { is_subgroup: bool },
}

/// What this rank's callers do. They name the member that follows this rank by so many places.
#[derive(Arbitrary, Debug)]
enum Deed {
    Begin(u8),
    Finish,
    Stall(u8),
    Expect(u8),
    Break(u8),
    TimeOut(u8),
    GiveUp,
    Differ(u8),
    Close,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Peer(u8);

struct Rank {
    watch: Watch,
    groups: [Arc<Membership>; 2],
    has_entered: bool,
    received: [BytesMut; SIZE],
    start: Instant,
    now: Instant,
}

libfuzzer_sys::fuzz_target!(|events: Vec<Event>| {
    let mut rank = Rank::new();
    for event in events {
        rank.take(event);
        rank.act();
    }
});

impl Rank {
    fn new() -> Self {
        let group = |parent, members| Arc::new(Membership::new(parent, members, 0, RANK, Box::new(|| {})).unwrap());
        let world = group(0, (0..SIZE).collect());
        let mut watch = Watch::new(RANK, HOSTS, SILENCE_LIMIT);
        let now = Instant::now();
        watch.enter(world.clone(), now);
        let subgroup = group(world.id(), SUBGROUP.into());
        Self { watch, groups: [world, subgroup], has_entered: false, received: Default::default(), start: now, now }
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Bytes(peer, bytes) => self.receive(peer.rank(), &bytes),
            Event::Body(peer, fields) => {
                let body: Vec<u8> = fields.iter().flat_map(|field| self.encode(field)).collect();
                self.receive(peer.rank(), &[&(body.len() as u32).to_le_bytes(), &body[..]].concat());
            }
            Event::Answer(peer) => self.watch.host_answered(peer.rank(), self.now),
            Event::Open(peer) => self.watch.link_opened(peer.rank(), self.now),
            Event::Stick(peers) => {
                let stuck = |peer: Peer| StuckLink {
                    group: self.groups[0].id(),
                    peer: peer.rank(),
                    since: self.start,
                    last_try: self.now,
                };
                self.watch.set_stuck_links(&Vec::from_iter(peers.into_iter().map(stuck)), self.now);
            }
            Event::SayGoodbye => self.watch.say_goodbye(self.now),
            Event::Lose(peer, how) => {
                let loss = [
                    Loss::Closed,
                    Loss::Reset,
                    Loss::Silent(Duration::from_secs((how / 5).into())),
                    Loss::Refused,
                    Loss::Inconclusive,
                ][usize::from(how % 5)];
                self.watch.link_lost(peer.rank(), loss, "lost", self.now);
            }
            Event::Wait { milliseconds } => {
                self.now += Duration::from_millis(milliseconds.into());
                self.watch.tick(self.now);
                assert!(self.watch.next_deadline().is_none_or(|due| due > self.now));
            }
            Event::EnterSubgroup if self.has_entered => {}
            Event::EnterSubgroup => {
                self.has_entered = true;
                self.watch.enter(self.groups[1].clone(), self.now);
            }
            Event::Act { in_subgroup, deed } => {
                if let Some(group) = self.watch.group(self.groups[usize::from(in_subgroup)].id()).cloned()
                    && let Some(report) = deed.perform(&group)
                {
                    self.watch.report(&group, report, self.now);
                }
            }
        }
    }

    fn encode(&self, field: &Field) -> Vec<u8> {
        let number = match *field {
            Field::Small(number) => (number % 16).into(),
            Field::Word(number) => number.into(),
            Field::Group { is_subgroup } => self.groups[usize::from(is_subgroup)].id(),
        };
        postcard::to_stdvec(&number).unwrap()
    }

    fn receive(&mut self, peer: usize, bytes: &[u8]) {
        self.received[peer].extend_from_slice(bytes);
        loop {
            match Message::decode(&mut self.received[peer]) {
                Ok(Some(message)) => self.watch.receive(peer, message, self.now),
                Ok(None) => return,
                Err(error) => return self.watch.link_lost(peer, Loss::Reset, &error.to_string(), self.now),
            }
        }
    }

    fn act(&mut self) {
        assert!(!self.watch.has_departed(RANK));
        let is_peer = |&rank: &usize| rank < SIZE && rank != RANK;
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(peer) => assert!(is_peer(&peer)),
                Action::Send(peers, message) | Action::Offer(peers, message) => {
                    assert!(peers.iter().all(is_peer));
                    assert_eq!(Message::decode(&mut message.encode()).unwrap(), Some(message));
                }
                Action::HangUp(peer) => self.received[peer].clear(),
                Action::Warn(warning) | Action::Withdraw(warning) => match warning {
                    Warning::Silent(host) => assert!(host < SIZE),
                    Warning::Cut(hosts) | Warning::BlackHole(hosts) => assert!(hosts.iter().all(|&host| host < SIZE)),
                    Warning::Isolated => {}
                },
                Action::Fail(group, fault) => {
                    let first = fault.first_failed_call();
                    group.fail(fault);
                    assert!(group.obstacle(first).is_some() || first == u64::MAX);
                }
            }
        }
    }
}

impl Deed {
    fn perform(self, group: &Membership) -> Option<Report> {
        let size = group.members().len();
        let member = |places: u8| (group.rank() + 1 + usize::from(places) % (size - 1)) % size;
        match self {
            Self::Begin(signature) => _ = group.journal().begin([signature.into(), 0]),
            Self::Finish => group.journal().finish(),
            Self::Stall(places) => return Some(Report::Stalled(vec![member(places)])),
            Self::Expect(places) => return Some(Report::Expecting(vec![member(places)])),
            Self::Break(places) => return Some(Report::Broken(member(places), "broken".into())),
            Self::TimeOut(places) => return Some(Report::TimedOut(Duration::from_secs(1), vec![member(places)])),
            Self::GiveUp => {
                return Some(Report::GaveUp(Fault::Raised { code: 0, ranks: Vec::new(), text: String::new() }));
            }
            Self::Differ(places) => {
                let sides = [(group.rank(), [0, 0]), (member(places), [1, 0])];
                return Some(Report::Differs(member(places), Fault::Mismatch { number: 0, sides }));
            }
            Self::Close => return Some(Report::Closed),
        }
        None
    }
}

impl Peer {
    fn rank(self) -> usize {
        (RANK + 1 + usize::from(self.0) % (SIZE - 1)) % SIZE
    }
}
