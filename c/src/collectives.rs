//! The collectives.

use std::ffi::c_int;

use allhands::Group;

use crate::arguments::{list, natural};
use crate::buffer::allhands_buffer;
use crate::error::{Error, Result, allhands_error};
use crate::group::{allhands_group, call};
use crate::op::{Reducer, allhands_op};
use crate::work::{allhands_work, hand_over};

/// Makes one of the library's calls, or starts its twin if there is a place for the `work`. The two differ in
/// borrowing or taking the buffers.
macro_rules! run {
    ($group:ident.$blocking:ident | $starting:ident($($input:ident)?; $output:ident $(, $argument:expr)*), $work:ident) => {
        match $work {
            None => Ok($group.$blocking($(&$input,)? &mut { $output } $(, $argument)*)?),
            Some(work) => hand_over($group.$starting($($input,)? $output $(, $argument)*), |_| None, work),
        }
    };
}

/// Fills `output` on every rank with the reduction of all ranks' `input`, which may be the same memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_reduce(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    op: allhands_op,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let reducer = Reducer::find(op)?;
            let (input, output) = (reducer.buffer("input", input)?, reducer.buffer("output", output)?);
            run!(group.all_reduce_into | start_all_reduce_into(input; output, reducer.reduction), work)
        })
    }
}

/// Allreduces each of `count` `buffers` in place, in one pass. They must have one dtype and one device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_reduce_coalesced(
    group: Option<&allhands_group>,
    buffers: *const allhands_buffer,
    count: usize,
    op: allhands_op,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let reducer = Reducer::find(op)?;
            let buffers = list("buffers", buffers, count)?.iter().map(|&buffer| reducer.buffer("buffers[i]", buffer));
            let buffers = buffers.collect::<Result<Vec<_>>>()?;
            run!(group.all_reduce_coalesced | start_all_reduce_coalesced(; buffers, reducer.reduction), work)
        })
    }
}

/// Copies the `buffer` of `root` to every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_broadcast(
    group: Option<&allhands_group>,
    buffer: allhands_buffer,
    root: c_int,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let (buffer, root) = (buffer.to_raw("buffer")?, natural("root", root)?);
            run!(group.broadcast | start_broadcast(; buffer, root), work)
        })
    }
}

/// As `allhands_all_reduce`, but only `root` has an `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_reduce(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    op: allhands_op,
    root: c_int,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let (reducer, root) = (Reducer::find(op)?, natural("root", root)?);
            let output = if group.rank() == root { output } else { input.emptied() };
            let (input, output) = (reducer.buffer("input", input)?, reducer.buffer("output", output)?);
            run!(group.reduce_into | start_reduce_into(input; output, reducer.reduction, root), work)
        })
    }
}

/// Replaces `buffer` on rank r with the reduction of the buffers of ranks 0 to r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_scan(
    group: Option<&allhands_group>,
    buffer: allhands_buffer,
    op: allhands_op,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let reducer = Reducer::find(op)?;
            let buffer = reducer.buffer("buffer", buffer)?;
            run!(group.scan | start_scan(; buffer, reducer.reduction), work)
        })
    }
}

/// Fills `output` on every rank with all ranks' `input`, in rank order. Rank r gives `counts[r]` elements. `input` may
/// be this rank's block of `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_gather(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    counts: *const usize,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let (input, output) = (input.to_raw("input")?, output.to_raw("output")?);
            match per_rank(group, counts)? {
                None => run!(group.all_gather | start_all_gather(input; output), work),
                Some(counts) => run!(group.all_gather_uneven | start_all_gather_uneven(input; output, counts), work),
            }
        })
    }
}

/// Reduces all ranks' `input`, and leaves block r of the result, of `counts[r]` elements, in the `output` of rank r.
/// `output` may be this rank's block of `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_reduce_scatter(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    counts: *const usize,
    op: allhands_op,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let reducer = Reducer::find(op)?;
            let counts = per_rank(group, counts)?.map(|counts| reducer.counts(counts, input)).transpose()?;
            let (input, output) = (reducer.buffer("input", input)?, reducer.buffer("output", output)?);
            let op = reducer.reduction;
            match counts {
                None => run!(group.reduce_scatter | start_reduce_scatter(input; output, op), work),
                Some(counts) => {
                    run!(group.reduce_scatter_uneven | start_reduce_scatter_uneven(input; output, &counts, op), work)
                }
            }
        })
    }
}

/// As `allhands_all_gather`, but only `root` has an `output` and reads the `counts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_gather(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    counts: *const usize,
    root: c_int,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let root = natural("root", root)?;
            let output = if group.rank() == root { output } else { input.emptied() };
            let (input, output) = (input.to_raw("input")?, output.to_raw("output")?);
            match on_root(group, counts, root)? {
                None => run!(group.gather | start_gather(input; output, root), work),
                Some(counts) => run!(group.gather_uneven | start_gather_uneven(input; output, counts, root), work),
            }
        })
    }
}

/// Copies block r of `input`, of `counts[r]` elements, to the `output` of rank r. Only `root` has an `input` and reads
/// the `counts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_scatter(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    counts: *const usize,
    root: c_int,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let root = natural("root", root)?;
            let input = if group.rank() == root { input } else { output.emptied() };
            let (output, input) = (output.to_raw("output")?, input.to_raw("input")?);
            match on_root(group, counts, root)? {
                None => run!(group.scatter | start_scatter(input; output, root), work),
                Some(counts) => run!(group.scatter_uneven | start_scatter_uneven(input; output, counts, root), work),
            }
        })
    }
}

/// Copies block r of the `input` of rank s to block s of the `output` of rank r. This rank sends `input_counts[r]`
/// elements to rank r, and receives `output_counts[r]` from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_to_all(
    group: Option<&allhands_group>,
    input: allhands_buffer,
    output: allhands_buffer,
    input_counts: *const usize,
    output_counts: *const usize,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let (input, output) = (input.to_raw("input")?, output.to_raw("output")?);
            match (per_rank(group, input_counts)?, per_rank(group, output_counts)?) {
                (None, None) => run!(group.all_to_all | start_all_to_all(input; output), work),
                (Some(sent), Some(got)) => {
                    run!(group.all_to_all_uneven | start_all_to_all_uneven(input; output, sent, got), work)
                }
                _ => Err(Error::invalid("only one of `input_counts` and `output_counts` is NULL")),
            }
        })
    }
}

/// Ends once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_barrier(
    group: Option<&allhands_group>,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| match work {
            None => Ok(group.barrier()?),
            Some(work) => hand_over(group.start_barrier(), |()| None, work),
        })
    }
}

/// `counts` must be null, or have one for each rank.
unsafe fn per_rank<'a>(group: &Group, counts: *const usize) -> Result<Option<&'a [usize]>> {
    // SAFETY: the caller's promise.
    (!counts.is_null()).then(|| unsafe { list("counts", counts, group.size()) }).transpose()
}

/// As [`per_rank`] on `root`. Elsewhere it only matters whether there is a list.
unsafe fn on_root<'a>(group: &Group, counts: *const usize, root: usize) -> Result<Option<&'a [usize]>> {
    // SAFETY: the caller's promise.
    if group.rank() == root { unsafe { per_rank(group, counts) } } else { Ok((!counts.is_null()).then_some(&[])) }
}
