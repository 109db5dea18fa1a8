//! What ranks write to the store.
//!
//! Ranks of different versions must be able to tell each other so. Apart from [`Candidate`] and [`Table`], which only
//! equal versions exchange, these layouts therefore never change, and enums grow only at the end.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::JoinError;
use crate::roster::{Member, plain_text};

/// One call of `join`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Participant {
    /// Random, so that nothing written for another call can be taken for an answer to this one.
    pub nonce: u64,
    pub rank: usize,
    pub host: String,
    pub pid: u32,
}

/// What must be equal on all ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub version: String,
    pub size: usize,
    pub agreed: Vec<(String, String)>,
}

/// Rank 0's announcement of a round.
#[derive(Serialize, Deserialize)]
pub(super) struct Opening {
    pub leader: Participant,
    pub terms: Terms,
}

/// A rank's bid for its place in a round.
#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    pub participant: Participant,
    /// Left out by a rank that does not accept the terms.
    pub candidate: Option<Candidate>,
}

/// What a rank says of itself in a claim.
#[derive(Serialize, Deserialize)]
pub(super) struct Candidate {
    pub member: Member,
    /// The rank that stands for its host, if that could be found. See [`HostMarker`](crate::net::HostMarker).
    pub representative: Option<usize>,
}

/// A rank's notice that it will wait no longer.
#[derive(Serialize, Deserialize)]
pub(super) struct Departure {
    pub participant: Participant,
    pub timed_out_after: Option<Duration>,
}

/// A rank's notice that the round cannot succeed.
#[derive(Serialize, Deserialize)]
pub(super) struct Objection {
    pub failure: Failure,
    /// The objector's world size: so many ranks may want to hear the verdict.
    pub size: usize,
}

/// How a round ended. It is written once.
#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    Formed(Table),
    Failed(Failure),
    /// Another rank 0 has opened the next round.
    Superseded(Participant),
}

/// The group.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Table {
    pub job: u128,
    /// Left out when the ranks have a token.
    pub secret: Option<[u8; 32]>,
    /// By rank, the nonce of the call that won the place.
    pub nonces: Vec<u64>,
    pub members: Vec<Member>,
}

/// Why a round failed, as ranks tell it to each other.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Failure {
    Missing { ranks: Vec<usize>, waited: Duration },
    Abandoned(Participant),
    Duplicate([Participant; 2]),
    Disagreement { setting: String, values: [String; 2], participants: [Participant; 2] },
}

/// The one record that can be read without the token. It serves only to explain why a rank seems to be missing.
#[derive(Serialize, Deserialize)]
pub(super) struct Presence {
    pub participant: Participant,
    pub namespace: String,
    pub has_token: bool,
}

impl Opening {
    /// The first way in which `participant`'s terms differ from rank 0's.
    pub fn disagreement(&self, participant: &Participant, terms: &Terms) -> Option<Failure> {
        let sides = [&self.terms, terms];
        let fixed = [
            ("the allhands version", sides.map(|side| side.version.clone())),
            ("the world size", sides.map(|side| side.size.to_string())),
        ];
        let names = sides.into_iter().flat_map(|side| &side.agreed).map(|(name, _)| name.as_str());
        let agreed = names.map(|name| (name, sides.map(|side| side.value(name).to_owned())));
        let (setting, values) = fixed.into_iter().chain(agreed).find(|(_, [first, second])| first != second)?;
        Some(Failure::Disagreement {
            setting: setting.into(),
            values,
            participants: [self.leader.clone(), participant.clone()],
        })
    }
}

impl Terms {
    fn value(&self, name: &str) -> &str {
        self.agreed.iter().find(|(known, _)| known == name).map_or("no value", |(_, value)| value)
    }
}

impl fmt::Display for Participant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, pid {}", plain_text(&self.host), self.pid)
    }
}

impl From<Failure> for JoinError {
    fn from(failure: Failure) -> Self {
        let describe = |participants: [Participant; 2]| participants.map(|participant| participant.to_string());
        match failure {
            Failure::Missing { ranks, waited } => Self::Missing { ranks, waited, hint: None },
            Failure::Abandoned(participant) => {
                Self::Abandoned { rank: participant.rank, process: participant.to_string() }
            }
            Failure::Duplicate(participants) => {
                Self::Duplicate { rank: participants[0].rank, processes: describe(participants) }
            }
            Failure::Disagreement { setting, values, participants } => Self::Disagreement {
                setting: plain_text(&setting),
                rank: participants[1].rank,
                values: Box::new(values.map(|value| plain_text(&value))),
                processes: describe(participants),
            },
        }
    }
}
