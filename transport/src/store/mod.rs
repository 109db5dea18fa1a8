//! Key-value stores, through which ranks find each other.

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
}
