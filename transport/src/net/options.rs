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
            .finish()
    }
}

/// The PEM files for mutual TLS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    /// This rank's certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// The private key of the certificate.
    pub key: PathBuf,
    /// The authorities whose certificates are accepted from peers.
    pub authority: PathBuf,
}
