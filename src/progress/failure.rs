//! The first error that a group's calls have met, for its flight record.

use parking_lot::Mutex;

use crate::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct FirstError(Mutex<State>);

#[derive(Default)]
struct State {
    error: Option<Error>,
    is_unwritten: bool,
}

impl FirstError {
    /// Keeps `error` if it is the first, and says whether it was. A rank that has left does not end the group, so a
    /// worse error replaces that one.
    pub fn offer(&self, error: &Error) -> bool {
        let mut state = self.0.lock();
        let is_worse = |known: &Error| known.kind() == ErrorKind::Left && error.kind() != ErrorKind::Left;
        let is_first = error.kind() != ErrorKind::Closed && state.error.as_ref().is_none_or(is_worse);
        if is_first {
            *state = State { error: Some(error.clone()), is_unwritten: true };
        }
        is_first
    }

    pub fn get(&self) -> Option<Error> {
        self.0.lock().error.clone()
    }

    /// Passes the error to `write`, unless that has been done. Other threads wait here meanwhile, so none of them can
    /// return the error to a user, who may exit at once, before it is written.
    pub fn write_once(&self, write: impl FnOnce(&Error)) {
        let state = &mut *self.0.lock();
        if let (true, Some(error)) = (std::mem::take(&mut state.is_unwritten), &state.error) {
            write(error);
        }
    }
}
