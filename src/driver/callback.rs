//! Keeps a user's code that a group runs from waiting for that group.
//!
//! A custom reduction, a waker and the interrupt hook may each run while their thread holds the group's locks. They are
//! marked here, so that taking a lock need not record who has it.

use std::cell::RefCell;
use std::marker::PhantomData;

use super::Driver;
use crate::{Error, Result};

thread_local! {
    /// The groups whose callbacks this thread is in, innermost last.
    static CALLING_BACK: RefCell<Vec<Source>> = const { RefCell::new(Vec::new()) };
}

/// The group that a callback comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Source(usize);

/// Marks this thread as in a callback, until it is dropped.
pub(crate) struct Callback(PhantomData<*const ()>);

impl Driver {
    pub fn source(&self) -> Source {
        Source(std::ptr::from_ref(self).addr())
    }

    /// Refuses `what`, such as "close", if this thread is in one of the group's callbacks.
    pub(super) fn check_not_calling_back(&self, what: &str) -> Result<()> {
        // A thread that is ending has lost its list, and is in no callback.
        if CALLING_BACK.try_with(|sources| sources.borrow().contains(&self.source())) != Ok(true) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a group's own custom reduction, waker or interrupt hook cannot {what}: the group is waiting for it to return"
        )))
    }
}

impl Source {
    #[cold]
    pub fn enter(self) -> Callback {
        let _ = CALLING_BACK.try_with(|sources| sources.borrow_mut().push(self));
        Callback(PhantomData)
    }
}

impl Drop for Callback {
    #[cold]
    fn drop(&mut self) {
        let _ = CALLING_BACK.try_with(|sources| sources.borrow_mut().pop());
    }
}
