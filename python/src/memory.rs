//! Turns Python objects into the library's buffers, without copying.

use std::any::Any;
use std::ffi::CString;

use allhands::{Place, RawBuffer};
use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::dlpack;
use crate::element::{Element, Family};
use crate::errors::Failure;
use crate::export::Export;

/// Memory by address, which is how the torch backend passes tensors. Whoever makes one vouches for it, as with
/// `RawBuffer::new`, so it is no part of the public API.
#[pyclass(frozen, module = "allhands._native")]
pub struct Memory {
    regions: Vec<(usize, usize)>,
    element: Element,
    place: Place,
    owner: Py<PyAny>,
}

#[pymethods]
impl Memory {
    /// `regions` are addresses with counts of elements, and `cuda` is a device with a stream.
    #[new]
    fn new(regions: Vec<(usize, usize)>, element: Element, cuda: Option<(usize, usize)>, owner: Py<PyAny>) -> Self {
        let place = cuda.map_or(Place::Host, |(device, stream)| Place::cuda(device, stream));
        Self { regions, element, place, owner }
    }
}

/// An argument of a call.
pub struct Operand {
    pub buffer: RawBuffer,
    pub element: Element,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

impl Operand {
    /// Borrows a `Memory`, or an object with the buffer protocol or DLPack.
    #[inline]
    pub fn new(object: &Bound<'_, PyAny>, access: Access) -> Result<Self, Failure> {
        if let Ok(memory) = object.cast_exact::<Memory>() {
            let Memory { regions, element, place, owner } = memory.get();
            return Self::at(regions, *element, *place, owner.clone_ref(object.py()));
        }
        let export = export(object)?;
        if !export.is_contiguous {
            return Err("the array is not contiguous in row-major order; pass a contiguous copy".into());
        }
        if access == Access::Write && !export.is_writable {
            return Err("the array is read-only, and this call writes it".into());
        }
        Self::at(&[(export.address, export.count)], export.element, export.place, export.owner)
    }

    /// As [`new`](Self::new), for an argument that only the root has.
    pub fn or_absent(object: Option<&Bound<'_, PyAny>>, access: Access, element: Element) -> Result<Self, Failure> {
        object.map_or_else(|| Self::at(&[], element, Place::Host, ()), |object| Self::new(object, access))
    }

    /// Memory by address, for which the caller vouches as it would for a [`Memory`].
    #[inline]
    pub fn at(
        regions: &[(usize, usize)],
        element: Element,
        place: Place,
        owner: impl Any + Send + Sync,
    ) -> Result<Self, Failure> {
        let region = |&(address, count): &(usize, usize)| (address as *mut u8, count.saturating_mul(element.scalars));
        let regions: Vec<_> = regions.iter().map(region).collect();
        // SAFETY: the exporter keeps the memory valid while `owner` lives, and it is writable if the call writes it. As
        // with any native code that releases the interpreter's lock, the program must leave it alone during the call.
        Ok(Self { buffer: unsafe { RawBuffer::new(&regions, element.dtype, place, owner) }?, element })
    }
}

fn export(object: &Bound<'_, PyAny>) -> Result<Export, Failure> {
    match PyMemoryView::from(object) {
        Ok(view) => from_view(&view),
        Err(_) if object.hasattr(intern!(object.py(), "__dlpack__"))? => dlpack::export(object),
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            let name = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("expected an array with the buffer protocol or DLPack, not {name}"))
                .into())
        }
        Err(error) => Err(error.into()),
    }
}

fn from_view(view: &Bound<'_, PyMemoryView>) -> Result<Export, Failure> {
    let py = view.py();
    let format: CString = view.getattr(intern!(py, "format"))?.extract()?;
    let (number, format) = (ElementType::from_format(&format), format.to_bytes());
    // Field names stand between colons.
    if format.split(|&letter| letter == b':').step_by(2).any(|codes| codes.contains(&b'O')) {
        return Err("an array of Python objects holds addresses, which mean nothing to another rank".into());
    }
    if let [b'>' | b'!', ..] = format {
        return Err("the array is big-endian; convert it to the native byte order".into());
    }
    let family = match (format, number) {
        ([b'Z', _] | [b'@' | b'=' | b'<', b'Z', _], _) => Family::Complex,
        (_, ElementType::SignedInteger { .. }) => Family::Signed,
        (_, ElementType::UnsignedInteger { .. }) => Family::Unsigned,
        (_, ElementType::Float { .. }) => Family::Float,
        (_, ElementType::Bool) => Family::Bool,
        _ => Family::Opaque,
    };
    let element_bytes: usize = view.getattr(intern!(py, "itemsize"))?.extract()?;
    // PyO3 wants a shape and strides. A memoryview always has them, unless it has no dimensions.
    let buffer = PyUntypedBuffer::get(view).or_else(|_| PyUntypedBuffer::get(&view.call_method1("cast", ("B",))?))?;
    Ok(Export {
        address: buffer.buf_ptr() as usize,
        count: buffer.len_bytes() / element_bytes.max(1),
        element: Element::new(family, element_bytes),
        place: Place::Host,
        is_contiguous: buffer.is_c_contiguous(),
        is_writable: !buffer.readonly(),
        owner: view.clone().into_any().unbind(),
    })
}
