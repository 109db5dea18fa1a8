//! Finds and reads flight records. `docs/diagnosing.md` has their format.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use allhands_transport::roster::plain_text;
use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const FORMAT: &str = "allhands flight record";
const VERSION: u64 = 1;
/// A record of the largest group has under 3 MiB, and a file may hold several.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// One rank's recent calls in one group. Its ranks are numbered within that group.
#[derive(Deserialize)]
pub struct Record {
    /// When it was made, by its own host's clock.
    pub unix_seconds: f64,
    #[serde(deserialize_with = "text")]
    pub job: String,
    pub group: Identity,
    pub rank: usize,
    #[serde(deserialize_with = "text")]
    pub host: String,
    pub pid: u64,
    pub error: Option<Failure>,
    pub waiting_for: Vec<usize>,
    /// Oldest first.
    pub collectives: Vec<Collective>,
    /// Oldest first.
    pub messages: Vec<Message>,
}

#[derive(Deserialize)]
pub struct Identity {
    pub id: String,
    /// Each rank may have its own.
    pub name: Option<String>,
    pub world_ranks: Vec<usize>,
}

#[derive(Deserialize)]
pub struct Failure {
    pub kind: String,
    pub ranks: Vec<usize>,
    #[serde(deserialize_with = "text")]
    pub message: String,
}

#[derive(Deserialize)]
pub struct Collective {
    pub number: u64,
    #[serde(deserialize_with = "text")]
    pub call: String,
    pub state: State,
    pub waited_seconds: f64,
}

#[derive(Deserialize)]
pub struct Message {
    pub call: Direction,
    /// Missing in a receive from any rank, until it is matched.
    pub peer: Option<usize>,
    pub tag: u64,
    pub state: State,
    pub waited_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Done,
    Running,
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Send,
    Receive,
}

/// What was found under some paths. One bad file does not hide the others.
#[derive(Default)]
pub struct Found {
    pub records: Vec<Record>,
    pub problems: Vec<Error>,
}

impl Found {
    /// Reads the files at `paths`, and those named `flight-*.json` at any depth of the folders among them.
    pub fn under(paths: &[PathBuf]) -> Self {
        let mut found = Self::default();
        paths.iter().for_each(|path| found.read(path));
        found
    }

    fn read(&mut self, path: &Path) {
        let result = if path.is_dir() { self.read_folder(path) } else { self.read_file(path) };
        self.problems.extend(result.with_context(|| format!("cannot read {path:?}")).err());
    }

    fn read_folder(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let (path, name) = (entry.path(), entry.file_name());
            let is_record = name.to_str().is_some_and(|name| name.starts_with("flight-") && name.ends_with(".json"));
            // Unlike the path's, the entry's type does not follow a link, which could lead in a circle.
            if entry.file_type()?.is_dir() || is_record && path.is_file() {
                self.read(&path);
            }
        }
        Ok(())
    }

    /// Ranks that print their records may have put several in one file.
    fn read_file(&mut self, path: &Path) -> Result<()> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is too large for a flight record");
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        ensure!(!text.trim_ascii().is_empty(), "it is empty");
        for value in serde_json::Deserializer::from_slice(text).into_iter() {
            self.records.push(Record::parse(value.context("it is damaged, or not a flight record")?)?);
        }
        Ok(())
    }
}

impl Record {
    /// The collective that it has begun and not finished.
    pub fn unfinished(&self) -> Option<&Collective> {
        self.collectives.last().filter(|call| call.state != State::Done)
    }

    pub fn has_begun(&self, number: u64) -> bool {
        self.collectives.last().is_some_and(|call| call.number >= number)
    }

    pub fn world_rank(&self) -> usize {
        self.group.world_ranks[self.rank]
    }

    /// Every rank in the result is in its group.
    fn parse(value: Value) -> Result<Self> {
        ensure!(value["format"] == FORMAT, "it is not a flight record");
        let version = &value["version"];
        ensure!(*version == VERSION, "its version is {version}, and this build reads version {VERSION}");
        let record = Self::deserialize(value).context("it is damaged")?;
        let peers = record.messages.iter().filter_map(|message| message.peer.as_ref());
        let blamed = record.error.iter().flat_map(|error| &error.ranks);
        let highest = peers.chain(blamed).chain(&record.waiting_for).fold(record.rank, |most, &rank| most.max(rank));
        ensure!(highest < record.group.world_ranks.len(), "it is damaged: rank {highest} is outside its group");
        Ok(record)
    }
}

/// Text that is safe to print.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(plain_text(&String::deserialize(deserializer)?))
}
