//! The inputs of a fold.

use smallvec::SmallVec;

/// How much is folded at a time when terms are taken one by one. Two tiles fill half of a small first-level cache.
pub(super) const TILE_BYTES: usize = 8 << 10;

/// One input of a fold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    pub data: *const u8,
    /// How many ranks are already folded into it: 1 for a rank's own input. Only an average reads this.
    pub weight: usize,
}

impl Term {
    /// The parts of `terms` from `offset` on.
    #[inline]
    pub(super) fn shifted(terms: &[Self], offset: usize) -> SmallVec<[Self; 16]> {
        terms.iter().map(|term| Self { data: term.data.wrapping_add(offset), ..*term }).collect()
    }
}

#[inline(always)]
pub(super) fn total_weight(terms: &[Term]) -> usize {
    terms.iter().map(|term| term.weight).sum()
}

// SAFETY: a `Term` gives no access to the memory that it names.
unsafe impl Send for Term {}
// SAFETY: as above.
unsafe impl Sync for Term {}
