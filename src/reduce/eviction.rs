//! Folds whose memory a device's copy engine uses next.
//!
//! A copy engine reaches lines that a core has in its own caches at a fraction of the link's rate.

use std::mem::MaybeUninit;

use allhands_transport::{CachePolicy, Run, ThreadPool, copy, demote};

use super::{Kernel, Term};

/// How much is folded at a time. It stays in the first-level cache, and holds whole numbers of any type.
const PIECE_BYTES: usize = 16 << 10;

/// What a fold keeps out of its cores' own caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Eviction {
    /// Its result, which it writes straight to memory.
    Result,
    /// Its terms too, which takes about as long again as folding them.
    ResultAndTerms,
}

#[repr(align(64))]
struct Piece(MaybeUninit<[u8; PIECE_BYTES]>);

impl Kernel<'_> {
    /// As [`fold_with`](Self::fold_with), with the same bits. A user's function gets no `eviction`, and nor does
    /// any fold on a processor other than x86-64.
    ///
    /// # Safety
    /// As for [`fold`](Self::fold).
    pub(crate) unsafe fn fold_evicting(&self, pool: &ThreadPool, destination: Run, terms: &[Term], eviction: Eviction) {
        if self.is_custom() || cfg!(not(target_arch = "x86_64")) {
            // SAFETY: the caller's promise.
            return unsafe { self.fold_with(pool, destination, terms) };
        }
        let shared = &destination;
        pool.split(destination.bytes, |part| {
            let mut piece = Piece(MaybeUninit::uninit());
            let piece = piece.0.as_mut_ptr().cast();
            for start in part.clone().step_by(PIECE_BYTES) {
                let (terms, count) =
                    (Term::shifted(terms, start), PIECE_BYTES.min(part.end - start) / self.element_bytes);
                let bytes = count * self.element_bytes;
                // SAFETY: the caller's promise covers each piece, and pieces begin between numbers. The fold writes all
                // that is then copied.
                unsafe {
                    self.fold(piece, &terms, count);
                    copy(piece, shared.data.add(start), bytes, CachePolicy::Bypass);
                }
                if eviction == Eviction::ResultAndTerms {
                    terms.iter().for_each(|term| demote(term.data, bytes));
                }
            }
        });
    }
}
