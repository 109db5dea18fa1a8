//! Calls in progress.

use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::completions::Completions;
use crate::element::Element;
use crate::handle::Handle;
use crate::signals;

/// How long a wait goes without looking for signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

type Outcome = allhands::Result<Option<Received>>;

/// A call that was started. It goes on in the background, and its arrays must be left alone until it has ended.
#[pyclass(frozen, generic, module = "allhands")]
pub struct Work {
    handle: Handle,
    call: Mutex<Box<dyn Pending>>,
    outcome: OnceLock<Outcome>,
    /// The output, if the call made it.
    made: Option<Py<PyAny>>,
    /// Whether the call is on its arrays' CUDA stream, or in a graph.
    #[pyo3(get, name = "_is_queued")]
    is_queued: bool,
    /// Whether it is there as kernels, which wait for those of other processes on the same device.
    #[pyo3(get, name = "_takes_turns")]
    takes_turns: bool,
}

/// What a receive got.
#[pyclass(frozen, get_all, module = "allhands")]
#[derive(Clone, Copy)]
pub struct Received {
    /// The rank that sent the message.
    source: usize,
    /// The elements in it.
    count: usize,
}

#[pymethods]
impl Work {
    /// Waits for the call to end, and raises its error if it failed. It returns what the blocking call would.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let received = match self.outcome.get() {
            Some(outcome) => outcome.clone().map_err(|error| self.handle.errors.raise(py, error.into())),
            None => self.handle.errors.wait(py, || self.await_outcome(None).expect("there was no deadline").clone()),
        }?;
        self.made.as_ref().map_or_else(|| received.into_py_any(py), |made| Ok(made.clone_ref(py)))
    }

    /// Waits up to `seconds`, and says whether the call has ended. If not, it goes on.
    fn wait_for(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let patience = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
        let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
        self.handle.errors.wait(py, || {
            if let Some(patience) = patience {
                self.call.lock().extend_timeout(patience);
            }
            Ok(self.await_outcome(deadline).is_some())
        })
    }

    /// Whether the call has ended, so that `wait` would return at once.
    fn is_done(&self) -> bool {
        self.outcome.get().is_some() || self.call.try_lock().is_some_and(|call| call.is_done())
    }

    /// Lets go of the memory of a call that is queued. The caller vouches that it is reused only in that stream's
    /// order.
    fn _drop_buffers(&self, py: Python<'_>) {
        if self.is_queued {
            py.detach(|| {
                let mut call = self.call.lock();
                // SAFETY: it is queued, and the caller vouches for the rest, as it does for a `Memory`.
                *call = unsafe { call.without_buffers() };
            });
        }
    }

    /// Has `completions` give `token` when the call has ended. Only the last request counts.
    fn _notify(&self, py: Python<'_>, completions: &Completions, token: u64) {
        let waker = completions.waker(token);
        py.detach(|| {
            if self.poll(&mut **self.call.lock(), &waker) {
                waker.wake();
            }
        });
    }
}

impl Work {
    /// `describe` says what was received, given the result of `work`.
    pub fn new<B: Send + 'static, T: 'static>(
        handle: Handle,
        work: allhands::Work<B, T>,
        describe: impl Fn(T) -> Option<Received> + Send + 'static,
    ) -> Self {
        let (is_queued, takes_turns) = (work.is_queued(), work.takes_turns());
        let call = Mutex::new(Box::new((work, describe)) as _);
        Self { handle, call, outcome: OnceLock::new(), made: None, is_queued, takes_turns }
    }

    pub fn returning(self, made: Option<Py<PyAny>>) -> Self {
        Self { made, ..self }
    }

    /// The lock is given up after each interval, so that several threads can wait, each with its own deadline.
    fn await_outcome(&self, deadline: Option<Instant>) -> Option<&Outcome> {
        let left = || match deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()).min(SIGNAL_INTERVAL),
            None => SIGNAL_INTERVAL,
        };
        while self.outcome.get().is_none() {
            if let Some(mut call) = self.call.try_lock_for(left())
                && call.wait_for(left())
            {
                self.poll(&mut **call, Waker::noop());
            } else if left().is_zero() {
                break;
            } else if signals::is_interrupted() {
                self.handle.group.abort("it was interrupted");
            }
        }
        self.outcome.get()
    }

    /// Says whether the call has ended, and keeps its outcome if so.
    fn poll(&self, call: &mut dyn Pending, waker: &Waker) -> bool {
        self.outcome.get().is_some() || call.poll(waker).map(|outcome| self.outcome.set(outcome)).is_ready()
    }
}

#[pymethods]
impl Received {
    fn __repr__(&self) -> String {
        format!("Received(source={}, count={})", self.source, self.count)
    }
}

impl Received {
    pub fn new(received: allhands::Received, element: Element) -> Self {
        Self { source: received.from, count: received.count / element.scalars }
    }
}

/// One of the library's `Work`s, whatever its buffers.
trait Pending: Send {
    fn is_done(&self) -> bool;
    /// # Safety
    /// As for the library's method.
    unsafe fn without_buffers(&mut self) -> Box<dyn Pending>;
    fn wait_for(&self, patience: Duration) -> bool;
    fn extend_timeout(&self, patience: Duration);
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
}

impl<B: Send + 'static, T, F: Fn(T) -> Option<Received> + Send> Pending for (allhands::Work<B, T>, F) {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    unsafe fn without_buffers(&mut self) -> Box<dyn Pending> {
        let nothing: fn(()) -> Option<Received> = |()| None;
        // SAFETY: the caller's promise.
        Box::new((unsafe { self.0.without_buffers() }, nothing))
    }

    fn wait_for(&self, patience: Duration) -> bool {
        self.0.wait_for_part(patience)
    }

    fn extend_timeout(&self, patience: Duration) {
        self.0.extend_timeout(patience);
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        Pin::new(&mut self.0).poll(&mut Context::from_waker(waker)).map(|result| Ok(self.1(result?)))
    }
}
