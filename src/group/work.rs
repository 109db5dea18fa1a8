//! Calls in progress.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use allhands_transport::net::Lane;

use crate::completion::Completion;
use crate::progress::Communicator;
use crate::{Failed, Received, Result};

/// A non-blocking call. It owns its buffers `B` until the call ends, and then gives `T`: the buffers, and for a receive
/// also what came.
///
/// The call progresses in the background whether or not anyone waits. Dropping a `Work` detaches it: peers still get
/// this rank's part, and the buffers are freed when a later call is started, or on closing. It is also a [`Future`],
/// for any executor; its waker is called on one of the group's threads and must not block.
#[must_use = "a call's error is seen only by waiting for it"]
pub struct Work<B: Send + 'static, T = B> {
    /// Taken when the result is.
    buffers: Option<RawBox<B>>,
    completion: Arc<Completion>,
    communicator: Arc<Communicator>,
    lane: Lane,
    /// Whether it has been polled as a future, which counts as waiting for it from then on.
    is_polled: bool,
    finish: fn(B, Received) -> T,
}

impl<B: Send + 'static, T> Work<B, T> {
    /// Whether the call has ended, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.completion.is_done() || self.communicator.context.is_inherited()
    }

    /// Whether the call is on its buffers' stream, so that the stream's later work sees its result with no wait here.
    ///
    /// A collective is queued if its group is [`stream_ordered`](crate::Builder::stream_ordered), its buffers are all
    /// on one stream, it has no custom reduction, and no call that is not queued is using a device in this process. If
    /// it fails, the stream goes on with an unspecified output, and [`Group::check`](crate::Group::check) has the
    /// error.
    ///
    /// In such a group a send on a device is queued if it fits in the pinned memory that is free, and then never makes
    /// its stream wait. So is a receive from a named rank, if no call that is not queued is using a device. Its message
    /// must fill its buffer. It holds its stream, and any that share a hardware queue with it, as a blocking receive
    /// holds its thread: start the sends that its message depends on first, or use
    /// [`start_send_recv`](crate::Group::start_send_recv).
    pub fn is_queued(&self) -> bool {
        self.completion.is_queued
    }

    /// Whether it is queued as kernels that wait for those of other processes on its device, for the Python package.
    #[doc(hidden)]
    pub fn takes_turns(&self) -> bool {
        self.completion.takes_turns
    }

    /// Waits for the call to end. While it waits, this thread does the work itself.
    ///
    /// # Panics
    /// If the result was already taken by polling this as a future, or if the call has not ended and this is one of its
    /// group's custom reductions, wakers or interrupt hooks, which the group would be waiting for.
    pub fn wait(mut self) -> Result<T, Failed<B>> {
        self.communicator.wait(&self.completion, self.lane, None);
        self.take().inspect_err(|_| self.communicator.mark_told())
    }

    /// Waits up to `patience`, and says whether the call has ended. If not, it goes on. A send or a receive does not
    /// time out during a wait whose `patience` is longer than its timeout, unless that is [`Duration::MAX`].
    pub fn wait_for(&self, patience: Duration) -> bool {
        self.extend_timeout(patience);
        self.wait_for_part(patience)
    }

    /// As [`wait_for`](Self::wait_for), but it never extends the timeout. The Python package waits in such parts.
    #[doc(hidden)]
    pub fn wait_for_part(&self, patience: Duration) -> bool {
        self.communicator.wait(&self.completion, self.lane, Instant::now().checked_add(patience));
        self.is_done()
    }

    /// Announces a wait of `patience`, for the Python package, which then waits in shorter parts.
    #[doc(hidden)]
    pub fn extend_timeout(&self, patience: Duration) {
        if !self.is_done() {
            self.completion.extend_timeout(Instant::now(), patience);
        }
    }

    /// Drops the buffers now, for the Python package, whose tensors are freed in the order of their stream. The result
    /// is the same call without them.
    ///
    /// # Safety
    /// The call [is queued](Self::is_queued), and the memory stays as it is until its stream has passed the call.
    #[doc(hidden)]
    pub unsafe fn without_buffers(&mut self) -> Work<()> {
        drop(self.buffers.take());
        Work {
            buffers: Some(RawBox::new(())),
            completion: self.completion.clone(),
            communicator: self.communicator.clone(),
            lane: self.lane,
            is_polled: self.is_polled,
            finish: |(), _| (),
        }
    }

    /// Moves `buffers` to the heap, and has `start` begin a call on them or refuse it.
    pub(crate) fn start(
        communicator: &Arc<Communicator>,
        lane: Lane,
        buffers: B,
        finish: fn(B, Received) -> T,
        start: impl FnOnce(&mut B) -> Result<Arc<Completion>>,
    ) -> Result<Self, Failed<B>> {
        let buffers = RawBox::new(buffers);
        // SAFETY: nothing else refers to the allocation yet.
        match start(unsafe { &mut *buffers.0.as_ptr() }) {
            Ok(completion) => Ok(Self {
                buffers: Some(buffers),
                completion,
                communicator: communicator.clone(),
                lane,
                is_polled: false,
                finish,
            }),
            Err(error) => Err(Failed { error, buffers: buffers.into_inner() }),
        }
    }

    /// Only for a call that is done.
    fn take(&mut self) -> Result<T, Failed<B>> {
        let buffers = self.buffers.take().expect("the result of this Work has been taken").into_inner();
        match self.communicator.context.check_process().and_then(|()| self.communicator.result(&self.completion)) {
            Ok(received) => Ok((self.finish)(buffers, received)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

#[cfg(feature = "cuda-unversioned")]
impl<B: crate::cuda::StreamOrdered + Send + 'static, T> Work<B, T> {
    /// Gives the buffers back at once if the call [is queued](Self::is_queued) and has not ended, and otherwise
    /// [waits](Self::wait). cudarc orders their later uses, and their freeing, behind the call.
    pub fn wait_on_stream(mut self) -> Result<T, Failed<B>> {
        if !self.is_queued() || self.is_done() {
            return self.wait();
        }
        let mut buffers = self.buffers.take().expect("a call that has not ended has its buffers").into_inner();
        buffers.record_use();
        Ok((self.finish)(buffers, self.completion.expected))
    }
}

impl<B: Send + 'static, T> Future for Work<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() {
            if !std::mem::replace(&mut self.is_polled, true) {
                self.completion.begin_wait(Instant::now());
            }
            self.completion.set_waker(context.waker().clone(), self.communicator.context.source());
        }
        if self.is_done() { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<B: Send + 'static, T> Drop for Work<B, T> {
    fn drop(&mut self) {
        if !self.is_done()
            && let Some(buffers) = self.buffers.take()
        {
            if self.is_polled {
                self.completion.end_wait(Instant::now());
            }
            self.communicator.detach(self.completion.clone(), Box::new(buffers));
        }
    }
}

impl<B: Send + 'static, T> fmt::Debug for Work<B, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Work").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}

/// A box whose contents another thread may be using, which `Box` itself does not allow across a move.
struct RawBox<B>(NonNull<B>);

// SAFETY: it owns its `B`.
unsafe impl<B: Send> Send for RawBox<B> {}
// SAFETY: a shared reference gives no access to the `B`.
unsafe impl<B: Send> Sync for RawBox<B> {}
impl<B> Unpin for RawBox<B> {}

impl<B> RawBox<B> {
    fn new(value: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, and `drop` will not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for RawBox<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
