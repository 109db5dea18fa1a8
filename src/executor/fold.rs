//! How the executor and its shortcut copy or fold.

use allhands_transport::{CachePolicy, Run, ThreadPool};

use crate::reduce::{Kernel, Term};

/// Copies or folds `terms` into `destination`.
///
/// # Safety
/// The terms are readable and the destination writable for its length, which is whole elements. It is either the very
/// memory of a term or overlaps none.
#[inline(always)]
pub(super) unsafe fn copy_or_fold(
    destination: Run,
    terms: &[Term],
    kernel: Option<Kernel>,
    pool: &ThreadPool,
    cache_policy: CachePolicy,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (terms, kernel) {
            _ if destination.bytes == 0 => {}
            ([source], _) if source.data == destination.data => {}
            ([source], _) => pool.copy(source.data, destination.data, destination.bytes, cache_policy),
            (_, Some(kernel)) => kernel.fold_with(pool, destination, terms),
            (_, None) => unreachable!("a step that folds has a kernel"),
        }
    }
}
