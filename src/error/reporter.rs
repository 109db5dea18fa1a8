//! How a group's calls tell the watch of their stalls and failures.

use std::sync::Arc;
use std::time::Duration;

use allhands_transport::Fault;
use allhands_transport::watch::Report;

use super::ErrorKind;
use super::explain::{Names, is_raised_timeout, raised};

/// How often a stalled call asks the ranks that it waits for whether they are in the same call, and still there.
pub(crate) const STALL_INTERVAL: Duration = Duration::from_millis(200);

/// Reports to the watch on behalf of one group.
#[derive(Clone)]
pub(crate) struct Reporter {
    pub names: Names,
    pub report: Arc<dyn Fn(Report) + Send + Sync>,
}

impl Reporter {
    /// Fails the group on all ranks, blaming this one: "rank 3 (node7, pid 4411) `did`". Returns the fault that then
    /// stands, which may be an earlier one.
    pub fn raise(&self, kind: ErrorKind, did: &str) -> Fault {
        let rank = self.names.membership.rank();
        self.fail(raised(kind, vec![rank], format!("{} {did}", self.names.rank(rank))))
    }

    /// Fails the group on all ranks, and returns the fault that then stands. A timeout gives way to trouble that the
    /// watch knows of in the network, such as a silent host.
    pub fn fail(&self, fault: Fault) -> Fault {
        let report = if is_raised_timeout(&fault) { Report::GaveUp } else { Report::Failed };
        (self.report)(report(fault.clone()));
        self.names.membership.fault().unwrap_or(fault)
    }
}
