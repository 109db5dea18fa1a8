//! The words in shared memory by which ranks ask things of each other, beside their queues.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU32, AtomicU64, fence};

/// Set while a rank sleeps or is about to, so that peers make the system call that wakes it only when that is needed.
///
/// The owner arms the flag and then looks at its queues once more. A peer writes to a queue and then takes the flag.
/// Each has a full fence between its two steps, so at least one of them sees what the other did.
#[derive(Default)]
#[repr(transparent)]
pub struct SleepFlag(AtomicU32);

impl SleepFlag {
    /// Called by the owner before its last look.
    pub fn arm(&self) {
        self.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Called by the owner once it is awake.
    pub fn disarm(&self) {
        self.0.store(0, Relaxed);
    }

    /// Called by a peer between its writes and [`take`](Self::take). One call serves any number of flags.
    #[inline(always)]
    pub fn fence() {
        fence(SeqCst);
    }

    /// Clears the flag, and says whether it was armed. Whoever is told so must wake the owner.
    #[inline(always)]
    pub fn take(&self) -> bool {
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}

/// A reader's request that a frame which was lent to it be copied into shared memory after all.
///
/// A reader asks for one frame at a time, by its sequence number, and is done with the copy before it asks for the
/// next. So one place for each reader is enough, and the sender never has to wait for room.
#[derive(Default)]
#[repr(C)]
pub struct CopyRequest {
    asked: AtomicU64,
    answered: AtomicU64,
}

impl CopyRequest {
    /// Called by the reader. Says whether the request is new, so that the sender must be woken.
    pub fn ask(&self, sequence: u32) -> bool {
        self.asked.swap(token(sequence), Release) != token(sequence)
    }

    /// Whether the reader is waiting for a copy of this frame.
    pub fn is_open(&self, sequence: u32) -> bool {
        self.asked.load(Acquire) == token(sequence) && self.answered.load(Relaxed) != token(sequence)
    }

    /// Called by the sender once it has made the copy.
    pub fn answer(&self, sequence: u32) {
        self.answered.store(token(sequence), Release);
    }

    /// Whether the reader may use the copy.
    pub fn is_answered(&self, sequence: u32) -> bool {
        self.answered.load(Acquire) == token(sequence)
    }
}

/// Tells every sequence number, zero too, from the zeros of fresh memory.
fn token(sequence: u32) -> u64 {
    1 << 32 | u64::from(sequence)
}
