//! What a rank proves itself with.

use std::{fmt, io};

use super::handshake::Key;
use super::options::TlsFiles;
use super::tls;

/// What the server and the clients of a TCP store prove to each other: a secret, and certificates if TLS is used.
/// Cheap to clone.
#[derive(Clone)]
pub struct Credentials {
    pub(super) key: Key,
    pub(super) tls: Option<tls::Config>,
}

impl Credentials {
    /// Reads the TLS files, if any. An empty `secret` is one that everybody knows.
    ///
    /// # Errors
    ///
    /// If a file cannot be used, or TLS is asked of a build without the `tls` feature.
    pub fn new(secret: &[u8], tls: Option<&TlsFiles>) -> io::Result<Self> {
        Ok(Self { key: Key::new(secret), tls: tls.map(tls::Config::load).transpose()? })
    }

    /// The same certificates with another secret.
    pub(crate) fn with_secret(&self, secret: &[u8]) -> Self {
        Self { key: Key::new(secret), tls: self.tls.clone() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credentials").field("tls", &self.tls.is_some()).finish_non_exhaustive()
    }
}
