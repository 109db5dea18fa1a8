//! Forms a group, whose ranks meet at an address or in a store.

use std::sync::Arc;

use allhands::Builder;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::errors::Errors;
use crate::group::Group;
use crate::openmp;
use crate::settings::configure;
use crate::store::PythonStore;

/// A rank, the size of its group, and the address or the store where they meet.
pub type Rendezvous<'py> = (usize, usize, Bound<'py, PyAny>);

/// Joins a group at `rendezvous`; without it, the launcher's variables say where. `settings` are the fields of
/// `allhands.Options` that are set, and `errors` makes the group's exceptions.
///
/// With `uses_openmp`, large calls borrow torch's OpenMP threads. Only torch's backend asks for that. Other programs
/// may not have started those threads, and once they exist, a child of `fork` hangs in its first parallel operator.
#[pyfunction]
pub fn connect(
    rendezvous: Option<Rendezvous<'_>>,
    settings: &Bound<'_, PyDict>,
    errors: Py<PyAny>,
    uses_openmp: bool,
) -> PyResult<Py<Group>> {
    let (py, errors) = (settings.py(), Errors::new(errors));
    let mut builder = configure(builder_at(py, rendezvous, &errors)?, settings)?;
    if uses_openmp {
        builder = builder.foreign_pool(openmp::of_torch());
    }
    let group = errors.wait(py, || builder.connect())?;
    Group::open(py, group, errors)
}

pub fn builder_at(py: Python<'_>, rendezvous: Option<Rendezvous<'_>>, errors: &Errors) -> PyResult<Builder> {
    let Some((rank, size, address_or_store)) = rendezvous else {
        return Builder::from_env().map_err(|error| errors.raise(py, error.into()));
    };
    let builder = allhands::Group::builder(rank, size);
    Ok(match address_or_store.cast::<PyString>() {
        Ok(address) => builder.address(address.to_str()?),
        Err(_) => builder.store(Arc::new(PythonStore::new(&address_or_store)?)),
    })
}
