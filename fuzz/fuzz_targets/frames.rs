//! Any bytes, in any pieces, on a stream link. It must hand over exactly the frames that they spell, and only to a
//! reader that expects them.
#![no_main]

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::slice;
use std::sync::Arc;

use allhands_transport::{CachePolicy, Header, LinkErrorKind, MAX_FRAME_BYTES, Membership, Mesh, Pipe, Run, Stamp};
use arbitrary::Arbitrary;

const PEER: usize = 1;
const MOST_FRAMES: usize = 16;

#[derive(Arbitrary, Debug)]
struct Input {
    readings: Vec<Reading>,
    /// The most that each read gives. Zero stands for "not yet".
    pieces: VecDeque<u8>,
    parts: Vec<Part>,
}

/// What the stream is made of.
#[derive(Arbitrary, Debug)]
enum Part {
    Frame { number: u64, payload: Vec<u8> },
    Junk(Vec<u8>),
}

/// How the reader goes about one frame.
#[derive(Arbitrary, Debug)]
struct Reading {
    looks_first: bool,
    /// Where to cut the destination into runs, unless the frame is read in place.
    cuts: Option<Vec<u8>>,
    /// A call and length to expect, rather than those that come.
    mistake: Option<(u64, u8)>,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let stream: Vec<u8> = input.parts.into_iter().flat_map(Part::encode).collect();
    let group = Arc::new(Membership::new(0, vec![0, PEER], 0, 0, Box::new(|| {})).unwrap());
    let script = Script { bytes: stream.clone().into(), pieces: input.pieces };
    let mut mesh = Mesh::over_pipes(group, vec![(PEER, Box::new(script))]).unwrap();

    let mut rest = &stream[..];
    for reading in input.readings.iter().take(MOST_FRAMES) {
        let found = rest.first_chunk().map(|&header| Header::decode(header));
        let expected = match (reading.mistake, found.flatten()) {
            (None, Some(header)) => header,
            (mistake, _) => mistake.map_or(header(0, 0), |(number, bytes)| header(number, bytes.into())),
        };
        assert!(expected.bytes <= MAX_FRAME_BYTES);
        let payload = rest.get(Header::BYTES..Header::BYTES + expected.bytes);
        match (reading.read(&mut mesh, expected), found) {
            (Ok(read), Some(Some(found))) if found == expected => assert_eq!(Some(&read[..]), payload),
            (Err(LinkErrorKind::Unexpected(named)), Some(Some(found))) if found != expected => {
                return assert_eq!(named, found);
            }
            (Err(LinkErrorKind::Closed), Some(Some(found))) if found == expected => return assert_eq!(payload, None),
            // A reader that has taken the header already meets the stream's end before it compares.
            (Err(LinkErrorKind::Closed), Some(Some(_))) if reading.looks_first && rest.len() == Header::BYTES => return,
            (Err(LinkErrorKind::Corrupt(_)), Some(None)) | (Err(LinkErrorKind::Closed), None) => return,
            (outcome, _) => panic!("{outcome:?} from expecting {expected:?} and finding {found:?}"),
        }
        rest = &rest[Header::BYTES + expected.bytes..];
    }
});

fn header(number: u64, bytes: usize) -> Header {
    Header { stamp: Stamp { number, signature: [1, 2] }, bytes }
}

impl Part {
    fn encode(self) -> Vec<u8> {
        match self {
            Self::Frame { number, payload } => [&header(number, payload.len()).encode(), &payload[..]].concat(),
            Self::Junk(bytes) => bytes,
        }
    }
}

impl Reading {
    fn read(&self, mesh: &mut Mesh, expected: Header) -> Result<Vec<u8>, LinkErrorKind> {
        while self.looks_first && mesh.header(PEER).map_err(|error| error.kind)?.is_none() {}
        let Some(cuts) = &self.cuts else {
            loop {
                if let Some(payload) = mesh.peek(PEER, expected).map_err(|error| error.kind)? {
                    // SAFETY: the frame is not yet released.
                    let payload = unsafe { slice::from_raw_parts(payload, expected.bytes) }.to_vec();
                    mesh.release(PEER);
                    return Ok(payload);
                }
            }
        };
        // Each run is an allocation of its own, so that the sanitiser sees a write past any of them.
        let mut left = expected.bytes;
        let lengths = cuts.iter().map(|&cut| usize::from(cut)).chain([usize::MAX]);
        let take = |length: usize| {
            let length = length.min(left);
            left -= length;
            vec![0u8; length]
        };
        let mut buffers: Vec<_> = lengths.map(take).collect();
        let runs: Vec<_> =
            buffers.iter_mut().map(|buffer| Run { data: buffer.as_mut_ptr(), bytes: buffer.len() }).collect();
        // SAFETY: the runs are the buffers above.
        while !unsafe { mesh.receive(PEER, expected.stamp, &runs, CachePolicy::Keep) }.map_err(|error| error.kind)? {}
        Ok(buffers.concat())
    }
}

/// A peer that sends `bytes` and closes.
struct Script {
    bytes: VecDeque<u8>,
    pieces: VecDeque<u8>,
}

impl Read for Script {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut piece = match self.pieces.pop_front() {
            Some(0) => return Err(ErrorKind::WouldBlock.into()),
            most => Read::take(&mut self.bytes, most.map_or(u64::MAX, u64::from)),
        };
        buffers.iter_mut().map(|buffer| piece.read(buffer)).sum()
    }
}

impl Write for Script {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        unreachable!("a reader writes nothing")
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pipe for Script {}
