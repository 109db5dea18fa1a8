//! Sends f32 as bf16 between hosts, when the group has asked for that.
//!
//! Folding stays in f32. An allreduce also rounds each result where it is completed, so that the rank that made it has
//! the same bits as those that it is sent to.

use allhands_transport::Run;

use super::round::Step;
use crate::reduce::Term;

/// The memory for frames in their narrow form and operands in their wide one. It is bounded by one slot's traffic.
#[derive(Default)]
pub(super) struct Converter {
    outgoing: Vec<Vec<u16>>,
    incoming: Vec<Vec<f32>>,
}

impl Converter {
    /// The narrow form of `runs` of f32, for the slot's send of this `index`. A send that `is_repeated` finds it
    /// ready, since a slot's first attempt tries all of its sends.
    ///
    /// # Safety
    /// `runs` are readable.
    pub unsafe fn narrow(&mut self, index: usize, runs: &[Run], is_repeated: bool) -> Run {
        let frame = grown(&mut self.outgoing, index);
        if !is_repeated {
            frame.clear();
            for run in runs {
                // SAFETY: the caller's promise.
                frame.extend(
                    (0..run.bytes / 4).map(|at| to_bf16(unsafe { run.data.cast::<f32>().add(at).read_unaligned() })),
                );
            }
        }
        Run { data: frame.as_mut_ptr().cast(), bytes: size_of_val(&frame[..]) }
    }

    /// Points those of the `terms` of `step` that came narrowed at their wide form, which is `bytes` long.
    ///
    /// # Safety
    /// They are readable for half of that.
    pub unsafe fn widen(&mut self, step: &Step, terms: &mut [Term], bytes: usize) {
        for (index, term) in terms.iter_mut().enumerate() {
            if step.operands[index].peer().is_some_and(|peer| step.is_narrow(peer)) {
                let (wide, narrow) = (grown(&mut self.incoming, index), term.data.cast::<u16>());
                wide.clear();
                // SAFETY: the caller's promise.
                wide.extend((0..bytes / 4).map(|at| from_bf16(unsafe { narrow.add(at).read_unaligned() })));
                term.data = wide.as_ptr().cast();
            }
        }
    }
}

/// Rounds the f32 in `run` to values that bf16 can hold.
///
/// # Safety
/// `run` is writable.
pub(super) unsafe fn round(run: Run) {
    for at in 0..run.bytes / 4 {
        // SAFETY: the caller's promise.
        unsafe {
            let value = run.data.cast::<f32>().add(at);
            value.write_unaligned(from_bf16(to_bf16(value.read_unaligned())));
        }
    }
}

fn grown<T>(buffers: &mut Vec<Vec<T>>, index: usize) -> &mut Vec<T> {
    buffers.resize_with(buffers.len().max(index + 1), Vec::new);
    &mut buffers[index]
}

/// Rounds to nearest even, except that a finite value stays finite. It has no branch, so that loops over it vectorise.
#[inline]
fn to_bf16(value: f32) -> u16 {
    let (bits, magnitude) = (value.to_bits(), value.to_bits() & 0x7FFF_FFFF);
    let half = if magnitude < 0x7F7F_0000 { 0x7FFF + (bits >> 16 & 1) } else { 0 };
    let quiet = if magnitude > 0x7F80_0000 { 0x0040_0000 } else { 0 };
    (((bits + half) | quiet) >> 16) as u16
}

#[inline]
fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn narrowing_rounds_as_bf16_does_but_never_overflows() {
        for bits in (0..=0xFFFF).flat_map(|high| [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF].map(|low| high << 16 | low)) {
            let value = f32::from_bits(bits);
            let expected = match bf16::from_f32(value) {
                rounded if rounded.is_infinite() && value.is_finite() => bf16::MAX.copysign(rounded),
                rounded => rounded,
            };
            assert_eq!(to_bf16(value), expected.to_bits(), "{bits:#x}");
        }
    }
}
