//! How two ranks of a host come to share memory.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use super::incoming::Incoming;
use super::link::SharedLink;
use super::outbox::Outbox;
use super::peer_process::PeerProcess;
use crate::net::Connection;

/// The bits of an answer: the outbox was mapped, and its owner's private memory can be read.
const MAPPED: u8 = 1;
const READABLE: u8 = 2;

/// Two ranks on a Unix socket, trying to map each other's outbox. Each sends its descriptor, and then an answer that
/// says what it could do with the other's.
pub struct Pairing {
    socket: Connection,
    stage: Stage,
    theirs: Option<Outbox>,
    process: Option<PeerProcess>,
}

#[derive(Clone, Copy)]
enum Stage {
    Offer,
    AwaitOffer,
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
        Self { socket, stage: Stage::Offer, theirs: None, process: None }
    }

    /// Goes as far as it can without waiting.
    pub fn advance(mut self: Box<Self>, peer: usize, host: &mut Host) -> io::Result<Paired> {
        let answer = match self.exchange(host) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Paired::NotYet(self)),
            answer => answer?,
        };
        let Self { socket, theirs, process, .. } = *self;
        Ok(match (answer & MAPPED != 0, host.outbox(), theirs, host.index_of(peer)) {
            (true, Some(own), Some(theirs), Some(peer_index)) => {
                let incoming = Incoming::new(peer, theirs, host.own_index, process);
                let link = SharedLink::new(incoming, own.control.clone(), peer_index, answer & READABLE != 0, socket);
                Paired::Shared(Box::new(link))
            }
            _ => Paired::SocketOnly(socket),
        })
    }

    /// Returns the peer's answer, or `WouldBlock`.
    fn exchange(&mut self, host: &mut Host) -> io::Result<u8> {
        loop {
            self.stage = match self.stage {
                Stage::Offer => {
                    let file = host.create_outbox().map(|(_, file)| (**file).as_fd());
                    // Descriptors in flight count against a limit of their own.
                    if self.socket.send_byte_with_fd(0, file).is_err() {
                        self.socket.send_byte_with_fd(0, None)?;
                    }
                    Stage::AwaitOffer
                }
                Stage::AwaitOffer => {
                    let (_, file) = self.socket.receive_byte_with_fd()?;
                    let opened =
                        file.ok_or(ErrorKind::NotFound.into()).and_then(|file| Outbox::open(&file, host.layout));
                    self.theirs = opened.inspect_err(|error| tracing::warn!(%error, "cannot map a peer's memory")).ok();
                    self.process = self.theirs.as_ref().and_then(|theirs| {
                        let flags = theirs.control.flags();
                        let (address, secret) = (flags.secret_address.load(Relaxed), flags.secret.load(Relaxed));
                        PeerProcess::probe(&self.socket, address as usize, secret)
                    });
                    Stage::Answer
                }
                Stage::Answer => {
                    let answer = self.theirs.as_ref().map_or(0, |_| MAPPED) | self.process.map_or(0, |_| READABLE);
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
}
