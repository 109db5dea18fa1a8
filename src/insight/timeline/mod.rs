//! The timeline: every rank's calls and waits in one file, on one clock, in Chrome's trace format.
//!
//! Each group notes what happens on its [`Track`], in the rank's bounded [`Backlog`]. The exporter's thread takes that to
//! rank 0 five times a second, over a group of its own, and rank 0 appends it to the file. Whatever cannot get there
//! goes to a file on the rank's own host, which [`merge`] joins to the rest.

mod clock;
mod file;
mod track;

pub(crate) use self::clock::Clock;
pub use self::file::merge;
pub(crate) use self::file::{MAX_EVENT_BYTES, Phase, TraceEvent, TraceFile};
pub(crate) use self::track::{Backlog, Track};
