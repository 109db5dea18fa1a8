//! A call's data, as the executor sees it.

use std::sync::Arc;

use allhands_algorithms::Collective;

use crate::buffer::{Place, View};

/// The buffers of one collective call, and their division into blocks.
#[derive(Clone)]
pub(crate) struct Data {
    pub collective: Collective,
    pub input: View,
    pub output: View,
    pub division: Division,
}

/// How the buffers divide into blocks, in bytes.
#[derive(Clone)]
pub(crate) enum Division {
    /// Into slices of this total, cut as the algorithm likes.
    Sliced(usize),
    /// Into a block of this size for each rank.
    Even(usize),
    /// Into a block for each rank, as every rank knows.
    Shared(Offsets),
    /// Into blocks of which this rank knows those that it sends and those that it receives.
    Private { input: Offsets, output: Offsets },
}

/// Where each rank's block starts, and then where the last one ends.
pub(crate) type Offsets = Arc<[usize]>;

impl Data {
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.input.place != Place::Host || self.output.place != Place::Host
    }
}

impl Division {
    /// The size of the largest block, where ranks have blocks.
    #[inline]
    pub fn largest_bytes(&self) -> usize {
        let largest = |offsets: &Offsets| offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        match self {
            &Self::Sliced(bytes) | &Self::Even(bytes) => bytes,
            Self::Shared(offsets) => largest(offsets),
            Self::Private { input, output } => largest(input).max(largest(output)),
        }
    }
}
