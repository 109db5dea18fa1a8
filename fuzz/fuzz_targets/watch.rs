//! Any bytes on the watch's links, among any events. The watch must not panic, name a rank that does not exist, say
//! what cannot be read back, or leave a timer behind that would spin its thread.
#![no_main]

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::watch::{Action, Loss, Message, Report, Watch};
use allhands_transport::{Fault, Membership};
use arbitrary::Arbitrary;
use bytes::BytesMut;

const SIZE: usize = 5;
const RANK: usize = 2;
const SUBGROUP: [usize; 3] = [4, RANK, 0];

#[derive(Arbitrary, Debug)]
enum Event {
    Bytes(Peer, Vec<u8>),
    /// A body behind its right length.
    Body(Peer, Vec<Field>),
    Open(Peer),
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
        let mut watch = Watch::new(RANK, SIZE);
        watch.enter(world.clone());
        let subgroup = group(world.id(), SUBGROUP.into());
        Self { watch, groups: [world, subgroup], has_entered: false, received: Default::default(), now: Instant::now() }
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Bytes(peer, bytes) => self.receive(peer.rank(), &bytes),
            Event::Body(peer, fields) => {
                let body: Vec<u8> = fields.iter().flat_map(|field| self.encode(field)).collect();
                self.receive(peer.rank(), &[&(body.len() as u32).to_le_bytes(), &body[..]].concat());
            }
            Event::Open(peer) => self.watch.link_opened(peer.rank()),
            Event::Lose(peer, how) => {
                let loss = [Loss::Closed, Loss::Reset, Loss::Silent, Loss::Local][usize::from(how % 4)];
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
                self.watch.enter(self.groups[1].clone());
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
        let is_peer = |&rank: &usize| rank < SIZE && rank != RANK;
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(peer) => assert!(is_peer(&peer)),
                Action::Send(peers, message) | Action::Offer(peers, message) => {
                    assert!(peers.iter().all(is_peer));
                    assert_eq!(Message::decode(&mut message.encode()).unwrap(), Some(message));
                }
                Action::HangUp(peer) => self.received[peer].clear(),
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
