//! The choice of links.

use std::fmt;
use std::str::FromStr;

use allhands_algorithms::{UnknownName, find_by_name};

/// Which kinds of link a group may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory between ranks of one host, and TCP between hosts.
    #[default]
    Auto,
    /// TCP between all ranks.
    Tcp,
}

impl Transport {
    /// Every choice.
    pub const ALL: &'static [Self] = &[Self::Auto, Self::Tcp];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Auto => &["auto"],
            Self::Tcp => &["tcp"],
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.names()[0])
    }
}

impl FromStr for Transport {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        find_by_name("transport", text, Self::ALL, Self::names)
    }
}
