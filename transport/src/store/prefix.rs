//! A view of part of another store.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::interface::Store;

/// Keeps `key` under `prefix/key` in another store, so that several jobs can share that one.
///
/// The prefix counts towards [`MAX_KEY_BYTES`](super::MAX_KEY_BYTES).
#[derive(Clone)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// Makes a view of the keys of `inner` that start with `prefix` and a slash.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

impl Store for PrefixStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.inner.set(&self.full_key(key), value)
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        self.inner.set_if_absent(&self.full_key(key), value)
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        self.inner.get(&self.full_key(key), patience)
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.inner.local_address()
    }

    fn is_confined_to_host(&self) -> bool {
        self.inner.is_confined_to_host()
    }
}

impl fmt::Debug for PrefixStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PrefixStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{MemoryStore, conformance};

    #[test]
    fn conforms() {
        let store = Arc::new(PrefixStore::new("job", Arc::new(MemoryStore::new())));
        conformance::check(|| store.clone());
    }

    #[test]
    fn prefixes_keep_jobs_apart() {
        let shared = Arc::new(MemoryStore::new());
        PrefixStore::new("a", shared.clone()).set("key", b"value").unwrap();
        assert_eq!(PrefixStore::new("b", shared.clone()).get("key", Duration::ZERO).unwrap(), None);
        assert_eq!(shared.get("a/key", Duration::ZERO).unwrap().unwrap(), b"value");
    }
}
