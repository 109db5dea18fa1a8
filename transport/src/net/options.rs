//! The network settings that a user can give.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// Where a rank listens and how it proves itself. The default needs no settings on most clusters.
#[derive(Clone, Default)]
pub struct NetOptions {
    /// The interfaces to use, separated by commas, best first. By default, all of them.
    pub interface: Option<String>,
    /// The IP addresses or host names to give to peers instead of the interfaces' own, separated by commas.
    pub advertise: Option<String>,
    /// The ports to choose from. By default the kernel picks one.
    pub ports: Option<RangeInclusive<u16>>,
    /// The secret that every rank of the job must know.
    pub token: Option<String>,
    /// Turns on mutual TLS for every TCP connection.
    pub tls: Option<TlsFiles>,
    /// Offers no Unix socket, and so no shared memory, to the ranks of this host.
    pub tcp_only: bool,
}

impl fmt::Debug for NetOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("NetOptions")
            .field("interface", &self.interface)
            .field("advertise", &self.advertise)
            .field("ports", &self.ports)
            .field("token", &self.token.as_ref().map(|_| "<hidden>"))
            .field("tls", &self.tls)
            .field("tcp_only", &self.tcp_only)
            .finish()
    }
}

/// The PEM files for mutual TLS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) authority: PathBuf,
}

impl TlsFiles {
    /// The files that hold this end's `certificate` followed by any intermediate ones, its private `key`, and each
    /// `authority` whose certificates are accepted from peers.
    pub fn new(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>, authority: impl Into<PathBuf>) -> Self {
        Self { certificate: certificate.into(), key: key.into(), authority: authority.into() }
    }
}
