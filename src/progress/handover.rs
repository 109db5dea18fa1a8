//! Passes a group's engine between its callers and the progress thread, so that a started call always has a thread.
//!
//! The progress thread never waits for the engine: if a caller has it or wants it, the progress thread goes to sleep.
//! So each caller, when it lets go of the engine or gives up on it, wakes that thread if any started call is left.
//! `tests/handover.rs` model-checks this file.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam::queue::SegQueue;

use super::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard};

/// An engine `E`, and the started calls `C` that wait for it.
pub struct Handover<E, C> {
    engine: Mutex<E>,
    queue: SegQueue<C>,
    /// The started calls that have not ended: those in the queue, and the one that is running.
    outstanding: AtomicUsize,
    /// The callers that want the engine. The progress thread leaves it to them.
    contenders: AtomicUsize,
    wakeup: Arc<Wakeup>,
}

/// A caller's hold on the engine, or its failed attempt to get one. Dropping it leaves the rest to the progress thread.
pub struct Turn<'a, E, C> {
    handover: &'a Handover<E, C>,
    guard: Option<MutexGuard<'a, E>>,
}

/// Wakes the progress thread, at the cost of a system call only if that thread may be asleep.
pub struct Wakeup {
    is_armed: AtomicBool,
    signal: Box<dyn Fn() + Send + Sync>,
}

impl<E, C> Handover<E, C> {
    pub fn new(engine: E, wakeup: Arc<Wakeup>) -> Self {
        let (outstanding, contenders) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { engine: Mutex::new(engine), queue: SegQueue::new(), outstanding, contenders, wakeup }
    }

    /// Queues a started call, unless `check_open` refuses it. The call is counted before the check, so that a close on
    /// another thread either is seen by the check or sees the call.
    pub fn submit<R>(&self, call: C, check_open: impl FnOnce() -> Result<(), R>) -> Result<(), R> {
        self.outstanding.fetch_add(1, SeqCst);
        check_open().inspect_err(|_| self.finish())?;
        self.queue.push(call);
        self.wakeup.wake();
        Ok(())
    }

    /// Counts as started a call that the thread that has the engine has begun, and will leave unfinished.
    pub fn count_as_started(&self) {
        self.outstanding.fetch_add(1, SeqCst);
    }

    /// The oldest started call that has not begun. Only the thread that has the engine may ask.
    pub fn next(&self) -> Option<C> {
        self.queue.pop()
    }

    /// A started call has ended.
    pub fn finish(&self) {
        self.outstanding.fetch_sub(1, SeqCst);
    }

    #[inline]
    pub fn outstanding(&self) -> usize {
        self.outstanding.load(SeqCst)
    }

    /// How many started calls have not begun.
    pub fn not_begun(&self) -> usize {
        self.queue.len()
    }

    /// Gives a caller the engine, if it is free.
    #[inline]
    pub fn try_turn(&self) -> Option<Turn<'_, E, C>> {
        self.engine.try_lock().map(|guard| Turn { handover: self, guard: Some(guard) })
    }

    /// Keeps the progress thread away from the engine while a caller tries to `acquire` it.
    #[cold]
    pub fn contend<'a>(&'a self, acquire: impl FnOnce(&'a Mutex<E>) -> Option<MutexGuard<'a, E>>) -> Turn<'a, E, C> {
        self.contenders.fetch_add(1, SeqCst);
        let guard = acquire(&self.engine);
        self.contenders.fetch_sub(1, SeqCst);
        Turn { handover: self, guard }
    }

    /// Gives the progress thread the engine, if there is a started call that no caller will see to.
    pub fn try_in_background(&self) -> Option<MutexGuard<'_, E>> {
        let is_needed = self.outstanding() > 0 && self.contenders.load(SeqCst) == 0;
        is_needed.then(|| self.engine.try_lock()).flatten()
    }
}

impl<E, C> Turn<'_, E, C> {
    /// The engine, if the caller got it.
    #[inline]
    pub fn engine(&mut self) -> Option<&mut E> {
        self.guard.as_deref_mut()
    }
}

impl<E, C> Drop for Turn<'_, E, C> {
    #[inline]
    fn drop(&mut self) {
        self.guard = None;
        if self.handover.outstanding() > 0 {
            self.handover.wakeup.wake();
        }
    }
}

impl Wakeup {
    /// `signal` must end the progress thread's current or next sleep.
    pub fn new(signal: impl Fn() + Send + Sync + 'static) -> Self {
        Self { is_armed: AtomicBool::new(false), signal: Box::new(signal) }
    }

    /// The progress thread arms this before its last look for work. Work that comes too late for that look then
    /// signals it.
    pub fn set_armed(&self, is_armed: bool) {
        self.is_armed.store(is_armed, SeqCst);
    }

    /// Makes sure that the progress thread looks for work again.
    pub fn wake(&self) {
        if self.is_armed.swap(false, SeqCst) {
            (self.signal)();
        }
    }
}
