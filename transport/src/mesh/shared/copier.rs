//! Copies payloads into the arena in whichever way is faster for their readers' cores.
//!
//! Readers have the arena's lines in their caches, so an ordinary store must first take its line from them. On AMD
//! processors that is cheap among the cores of one last-level cache. Between two such caches it is so slow that writing
//! past the cache, and letting the readers fetch from memory, takes half the time in all.
//!
//! The system's account of its caches is no guide, since threads move and a virtual machine's cores do too. So the
//! copier now and then writes a sample in each way, and times both. The bytes that arrive are the same either way.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use crate::copy::{CachePolicy, copy, is_amd};
use crate::pool::ThreadPool;

/// A shorter payload always stays in cache. Half of it would be too small a sample.
const LEAST_BYTES: usize = 4 << 10;
const SAMPLE_BYTES: usize = 16 << 10;
/// How much is copied between trials, which keeps their cost to about a hundredth.
const TRIAL_INTERVAL_BYTES: usize = 2 << 20;
/// How many times as fast writing past the cache must be, to make up for the readers' slower loads. Within one
/// last-level cache the ratio is under 1, and between two it is 1.5 to 3.5.
const LEAST_GAIN: f64 = 1.3;
/// One trial is easily upset, as by a page fault. So the policy changes only when it has lost this many in a row.
const LOSSES_TO_CHANGE: u8 = 3;

pub struct Copier {
    policy: CachePolicy,
    bytes_until_trial: usize,
    losses: u8,
}

impl Copier {
    pub fn new() -> Self {
        Self { policy: CachePolicy::Keep, bytes_until_trial: 0, losses: 0 }
    }

    /// Copies `bytes` from `source` to `destination`, which is in the arena.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(&mut self, source: *const u8, destination: *mut u8, bytes: usize, pool: &ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe {
            if bytes < LEAST_BYTES || !is_amd() {
                pool.copy(source, destination, bytes, CachePolicy::Keep);
            } else if let Some(rest) = self.bytes_until_trial.checked_sub(bytes) {
                self.bytes_until_trial = rest;
                pool.copy(source, destination, bytes, self.policy);
            } else {
                self.copy_with_trial(source, destination, bytes, pool);
            }
        }
    }

    /// The samples are the payload's two ends, so that the first does not prefetch for the second.
    #[cold]
    unsafe fn copy_with_trial(&mut self, source: *const u8, destination: *mut u8, bytes: usize, pool: &ThreadPool) {
        let sample = SAMPLE_BYTES.min(bytes / 2);
        let time = |offset: usize, policy| {
            fence(SeqCst);
            let start = Instant::now();
            // SAFETY: the caller's promise, and the sample lies within `bytes`.
            unsafe { copy(source.add(offset), destination.add(offset), sample, policy) };
            fence(SeqCst);
            start.elapsed()
        };
        self.judge(time(0, CachePolicy::Keep), time(bytes - sample, CachePolicy::Bypass));
        // SAFETY: the caller's promise, and this is the rest.
        unsafe { pool.copy(source.add(sample), destination.add(sample), bytes - 2 * sample, self.policy) };
    }

    /// Takes the times of one trial. One that the policy has lost is repeated with the next payload.
    fn judge(&mut self, keeping: Duration, bypassing: Duration) {
        let winner = if keeping > bypassing.mul_f64(LEAST_GAIN) { CachePolicy::Bypass } else { CachePolicy::Keep };
        self.losses += 1;
        if winner == self.policy || self.losses == LOSSES_TO_CHANGE {
            *self = Self { policy: winner, bytes_until_trial: TRIAL_INTERVAL_BYTES, losses: 0 };
        } else {
            self.bytes_until_trial = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_changes_only_after_three_losses_in_a_row() {
        let mut copier = Copier::new();
        let bypasses = [30, 30, 12, 30, 30, 30, 8, 8, 30, 8, 8, 8].map(|keeping| {
            copier.judge(Duration::from_micros(keeping), Duration::from_micros(10));
            u8::from(copier.policy == CachePolicy::Bypass)
        });
        assert_eq!(bypasses, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn a_copy_with_a_trial_is_exact() {
        let (source, pool) = (Vec::from_iter((0..100_000u32).map(|at| (at % 251) as u8 + 1)), ThreadPool::new(1));
        for policy in [CachePolicy::Keep, CachePolicy::Bypass] {
            for bytes in [LEAST_BYTES, LEAST_BYTES + 1, 2 * SAMPLE_BYTES, 2 * SAMPLE_BYTES + 1, source.len()] {
                let (mut copier, mut destination) = (Copier { policy, ..Copier::new() }, vec![0; bytes + 2]);
                // SAFETY: both ranges lie within their vectors.
                unsafe { copier.copy_with_trial(source.as_ptr(), destination[1..].as_mut_ptr(), bytes, &pool) };
                assert!(destination == [&[0], &source[..bytes], &[0]].concat(), "{bytes} bytes");
            }
        }
    }
}
