//! A store that only Python can reach, as torch's are.

use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{io, thread};

use allhands::store::Store;
use pyo3::prelude::*;

/// An object with the `_Store` protocol of `_native.pyi`.
pub struct PythonStore {
    store: Py<PyAny>,
    local_address: Option<IpAddr>,
}

impl PythonStore {
    pub fn new(store: &Bound<'_, PyAny>) -> PyResult<Self> {
        let local_address: Option<String> = store.getattr("local_address")?.extract()?;
        Ok(Self {
            store: store.clone().unbind(),
            local_address: local_address.and_then(|address| address.parse().ok()),
        })
    }

    fn ask<T>(&self, ask: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        Python::try_attach(|py| ask(self.store.bind(py)).map_err(|error| io::Error::other(error.to_string())))
            .unwrap_or_else(|| Err(io::Error::other("the interpreter is exiting")))
    }
}

impl Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| store.call_method1("set", (key, value)).map(drop))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        self.ask(|store| store.call_method1("set_if_absent", (key, value))?.extract())
    }

    /// Polls, since torch's stores log a warning for every wait that ends in a timeout.
    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        let start = Instant::now();
        loop {
            let found: Option<_> = self.ask(|store| store.call_method1("peek", (key,))?.extract())?;
            let waited = start.elapsed();
            if found.is_some() || waited >= patience {
                return Ok(found);
            }
            thread::sleep((waited / 2).max(Duration::from_millis(1)).min(patience - waited));
        }
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.local_address
    }
}
