//! Marks the threads that are running a **callback**: a user's custom reduction, waker or interrupt hook.
//!
//! A callback may run while its thread holds the locks of the group that called it, so it must not wait for that group.
//! Marking the callbacks, which are rare, spares every lock the cost of recording who holds it.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use allhands_transport::Membership;
use smallvec::SmallVec;

thread_local! {
    /// The groups whose callbacks this thread is in, innermost last. It has no destructor, because `exit` runs a
    /// thread's destructors before the exit handler, which must still know that it was called from a callback.
    static SOURCES: ManuallyDrop<RefCell<SmallVec<[Source; 4]>>> = ManuallyDrop::default();
}

/// The group that a callback comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Source(usize);

/// Marks this thread as in a callback, until it is dropped.
pub(crate) struct Callback(PhantomData<*const ()>);

impl Source {
    #[inline]
    pub fn of(group: &Membership) -> Self {
        Self(std::ptr::from_ref(group).addr())
    }

    #[cold]
    pub fn enter(self) -> Callback {
        SOURCES.with(|sources| sources.borrow_mut().push(self));
        Callback(PhantomData)
    }

    /// Whether this thread is in one of the group's callbacks.
    pub fn is_entered(self) -> bool {
        SOURCES.with(|sources| sources.borrow().contains(&self))
    }
}

impl Drop for Callback {
    #[cold]
    fn drop(&mut self) {
        SOURCES.with(|sources| sources.borrow_mut().pop());
    }
}

/// Whether this thread is in a callback of any group.
pub(crate) fn is_running() -> bool {
    SOURCES.with(|sources| !sources.borrow().is_empty())
}
