//! Why a rank could not be reached, and what to do about it.

use std::io::{self, ErrorKind};

use super::addresses;
use super::negotiation::{is_exhaustion, was_dropped};

/// What to do about a lack of descriptors, to follow an error's text.
pub const SHORTAGE_ADVICE: &str = "; raise the limit on open files with `ulimit -n`";

/// A dial that has been given up. Its text gives each address tried, what happened there, and the setting to change.
#[derive(Clone, Debug, thiserror::Error)]
#[error("rank {from} cannot reach rank {to} {detail}")]
pub struct DialError {
    /// What the failure says about the peer.
    pub kind: DialFailure,
    /// Whether something accepted the connection and then declined or dropped it, as a live peer may for a while.
    pub was_turned_away: bool,
    pub(super) from: u32,
    pub(super) to: u32,
    pub(super) detail: String,
}

impl DialError {
    /// The text without the two ranks, for a caller that numbers them differently.
    pub fn reason(&self) -> String {
        format!("dialling failed {}", self.detail)
    }
}

/// The ways in which a dial fails. Of addresses that count the same, the earliest of these is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DialFailure {
    /// This process or host is out of some resource. Nothing is known about the peer.
    Local,
    /// The peer's host answered that nobody listens.
    Refused,
    /// Something listens, but the handshake failed.
    Rejected,
    /// There was no answer, or no route.
    Silent,
}

impl DialFailure {
    pub(super) fn of(error: &io::Error) -> Self {
        match error.kind() {
            _ if is_exhaustion(error) => Self::Local,
            _ if was_dropped(error) => Self::Rejected,
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut => Self::Silent,
            _ if error.raw_os_error().is_some() => Self::Silent,
            _ => Self::Rejected,
        }
    }
}

/// An error as it reads within a sentence: "connection refused".
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        _ if error.kind() == ErrorKind::UnexpectedEof => "it closes the connection without answering".into(),
        Some((description, _)) => description.to_lowercase(),
        None => text,
    }
}

/// What to try when no address of a rank on another host leads to it.
pub fn interface_advice() -> String {
    let interfaces = addresses::interfaces().unwrap_or_default();
    match addresses::names(interfaces.iter().filter(|interface| !interface.address.is_loopback())) {
        names if names.is_empty() => "; this host has no network interface but loopback".into(),
        names => format!("; set ALLHANDS_INTERFACE to one of: {names}"),
    }
}
