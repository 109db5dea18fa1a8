//! What can be measured, and what nccl-tests means by its size and bandwidth.

use std::fmt;
use std::str::FromStr;

use allhands::{Algorithm, Collective};
use anyhow::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Plain(Collective),
    AllReduceCoalesced,
    /// Every rank sends to the next and receives from the one before.
    SendRecv,
}

impl Operation {
    /// The collective that does the work.
    pub fn collective(self) -> Option<Collective> {
        match self {
            Self::Plain(collective) => Some(collective),
            Self::AllReduceCoalesced => Some(Collective::AllReduce),
            Self::SendRecv => None,
        }
    }

    pub fn reduces(self) -> bool {
        self.collective().is_some_and(Collective::reduces)
    }

    pub fn is_rooted(self) -> bool {
        self.collective().is_some_and(Collective::is_rooted)
    }

    /// Whether the larger buffer has a block for each rank.
    pub fn has_blocks(self) -> bool {
        self.collective().is_some_and(|collective| !collective.is_sliced())
    }

    /// The bus bandwidth as a multiple of the algorithm bandwidth: the least that the busiest link must carry.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self.collective() {
            Some(Collective::AllReduce) => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }

    pub fn check_algorithm(self, algorithm: Algorithm) -> Result<()> {
        let is_able = |algorithm: &Algorithm| match self.collective() {
            Some(collective) => algorithm.supports(collective),
            None => *algorithm == Algorithm::Direct,
        };
        let able: Vec<_> = Algorithm::ALL.iter().copied().filter(is_able).map(|able| able.to_string()).collect();
        ensure!(is_able(&algorithm), "{algorithm} cannot do {self}; these can: {}", able.join(", "));
        Ok(())
    }

    fn all() -> impl Iterator<Item = Self> {
        Collective::ALL.iter().copied().map(Self::Plain).chain([Self::AllReduceCoalesced, Self::SendRecv])
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(collective) => collective.fmt(formatter),
            Self::AllReduceCoalesced => formatter.pad("all_reduce_coalesced"),
            Self::SendRecv => formatter.pad("send_recv"),
        }
    }
}

/// Ignores case, spaces, `-` and `_`.
impl FromStr for Operation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let letters = |name: &str| name.replace([' ', '-', '_'], "").to_ascii_lowercase();
        Self::all().find(|operation| letters(&operation.to_string()) == letters(text)).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(|operation| operation.to_string()).collect();
            format!("expected one of: {}", names.join(", "))
        })
    }
}
