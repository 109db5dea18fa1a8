//! Checks plain arguments. Each function takes the argument's name in the header, for its error.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::error::{Error, Result};

pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("`{name}` is NULL")))
}

/// A rank or a size.
pub(crate) fn natural(name: &str, number: c_int) -> Result<usize> {
    number.try_into().map_err(|_| Error::invalid(format!("`{name}` is {number}, and cannot be negative")))
}

/// `first` must be null, or point to `count` items that stay as they are for `'a`.
pub(crate) unsafe fn list<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    match count.checked_mul(size_of::<T>()).and_then(|bytes| isize::try_from(bytes).ok()) {
        None => Err(Error::invalid(format!("`{name}` cannot have {count} items"))),
        Some(0) => Ok(&[]),
        // SAFETY: the caller's promise.
        Some(_) => required(name, (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, count) })),
    }
}

/// `first` must be null, or point to a string that stays as it is for `'a`.
pub(crate) unsafe fn text<'a>(name: &str, first: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = required(name, (!first.is_null()).then(|| unsafe { CStr::from_ptr(first) }))?;
    text.to_str().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8")))
}

/// Takes the place where C wants a handle, and sets it to null, which is what it must hold after an error. `place`
/// must be null, or be writable and used by nothing else for `'a`.
pub(crate) unsafe fn cleared<'a, T>(place: *mut *mut T) -> Option<&'a mut *mut T> {
    // SAFETY: the caller's promise.
    unsafe { place.cast::<MaybeUninit<*mut T>>().as_mut() }.map(|place| place.write(ptr::null_mut()))
}
