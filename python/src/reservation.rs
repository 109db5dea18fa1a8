//! The address at which the ranks of torch's `reconfigure` meet.

use std::io;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::Errors;
use crate::settings::configure;

/// A port that this process keeps, so that it can serve a meeting there whenever it becomes rank 0.
#[pyclass(frozen, module = "allhands._native")]
pub struct Reservation(allhands_transport::net::Reservation);

#[pymethods]
impl Reservation {
    /// `route` is this host's address on the way to torch's store.
    #[new]
    fn new(route: Option<&str>, settings: &Bound<'_, PyDict>, errors: Py<PyAny>) -> PyResult<Self> {
        let builder = configure(allhands::Group::builder(0, 1), settings)?;
        let reserve = || builder.reserve_address(route.and_then(|route| route.parse().ok()));
        Errors::new(errors).wait(settings.py(), reserve).map(Self)
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// Lets a server take the port, or stops letting one.
    fn lend(&self, is_lent: bool) -> io::Result<()> {
        self.0.lend(is_lent)
    }
}
