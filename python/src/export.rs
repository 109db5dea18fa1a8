//! What the buffer protocol and DLPack both say of an array.

use allhands::Place;
use pyo3::prelude::*;

use crate::element::Element;

/// One array's memory, as its exporter describes it.
pub struct Export {
    pub address: usize,
    pub count: usize,
    pub element: Element,
    pub place: Place,
    pub is_contiguous: bool,
    pub is_writable: bool,
    /// It keeps the memory valid. Any thread can drop it without waiting for the interpreter's lock.
    pub owner: Py<PyAny>,
}
