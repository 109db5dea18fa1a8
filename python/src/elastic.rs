//! Jobs whose ranks come and go.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
    /// Whether there is a state for [`take_state`](Self::take_state). It is only used under the lock.
    has_changed: AtomicBool,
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
        Ok(Self { elastic: Mutex::new(Some(elastic)), has_changed: true.into(), errors })
    }

    /// The present state, if that has changed since it was last taken. Whoever takes it owns the group, which is closed
    /// when that is dropped.
    fn take_state(&self, py: Python<'_>) -> PyResult<Option<State>> {
        let state = |job: &Elastic| (job.group().clone(), job.epoch(), job.newcomers().into());
        let changed = self.call(py, |job| Ok(self.has_changed.swap(false, Relaxed).then(|| state(job))))?;
        let Some((group, epoch, newcomers)) = changed else { return Ok(None) };
        Ok(Some((Group::open(py, group, self.errors.clone())?, epoch, newcomers)))
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, Elastic::waiting)
    }

    fn admit(&self, py: Python<'_>) -> PyResult<bool> {
        self.change(py, Elastic::admit)
    }

    fn has_failed(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |elastic| Ok(elastic.has_failed()))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<()> {
        self.change(py, |job| job.recover().map(|()| true)).map(drop)
    }

    fn rejoin(&self, py: Python<'_>) -> PyResult<()> {
        self.change(py, |job| job.rejoin().map(|()| true)).map(drop)
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        let elastic = self.elastic.try_lock().and_then(|mut elastic| elastic.take()).ok_or_else(|| self.refusal(py))?;
        self.errors.wait(py, || elastic.leave())
    }
}

impl Job {
    /// Makes a call that says whether it has changed the group.
    fn change(&self, py: Python<'_>, change: fn(&mut Elastic) -> allhands::Result<bool>) -> PyResult<bool> {
        self.call(py, |job| change(job).inspect(|&has_changed| _ = self.has_changed.fetch_or(has_changed, Relaxed)))
    }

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
