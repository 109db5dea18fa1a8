//! Copies the ranks' output to this process's, with a label in front of each line.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fstat;
use rustix::io::Errno;

/// The start of a line is held back for its end, but no longer than this, so that prompts and progress bars show,
const HOLD_TIME: Duration = Duration::from_millis(250);
/// and no more than this.
const HOLD_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Output,
    Error,
}

#[derive(Default)]
pub struct Relay {
    sources: Vec<Source>,
}

struct Source {
    number: usize,
    pipe: PipeReader,
    stream: Stream,
    label: String,
    /// The start of a line, and when it began to arrive.
    held: Vec<u8>,
    held_since: Instant,
}

/// This process's two streams.
struct Sink {
    /// For each, the source whose line is unfinished there. If both lead to one file, the first stands for both.
    unfinished: [Option<usize>; 2],
    is_one_file: bool,
}

impl Relay {
    /// A pipe whose lines go to `stream`.
    pub fn pipe(&mut self, stream: Stream, label: String) -> io::Result<PipeWriter> {
        let (pipe, writer) = io::pipe()?;
        let number = self.sources.len();
        self.sources.push(Source { number, pipe, stream, label, held: Vec::new(), held_since: Instant::now() });
        Ok(writer)
    }

    /// Returns when every pipe has ended. One whose lines cannot be written is closed, so its writer finds out.
    pub fn run(mut self) {
        let mut sink = Sink::new();
        let mut buffer = vec![0; 64 << 10];
        while !self.sources.is_empty() {
            let mut ready = self.wait().into_iter();
            self.sources.retain_mut(|source| {
                let is_open = ready.next() != Some(true) || source.read(&mut buffer, &mut sink).is_ok_and(|n| n > 0);
                let is_due = source.held.len() > HOLD_BYTES || source.held_since.elapsed() >= HOLD_TIME;
                let is_written = is_open && !is_due || source.release(source.held.len(), &mut sink).is_ok();
                is_open && is_written
            });
        }
        for stream in [Stream::Output, Stream::Error] {
            if sink.unfinished(stream).take().is_some() {
                _ = stream.write(b"\n");
            }
        }
    }

    /// Which sources can be read.
    fn wait(&self) -> Vec<bool> {
        let holding = self.sources.iter().filter(|source| !source.held.is_empty());
        let patience = holding.map(|source| HOLD_TIME.saturating_sub(source.held_since.elapsed())).min();
        let mut pipes: Vec<_> = self.sources.iter().map(|source| PollFd::new(&source.pipe, PollFlags::IN)).collect();
        _ = poll(&mut pipes, patience.and_then(|patience| Timespec::try_from(patience).ok()).as_ref());
        pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect()
    }
}

impl Source {
    /// Reads once, and passes on the lines that are now whole.
    fn read(&mut self, buffer: &mut [u8], sink: &mut Sink) -> io::Result<usize> {
        let count = self.pipe.read(buffer)?;
        let held_before = self.held.len();
        self.held.extend_from_slice(&buffer[..count]);
        let newline = buffer[..count].iter().rposition(|&byte| byte == b'\n');
        if let Some(newline) = newline {
            self.release(held_before + newline + 1, sink)?;
        }
        if newline.is_some() || held_before == 0 {
            self.held_since = Instant::now();
        }
        Ok(count)
    }

    /// Passes on the first `count` bytes that are held. They end any other source's unfinished line.
    fn release(&mut self, count: usize, sink: &mut Sink) -> io::Result<()> {
        let unfinished = sink.unfinished(self.stream);
        let mut text = Vec::new();
        for line in self.held[..count].split_inclusive(|&byte| byte == b'\n') {
            if *unfinished != Some(self.number) {
                text.extend(unfinished.map(|_| b'\n'));
                text.extend_from_slice(self.label.as_bytes());
            }
            text.extend_from_slice(line);
            *unfinished = (!line.ends_with(b"\n")).then_some(self.number);
        }
        self.held.drain(..count);
        self.stream.write(&text)
    }
}

impl Sink {
    fn new() -> Self {
        let [output, error] = [fstat(io::stdout()), fstat(io::stderr())].map(|s| s.map(|s| (s.st_dev, s.st_ino)));
        Self { unfinished: [None; 2], is_one_file: output == error }
    }

    fn unfinished(&mut self, stream: Stream) -> &mut Option<usize> {
        &mut self.unfinished[usize::from(stream == Stream::Error && !self.is_one_file)]
    }
}

impl Stream {
    fn write(self, mut text: &[u8]) -> io::Result<()> {
        let stream = if self == Self::Output { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
        while !text.is_empty() {
            match rustix::io::write(stream, text) {
                Ok(bytes) => text = &text[bytes..],
                // Whoever started the launcher may have made the stream non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
                Err(error) => {
                    if error != Errno::PIPE && self == Self::Output {
                        _ = writeln!(io::stderr(), "allhands: cannot write the ranks' output: {error}");
                    }
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }
}
