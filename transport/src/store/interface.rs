//! What every store offers, and the limits that all of them keep.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

/// The longest key, in bytes.
pub const MAX_KEY_BYTES: usize = 4 << 10;
/// The longest value, in bytes.
pub const MAX_VALUE_BYTES: usize = 16 << 20;

/// A map that all ranks of a job can reach. It is used only while a group forms.
pub trait Store: Send + Sync {
    /// Sets `key`, replacing any value that it had.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Sets `key` unless it has a value, in one atomic step, and returns the value that then stands.
    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>>;

    /// Returns the value of `key`, waiting up to `patience` for it to be set.
    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>>;

    /// This host's address on the way to the store, if it is reached over a network. Other ranks try it first.
    fn local_address(&self) -> Option<IpAddr> {
        None
    }

    /// Whether everyone who uses the store is sure to be on this host. Ranks then listen on loopback only.
    fn is_confined_to_host(&self) -> bool {
        false
    }
}

pub(super) fn check_key(key: &str) -> io::Result<()> {
    check_length("key", key.len(), MAX_KEY_BYTES)
}

pub(super) fn check_entry(key: &str, value: &[u8]) -> io::Result<()> {
    check_key(key)?;
    check_length("value", value.len(), MAX_VALUE_BYTES)
}

pub(super) fn check_length(what: &str, length: usize, limit: usize) -> io::Result<()> {
    if length > limit {
        let message = format!("a store {what} of {length} bytes is over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}
