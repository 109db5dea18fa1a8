//! The collectives and algorithms, as people name them.

use std::fmt;
use std::str::FromStr;

/// An operation that every rank of a group calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets every rank's block.
    AllGather,
    /// Each rank gets its own block of the reduction of all inputs.
    ReduceScatter,
    /// The root gets every rank's block.
    Gather,
    /// Each rank gets its own block of the root's input.
    Scatter,
    /// Each rank gets its own block of every rank's input.
    AllToAll,
    /// Each rank gets the reduction of the inputs of the ranks up to and including itself.
    Scan,
    /// No rank leaves before all have entered.
    Barrier,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::Broadcast,
        Self::Reduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
        Self::Scan,
        Self::Barrier,
    ];

    /// Whether the buffer is cut into slices first, and each slice into as many blocks as the algorithm likes.
    /// Otherwise block `b` belongs to rank `b`.
    #[doc(hidden)]
    pub fn is_sliced(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast | Self::Reduce | Self::Scan | Self::Barrier)
    }

    /// Whether it takes an op.
    #[doc(hidden)]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::Scan)
    }

    /// Whether it takes a root.
    #[doc(hidden)]
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all_to_all",
            Self::Scan => "scan",
            Self::Barrier => "barrier",
        }
    }
}

/// A family of schedules. Where a family has several forms of one collective, the cost model picks among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank sends only to the next: a ring, or a pipelined chain for broadcast, reduce and scan.
    Ring,
    /// A binomial tree.
    Tree,
    /// Halves the data in each round of a reduce-scatter and doubles it in each round of an allgather.
    HalvingDoubling,
    /// Sends the whole vector twice as far in each round.
    RecursiveDoubling,
    /// Sends everything straight to the rank that needs it, and reduces in rank order.
    Direct,
    /// Works within each host, then across hosts, then within each host again.
    Hierarchical,
    /// An all-to-all in a logarithmic number of rounds, for small blocks.
    Bruck,
    /// An all-to-all with one peer at a time.
    Pairwise,
    /// A barrier in a logarithmic number of rounds.
    Dissemination,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Ring,
        Self::Tree,
        Self::HalvingDoubling,
        Self::RecursiveDoubling,
        Self::Direct,
        Self::Hierarchical,
        Self::Bruck,
        Self::Pairwise,
        Self::Dissemination,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::HalvingDoubling => "halving-doubling",
            Self::RecursiveDoubling => "recursive-doubling",
            Self::Direct => "direct",
            Self::Hierarchical => "hierarchical",
            Self::Bruck => "bruck",
            Self::Pairwise => "pairwise",
            Self::Dissemination => "dissemination",
        }
    }
}

/// Text that names none of an enum's values. It prints with the names that would have worked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {text:?}; expected one of: {}", choices.join(", "))]
pub struct UnknownName {
    kind: &'static str,
    text: String,
    choices: Vec<&'static str>,
}

impl fmt::Display for Collective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Ignores case, spaces, `-` and `_`.
impl FromStr for Collective {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_by_name("collective", text, Self::ALL, |value| [value.name()])
    }
}

/// Ignores case, spaces, `-` and `_`.
impl FromStr for Algorithm {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_by_name("algorithm", text, Self::ALL, |value| [value.name()])
    }
}

/// The value among `all` that has `text` as one of its `names`, of which the first is the one to suggest. Case, spaces,
/// hyphens and underscores do not count. `kind` says what the values are.
pub fn find_by_name<T: Copy, Names: AsRef<[&'static str]>>(
    kind: &'static str,
    text: &str,
    all: &[T],
    names: impl Fn(T) -> Names,
) -> Result<T, UnknownName> {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        text.chars().filter(|c| !c.is_whitespace() && !matches!(c, '-' | '_')).map(|c| c.to_ascii_lowercase())
    }
    let is_named = |&value: &T| names(value).as_ref().iter().any(|name| letters(name).eq(letters(text)));
    all.iter().copied().find(is_named).ok_or_else(|| UnknownName {
        kind,
        text: text.to_owned(),
        choices: all.iter().map(|&value| names(value).as_ref()[0]).collect(),
    })
}
