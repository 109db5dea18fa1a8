//! Forms a group from Python's settings, meeting at an address or in a store that Python reaches.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use allhands::store::Store;
use allhands::{Builder, Field, parse};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::errors::Errors;
use crate::group::{Group, duration};
use crate::signals;

/// A rank, a size, and an address or a store.
pub type Place<'py> = (usize, usize, Bound<'py, PyAny>);

/// Joins a group at `place`; without it, the launcher's variables say where. `settings` are the fields of
/// `allhands.Options` that are set, and `errors` makes the group's exceptions.
#[pyfunction]
pub fn connect(place: Option<Place<'_>>, settings: &Bound<'_, PyDict>, errors: Py<PyAny>) -> PyResult<Py<Group>> {
    let (py, errors) = (settings.py(), Errors::new(errors));
    let builder = configure(builder_at(py, place, &errors)?, settings)?;
    let group = errors.wait(py, || builder.connect())?;
    Group::open(py, group, errors)
}

pub fn builder_at(py: Python<'_>, place: Option<Place<'_>>, errors: &Errors) -> PyResult<Builder> {
    Ok(match place {
        None => Builder::from_env().map_err(|error| errors.raise(py, error.into()))?,
        Some((rank, size, venue)) => match venue.cast::<PyString>() {
            Ok(address) => allhands::Group::builder(rank, size).address(address.to_str()?),
            // Only torch's backend brings a store. Other programs may not have started its threads, and once those
            // exist, a child of `fork` hangs in its first parallel operator.
            Err(_) => allhands::Group::builder(rank, size)
                .store(Arc::new(PythonStore::new(&venue)?))
                .foreign_pool(crate::openmp::of_torch()),
        },
    })
}

/// Gives `builder` the `settings`, and the interpreter's signals.
pub fn configure(builder: Builder, settings: &Bound<'_, PyDict>) -> PyResult<Builder> {
    allhands::log_from_env()?;
    let mut builder = builder.reentrant_interrupt(signals::is_interrupted);
    for (name, value) in settings {
        let name: String = name.extract()?;
        apply(&mut builder, &name, &value).map_err(|error| {
            PyValueError::new_err(format!("the option {name} is no good: {}", error.value(settings.py())))
        })?;
    }
    Ok(builder)
}

fn apply(builder: &mut Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
    if name == "tls" {
        let [certificate, key, authority]: [PathBuf; 3] = value.extract()?;
        *builder = builder.clone().tls(certificate, key, authority);
        return Ok(());
    }
    if name == "run" {
        // Only torch's backend gives this, so its threads may be used; see `builder_at`.
        *builder = builder.clone().run(value.extract()?).foreign_pool(crate::openmp::of_torch());
        return Ok(());
    }
    let text = || value.extract::<&str>().map(str::trim);
    match builder.field(name).ok_or_else(|| bad_value("there is no such setting"))? {
        Field::Text(field) | Field::Secret(field) => *field = Some(value.extract()?),
        Field::File(field) | Field::Directory(field) => {
            *field = Some(value.extract::<PathBuf>()?).filter(|path| !path.as_os_str().is_empty())
        }
        Field::Switch(field) => *field = value.extract()?,
        Field::Timeout(field, _) => *field = timeout(value)?,
        Field::Count(field, _) => *field = value.extract()?,
        Field::Bytes(field, _) => *field = parse::parse_bytes(value.str()?.to_str()?).map_err(bad_value)?,
        Field::Parallelism(field) => *field = Some(value.extract()?),
        Field::Ports(field) => *field = Some(value.extract().map(|[first, last]: [u16; 2]| first..=last)?),
        Field::Transport(field) => *field = text()?.parse().map_err(bad_value)?,
        Field::Algorithm(field) => *field = parse::parse_algorithm(text()?).map_err(bad_value)?,
    }
    Ok(())
}

/// The seconds of a timeout that is given as an option or a variable would give it.
#[pyfunction]
pub fn parse_timeout(value: &Bound<'_, PyAny>) -> PyResult<f64> {
    timeout(value).map(|timeout| timeout.as_secs_f64())
}

/// Seconds, a `timedelta`, or text such as "90s".
fn timeout(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let timeout = match value.extract::<&str>() {
        Ok(text) => parse::parse_duration(text).map_err(bad_value)?,
        Err(_) if value.hasattr("total_seconds")? => duration(value.call_method0("total_seconds")?.extract()?)?,
        Err(_) => duration(value.extract()?)?,
    };
    if timeout.is_zero() { Err(bad_value("zero leaves no time")) } else { Ok(timeout) }
}

fn bad_value(reason: impl ToString) -> PyErr {
    PyValueError::new_err(reason.to_string())
}

/// An object with the `Store` protocol of `_native.pyi`.
struct PythonStore {
    store: Py<PyAny>,
    local_address: Option<IpAddr>,
}

impl PythonStore {
    fn new(store: &Bound<'_, PyAny>) -> PyResult<Self> {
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
