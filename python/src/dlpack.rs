//! Reads DLPack capsules, versioned or not. See <https://dmlc.github.io/dlpack/latest/python_spec.html>.

use std::ffi::c_void;
use std::slice;

use allhands::Place;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::element::{Element, Family};
use crate::errors::Failure;
use crate::export::Export;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
/// DLPack's number for CUDA's default stream.
const DEFAULT_STREAM: usize = 1;
/// The flags of memory that is read-only, and of a copy, writes to which nobody would see.
const UNWRITABLE: u64 = 0b11;

/// The memory of `object`. The capsule is kept rather than consumed, so its own destructor releases the memory.
pub fn export(object: &Bound<'_, PyAny>) -> Result<Export, Failure> {
    let (device_type, device): (i32, usize) = object.call_method0("__dlpack_device__")?.extract()?;
    let arguments = PyDict::new(object.py());
    let place = match device_type {
        CPU | PINNED => Place::Host,
        CUDA => {
            arguments.set_item("stream", DEFAULT_STREAM)?;
            Place::cuda(device, 0)
        }
        _ => return Err(format!("the array is on DLPack's device type {device_type}, not the CPU or CUDA").into()),
    };
    let versioned = arguments.copy()?;
    versioned.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&versioned)) {
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method("__dlpack__", (), Some(&arguments))
        }
        capsule => capsule,
    };
    let capsule = capsule?.cast_into::<PyCapsule>().map_err(PyErr::from)?;

    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: every version of the structure starts with its major version.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(format!("the array uses version {major} of DLPack, not version 1").into());
        }
        // SAFETY: that name and version promise this structure, for as long as the capsule lives.
        let managed = unsafe { managed.cast::<Versioned>().as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        // SAFETY: that name promises a structure that starts with a tensor, for as long as the capsule lives.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    };

    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(format!("the array's elements have {bits} bits, which is no whole number of bytes").into());
    }
    let (shape, strides) = (tensor.axes(tensor.shape), tensor.axes(tensor.strides));
    let count = shape.iter().fold(1usize, |count, &length| count.saturating_mul(length as usize));
    let mut step = 1i64;
    let is_row_major = shape.iter().zip(strides).rev().all(|(&length, &stride)| {
        let fits = length == 1 || stride == step;
        step = step.saturating_mul(length);
        fits
    });
    Ok(Export {
        address: tensor.data as usize + tensor.byte_offset as usize,
        count,
        element: Element::new(tensor.family(), bits / 8),
        place,
        is_contiguous: is_row_major || count == 0,
        is_writable: flags & UNWRITABLE == 0,
        owner: capsule.clone().into_any().unbind(),
    })
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

impl Tensor {
    /// The shape or the strides.
    fn axes(&self, numbers: *const i64) -> &[i64] {
        match usize::try_from(self.dimensions) {
            // SAFETY: both point to a number for each dimension, and live as long as the tensor.
            Ok(dimensions) if !numbers.is_null() => unsafe { slice::from_raw_parts(numbers, dimensions) },
            _ => &[],
        }
    }

    fn family(&self) -> Family {
        match (self.code, self.lanes) {
            (0, 1) => Family::Signed,
            (1, 1) => Family::Unsigned,
            (2, 1) => Family::Float,
            (4, 1) => Family::BrainFloat,
            (5, 1) => Family::Complex,
            (6, 1) => Family::Bool,
            _ => Family::Opaque,
        }
    }
}
