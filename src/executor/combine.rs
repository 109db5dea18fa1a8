//! The arithmetic and copying of one step.

use allhands_algorithms::Source;
use allhands_transport::{Mesh, Run, ThreadPool};

use super::fold::copy_or_fold;
use super::memory::{Job, Memory, locate};
use super::round::Step;
use crate::reduce::{Eviction, Kernel, Term};

/// A step that has all its frames.
#[derive(Clone, Copy)]
pub(super) struct Combination<'a> {
    pub step: &'a Step,
    /// Needed by a step of several operands.
    pub kernel: Option<Kernel<'a>>,
    pub pool: &'a ThreadPool,
    pub eviction: Option<Eviction>,
}

impl Combination<'_> {
    /// Copies or folds `terms` into `destination`.
    ///
    /// # Safety
    /// The terms are readable and the destination writable for its length, which is whole elements. It is either the
    /// very memory of a term or overlaps none.
    #[inline(always)]
    pub unsafe fn of_contiguous(self, destination: Run, terms: &[Term]) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.eviction, self.kernel, terms) {
                (Some(eviction), Some(kernel), [_, _, ..]) => {
                    kernel.fold_evicting(self.pool, destination, terms, eviction)
                }
                _ => copy_or_fold(destination, terms, self.kernel, self.pool, self.step.cache_policy),
            }
        }
    }

    /// The same for a step whose destination or operands may lie in several runs. It cuts wherever any of them does.
    /// Of `terms`, only those of frames that are not borrowed need to say where they are. `runs` and `heads` lend their
    /// capacity.
    ///
    /// # Safety
    /// `memory` has admitted `segment`, and the peers' terms are as long as the destination.
    #[inline(never)]
    pub unsafe fn of_scattered(
        self,
        (job, memory, segment): (Job, &impl Memory, usize),
        mesh: &Mesh,
        terms: &mut [Term],
        runs: &mut Vec<Run>,
        heads: &mut Vec<usize>,
    ) {
        // For the destination and then each operand, the first of its runs that is not used up.
        heads.clear();
        heads.push(0);
        runs.clear();
        locate(job, memory, &self.step.destination, segment, runs);
        let mut bytes = Run::total(runs);
        for (operand, term) in self.step.operands.iter().zip(&*terms) {
            heads.push(runs.len());
            match &operand.source {
                Source::Local(blocks) => locate(job, memory, blocks, segment, runs),
                &Source::Peer(peer) => match mesh.borrowed(peer) {
                    [] => runs.push(Run { data: term.data.cast_mut(), bytes }),
                    borrowed => runs.extend_from_slice(borrowed),
                },
            }
        }
        while bytes > 0 {
            let length = heads.iter().fold(bytes, |length, &head| length.min(runs[head].bytes));
            terms.iter_mut().zip(&heads[1..]).for_each(|(term, &head)| term.data = runs[head].data);
            // SAFETY: `Memory` vouches for its runs, and the caller for the frames. Runs end between elements, unless
            // a peer is faulty. A fold then leaves out the broken element, which only spoils the result.
            unsafe { self.of_contiguous(Run { data: runs[heads[0]].data, bytes: length }, terms) };
            bytes -= length;
            for head in heads.iter_mut() {
                let run = &mut runs[*head];
                *run = Run { data: run.data.wrapping_add(length), bytes: run.bytes - length };
                *head += usize::from(run.bytes == 0);
            }
        }
    }
}
