//! A store for ranks that are threads of one process.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use super::interface::{Store, check_entry, check_key};
use crate::sync::lock;

/// A store in this process's memory. Share it in an [`Arc`].
#[derive(Default)]
pub struct MemoryStore {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    values: HashMap<String, Vec<u8>>,
    /// One condition for each awaited key, so that setting a key wakes only those who want it.
    awaited: HashMap<String, Arc<Condvar>>,
}

impl MemoryStore {
    /// Makes an empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        check_entry(key, value)?;
        lock(&self.state).insert(key, value);
        Ok(())
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        check_entry(key, value)?;
        let mut state = lock(&self.state);
        if !state.values.contains_key(key) {
            state.insert(key, value);
        }
        Ok(state.values[key].clone())
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        check_key(key)?;
        let mut state = lock(&self.state);
        if !state.values.contains_key(key) && !patience.is_zero() {
            let arrival = Arc::clone(state.awaited.entry(key.to_owned()).or_default());
            (state, _) = arrival
                .wait_timeout_while(state, patience, |state| !state.values.contains_key(key))
                .unwrap_or_else(PoisonError::into_inner);
            let only_the_map_and_we_hold_it = Arc::strong_count(&arrival) == 2;
            if only_the_map_and_we_hold_it {
                state.awaited.remove(key);
            }
        }
        Ok(state.values.get(key).cloned())
    }

    fn is_confined_to_host(&self) -> bool {
        true
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("MemoryStore").field("keys", &lock(&self.state).values.len()).finish()
    }
}

impl State {
    fn insert(&mut self, key: &str, value: &[u8]) {
        self.values.insert(key.to_owned(), value.to_vec());
        if let Some(arrival) = self.awaited.get(key) {
            arrival.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::conformance;

    #[test]
    fn conforms() {
        let store = Arc::new(MemoryStore::new());
        conformance::check(|| store.clone());
        assert!(lock(&store.state).awaited.is_empty(), "finished waits leave nothing behind");
    }
}
