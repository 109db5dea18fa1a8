//! Keeps forked children away from their parent's connections.
//!
//! A child inherits every descriptor, and a socket stays open while anyone holds it. A data loader's worker that
//! outlived its rank would therefore hide the rank's death from its peers. Close-on-exec does not help a child that
//! never calls `exec`, so a `pthread_atfork` handler points each [`Guarded`] descriptor at `/dev/null`.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use crate::sync::lock;

/// A number that rises in a forked child. An object that remembers it can tell that it has been inherited.
///
/// Forks are counted from the first [`Guarded::new`] or [`count_forks`] on.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

/// Makes sure that [`generation`] rises at every fork from now on.
pub fn count_forks() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions that never unwind, and the child's is async-signal-safe.
        let status = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        if status != 0 {
            tracing::warn!(status, "cannot install the fork handler; a forked child will hold this rank's sockets");
        }
    });
}

/// The owner of a descriptor that a forked child does not inherit.
///
/// In a child the descriptor leads to `/dev/null`, and dropping the guard does nothing: the child may have closed
/// that number and given it to something else. The value must keep the same descriptor for as long as it lives.
#[derive(Debug)]
pub struct Guarded<T: AsRawFd> {
    value: ManuallyDrop<T>,
    generation: u64,
}

impl<T: AsRawFd> Guarded<T> {
    /// Guards the descriptor of `value` until the guard is dropped.
    pub fn new(value: T) -> Self {
        count_forks();
        mark(value.as_raw_fd(), true);
        Self { value: ManuallyDrop::new(value), generation: generation() }
    }
}

impl<T: AsRawFd> Drop for Guarded<T> {
    fn drop(&mut self) {
        if self.generation == generation() {
            // Unmark first: once closed, the number may be someone else's.
            mark(self.value.as_raw_fd(), false);
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

impl<T: AsRawFd> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: AsRawFd> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: AsRawFd> AsRawFd for Guarded<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.value.as_raw_fd()
    }
}

impl<T: AsRawFd + AsFd> AsFd for Guarded<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.value.as_fd()
    }
}

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Whether each descriptor is guarded, by number.
static MARKS: Mutex<Vec<bool>> = Mutex::new(Vec::new());

/// The lock on [`MARKS`] while a fork is under way, so that the child finds the table whole.
static HELD: Held = Held(UnsafeCell::new(None));

struct Held(UnsafeCell<Option<MutexGuard<'static, Vec<bool>>>>);

// SAFETY: only the thread that holds the lock on `MARKS` touches the cell.
unsafe impl Sync for Held {}

fn mark(descriptor: RawFd, guarded: bool) {
    let Ok(index) = usize::try_from(descriptor) else { return };
    let mut marks = lock(&MARKS);
    if marks.len() <= index {
        marks.resize(index + 1, false);
    }
    marks[index] = guarded;
}

extern "C" fn before_fork() {
    let marks = lock(&MARKS);
    // SAFETY: this thread holds the lock.
    unsafe { *HELD.0.get() = Some(marks) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has held the lock since `before_fork`.
    drop(unsafe { (*HELD.0.get()).take() });
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    // SAFETY: this is the child's only thread, and has held the lock since `before_fork`.
    let Some(mut marks) = (unsafe { (*HELD.0.get()).take() }) else { return };
    // SAFETY: the path is a C string, and the only descriptors touched are `null` and those that guards own, which
    // are never closed again in this process. All four calls are async-signal-safe.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for descriptor in (0..).zip(marks.iter()).filter_map(|(number, &guarded)| guarded.then_some(number)) {
            // With a full table or no /dev/null, letting go of the socket matters more than keeping its number.
            if libc::dup2(null, descriptor) < 0 || libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) < 0 {
                libc::close(descriptor);
            }
        }
        libc::close(null);
    }
    marks.clear();
}
