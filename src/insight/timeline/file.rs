//! The timeline's files: a JSON array of Chrome's trace events, one to a line, of which the first names the job.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Rises when a field goes or changes its meaning.
const VERSION: u64 = 1;
const HEADER: &str = "allhands_timeline";
const ENDING: &str = "\n]\n";
/// A file takes no more events once it has this size. A browser could not open a much larger one.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// No event is longer, since the texts in it are bounded.
pub(crate) const MAX_EVENT_BYTES: usize = 64 << 10;
/// How many events a merge holds at a time.
const MERGE_EVENTS: usize = 4096;

/// Joins the `parts` of one job's timeline, given in any order, into the new file `output`. The `allhands` program
/// calls this. It is no part of the stable API.
pub fn merge(parts: &[PathBuf], output: &Path) -> io::Result<()> {
    let about = |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
    let mut headers = Vec::new();
    for path in parts {
        let header = events(path).map_err(|error| about(path, error))?.next().and_then(Result::ok);
        let header =
            header.filter(|header| header.name == HEADER && header.args.get("version") == Some(&VERSION.into()));
        let unknown = || about(path, io::Error::other(format!("it is not an allhands timeline of version {VERSION}")));
        headers.push((header.ok_or_else(unknown)?, path));
    }
    // Rank 0's file has every rank's earlier events.
    headers.sort_by_key(|(header, _)| header.pid);
    let (first, first_path) = headers.first().ok_or_else(|| io::Error::other("there is nothing to merge"))?;
    if let Some((_, path)) = headers.iter().find(|(header, _)| header.args.get("job") != first.args.get("job")) {
        return Err(io::Error::other(format!("{first_path:?} and {path:?} are from different jobs")));
    }

    let mut merged = TraceFile::starting_with(output, first, u64::MAX).map_err(|error| about(output, error))?;
    let (mut latest, mut batch) = (HashMap::new(), Vec::new());
    for (_, path) in headers.iter() {
        for event in events(path).map_err(|error| about(path, error))?.skip(1) {
            let event = event.map_err(|error| about(path, error))?;
            // A rank that missed rank 0's receipt has written the same events again. Times in a row only rise.
            let latest = latest.entry((event.pid, event.tid)).or_insert(f64::MIN);
            if event.ts > *latest {
                *latest = event.ts;
                batch.push(event);
            }
            if batch.len() == MERGE_EVENTS {
                merged.append(&std::mem::take(&mut batch)).map_err(|error| about(output, error))?;
            }
        }
    }
    merged.append(&batch).map_err(|error| about(output, error))
}

/// A trace event. A rank is a process, and a row is a thread.
#[derive(Serialize, Deserialize)]
pub(crate) struct TraceEvent {
    ph: Phase,
    pub pid: usize,
    tid: u64,
    /// In microseconds.
    ts: f64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    cat: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id2: Option<LocalId>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    args: Map<String, Value>,
}

/// Slices that are *aside* may overlap, and are paired by their numbers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Phase {
    #[serde(rename = "M")]
    Metadata,
    #[serde(rename = "B")]
    Begin,
    #[serde(rename = "E")]
    End,
    #[serde(rename = "b")]
    BeginAside,
    #[serde(rename = "e")]
    EndAside,
    #[serde(rename = "i")]
    Instant,
}

#[derive(Serialize, Deserialize)]
struct LocalId {
    local: String,
}

/// A file that is whole JSON after every append, so that a job that is killed leaves one that opens.
pub(crate) struct TraceFile {
    file: File,
    /// Where the ending starts.
    written_bytes: u64,
    room_bytes: u64,
}

impl TraceEvent {
    pub fn new(phase: Phase, category: &str, name: &str, rank: usize, row: u64, nanoseconds: i64) -> Self {
        let (cat, name, ts) = (category.into(), name.into(), nanoseconds as f64 / 1000.0);
        Self { ph: phase, pid: rank, tid: row, ts, cat, name, id2: None, args: Map::new() }
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    pub fn numbered(self, id: u64) -> Self {
        Self { id2: Some(LocalId { local: format!("{id:#x}") }), ..self }
    }

    pub fn write(&self, text: &mut Vec<u8>) {
        serde_json::to_writer(text, self).expect("plain data always serialises");
    }
}

impl TraceFile {
    /// Creates the file that `rank` of `job` writes. It never replaces one.
    pub fn create(path: &Path, job: &str, rank: usize) -> io::Result<Self> {
        let header = TraceEvent::new(Phase::Metadata, "", HEADER, rank, 0, 0).with("version", VERSION).with("job", job);
        Self::starting_with(path, &header, MAX_FILE_BYTES)
    }

    pub fn append(&mut self, events: &[TraceEvent]) -> io::Result<()> {
        let Some(last) = events.last().filter(|_| self.room_bytes > 0) else { return Ok(()) };
        let mut text = Vec::new();
        for event in events {
            text.extend(b",\n");
            event.write(&mut text);
        }
        self.room_bytes = self.room_bytes.saturating_sub(text.len() as u64);
        if self.room_bytes == 0 {
            text.extend(b",\n");
            TraceEvent { ts: last.ts, ..TraceEvent::new(Phase::Instant, "gap", "the file is full", last.pid, 0, 0) }
                .write(&mut text);
        }
        self.write_before_ending(text)
    }

    fn starting_with(path: &Path, header: &TraceEvent, room_bytes: u64) -> io::Result<Self> {
        let mut file = Self { file: File::create_new(path)?, written_bytes: 0, room_bytes };
        let mut text = b"[\n".to_vec();
        header.write(&mut text);
        file.write_before_ending(text)?;
        Ok(file)
    }

    fn write_before_ending(&mut self, mut text: Vec<u8>) -> io::Result<()> {
        text.extend(ENDING.as_bytes());
        if let Err(error) = self.file.write_all_at(&text, self.written_bytes) {
            // Even a full disk has room for the ending where it was.
            self.file.set_len(self.written_bytes + ENDING.len() as u64)?;
            self.file.write_all_at(ENDING.as_bytes(), self.written_bytes)?;
            return Err(error);
        }
        self.written_bytes += (text.len() - ENDING.len()) as u64;
        Ok(())
    }
}

/// The events in a file. A last line that was cut short is dropped.
fn events(path: &Path) -> io::Result<impl Iterator<Item = io::Result<TraceEvent>> + use<>> {
    let (mut reader, mut line) = (BufReader::new(File::open(path)?), Vec::new());
    let mut next = move || loop {
        line.clear();
        let bytes = reader.by_ref().take(MAX_EVENT_BYTES as u64).read_until(b'\n', &mut line)?;
        let text = line.trim_ascii();
        match serde_json::from_slice(text.strip_suffix(b",").unwrap_or(text)) {
            Ok(event) => return Ok(Some(event)),
            Err(_) if bytes < MAX_EVENT_BYTES && !line.ends_with(b"\n") => return Ok(None),
            Err(_) if matches!(text, b"" | b"[" | b"]") => {}
            Err(error) => return Err(io::Error::other(format!("a line is not a trace event: {error}"))),
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn write(path: &Path, job: &str, writer: usize, events: &[(usize, i64)]) {
        let events: Vec<_> =
            events.iter().map(|&(rank, at)| TraceEvent::new(Phase::Instant, "", "x", rank, 1, at)).collect();
        TraceFile::create(path, job, writer).unwrap().append(&events).unwrap();
    }

    fn read(path: &Path) -> Vec<TraceEvent> {
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    #[test]
    fn a_merge_drops_repeated_events_and_a_cut_line() {
        let directory = tempfile::tempdir().unwrap();
        let [main, part, merged] = ["main", "part", "merged"].map(|name| directory.path().join(name));
        write(&main, "job", 0, &[(0, 1000), (1, 2000), (1, 3000), (0, 9000)]);
        write(&part, "job", 1, &[(1, 3000), (1, 4000)]);
        let text = fs::read(&main).unwrap();
        fs::write(&main, &text[..text.len() - 10]).unwrap();
        merge(&[part, main], &merged).unwrap();
        let found: Vec<_> = read(&merged)[1..].iter().map(|event| (event.pid, event.ts)).collect();
        assert_eq!(found, [(0, 1.0), (1, 2.0), (1, 3.0), (1, 4.0)]);
    }

    #[test]
    fn a_merge_refuses_other_jobs_other_files_and_to_replace_one() {
        let directory = tempfile::tempdir().unwrap();
        let [one, other, junk, merged] = ["one", "other", "junk", "merged"].map(|name| directory.path().join(name));
        write(&one, "this", 0, &[]);
        write(&other, "that", 1, &[]);
        fs::write(&junk, vec![b'x'; 1 << 20]).unwrap();
        let refusal = |parts: &[PathBuf], output| merge(parts, output).unwrap_err().to_string();
        assert!(refusal(&[one.clone(), other.clone()], &merged).contains("different jobs"));
        assert!(refusal(&[one.clone(), junk], &merged).contains("not an allhands timeline"));
        assert!(refusal(&[one], &other).contains("exists"));
        assert!(!merged.exists());
    }

    #[test]
    fn a_full_file_says_so_and_takes_no_more() {
        let directory = tempfile::tempdir().unwrap();
        let (path, event) = (directory.path().join("full"), || TraceEvent::new(Phase::Instant, "", "x", 0, 1, 0));
        let mut file = TraceFile::starting_with(&path, &event(), 200).unwrap();
        (0..100).for_each(|_| file.append(&[event()]).unwrap());
        let events = read(&path);
        assert!(events.len() < 10 && events.last().unwrap().name == "the file is full");
    }
}
