//! Lets Ctrl-C through to a thread that waits.
//!
//! Python's own handler only notes a signal, and the main thread runs the program's handler when it next executes
//! bytecode. A wait of ours does that through [`is_interrupted`]. A wait on one of torch's futures cannot, so there
//! another thread learns of the signal through [`watch_ctrl_c`], and fails the future.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;

thread_local! {
    /// Whether this thread runs a signal handler that has interrupted a wait, and has made no call of its own.
    static HANDLER_HAS_NOT_CALLED: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread runs a signal handler that has yet to wait for the call that it interrupted.
    static HANDLER_HAS_NOT_WAITED: Cell<bool> = const { Cell::new(false) };
    /// What a handler has raised during this thread's wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Set when the process is leaving, and nothing is worth waiting for. It also keeps the library's own exit handler away
/// from an interpreter that is gone.
static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
static DEFERS_EXCEPTIONS: AtomicBool = AtomicBool::new(false);
static HAS_SEEN_CTRL_C: AtomicBool = AtomicBool::new(false);
/// The address of the handler for SIGINT that [`watch_ctrl_c`] has wrapped, or 0.
static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Runs the handlers of pending signals, and says whether one raised an exception that ends the wait. Either way,
/// [`take_raised`] then has the exception.
pub fn is_interrupted() -> bool {
    if has_given_up() {
        return true;
    }
    // Other threads run no handlers, and must not stall a call while they wait for the interpreter's lock.
    if allhands_transport::os::is_main_thread() == Some(false) {
        return false;
    }
    // This wait may itself be a handler's, whose state must be put back.
    let had_not_called = HANDLER_HAS_NOT_CALLED.replace(true);
    let had_not_waited = HANDLER_HAS_NOT_WAITED.replace(true);
    let ends_wait = Python::try_attach(|py| {
        // A handler's own calls must not raise what an earlier handler has left for later.
        let deferred = RAISED.take();
        let outcome = py.check_signals();
        RAISED.set(deferred);
        let Err(error) = outcome else { return false };
        let is_urgent = error.is_instance_of::<PyKeyboardInterrupt>(py) || error.is_instance_of::<PySystemExit>(py);
        RAISED.set(Some(error));
        is_urgent || !DEFERS_EXCEPTIONS.load(SeqCst)
    });
    HANDLER_HAS_NOT_CALLED.set(had_not_called);
    HANDLER_HAS_NOT_WAITED.set(had_not_waited);
    ends_wait.unwrap_or(false)
}

/// From now on, only a handler's `KeyboardInterrupt` or `SystemExit` ends a wait, and any other exception follows it.
/// Programs for Gloo count on that when they catch one and go on with their group.
#[pyfunction]
pub fn defer_handler_exceptions() {
    DEFERS_EXCEPTIONS.store(true, SeqCst);
}

/// Whether this thread runs a signal handler that must wait for the call that it interrupted. That is true only once
/// for each handler, so the caller must then do the waiting.
#[inline]
pub fn take_handler_must_wait() -> bool {
    HANDLER_HAS_NOT_WAITED.take()
}

/// The exception that ended this thread's last wait, if one did.
#[inline]
pub fn take_raised() -> PyResult<()> {
    RAISED.take().map_or(Ok(()), Err)
}

/// Whether this thread runs a signal handler that has interrupted a wait, and has made no call since.
pub fn is_handler_without_calls() -> bool {
    HANDLER_HAS_NOT_CALLED.get()
}

/// Notes that a call has been made. If a signal handler made it, that handler takes part in the job like any other code.
#[inline]
pub fn note_call() {
    HANDLER_HAS_NOT_CALLED.set(false);
}

/// Interrupts every wait from now on.
pub fn give_up() {
    HAS_GIVEN_UP.store(true, SeqCst);
}

pub fn has_given_up() -> bool {
    HAS_GIVEN_UP.load(SeqCst)
}

/// Whether Ctrl-C has come since this was last asked.
pub fn take_ctrl_c() -> bool {
    HAS_SEEN_CTRL_C.swap(false, SeqCst)
}

/// Has `Completions.next` report Ctrl-C, until `signal.signal` next replaces the handler. Python's still runs.
#[pyfunction]
pub fn watch_ctrl_c() {
    let ours = note_ctrl_c as extern "C" fn(c_int) as libc::sighandler_t;
    // SAFETY: all zeroes is a valid `sigaction`, and `note_ctrl_c` only does what a handler may. The interpreter's lock
    // keeps `signal.signal` from coming between the two calls.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        // Only the first handler found is ever wrapped, since a later one may itself pass the signal on to ours.
        let (current, first) = (action.sa_sigaction, PYTHON_HANDLER.load(SeqCst));
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0 && ![libc::SIG_DFL, libc::SIG_IGN].contains(&current);
        if is_plain && (first == 0 || first == current) {
            PYTHON_HANDLER.store(current, SeqCst);
            action.sa_sigaction = ours;
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    }
}

extern "C" fn note_ctrl_c(signal: c_int) {
    HAS_SEEN_CTRL_C.store(true, SeqCst);
    // SAFETY: before this handler was installed, the address of a one-argument handler was stored there.
    let python = unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(PYTHON_HANDLER.load(SeqCst)) };
    python(signal);
}
