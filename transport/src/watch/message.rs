//! What ranks tell each other over the watch. Ranks are numbered as in the roster, except inside a [`Fault`].

use bytes::{Buf, BufMut, BytesMut};
use serde::{Deserialize, Serialize};

use super::origins::Origin;
use crate::fault::{Fault, Whereabouts};
use crate::frame::Stamp;

/// The longest encoded message: room for a timeout that lists every rank of the largest group.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// One message. A *flooded* one is passed on by every rank to which it is news.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Message {
    /// Flooded: these ranks are gone. Every link starts with one that lists all known so far.
    Departed(Vec<(usize, Departure)>),
    /// Flooded: new versions of these entries in the table of suspicions. Every link starts with the whole table.
    Suspicions(Vec<Suspicion>),
    /// Flooded: `rank` closed `group` after finishing the call `last`. A repetition for one peer has no `origin`.
    Closed { origin: Option<Origin>, group: u128, rank: usize, last: Option<Stamp> },
    /// Flooded: `fault` has ended these groups. A repetition for one peer has no `origin`.
    Failed { origin: Option<Origin>, groups: Vec<u128>, fault: Fault },
    /// The sender waits for the receiver in the call `stamp` of `group`, a child of `parent`. Answered at once.
    Probe { group: u128, parent: u128, stamp: Stamp },
    /// Flooded: `asker` wants to know where everyone is in `group`. Its `serial` rises with each census.
    Census { group: u128, asker: usize, serial: u64 },
    /// Answers a probe, or a census along the path by which that came.
    Answer(Answer),
    /// Asks for a `Pong`, which shows that the link works now, and that all earlier news on it has arrived.
    Ping,
    /// Answers a `Ping`.
    Pong,
    /// The sender has read this many bytes from the link in all. It is for the link's flow control, not for the watch.
    Credit(u64),
}

/// Where a rank is in a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub(super) from: usize,
    pub(super) to: usize,
    /// Ends a loop that links coming and going could make.
    pub(super) hops_left: u8,
    pub(super) group: u128,
    pub(super) whereabouts: Whereabouts,
    /// Whether `from` is in the group, and its callers have been told of no fault.
    pub(super) is_sound: bool,
    /// The identity and members of a sibling of `group` in which `from` is waiting for `to` instead.
    pub(super) forming: Option<(u128, Vec<usize>)>,
}

/// How a rank went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// With a goodbye.
    Left,
    /// It closed its connections without one.
    Died,
    /// Its connections were reset or lost, and its host refuses new ones.
    Refused,
    /// Its host stopped answering.
    Silent,
    /// It lives, but is on the other side of a split, which has taken this side for dead.
    Split,
}

/// That `witness` has, or had, trouble in reaching `rank`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspicion {
    pub(super) rank: usize,
    pub(super) witness: usize,
    pub(super) subject: Subject,
    /// Counts the witness's earlier suspicions of the same rank and subject.
    pub(super) serial: u64,
    pub(super) stage: Stage,
}

/// What a witness cannot reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    /// The rank's host, by any connection.
    Host,
    /// The far end of a data link, while the watch's link works.
    DataLink,
}

/// How far a suspicion has got. It never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Nothing has been heard of the rank.
    Silent,
    /// The rank is known to live, but the trouble lasts.
    Alive,
    /// The trouble is over.
    Ended,
}

/// The bytes on a watch link are not a message.
#[derive(Debug, thiserror::Error)]
#[error("a malformed watch message")]
pub struct Malformed;

impl Message {
    /// The message's length in four little-endian bytes, then the message in postcard's format.
    pub fn encode(&self) -> BytesMut {
        let body = postcard::to_stdvec(self).expect("plain data always serialises");
        let mut encoded = BytesMut::with_capacity(4 + body.len());
        encoded.put_u32_le(body.len() as u32);
        encoded.put_slice(&body);
        encoded
    }

    /// Takes the first message out of `received`, once it is whole.
    pub fn decode(received: &mut BytesMut) -> Result<Option<Self>, Malformed> {
        let Some((length, rest)) = received.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(Malformed);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(|_| Malformed)?;
        received.advance(4 + length);
        Ok(Some(message))
    }
}
