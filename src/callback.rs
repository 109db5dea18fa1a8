//! Marks the threads that are running a user's code on behalf of a group.

use std::cell::RefCell;
use std::marker::PhantomData;

thread_local! {
    /// The groups whose callbacks this thread is in, innermost last.
    pub static CALLING_BACK: RefCell<Vec<Source>> = const { RefCell::new(Vec::new()) };
}

/// The group that a callback comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Source(pub usize);

/// Marks this thread as in a callback, until it is dropped.
pub(crate) struct Callback(PhantomData<*const ()>);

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
