//! The arithmetic and copying of one step.

use allhands_transport::{Mesh, Run};

use super::narrow;
use super::program::Step;
use crate::reduce::{Kernel, Term};

/// What [`combine`] works with.
pub(super) struct Tools<'a> {
    /// Needed by a step of several operands.
    pub kernel: Option<Kernel<'a>>,
    pub mesh: &'a Mesh,
    /// Only for its capacity.
    pub terms: &'a mut Vec<Term>,
}

/// Copies or folds a step's operands into its destination, cutting wherever any of them is not contiguous.
///
/// # Safety
/// `heads` has a place in `runs` for the destination and then for each operand, from which on they hold `bytes` of
/// valid memory and end only between elements. The destination is writable, and each part of it is either the same part
/// of an operand or overlaps none.
#[inline]
pub(super) unsafe fn combine(step: &Step, tools: Tools, mut bytes: usize, runs: &mut [Run], heads: &mut [usize]) {
    let Tools { kernel, mesh, terms } = tools;
    while bytes > 0 {
        let length = heads.iter().fold(bytes, |length, &head| length.min(runs[head].bytes));
        let destination = Run { data: runs[heads[0]].data, bytes: length };
        terms.clear();
        let operands = step.operands.iter().zip(&heads[1..]);
        terms.extend(operands.map(|(operand, &head)| Term { data: runs[head].data, weight: operand.weight }));
        // SAFETY: the caller's promise.
        unsafe {
            match (&terms[..], kernel) {
                ([source], _) if source.data == destination.data => {}
                ([source], _) => mesh.crew().copy(source.data, destination.data, length),
                (_, Some(kernel)) => kernel.fold_with(mesh.crew(), destination, terms),
                (_, None) => unreachable!("a step that folds has a kernel"),
            }
            if step.rounds_result {
                narrow::round(destination);
            }
        }
        bytes -= length;
        for head in heads.iter_mut() {
            let run = &mut runs[*head];
            *run = Run { data: run.data.wrapping_add(length), bytes: run.bytes - length };
            *head += usize::from(run.bytes == 0);
        }
    }
}
