//! The timeline: every rank's calls and waits in one file, on one clock, in Chrome's trace format.
//!
//! Each group notes what happens on its [`Track`], in the rank's bounded [`Backlog`]. A [`Courier`] thread takes that to
//! rank 0 five times a second, over a group of its own, and rank 0 appends it to the file. Whatever cannot get there
//! goes to a file on the rank's own host, which [`merge`] joins to the rest.

mod clock;
mod courier;
mod file;
mod track;

pub(crate) use self::courier::Courier;
pub use self::file::merge;
pub(crate) use self::track::{Backlog, Track};
