//! The flight record: one rank's recent calls in one group, as JSON. `docs/diagnosing.md` has the format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use allhands_transport::{KEPT_CALLS, Stamp};
use serde_json::{Map, Value, json};

use super::{Message, Meter, Stats, short_id};
use crate::Error;
use crate::error::Names;
use crate::signature::Signature;

/// Rises when a field goes or changes its meaning. New fields leave it as it is.
const VERSION: u32 = 1;

/// All that goes into a record.
pub(crate) struct Record<'a> {
    pub names: &'a Names,
    pub meter: &'a Meter,
    pub stats: Stats,
    pub error: Option<Error>,
    /// How many started collectives have not begun.
    pub queued: usize,
    pub ended_messages: Vec<Message>,
    pub unfinished_messages: Vec<Message>,
}

impl Record<'_> {
    pub fn to_json(&self) -> String {
        let Names { roster, membership, group } = self.names;
        let (journal, member) = (membership.journal(), &roster.members[membership.members()[membership.rank()]]);
        let stamps = (journal.begun().saturating_sub(KEPT_CALLS)..journal.begun()).filter_map(|at| journal.call(at));
        let ended =
            self.ended_messages.iter().map(|sent| message(sent, if sent.has_failed { "failed" } else { "done" }));
        let unfinished = self.unfinished_messages.iter().take(KEPT_CALLS as usize);
        let record = json!({
            "format": "allhands flight record",
            "version": VERSION,
            "unix_seconds": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            "job": short_id(roster.job),
            "group": { "id": short_id(membership.id()), "name": group, "world_ranks": membership.members() },
            "rank": membership.rank(),
            "host": member.host_name,
            "pid": member.pid,
            "error": self.error.as_ref().map(error),
            "waiting_for": self.stats.waiting_for,
            "suspected": self.stats.suspected,
            "collectives": stamps.map(|stamp| self.collective(stamp)).collect::<Value>(),
            "queued_collectives": self.queued,
            "messages": ended.chain(unfinished.map(|pending| message(pending, "running"))).collect::<Value>(),
            "stats": stats(&self.stats),
        });
        format!("{record:#}\n")
    }

    /// Writes the record to its file in `directory`. A reader never sees half of it.
    pub fn write(&self, directory: &Path) -> io::Result<PathBuf> {
        let Names { roster, membership, .. } = self.names;
        let (job, group, rank) = (short_id(roster.job), short_id(membership.id()), membership.rank());
        let path = directory.join(format!("flight-{job}-{group}-rank{rank}.json"));
        let draft = path.with_extension("draft");
        let written = File::create_new(&draft)?.write_all(self.to_json().as_bytes());
        written.and_then(|()| fs::rename(&draft, &path)).inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(path)
    }

    fn collective(&self, Stamp { number, signature }: Stamp) -> Value {
        let membership = &self.names.membership;
        let state = match membership.obstacle(number) {
            _ if number < membership.journal().finished() => "done",
            Some(_) => "failed",
            None => "running",
        };
        let spent = self.meter.spent(number);
        json!({
            "number": number,
            "call": Signature(signature).to_string(),
            "state": state,
            "waited_seconds": spent.waited.as_secs_f64(),
            "seconds": (!spent.time.is_zero()).then_some(spent.time.as_secs_f64()),
        })
    }
}

fn error(error: &Error) -> Value {
    json!({ "kind": format!("{:?}", error.kind()), "ranks": error.ranks(), "message": error.to_string() })
}

fn message(message: &Message, state: &str) -> Value {
    json!({
        "call": if message.is_send { "send" } else { "receive" },
        "peer": message.peer,
        "tag": message.tag,
        "bytes": message.bytes,
        "state": state,
        "waited_seconds": message.waited.as_secs_f64(),
    })
}

fn stats(stats: &Stats) -> Value {
    let kinds = stats.used().map(|(name, totals)| {
        let (waited, time) = (totals.waited.as_secs_f64(), totals.time.as_ref().map(Duration::as_secs_f64));
        (name, json!({ "calls": totals.calls, "bytes": totals.bytes, "waited_seconds": waited, "seconds": time }))
    });
    let cache = stats.cache;
    json!({
        "calls": kinds.collect::<Map<_, _>>(),
        "waited_for_seconds": stats.waited_for.iter().map(Duration::as_secs_f64).collect::<Value>(),
        "cache": {
            "hits": cache.hits,
            "misses": cache.misses,
            "evictions": cache.evictions,
            "entries": cache.entries,
            "bytes_held": cache.bytes_held,
            "pinned_bytes": cache.pinned_bytes,
        },
    })
}
