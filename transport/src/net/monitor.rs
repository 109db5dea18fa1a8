//! A view of a TCP connection for a thread that does not own it.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use socket2::Socket;

use crate::fork::Guarded;
use crate::os::{self, SendState};

/// The least and the most that Linux allows as the longest pause between TCP's tries. The second is its default.
const SHORTEST_CAP: Duration = Duration::from_secs(1);
const LONGEST_CAP: Duration = Duration::from_secs(120);
/// How long Linux goes on repeating data with its default settings.
const DEFAULT_SURVIVAL: Duration = Duration::from_secs(925);

/// Reads a connection's state and tunes its timers. It does not keep the connection open: once that has been dropped,
/// every method fails.
pub struct Monitor(pub(super) Weak<Guarded<Socket>>);

/// How long TCP may pause between tries that have no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackOff {
    /// As the kernel sees fit.
    Default,
    /// No longer than this, as far as the kernel allows. It then gives up sooner.
    AtMost(Duration),
    /// As briefly as the kernel allows, with data repeated for as long as by default. This also ends a connection whose
    /// peer reads nothing for that long.
    Shortest,
}

impl Monitor {
    /// What the connection is sending.
    pub fn send_state(&self) -> io::Result<SendState> {
        os::send_state(&*self.socket()?)
    }

    /// Changes the back-off from the next try on. It needs Linux 6.15.
    pub fn set_back_off(&self, back_off: BackOff) -> io::Result<()> {
        back_off.apply(&*self.socket()?)
    }

    /// Has the kernel try now to send what it holds.
    pub fn push(&self) -> io::Result<()> {
        // The option is on already. Setting it has this side effect.
        self.socket()?.set_tcp_nodelay(true)
    }

    fn socket(&self) -> io::Result<Arc<Guarded<Socket>>> {
        self.0.upgrade().ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl BackOff {
    pub(super) fn apply(self, socket: &Socket) -> io::Result<()> {
        let (cap, user_timeout) = match self {
            Self::Default => (LONGEST_CAP, None),
            Self::AtMost(cap) => (cap.clamp(SHORTEST_CAP, LONGEST_CAP), None),
            Self::Shortest => (SHORTEST_CAP, Some(DEFAULT_SURVIVAL)),
        };
        os::set_user_timeout(socket, user_timeout)?;
        os::cap_back_off(socket, cap)
    }
}
