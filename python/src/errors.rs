//! The library's errors as Python exceptions.

use std::sync::Arc;

use allhands::ErrorKind;
use pyo3::prelude::*;

use crate::{closing, signals};

/// Makes a group's exceptions, by calling a Python function with the text, the kind and the ranks. The torch backend
/// brings its own, since its exceptions derive from torch's.
#[derive(Clone)]
pub struct Errors(Arc<Py<PyAny>>);

/// Why a call failed.
pub enum Failure {
    Library(allhands::Error),
    /// An argument that never reached the library.
    Refusal(String),
    Python(PyErr),
}

impl Errors {
    pub fn new(factory: Py<PyAny>) -> Self {
        Self(Arc::new(factory))
    }

    /// Runs `wait` without the interpreter's lock. What a signal handler raises meanwhile takes the place of its result.
    #[inline]
    pub fn wait<T: Send>(&self, py: Python<'_>, wait: impl FnOnce() -> allhands::Result<T> + Send) -> PyResult<T> {
        let outcome = py.detach(|| {
            let outcome = wait();
            closing::stop_daemon_thread_at_exit();
            outcome
        });
        signals::take_raised()?;
        outcome.map_err(|error| self.raise(py, error.into()))
    }

    #[cold]
    pub fn raise(&self, py: Python<'_>, failure: Failure) -> PyErr {
        let (text, kind, ranks) = match failure {
            Failure::Library(error) => (error.to_string(), error.kind(), error.ranks().to_vec()),
            Failure::Refusal(text) => (text, ErrorKind::InvalidArgument, Vec::new()),
            Failure::Python(error) => return error,
        };
        self.0.bind(py).call1((text, snake_case(kind), ranks)).map_or_else(|error| error, PyErr::from_value)
    }
}

impl From<allhands::Error> for Failure {
    fn from(error: allhands::Error) -> Self {
        Self::Library(error)
    }
}

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        Self::Refusal(text.into())
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Refusal(text)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

fn snake_case(kind: ErrorKind) -> String {
    let mut name = String::new();
    for letter in format!("{kind:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}
