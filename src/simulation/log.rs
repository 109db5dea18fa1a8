//! What one rank saw.

use std::time::Duration;

use allhands_transport::watch::Warning;

use crate::{Algorithm, Error, Result};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    /// When each call began, and with which algorithm.
    pub begun: Vec<(Duration, Algorithm)>,
    /// The output of each call that succeeded.
    pub results: Vec<Vec<u32>>,
    /// When and how the next one failed.
    pub failure: Option<(Duration, Error)>,
    /// How each send and receive ended, with its place in the scenario. A success says whether the data was right.
    pub transfers: Vec<(usize, Result<bool>)>,
    /// The members of the group in which its recovery ended, or the error that ended it.
    pub recovery: Option<Result<Vec<usize>>>,
    /// The fault that stood at the close, if no call had met it.
    pub late_failure: Option<Error>,
    /// When it had closed its groups, the ranks that it then took for gone, and the warnings that it had given.
    pub closed: Option<Duration>,
    pub departed: Vec<usize>,
    pub warnings: Vec<(Duration, Warning)>,
    /// When the process ended.
    pub ended: Option<Duration>,
}
