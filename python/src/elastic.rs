//! Jobs whose ranks come and go.

use allhands::{Builder, Elastic};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::Errors;
use crate::group::Group;
use crate::joining::{Rendezvous, builder_at};
use crate::settings::configure;

/// A group, its epoch and its newcomers.
type State = (Py<Group>, u64, Vec<usize>);

/// What `allhands.Elastic` wraps.
#[pyclass(frozen, module = "allhands._native")]
pub struct Job {
    /// `None` once this rank has left.
    elastic: Mutex<Option<Elastic>>,
    errors: Errors,
}

#[pymethods]
impl Job {
    /// As `connect`. With `newcomer_at` it joins the running job at that address instead.
    #[new]
    fn new(
        rendezvous: Option<Rendezvous<'_>>,
        newcomer_at: Option<&str>,
        settings: &Bound<'_, PyDict>,
        errors: Py<PyAny>,
    ) -> PyResult<Self> {
        let (py, errors) = (settings.py(), Errors::new(errors));
        let builder = match newcomer_at {
            Some(address) => Builder::newcomer().address(address),
            None => builder_at(py, rendezvous, &errors)?,
        };
        let builder = configure(builder, settings)?;
        let elastic = errors.wait(py, || builder.connect_elastic())?;
        Ok(Self { elastic: Mutex::new(Some(elastic)), errors })
    }

    /// The present state, unless it is that of `known_epoch`. Every answer owns the group and closes it when it is
    /// dropped, so there must be only one for each epoch.
    fn state(&self, py: Python<'_>, known_epoch: Option<u64>) -> PyResult<Option<State>> {
        let is_new = |job: &Elastic| Some(job.epoch()) != known_epoch;
        let state = |job: &Elastic| (job.group().clone(), job.epoch(), job.newcomers().into());
        let Some((group, epoch, newcomers)) = self.call(py, |job| Ok(is_new(job).then(|| state(job))))? else {
            return Ok(None);
        };
        Ok(Some((Group::open(py, group, self.errors.clone())?, epoch, newcomers)))
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, Elastic::waiting)
    }

    fn admit(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, Elastic::admit)
    }

    fn has_failed(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |elastic| Ok(elastic.has_failed()))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, Elastic::recover)
    }

    fn rejoin(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, Elastic::rejoin)
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        let elastic = self.elastic.try_lock().and_then(|mut elastic| elastic.take()).ok_or_else(|| self.refusal(py))?;
        self.errors.wait(py, || elastic.leave())
    }
}

impl Job {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Elastic) -> allhands::Result<T> + Send,
    ) -> PyResult<T> {
        // Waiting for the lock would hang a signal handler that has interrupted its holder.
        let mut elastic = self.elastic.try_lock();
        let elastic = elastic.as_mut().and_then(|elastic| elastic.as_mut()).ok_or_else(|| self.refusal(py))?;
        self.errors.wait(py, || call(elastic))
    }

    fn refusal(&self, py: Python<'_>) -> PyErr {
        self.errors.raise(py, "this rank has left the job, or is in the middle of another call on it".into())
    }
}
