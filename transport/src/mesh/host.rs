//! This rank's side of a lane's shared memory, and how two ranks of a host come to share it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::arena::Arena;
use super::outbox::{Layout, Outbox};
use super::remote::Remote;
use super::shared::{End, Shared};
use super::striped::Striped;
use super::{Link, LinkErrorKind};
use crate::fork::Guarded;
use crate::net::Connection;

/// The ranks that may share memory with this one, and the outbox that it writes for them.
pub(super) struct Host {
    /// Sorted, and with this rank among them. A rank's place here is its place in every outbox.
    ranks: Vec<usize>,
    place: usize,
    pub layout: Layout,
    /// Made on first use. After one failure it is not tried again.
    own: Option<Option<(Arc<Outbox>, Guarded<OwnedFd>)>>,
    pub arena: Arena,
    /// The reader and turn of each lent frame that may still be in use, oldest first.
    pub loans: VecDeque<(usize, u32)>,
    pub returned_loans: u64,
}

impl Host {
    pub fn new(ranks: Vec<usize>, rank: usize, window_bytes: usize) -> Self {
        Self {
            place: ranks.binary_search(&rank).unwrap_or(0),
            layout: Layout::new(ranks.len(), window_bytes),
            ranks,
            own: None,
            arena: Arena::default(),
            loans: VecDeque::new(),
            returned_loans: 0,
        }
    }

    pub fn has(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    #[inline]
    pub fn outbox(&self) -> Option<&Arc<Outbox>> {
        Some(&self.own.as_ref()?.as_ref()?.0)
    }

    /// Makes the outbox if there is anyone to read it and it was not yet tried.
    pub fn prepare(&mut self) -> Option<&(Arc<Outbox>, Guarded<OwnedFd>)> {
        let (layout, wanted) = (self.layout, self.ranks.len() > 1);
        let create = || match Outbox::create(layout) {
            Ok((outbox, file)) => Some((Arc::new(outbox), Guarded::new(file))),
            Err(error) => {
                tracing::warn!(%error, "cannot make shared memory; ranks of this host will use sockets");
                None
            }
        };
        self.own.get_or_insert_with(|| wanted.then(create).flatten()).as_ref()
    }
}

/// Two ranks on a Unix socket, trying to map each other's outbox. Each sends its descriptor, then whether it mapped
/// the other's. Unless both did, the socket itself carries the frames.
pub(super) struct Pairing {
    connection: Connection,
    stage: Stage,
    theirs: Option<Outbox>,
    remote: Option<Remote>,
}

/// The bits of an answer: the outbox was mapped, and its owner's own memory can be read.
const MAPPED: u8 = 1;
const READABLE: u8 = 2;

#[derive(Clone, Copy)]
enum Stage {
    Offer,
    AwaitOffer,
    Answer,
    AwaitAnswer,
}

impl Pairing {
    pub fn new(connection: Connection) -> Self {
        Self { connection, stage: Stage::Offer, theirs: None, remote: None }
    }

    /// Goes as far as it can, and returns the link as it then is.
    pub fn advance(mut self: Box<Self>, peer: usize, host: &mut Host, registry: &Registry) -> Link {
        match self.exchange(host) {
            Ok(answer) => match (answer & MAPPED != 0, host.outbox(), self.theirs, host.ranks.binary_search(&peer)) {
                (true, Some(own), Some(theirs), Ok(peer_place)) => {
                    let outgoing = End::new(own.clone(), peer_place);
                    let incoming = End::new(Arc::new(theirs), host.place);
                    Link::Shared(Box::new(Shared::new(
                        outgoing,
                        incoming,
                        self.connection,
                        self.remote,
                        answer & READABLE != 0,
                    )))
                }
                _ => {
                    let (descriptor, both) = (self.connection.as_raw_fd(), Interest::READABLE | Interest::WRITABLE);
                    match registry.reregister(&mut SourceFd(&descriptor), Token(peer), both) {
                        Ok(()) => Link::Stream(Box::new(Striped::new(Box::new(self.connection), 1))),
                        Err(error) => Link::Broken(Box::new(error.into())),
                    }
                }
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => Link::Pairing(self),
            Err(error) => Link::Broken(Box::new(LinkErrorKind::from(error))),
        }
    }

    /// Returns the peer's answer.
    fn exchange(&mut self, host: &mut Host) -> io::Result<u8> {
        loop {
            self.stage = match self.stage {
                Stage::Offer => {
                    let file = host.prepare().map(|(_, file)| file.as_fd());
                    // Descriptors in flight count against a limit of their own.
                    if self.connection.send_byte_with_fd(0, file).is_err() {
                        self.connection.send_byte_with_fd(0, None)?;
                    }
                    Stage::AwaitOffer
                }
                Stage::AwaitOffer => {
                    let (_, file) = self.connection.receive_byte_with_fd()?;
                    let opened =
                        file.ok_or(ErrorKind::NotFound.into()).and_then(|file| Outbox::open(&file, host.layout));
                    self.theirs = opened.inspect_err(|error| tracing::warn!(%error, "cannot map a peer's memory")).ok();
                    self.remote = self.theirs.as_ref().map(Outbox::front).and_then(|front| {
                        Remote::probe(
                            &self.connection,
                            front.secret_address.load(Relaxed) as usize,
                            front.secret.load(Relaxed),
                        )
                    });
                    Stage::Answer
                }
                Stage::Answer => {
                    self.connection.write_all(&[
                        self.theirs.as_ref().map_or(0, |_| MAPPED) | self.remote.map_or(0, |_| READABLE)
                    ])?;
                    Stage::AwaitAnswer
                }
                Stage::AwaitAnswer => {
                    let mut answer = [0];
                    self.connection.read_exact(&mut answer)?;
                    return Ok(answer[0]);
                }
            };
        }
    }
}
