//! Errors, and the guard that keeps panics from crossing into C.

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use allhands::{ErrorKind, Failed};

/// Why a call failed. The manual's page on errors has each kind's ranks and remedy. Later versions may add kinds.
pub type allhands_error_kind = c_int;

/// A kind that has no number of its own.
pub const ALLHANDS_OTHER: allhands_error_kind = 0;
/// The call was refused before it began.
pub const ALLHANDS_INVALID_ARGUMENT: allhands_error_kind = 1;
/// A setting is wrong, or differs between ranks.
pub const ALLHANDS_SETTINGS: allhands_error_kind = 2;
/// The group could not form.
pub const ALLHANDS_CONNECT: allhands_error_kind = 3;
/// A rank's process ended without closing the group, or its host went silent.
pub const ALLHANDS_DIED: allhands_error_kind = 4;
/// Two live ranks cannot reach each other.
pub const ALLHANDS_UNREACHABLE: allhands_error_kind = 5;
/// A rank closed the group without making this call.
pub const ALLHANDS_LEFT: allhands_error_kind = 6;
/// Ranks made different calls.
pub const ALLHANDS_MISMATCH: allhands_error_kind = 7;
/// Nothing happened for too long.
pub const ALLHANDS_TIMEOUT: allhands_error_kind = 8;
/// A rank aborted the group.
pub const ALLHANDS_ABORTED: allhands_error_kind = 9;
/// A rank met a bug in Rust code.
pub const ALLHANDS_PANICKED: allhands_error_kind = 10;
/// CUDA is missing or failed.
pub const ALLHANDS_DEVICE: allhands_error_kind = 11;
/// The system refused a resource, such as a descriptor or a thread.
pub const ALLHANDS_SYSTEM: allhands_error_kind = 12;
/// This rank has closed the group.
pub const ALLHANDS_CLOSED: allhands_error_kind = 13;
/// The group belongs to the process from which this one was forked.
pub const ALLHANDS_FORKED: allhands_error_kind = 14;

/// An error. Only the library makes one, and later versions may add fields at its end.
#[repr(C)]
pub struct allhands_error {
    /// What kind of thing went wrong.
    pub kind: allhands_error_kind,
    /// Who, what and what to do, in UTF-8.
    pub message: *const c_char,
    /// The ranks at fault, in rising order.
    pub ranks: *const c_int,
    /// How many there are.
    pub rank_count: usize,
}

/// Frees an error with its message and ranks. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_error_free(error: *mut allhands_error) {
    if !error.is_null() {
        // SAFETY: `guard` made it from a box, and the caller frees it once.
        drop(unsafe { Box::from_raw(error.cast::<Owned>()) });
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the library's, or one that this crate has found.
pub(crate) struct Error {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

/// What C sees, followed by the memory that it points to.
#[repr(C)]
struct Owned {
    view: allhands_error,
    message: CString,
    ranks: Vec<c_int>,
}

/// Runs the body of a function, and returns what C expects.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> *mut allhands_error {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ptr::null_mut(),
        Ok(Err(error)) => error.into_raw(),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Error::new(ErrorKind::Panicked, format!("allhands panicked: {text}")).into_raw()
        }
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, ranks: Vec::new(), message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    fn into_raw(self) -> *mut allhands_error {
        let message = CString::new(self.message.replace('\0', "\\0")).unwrap_or_default();
        let ranks: Vec<_> = self.ranks.iter().map(|&rank| rank as c_int).collect();
        let view = allhands_error { kind: code(self.kind), message: ptr::null(), ranks: ptr::null(), rank_count: 0 };
        let owned = Box::leak(Box::new(Owned { view, message, ranks }));
        owned.view.message = owned.message.as_ptr();
        (owned.view.ranks, owned.view.rank_count) = (owned.ranks.as_ptr(), owned.ranks.len());
        ptr::from_mut(owned).cast()
    }
}

fn code(kind: ErrorKind) -> allhands_error_kind {
    match kind {
        ErrorKind::InvalidArgument => ALLHANDS_INVALID_ARGUMENT,
        ErrorKind::Settings => ALLHANDS_SETTINGS,
        ErrorKind::Connect => ALLHANDS_CONNECT,
        ErrorKind::Died => ALLHANDS_DIED,
        ErrorKind::Unreachable => ALLHANDS_UNREACHABLE,
        ErrorKind::Left => ALLHANDS_LEFT,
        ErrorKind::Mismatch => ALLHANDS_MISMATCH,
        ErrorKind::Timeout => ALLHANDS_TIMEOUT,
        ErrorKind::Aborted => ALLHANDS_ABORTED,
        ErrorKind::Panicked => ALLHANDS_PANICKED,
        ErrorKind::Device => ALLHANDS_DEVICE,
        ErrorKind::System => ALLHANDS_SYSTEM,
        ErrorKind::Closed => ALLHANDS_CLOSED,
        ErrorKind::Forked => ALLHANDS_FORKED,
        _ => ALLHANDS_OTHER,
    }
}

impl From<allhands::Error> for Error {
    fn from(error: allhands::Error) -> Self {
        Self { kind: error.kind(), ranks: error.ranks().into(), message: error.to_string() }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_error_whose_text_is_whole() {
        let error = guard(|| panic!("a\0b {}", std::hint::black_box(1)));
        // SAFETY: the error is live until it is freed.
        unsafe {
            let found = ((*error).kind, CStr::from_ptr((*error).message));
            assert_eq!(found, (ALLHANDS_PANICKED, c"allhands panicked: a\\0b 1"));
            allhands_error_free(error);
        }
    }
}
