//! Any frames of the message protocol from a peer, among a rank's own sends and receives. A receive must be written
//! only with a message and only as far as its count, the rank must keep to its credit, and a close must end every call.
#![no_main]

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::sync::{Arc, Mutex};

use allhands::fuzzing::{EAGER_BYTES, Envelope, Frame, OVERHEAD_BYTES, Rank};
use allhands_transport::{Header, Pipe, Stamp};
use arbitrary::Arbitrary;

/// What the rank's sends, the peer's payloads and untouched receives are filled with.
const OURS: u8 = 1;
const THEIRS: u8 = 2;
const UNTOUCHED: u8 = 3;
/// The code of `u8` in an envelope.
const U8: u64 = 8;
const MOST_EVENTS: usize = 64;

#[derive(Arbitrary, Debug)]
enum Event {
    Send {
        size: Size,
        tag: bool,
    },
    Receive {
        size: Size,
        from_anyone: bool,
        tag: bool,
    },
    /// The peer writes a frame. Its payload has the size that the frame calls for, unless one is given.
    Frame(Kind, Option<Size>),
    /// The link takes this many more bytes.
    Room(Size),
    Step,
    Disconnect,
}

#[derive(Arbitrary, Debug)]
enum Kind {
    Eager { size: Size, tag: bool },
    Announce { size: Size, tag: bool, id: u8 },
    Clear(u8),
    Decline(u8),
    Data(Size),
    Credit(Size),
    Any([u64; 3]),
}

/// A size of up to 255 KiB, of which few enough are equal to be found.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Size {
    Bytes(u8),
    Kibibytes(u8),
}

libfuzzer_sys::fuzz_target!(|events: Vec<Event>| {
    let link = Link::default();
    let (mut rank, mut is_send, mut granted) = (Rank::new(Box::new(link.clone())), Vec::new(), 0u64);
    for event in events.into_iter().take(MOST_EVENTS) {
        match event {
            Event::Send { size, tag } => {
                is_send.push(true);
                rank.send(vec![OURS; size.bytes()], tag.into());
            }
            Event::Receive { size, from_anyone, tag } => {
                is_send.push(false);
                rank.receive(vec![UNTOUCHED; size.bytes()], from_anyone, tag.into());
            }
            Event::Frame(kind, size) => {
                let (stamp, bytes) = kind.encode();
                if let Some(Frame::Credit(bytes)) = Frame::of(stamp) {
                    granted = granted.saturating_add(bytes);
                }
                let (bytes, incoming) = (size.map_or(bytes, Size::bytes), &mut link.0.lock().unwrap().incoming);
                incoming.extend(Header { stamp, bytes }.encode());
                incoming.extend(&vec![THEIRS; bytes]);
            }
            Event::Room(size) => link.0.lock().unwrap().room += size.bytes(),
            Event::Step => _ = rank.step(),
            Event::Disconnect => link.0.lock().unwrap().is_closed = true,
        }
    }

    for ((result, buffer), is_send) in rank.close().into_iter().zip(is_send) {
        match result {
            _ if is_send => assert!(is_all(&buffer, OURS)),
            Ok(received) => {
                let (message, rest) = buffer.split_at(received.count);
                assert!(received.from == 1 && is_all(message, THEIRS) && is_all(rest, UNTOUCHED));
            }
            Err(_) => assert!(!buffer.contains(&OURS)),
        }
    }
    assert!(eager_bytes(&link.0.lock().unwrap().outgoing) <= granted);
});

/// Checks the frames that the rank wrote, of which the last may be cut short, and returns the credit that they used.
fn eager_bytes(mut stream: &[u8]) -> u64 {
    let mut used = 0;
    while let Some((header, rest)) = stream.split_first_chunk() {
        let Header { stamp, bytes } = Header::decode(*header).expect("a header is well formed");
        let (payload, rest) = rest.split_at(bytes.min(rest.len()));
        match Frame::of(stamp).expect("a frame is of a known kind") {
            Frame::Eager(envelope) => {
                assert!(envelope.bytes == bytes as u64 && bytes <= EAGER_BYTES);
                used += (bytes + OVERHEAD_BYTES) as u64;
            }
            frame => assert!(frame == Frame::Data || bytes == 0),
        }
        assert!(is_all(payload, OURS));
        stream = rest;
    }
    used
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes == vec![value; bytes.len()]
}

impl Kind {
    /// The frame's stamp, and the size of its payload.
    fn encode(self) -> (Stamp, usize) {
        let envelope = |size: Size, tag: bool| Envelope { tag: tag.into(), dtype_code: U8, bytes: size.bytes() as u64 };
        match self {
            Self::Eager { size, tag } => (Frame::Eager(envelope(size, tag)).stamp(), size.bytes()),
            Self::Announce { size, tag, id } => (Frame::Announce(envelope(size, tag), id.into()).stamp(), 0),
            Self::Clear(id) => (Frame::Clear(id.into()).stamp(), 0),
            Self::Decline(id) => (Frame::Decline(id.into()).stamp(), 0),
            Self::Data(size) => (Frame::Data.stamp(), size.bytes()),
            Self::Credit(size) => (Frame::Credit(size.bytes() as u64).stamp(), 0),
            Self::Any([number, first, second]) => (Stamp { number, signature: [first, second] }, 0),
        }
    }
}

impl Size {
    fn bytes(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Kibibytes(kibibytes) => usize::from(kibibytes) << 10,
        }
    }
}

#[derive(Clone, Default)]
struct Link(Arc<Mutex<Buffers>>);

#[derive(Default)]
struct Buffers {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
    room: usize,
    is_closed: bool,
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, slices: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut buffers = self.0.lock().unwrap();
        if buffers.incoming.is_empty() && !buffers.is_closed {
            return Err(ErrorKind::WouldBlock.into());
        }
        buffers.incoming.read_vectored(slices)
    }
}

impl Write for Link {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let buffers = &mut *self.0.lock().unwrap();
        let Some(slice) = slices.iter().find(|slice| !slice.is_empty()).filter(|_| buffers.room > 0) else {
            return Err(ErrorKind::WouldBlock.into());
        };
        let bytes = slice.len().min(buffers.room);
        buffers.outgoing.extend(&slice[..bytes]);
        buffers.room -= bytes;
        Ok(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pipe for Link {}
