//! Sends and receives: matching by rank and tag, over a lane of their own.
//!
//! Every frame that arrives is taken off its link at once, so no message waits behind another. Memory stays bounded
//! because a small message is sent only against credit, and any other is first announced and follows once its receive
//! is there. Messages are matched in the order they arrive, which keeps each peer's in order for each tag.

mod channel;
mod frames;
#[cfg(feature = "_fuzzing")]
pub mod fuzzing;
mod matcher;
mod staging;
mod stall;
mod transfer;

pub(crate) use self::matcher::Matcher;
pub(crate) use self::transfer::Transfer;
