//! What a user has let go of while a call still uses it.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::completion::Completion;
use crate::device;

/// The buffers of calls whose `Work` was dropped, and the functions of custom reductions. Their `Drop` is a user's
/// code, which may block or need an interpreter's lock, so they are kept for a user's thread to drop.
#[derive(Default)]
pub(super) struct Detached(Mutex<Vec<Kept>>);

struct Kept {
    until: Arc<Completion>,
    _value: Box<dyn Any + Send>,
}

impl Detached {
    /// Keeps `value` at least `until` its call has ended.
    pub fn keep(&self, until: Arc<Completion>, value: Box<dyn Any + Send>) {
        self.0.lock().push(Kept { until, _value: value });
    }

    /// Drops what belongs to calls that have ended. Only a user's thread may call this.
    pub fn drop_ended(&self) {
        // They are dropped after the lock is released, since a buffer may own another `Work`.
        let ended: Vec<_> = self.0.lock().extract_if(.., |kept| kept.until.is_done()).collect();
        if !ended.is_empty() {
            device::drop_keeping_context(ended);
        }
    }
}

/// A queued call that has failed may outlast its group, and its stream still writes its buffers.
impl Drop for Detached {
    fn drop(&mut self) {
        self.0.get_mut().extract_if(.., |kept| !kept.until.is_done()).for_each(std::mem::forget);
    }
}
