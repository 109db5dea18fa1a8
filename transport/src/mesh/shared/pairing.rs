//! How two ranks of a host come to share memory.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use super::incoming::Incoming;
use super::link::{Access, SharedLink};
use super::mapping::GrowingMap;
use super::outbox::Outbox;
use super::peer_process::PeerProcess;
use crate::net::Connection;

/// The bits of an answer: the outbox was mapped, its owner's private memory can be read, and the heap was mapped.
const MAPPED: u8 = 1;
const READABLE: u8 = 2;
const HEAP_MAPPED: u8 = 4;

/// Two ranks on a Unix socket, trying to map each other's outbox and heap. Each sends its descriptors, and then an
/// answer that says what it could do with the other's.
pub struct Pairing {
    socket: Connection,
    stage: Stage,
    theirs: Option<Outbox>,
    process: Option<PeerProcess>,
    heap: Option<GrowingMap>,
}

#[derive(Clone, Copy)]
enum Stage {
    OfferOutbox,
    OfferHeap,
    AwaitOutbox,
    AwaitHeap,
    Answer,
    AwaitAnswer,
}

/// What a [`Pairing`] has come to.
pub enum Paired {
    NotYet(Box<Pairing>),
    Shared(Box<SharedLink>),
    /// One of the two could not make or map an outbox, so the socket itself must carry the frames.
    SocketOnly(Connection),
}

impl Pairing {
    pub fn new(socket: Connection) -> Self {
        Self { socket, stage: Stage::OfferOutbox, theirs: None, process: None, heap: None }
    }

    /// Goes as far as it can without waiting.
    pub fn advance(mut self: Box<Self>, peer: usize, host: &mut Host) -> io::Result<Paired> {
        let answer = match self.exchange(host) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Paired::NotYet(self)),
            answer => answer?,
        };
        let Self { socket, theirs, process, heap, .. } = *self;
        Ok(match (answer & MAPPED != 0, host.outbox(), theirs, host.index_of(peer)) {
            (true, Some(own), Some(theirs), Some(peer_index)) => {
                let incoming = Incoming::new(peer, theirs, host.own_index, process, heap);
                let access = Access { private_memory: answer & READABLE != 0, heap: answer & HEAP_MAPPED != 0 };
                let link = SharedLink::new(incoming, own.control.clone(), peer_index, access, socket);
                Paired::Shared(Box::new(link))
            }
            _ => Paired::SocketOnly(socket),
        })
    }

    /// Returns the peer's answer, or `WouldBlock`.
    fn exchange(&mut self, host: &mut Host) -> io::Result<u8> {
        loop {
            self.stage = match self.stage {
                Stage::OfferOutbox => {
                    self.offer(host.create_outbox().map(|(_, file)| &**file))?;
                    Stage::OfferHeap
                }
                Stage::OfferHeap => {
                    self.offer(host.heap())?;
                    Stage::AwaitOutbox
                }
                Stage::AwaitOutbox => {
                    let (_, file) = self.socket.receive_byte_with_fd()?;
                    let opened =
                        file.ok_or(ErrorKind::NotFound.into()).and_then(|file| Outbox::open(&file, host.layout));
                    self.theirs = opened.inspect_err(|error| tracing::warn!(%error, "cannot map a peer's memory")).ok();
                    self.process = self.theirs.as_ref().and_then(|theirs| {
                        let flags = theirs.control.flags();
                        let (address, secret) = (flags.secret_address.load(Relaxed), flags.secret.load(Relaxed));
                        PeerProcess::probe(&self.socket, address as usize, secret)
                    });
                    Stage::AwaitHeap
                }
                Stage::AwaitHeap => {
                    let (_, file) = self.socket.receive_byte_with_fd()?;
                    self.heap = file.and_then(|file| GrowingMap::of_heap(&file).ok());
                    Stage::Answer
                }
                Stage::Answer => {
                    let answer = self.theirs.as_ref().map_or(0, |_| MAPPED)
                        | self.process.map_or(0, |_| READABLE)
                        | self.heap.as_ref().map_or(0, |_| HEAP_MAPPED);
                    self.socket.write_all(&[answer])?;
                    Stage::AwaitAnswer
                }
                Stage::AwaitAnswer => {
                    let mut answer = [0];
                    self.socket.read_exact(&mut answer)?;
                    return Ok(answer[0]);
                }
            };
        }
    }

    fn offer(&self, file: Option<&OwnedFd>) -> io::Result<()> {
        // Descriptors in flight count against a limit of their own.
        self.socket.send_byte_with_fd(0, file.map(AsFd::as_fd)).or_else(|_| self.socket.send_byte_with_fd(0, None))
    }
}
