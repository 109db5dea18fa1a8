//! Seeing inside a job: a group's counters, its flight record and the timeline. `docs/diagnosing.md` is the manual.
//!
//! All three are fed by a group's [`Meter`]. Unless timing is on, a call that does not wait long costs it two additions
//! and two tests of a flag.

mod messages;
mod meter;
mod record;
mod stats;
pub(crate) mod timeline;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub(crate) use self::messages::{MessageLog, Timer};
pub(crate) use self::meter::{Message, Meter, add};
pub(crate) use self::record::Record;
pub(crate) use self::stats::delays;
pub use self::stats::{CacheStats, CallStats, Stats};
use crate::settings::Settings;

/// Makes the directories in `settings` and tries them, so that a mistake shows at the start and not after a failure.
pub(crate) fn prepare_directories(settings: &mut Settings) -> Result<(), String> {
    for (name, directory) in [("flight_recorder", &mut settings.flight_recorder), ("timeline", &mut settings.timeline)]
    {
        if let Some(path) = directory {
            *path =
                prepare(path).map_err(|error| format!("{name}: cannot write in the directory {path:?}: {error}"))?;
        }
    }
    Ok(())
}

/// Returns the path in full, since the program may change its own directory.
fn prepare(directory: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(directory)?;
    let trial = directory.join(format!(".allhands-{}", std::process::id()));
    match File::create_new(&trial).map(drop) {
        Ok(()) => _ = fs::remove_file(trial),
        // It is that of a rank in this process, or of one with the same id on another host.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    std::path::absolute(directory)
}

/// An identity as it appears in the names of files. These hold no text that a user or a peer chose.
pub(crate) fn short_id(id: u128) -> String {
    format!("{:08x}", (id ^ id >> 32 ^ id >> 64 ^ id >> 96) as u32)
}
