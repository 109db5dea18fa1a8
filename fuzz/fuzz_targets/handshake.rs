//! Both ends of a handshake, with a meddler between them. An end may trust the other only if they share the secret and
//! every byte came as it was sent, and then it must.
#![no_main]

use allhands_transport::net::Lane;
use allhands_transport::net::handshake::{Handshake, Identity, Key, MESSAGE_BYTES, Request, Step};
use arbitrary::Arbitrary;

const JOB: u128 = 7;
const ACCEPTOR: u32 = 2;
const SIZE: u32 = 4;

#[derive(Arbitrary, Debug)]
struct Input {
    is_store: bool,
    /// The dialler's rank, or none for a store's client.
    from: Option<u8>,
    group: u128,
    admits: bool,
    /// The dialler's, then the acceptor's.
    ends: [Settings; 2],
    /// What is done to each of the four messages.
    meddling: [Vec<Edit>; 4],
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Settings {
    secret: bool,
    tls: bool,
    binding: bool,
    piece_bytes: u8,
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Flip {
        place: u8,
        bits: u8,
    },
    Truncate(u8),
    Append(Vec<u8>),
    /// Sends an earlier message instead, from either end.
    Replay(u8),
}

struct End {
    handshake: Handshake,
    settings: Settings,
    sent: Vec<u8>,
    received: Vec<u8>,
    trusts: Option<Step>,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let request = input.from.map_or(Request::STORE, |from| Request {
        job: JOB,
        group: input.group,
        lane: Some(Lane::Watch),
        from: from.into(),
        to: ACCEPTOR,
    });
    let identity =
        if input.is_store { Identity::Store } else { Identity::Rank { job: JOB, rank: ACCEPTOR, size: SIZE } };
    let ([near, far], key) = (input.ends, |settings: Settings| Key::new(&[u8::from(settings.secret) + 1]));
    let mut dialler = End::new(Handshake::dial(&key(near), request, near.tls, [1; 32]), near);
    let mut acceptor = End::new(Handshake::accept(&key(far), identity, far.tls, [2; 32]), far);

    let mut overheard = Vec::new();
    for (turn, edits) in input.meddling.iter().enumerate() {
        let (from, to) = if turn % 2 == 0 { (&mut dialler, &mut acceptor) } else { (&mut acceptor, &mut dialler) };
        let mut message = from.send();
        overheard.push(message.clone());
        edits.iter().for_each(|edit| edit.apply(&mut message, &overheard));
        to.receive(&message, input.admits);
    }

    let is_served = match input.from.map(u32::from) {
        Some(from) => !input.is_store && from < SIZE && from != ACCEPTOR,
        None => input.is_store,
    };
    let is_match = is_served && (near.secret, near.tls, near.binding) == (far.secret, far.tls, far.binding);
    let heard = |end: &End, other: &End, messages: usize| {
        let bytes = ..messages * MESSAGE_BYTES;
        end.received.get(bytes).is_some_and(|received| other.sent.get(bytes) == Some(received))
    };
    let is_proven = is_match && heard(&acceptor, &dialler, 2) && heard(&dialler, &acceptor, 1);
    assert_eq!(acceptor.trusts, is_proven.then_some(Step::Proven(request)));
    let verdict = if input.admits { Step::Admitted } else { Step::Declined };
    assert_eq!(dialler.trusts, (is_proven && heard(&dialler, &acceptor, 2)).then_some(verdict));
    if is_match && input.meddling.iter().all(Vec::is_empty) {
        assert_eq!(dialler.trusts, Some(verdict));
    }
});

impl End {
    fn new(handshake: Handshake, settings: Settings) -> Self {
        Self { handshake, settings, sent: Vec::new(), received: Vec::new(), trusts: None }
    }

    fn send(&mut self) -> Vec<u8> {
        let unsent = self.handshake.unsent().to_vec();
        self.handshake.mark_sent(unsent.len());
        self.sent.extend(&unsent);
        unsent
    }

    fn receive(&mut self, mut bytes: &[u8], admits: bool) {
        while let length @ 1.. = bytes.len().min(self.handshake.wanted_bytes()) {
            let piece = bytes.split_off(..length.min(1 + usize::from(self.settings.piece_bytes))).unwrap();
            self.received.extend(piece);
            match self.handshake.receive(piece) {
                Ok(None) => {}
                Ok(Some(Step::Greeted)) => self.handshake.bind(&[self.settings.binding.into()]),
                Ok(step) => {
                    self.trusts = step;
                    self.handshake.answer(admits);
                }
                Err(_) => assert_eq!(self.handshake.wanted_bytes(), 0, "a refusal is final"),
            }
        }
    }
}

impl Edit {
    fn apply(&self, message: &mut Vec<u8>, overheard: &[Vec<u8>]) {
        match *self {
            Self::Flip { place, bits } => {
                message.get_mut(usize::from(place)).into_iter().for_each(|byte| *byte ^= bits)
            }
            Self::Truncate(length) => message.truncate(length.into()),
            Self::Append(ref bytes) => message.extend(bytes),
            Self::Replay(which) => message.clone_from(&overheard[usize::from(which) % overheard.len()]),
        }
    }
}
