//! Puts spare cores to work on one large copy, reduction or frame.
//!
//! A part takes tens of microseconds, so handing it over must take less than one, which general-purpose pools do not.
//! Helper n is always offered part n, which keeps a steady exchange's data in the same core's cache, and the caller
//! takes back any part that has not been picked up by the time its own is done. A helper that sleeps, or has no core,
//! thus delays nobody.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::utils::{Backoff, CachePadded};

use crate::copy::{CachePolicy, copy};
use crate::frame::Run;
use crate::sync::{lock, spawn_thread};

/// Less than this is not worth another core's cache misses.
const MIN_PART_BYTES: usize = 32 << 10;
/// Parts begin at multiples of this, which every number's size divides.
const ALIGNMENT_BYTES: usize = 4096;
/// How long a helper stays awake for the next part. It covers the waits within one call.
const SPIN_TIME: Duration = Duration::from_micros(500);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// The calling thread and some helpers, which start on first use.
pub struct ThreadPool {
    threads: usize,
    helpers: Mutex<Vec<Helper>>,
}

struct Helper {
    handoff: Arc<CachePadded<Handoff>>,
    thread: JoinHandle<()>,
}

/// What the calling thread and one helper share.
#[derive(Default)]
struct Handoff {
    /// Null, the address of a [`Work`] on offer, or [`TAKEN`].
    offer: AtomicPtr<()>,
    asleep: AtomicBool,
    stopping: AtomicBool,
}

const TAKEN: *mut () = ptr::without_provenance_mut(1);

impl ThreadPool {
    /// A pool of `threads`, the caller's included.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), helpers: Mutex::default() }
    }

    /// Whether [`split`](Self::split) would make more than one part.
    #[inline]
    pub fn would_split(&self, bytes: usize) -> bool {
        bytes >= 2 * MIN_PART_BYTES && self.threads > 1
    }

    /// Calls `work` on parts of `0..bytes` that cover it, at once if it is large enough to gain. `work` must not panic.
    #[inline]
    pub fn split(&self, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
        if !self.would_split(bytes) {
            return work(0..bytes);
        }
        let parts = self.threads.min(bytes / MIN_PART_BYTES);
        self.run(parts, &|index| work(part(bytes, parts, index)));
    }

    /// Copies `bytes` from `source` to `destination`.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, cache_policy: CachePolicy) {
        let ends = (Run { data: source.cast_mut(), bytes }, Run { data: destination, bytes });
        self.split(bytes, |part| {
            let (source, destination) = &ends;
            // SAFETY: the caller's promise covers each part.
            unsafe { copy(source.data.add(part.start), destination.data.add(part.start), part.len(), cache_policy) };
        });
    }

    /// How many threads there are, the caller's included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Ends the helpers. Later work is done by its caller, or starts them again.
    pub fn stop(&self) {
        for Helper { handoff, thread } in std::mem::take(&mut *lock(&self.helpers)) {
            handoff.stopping.store(true, SeqCst);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }

    /// Calls `work` on each of `items` with its index, on as many threads as there are. `work` must not panic.
    pub(crate) fn each<T: Send>(&self, items: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
        let (count, parts) = (items.len(), self.threads.min(items.len()));
        let first = AtomicPtr::new(items.as_mut_ptr());
        self.run(parts, &|part| {
            for index in (part..count).step_by(parts) {
                // SAFETY: the index is within `items`, and no other part has it.
                work(index, unsafe { &mut *first.load(Relaxed).add(index) });
            }
        });
    }

    /// Calls `work` once for each index below `parts`, and returns when all are done.
    fn run(&self, parts: usize, work: Work) {
        // Another group's call may have the helpers, and then there are no spare cores.
        let Some(mut helpers) = (parts > 1).then(|| self.helpers.try_lock().ok()).flatten() else {
            return (0..parts).for_each(work);
        };
        while helpers.len() + 1 < parts {
            let Some(helper) = Helper::start(helpers.len() + 1) else { break };
            helpers.push(helper);
        }
        let offered = &helpers[..helpers.len().min(parts - 1)];
        let offer = ptr::from_ref(&work).cast_mut().cast::<()>();
        // Helpers may be using this stack frame, so it must not be unwound.
        let guard = AbortOnPanic;
        for Helper { handoff, thread } in offered {
            handoff.offer.store(offer, SeqCst);
            if handoff.asleep.load(SeqCst) && handoff.asleep.swap(false, SeqCst) {
                thread.thread().unpark();
            }
        }
        std::iter::once(0).chain(offered.len() + 1..parts).for_each(work);
        for (index, Helper { handoff, .. }) in (1..).zip(offered) {
            if handoff.offer.load(Relaxed) == offer
                && handoff.offer.compare_exchange(offer, ptr::null_mut(), Relaxed, Relaxed).is_ok()
            {
                work(index);
            }
        }
        for Helper { handoff, .. } in offered {
            let backoff = Backoff::new();
            while !handoff.offer.load(Acquire).is_null() {
                backoff.snooze();
            }
        }
        std::mem::forget(guard);
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The `index`-th of `parts` nearly equal parts of `0..bytes`.
pub(crate) fn part(bytes: usize, parts: usize, index: usize) -> Range<usize> {
    let step = bytes.div_ceil(parts).next_multiple_of(ALIGNMENT_BYTES);
    (index * step).min(bytes)..((index + 1) * step).min(bytes)
}

impl Helper {
    fn start(index: usize) -> Option<Self> {
        let handoff = Arc::<CachePadded<Handoff>>::default();
        let served = handoff.clone();
        let thread = spawn_thread("allhands-pool", move || served.serve(index)).ok()?;
        Some(Self { handoff, thread })
    }
}

impl Handoff {
    fn serve(&self, index: usize) {
        let _guard = AbortOnPanic;
        let (mut spins, mut idle_since) = (0u32, None);
        while !self.stopping.load(Relaxed) {
            let offer = self.offer.load(Relaxed);
            if !offer.is_null()
                && let Ok(offer) = self.offer.compare_exchange(offer, TAKEN, Acquire, Relaxed)
            {
                // SAFETY: whoever made the offer waits, with its `Work` in place, until the handoff is clear again.
                unsafe { (*offer.cast::<Work>())(index) };
                self.offer.store(ptr::null_mut(), Release);
                (spins, idle_since) = (0, None);
                continue;
            }
            std::hint::spin_loop();
            spins = spins.wrapping_add(1);
            if !spins.is_multiple_of(256) {
                continue;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME {
                // Another thread may need this core after all.
                thread::yield_now();
                continue;
            }
            self.asleep.store(true, SeqCst);
            if self.offer.load(SeqCst).is_null() {
                thread::park();
            }
            self.asleep.store(false, Relaxed);
            idle_since = None;
        }
    }
}

struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_byte_is_done_once_whoever_does_it() {
        let pool = ThreadPool::new(3);
        for (round, bytes) in [0, 1, 65_535, 65_536, 100_001, 1 << 20].into_iter().cycle().take(600).enumerate() {
            let done = Mutex::new(Vec::new());
            pool.split(bytes, |part| done.lock().unwrap().push(part));
            let mut done = done.into_inner().unwrap();
            done.sort_by_key(|part| part.start);
            assert_eq!(done.iter().try_fold(0, |end, part| (part.start == end).then_some(part.end)), Some(bytes));
            match round % 100 {
                0 => thread::sleep(2 * SPIN_TIME),
                50 => pool.stop(),
                _ => {}
            }
        }
    }

    #[test]
    fn helpers_take_their_parts() {
        let all_at_once = std::sync::Barrier::new(3);
        let mut threads = [None; 3];
        ThreadPool::new(3).each(&mut threads, |_, thread| {
            all_at_once.wait();
            *thread = Some(thread::current().id());
        });
        assert_eq!(threads.into_iter().flatten().collect::<HashSet<_>>().len(), 3);
    }
}
