//! An epoll instance that is nested in its owner's, and never waited on directly.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::fork::Guarded;

const EVENTS_AT_ONCE: usize = 256;

pub struct Poller {
    poll: Guarded<Poll>,
    events: Events,
    next_token: usize,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poll: Guarded::new(Poll::new()?), events: Events::with_capacity(EVENTS_AT_ONCE), next_token: 0 })
    }

    /// A token that has never been used, and is greater than all before it.
    pub fn new_token(&mut self) -> Token {
        self.next_token += 1;
        Token(self.next_token)
    }

    pub fn add(&self, socket: &impl AsRawFd, token: Token) -> io::Result<()> {
        self.poll.registry().register(
            &mut SourceFd(&socket.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )
    }

    pub fn remove(&self, socket: &impl AsRawFd) -> io::Result<()> {
        self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()))
    }

    /// The sorted tokens of all waiting events. None is left, since an edge-triggered owner is not told of it again.
    pub fn take_ready(&mut self) -> Vec<Token> {
        let mut ready = Vec::new();
        loop {
            match self.poll.poll(&mut self.events, Some(std::time::Duration::ZERO)) {
                Ok(()) => ready.extend(self.events.iter().map(|event| event.token())),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => {
                    tracing::error!(%error, "cannot poll pending handshakes");
                    break;
                }
            }
            if self.events.iter().count() < EVENTS_AT_ONCE {
                break;
            }
        }
        ready.sort_unstable();
        ready
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the poll keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.poll.as_raw_fd()) }
    }
}
