//! Memory that the other ranks of a host can read, for arrays and tensors to be made of.

use std::ffi::c_int;

use allhands_transport::Allocation;
use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;

/// Zeroed, writable bytes with the buffer protocol.
#[pyclass(frozen, module = "allhands._native")]
pub struct SharedBytes {
    allocation: Allocation,
    len: isize,
}

#[pymethods]
impl SharedBytes {
    #[new]
    fn new(bytes: usize) -> PyResult<Self> {
        let len = bytes.try_into()?;
        let refusal = |error| PyMemoryError::new_err(format!("cannot allocate {bytes} bytes: {error}"));
        Ok(Self { allocation: Allocation::new(bytes).map_err(refusal)?, len })
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { allocation, len } = this.get();
        // SAFETY: Python passes a view to fill. That takes a reference to this object, which keeps the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), allocation.data().cast(), *len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
