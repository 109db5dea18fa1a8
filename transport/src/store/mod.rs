//! Key-value stores, through which ranks find each other.

#[cfg(test)]
mod conformance;
mod file;
mod memory;
mod prefix;
#[cfg(feature = "redis")]
mod redis;
pub(crate) mod remote;
mod tcp;
mod torch;

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub use file::FileStore;
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
#[doc(hidden)]
pub use tcp::protocol;
pub use tcp::{TcpStore, TcpStoreServer};
pub use torch::TorchStore;

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;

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

/// The instant `patience` from now, for any patience up to `Duration::MAX`.
pub(crate) fn deadline_after(patience: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    Instant::now() + patience.min(CENTURY)
}

pub(crate) fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

fn check_key(key: &str) -> io::Result<()> {
    check_length("key", key.len(), MAX_KEY_BYTES)
}

fn check_entry(key: &str, value: &[u8]) -> io::Result<()> {
    check_key(key)?;
    check_length("value", value.len(), MAX_VALUE_BYTES)
}

fn check_length(what: &str, length: usize, limit: usize) -> io::Result<()> {
    if length > limit {
        let message = format!("a store {what} of {length} bytes is over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}

/// Calls `look` until it finds something or `patience` runs out, for stores that cannot announce a change.
///
/// Each pause is an eighth of the time waited so far, which bounds both the delay added and the load.
fn poll<T>(patience: Duration, mut look: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        let found = look()?;
        let waited = start.elapsed();
        if found.is_some() || waited >= patience {
            return Ok(found);
        }
        let pause = (waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100));
        std::thread::sleep(pause.min(patience - waited));
    }
}
