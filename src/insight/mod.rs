//! Seeing inside a job: a group's counters, its flight record and the timeline. `docs/diagnosing.md` is the manual.
//!
//! All three are fed by a group's [`Meter`]. Unless timing is on, a call that does not wait long costs it two additions
//! and two tests of a flag.

mod messages;
mod meter;
mod record;
mod stats;
pub(crate) mod timeline;

use std::fs;
use std::path::Path;

pub(crate) use self::messages::{Message, MessageLog, Ticket};
pub(crate) use self::meter::Meter;
pub(crate) use self::record::Record;
pub(crate) use self::stats::delays;
pub use self::stats::{CallStats, Stats};

/// Makes the directory that the setting `name` gives, so that a mistake shows at the start and not after a failure.
pub(crate) fn make_directory(name: &str, path: &Path) -> Result<(), String> {
    fs::create_dir_all(path).map_err(|error| format!("{name}: cannot make the directory {path:?}: {error}"))
}

/// An identity as it appears in the names of files. These hold no text that a user or a peer chose.
fn short_id(id: u128) -> String {
    format!("{:08x}", (id ^ id >> 32 ^ id >> 64 ^ id >> 96) as u32)
}
