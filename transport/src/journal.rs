//! A group's recent calls, written by whoever runs them and read by the watch.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::fault::Whereabouts;
use crate::frame::Stamp;

/// How many calls a journal has room for.
pub const KEPT_CALLS: u64 = 256;

/// Numbers a group's calls and remembers the latest signatures. One thread writes at a time, with plain stores; any
/// thread may read.
#[derive(Debug)]
pub struct Journal {
    begun: AtomicU64,
    finished: AtomicU64,
    signatures: [[AtomicU64; 2]; KEPT_CALLS as usize],
}

impl Journal {
    pub(crate) fn new() -> Self {
        Self { begun: 0.into(), finished: 0.into(), signatures: std::array::from_fn(|_| Default::default()) }
    }

    /// Gives the next call its number.
    #[inline]
    pub fn begin(&self, signature: [u64; 2]) -> Stamp {
        let number = self.begun.load(Relaxed);
        let [first, second] = &self.signatures[(number % KEPT_CALLS) as usize];
        first.store(signature[0], Release);
        second.store(signature[1], Release);
        self.begun.store(number + 1, Release);
        Stamp { number, signature }
    }

    /// Records that the call last begun has succeeded.
    #[inline]
    pub fn finish(&self) {
        self.finished.store(self.begun.load(Relaxed), Release);
    }

    /// How many calls have begun.
    #[inline]
    pub fn begun(&self) -> u64 {
        self.begun.load(Acquire)
    }

    /// How many calls have succeeded.
    pub fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// The call of this number, if it has begun and is not yet forgotten.
    pub fn call(&self, number: u64) -> Option<Stamp> {
        if number >= self.begun() {
            return None;
        }
        let signature = self.signatures[(number % KEPT_CALLS) as usize].each_ref().map(|word| word.load(Acquire));
        // The writer fills a call's slot before it counts the call, so the oldest slot may be half overwritten.
        (self.begun() - number < KEPT_CALLS).then_some(Stamp { number, signature })
    }

    /// The call last begun.
    pub fn latest(&self) -> Option<Stamp> {
        loop {
            if let Some(stamp) = self.call(self.begun().checked_sub(1)?) {
                return Some(stamp);
            }
        }
    }

    pub(crate) fn whereabouts(&self) -> Whereabouts {
        match self.latest() {
            None => Whereabouts::Outside,
            Some(stamp) if stamp.number < self.finished() => Whereabouts::After(stamp),
            Some(stamp) => Whereabouts::Inside(stamp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_calls_are_forgotten_rather_than_misreported() {
        let journal = Journal::new();
        assert_eq!(journal.whereabouts(), Whereabouts::Outside);
        for number in 0..1000 {
            let stamp = journal.begin([number, !number]);
            assert_eq!(journal.whereabouts(), Whereabouts::Inside(stamp));
            journal.finish();
            assert_eq!(journal.whereabouts(), Whereabouts::After(stamp));
        }
        let known: Vec<_> = (0..2000).filter_map(|number| journal.call(number)).collect();
        assert_eq!(known.len() as u64, KEPT_CALLS - 1);
        assert!(known.iter().all(|stamp| stamp.signature == [stamp.number, !stamp.number]));
    }
}
