//! Collectives among the CUDA devices of one process, for `allhands.cuda`.

use allhands::{Op, RawBuffer, cuda};
use pyo3::prelude::*;

use crate::errors::{Errors, Failure};
use crate::memory::Access::{self, Read, Write};
use crate::memory::Operand;

type Arrays<'py> = Vec<Bound<'py, PyAny>>;

/// The calls on lists with one array for each device. They raise what `errors` makes.
#[pyclass(frozen, module = "allhands._native")]
pub struct Devices {
    errors: Errors,
}

#[pymethods]
impl Devices {
    #[new]
    fn new(errors: Py<PyAny>) -> Self {
        Self { errors: Errors::new(errors) }
    }

    fn is_available(&self, py: Python<'_>, arrays: Arrays<'_>) -> bool {
        self.list(py, &arrays, Read, None).is_ok_and(|(buffers, _)| cuda::is_available(&buffers))
    }

    fn broadcast(&self, py: Python<'_>, arrays: Arrays<'_>, root: usize) -> PyResult<()> {
        let (mut buffers, _) = self.list(py, &arrays, Write, None)?;
        self.errors.wait(py, || cuda::broadcast(&mut buffers, root))
    }

    fn reduce(&self, py: Python<'_>, arrays: Arrays<'_>, op: &str, root: usize) -> PyResult<()> {
        let (mut buffers, op) = self.list(py, &arrays, Write, Some(op))?;
        self.errors.wait(py, || cuda::reduce(&mut buffers, op, root))
    }

    fn all_reduce(&self, py: Python<'_>, arrays: Arrays<'_>, op: &str) -> PyResult<()> {
        let (mut buffers, op) = self.list(py, &arrays, Write, Some(op))?;
        self.errors.wait(py, || cuda::all_reduce(&mut buffers, op))
    }

    fn all_gather(&self, py: Python<'_>, inputs: Arrays<'_>, outputs: Arrays<'_>) -> PyResult<()> {
        let ((inputs, _), (mut outputs, _)) =
            (self.list(py, &inputs, Read, None)?, self.list(py, &outputs, Write, None)?);
        self.errors.wait(py, || cuda::all_gather(&inputs, &mut outputs))
    }

    fn reduce_scatter(&self, py: Python<'_>, inputs: Arrays<'_>, outputs: Arrays<'_>, op: &str) -> PyResult<()> {
        let (inputs, op) = self.list(py, &inputs, Read, Some(op))?;
        let (mut outputs, _) = self.list(py, &outputs, Write, None)?;
        self.errors.wait(py, || cuda::reduce_scatter(&inputs, &mut outputs, op))
    }
}

impl Devices {
    /// The buffers of `arrays`, and what the op called `name` is for their type. Where there is no name or no array, the
    /// op goes unused.
    fn list(
        &self,
        py: Python<'_>,
        arrays: &Arrays<'_>,
        access: Access,
        name: Option<&str>,
    ) -> PyResult<(Vec<RawBuffer>, Op)> {
        let borrow = || -> Result<_, Failure> {
            let operands = arrays.iter().map(|array| Operand::new(array, access)).collect::<Result<Vec<_>, _>>()?;
            let op = operands.first().zip(name).map_or(Ok(Op::Sum), |(first, name)| first.element.op(name))?;
            Ok((operands.into_iter().map(|operand| operand.buffer).collect(), op))
        };
        borrow().map_err(|failure| self.errors.raise(py, failure))
    }
}
