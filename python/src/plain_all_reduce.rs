//! The commonest call from torch, with no Python between torch's and the library's.
//!
//! A small blocking allreduce would otherwise spend most of its time in the backend's general steps.

use std::str::FromStr;

use allhands::{Op, Place};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::calls::Calls;
use crate::element::Element;
use crate::memory::Operand;
use crate::signals;

type Object<'py> = Bound<'py, PyAny>;

/// Recognises and runs a blocking allreduce of one dense tensor on the host. It holds what this needs of torch.
#[pyclass(frozen, module = "allhands._native")]
#[derive(FromPyObject)]
pub struct PlainAllReduce {
    tensor_type: Py<PyAny>,
    options_type: Py<PyAny>,
    strided: Py<PyAny>,
    /// Each of torch's ops with the library's. They are tried in order, so the sum is first.
    ops: Vec<(Py<PyAny>, NamedOp)>,
    /// The timeout of options that have none of their own.
    unset_timeout: Py<PyAny>,
    is_profiling: Py<PyAny>,
    /// The [`Element`] of each of torch's types.
    elements: Py<PyDict>,
}

/// An op, given by its name.
#[derive(FromPyObject)]
struct NamedOp(#[pyo3(from_py_with = parse_op)] Op);

fn parse_op(name: &Object<'_>) -> PyResult<Op> {
    Op::from_str(name.extract()?).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pymethods]
impl PlainAllReduce {
    /// Takes each field from the attribute of that name.
    #[new]
    fn new(fields: Self) -> Self {
        fields
    }

    /// Makes the call, if `arguments` to a backend's `allreduce` ask for such a one, and says whether they did.
    fn run(&self, calls: &Calls, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let Ok((tensors, options)) = arguments.extract::<(Bound<'_, PyList>, Object<'_>)>() else { return Ok(false) };
        if tensors.len() != 1 || !self.is_plain(&options)? {
            return Ok(false);
        }
        let Some(op) = self.op(&options)? else { return Ok(false) };
        let Some(Operand { mut buffer, .. }) = self.operand(&tensors.get_item(0)?)? else { return Ok(false) };
        calls.handle.errors.wait(arguments.py(), || calls.handle.group.all_reduce(&mut buffer, op))?;
        signals::note_call();
        Ok(true)
    }
}

impl PlainAllReduce {
    fn is_plain(&self, options: &Object<'_>) -> PyResult<bool> {
        let py = options.py();
        Ok(options.get_type().is(&self.options_type)
            && !options.getattr(intern!(py, "asyncOp"))?.is_truthy()?
            && options.getattr(intern!(py, "timeout"))?.eq(&self.unset_timeout)?
            && !self.is_profiling.bind(py).call0()?.is_truthy()?)
    }

    /// The op that `options` ask for, unless it is one that the library lacks.
    fn op(&self, options: &Object<'_>) -> PyResult<Option<Op>> {
        let asked = options.getattr(intern!(options.py(), "reduceOp"))?;
        for (theirs, NamedOp(ours)) in &self.ops {
            if asked.eq(theirs)? {
                return Ok(Some(*ours));
            }
        }
        Ok(None)
    }

    /// The tensor's memory, if its values are numbers that lie in order at its address on the host.
    fn operand(&self, tensor: &Object<'_>) -> PyResult<Option<Operand>> {
        let py = tensor.py();
        let is_dense = tensor.get_type().is(&self.tensor_type)
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        if !is_dense {
            return Ok(None);
        }
        let element = self.elements.bind(py).get_item(tensor.getattr(intern!(py, "dtype"))?)?;
        // That leaves out complex numbers, which may be lazily conjugated.
        let Some(element) = element.and_then(|found| found.extract::<Element>().ok()).filter(|found| found.is_real())
        else {
            return Ok(None);
        };
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let count = tensor.call_method0(intern!(py, "numel"))?.extract()?;
        // Another thread may part the tensor from its storage meanwhile.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?.unbind();
        Ok(Operand::at(&[(address, count)], element, Place::Host, storage).ok())
    }
}
