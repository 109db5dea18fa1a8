//! The frames of the message lane. Each is a stamp: kind, type and id in its number, tag and size in its signature.

use allhands_transport::Stamp;

/// A message of up to this size goes at once, if there is credit for it.
pub const EAGER_BYTES: usize = 32 << 10;
/// How much of one peer's unexpected messages a rank will hold.
pub const CREDIT_BYTES: usize = 256 << 10;
/// What an eager message costs beyond its bytes, so that empty ones are bounded too.
pub const OVERHEAD_BYTES: usize = 128;
/// How many of one peer's messages may wait, announced, for their receives. Further sends wait at their sender.
pub const MAX_ANNOUNCED: usize = 1 << 16;

/// What a receive is matched and checked against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The user's tag.
    pub tag: u64,
    /// The type of the elements, as a signature has it.
    pub dtype_code: u64,
    /// The size of the whole message.
    pub bytes: u64,
}

/// What a frame's header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message, as the payload.
    Eager(Envelope),
    /// A message that will follow once it is cleared.
    Announce(Envelope, u64),
    /// The announced message of this id has its receive.
    Clear(u64),
    /// The announced message of this id will never have one, since its receiver is closing.
    Decline(u64),
    /// The payload is the next part of the oldest cleared message.
    Data,
    /// The receiver will hold this many more bytes. A link's first frame in each direction.
    Credit(u64),
}

/// An id has the 56 bits that kind and type leave, which no run exhausts.
const ID_SHIFT: u32 = 8;

impl Frame {
    /// Its form on the link.
    pub fn stamp(self) -> Stamp {
        let bare = |bytes| Envelope { tag: 0, dtype_code: 0, bytes };
        let (kind, envelope, id) = match self {
            Self::Eager(envelope) => (0, envelope, 0),
            Self::Announce(envelope, id) => (1, envelope, id),
            Self::Clear(id) => (2, bare(0), id),
            Self::Decline(id) => (3, bare(0), id),
            Self::Data => (4, bare(0), 0),
            Self::Credit(bytes) => (5, bare(bytes), 0),
        };
        Stamp { number: kind | envelope.dtype_code << 4 | id << ID_SHIFT, signature: [envelope.tag, envelope.bytes] }
    }

    /// The frame that `stamp` stands for, unless its kind is unknown.
    pub fn of(stamp: Stamp) -> Option<Self> {
        let Stamp { number, signature: [tag, bytes] } = stamp;
        let (envelope, id) = (Envelope { tag, dtype_code: number >> 4 & 15, bytes }, number >> ID_SHIFT);
        let kinds = [
            Self::Eager(envelope),
            Self::Announce(envelope, id),
            Self::Clear(id),
            Self::Decline(id),
            Self::Data,
            Self::Credit(bytes),
        ];
        kinds.get(number as usize & 15).copied()
    }
}
