//! The table of built-in kernels, and the loop that they share.

use half::{bf16, f16};

use super::instructions::Instructions;
use super::number::{Element, Float, Integer};
use super::rules::{And, Max, Mean, Min, Or, Product, Rule, Sum, Xor, total_weight};
use super::{Op, Term};
use crate::DType;

/// Has the contract of [`Kernel::fold`](super::Kernel::fold), and needs the instruction set that it was made for.
pub(super) type Fold = unsafe fn(destination: *mut u8, terms: &[Term], count: usize, ranks: usize);

/// The kernel of `op` on `dtype`. The lane counts make an accumulator 128 bytes: enough independent work to hide
/// latency, and still only half of SSE2's registers.
pub(super) fn find<I: Instructions>(dtype: DType, op: Op) -> Option<Fold> {
    match dtype {
        DType::F16 => of_floats::<I, f16, 32>(op),
        DType::Bf16 => of_floats::<I, bf16, 32>(op),
        DType::F32 => of_floats::<I, f32, 32>(op),
        DType::F64 => of_floats::<I, f64, 16>(op),
        DType::I8 => Some(of_integers::<I, i8, u8, 128>(op)),
        DType::I16 => Some(of_integers::<I, i16, u16, 64>(op)),
        DType::I32 => Some(of_integers::<I, i32, u32, 32>(op)),
        DType::I64 => Some(of_integers::<I, i64, u64, 16>(op)),
        DType::U8 => Some(of_integers::<I, u8, u8, 128>(op)),
        DType::U16 => Some(of_integers::<I, u16, u16, 64>(op)),
        DType::U32 => Some(of_integers::<I, u32, u32, 32>(op)),
        DType::U64 => Some(of_integers::<I, u64, u64, 16>(op)),
    }
}

fn of_floats<I: Instructions, E: Element<Wide: Float>, const LANES: usize>(op: Op) -> Option<Fold> {
    match op {
        Op::Sum => Some(I::fold::<Sum<E>, LANES>),
        Op::Product => Some(I::fold::<Product<E>, LANES>),
        Op::Min => Some(I::fold::<Min<E>, LANES>),
        Op::Max => Some(I::fold::<Max<E>, LANES>),
        Op::Avg => Some(I::fold::<Mean<E>, LANES>),
        Op::BitAnd | Op::BitOr | Op::BitXor => None,
    }
}

/// Wrapping arithmetic ignores the sign and bitwise ops ignore the type, so many of these share their code.
fn of_integers<I: Instructions, E: Element + Integer, Unsigned: Element, const LANES: usize>(op: Op) -> Fold {
    match op {
        Op::Sum => I::fold::<Sum<Unsigned>, LANES>,
        Op::Product => I::fold::<Product<Unsigned>, LANES>,
        Op::Min => I::fold::<Min<E>, LANES>,
        Op::Max => I::fold::<Max<E>, LANES>,
        Op::Avg => integer_mean::<I, E, Unsigned, LANES>,
        Op::BitAnd => bytewise::<I, And<u8>, Unsigned>,
        Op::BitOr => bytewise::<I, Or<u8>, Unsigned>,
        Op::BitXor => bytewise::<I, Xor<u8>, Unsigned>,
    }
}

/// Applies a rule to whole buffers: `LANES` elements at a time, then eight, then one.
#[inline(always)]
pub(super) unsafe fn fold<I: Instructions, R: Rule, const LANES: usize>(
    destination: *mut u8,
    terms: &[Term],
    count: usize,
    ranks: usize,
) {
    let rule = R::new(terms, ranks);
    // SAFETY: the caller vouches for `count` elements of all the memory, and for the processor.
    unsafe {
        let mut done = 0;
        if count >= 8 {
            done = match *terms {
                // In a local copy of known length, the loop over terms unrolls and their addresses stay in registers.
                [left, right] => sweep::<I, R, LANES>(&rule, destination, &[left, right], 0, count),
                _ => sweep::<I, R, LANES>(&rule, destination, terms, 0, count),
            };
            done = sweep::<I, R, 8>(&rule, destination, terms, done, count);
        }
        sweep::<I, R, 1>(&rule, destination, terms, done, count);
    }
}

/// Folds from `start` for as long as `LANES` elements are left before `end`, and says where it stopped.
///
/// A step reads all its terms before it writes, which is what lets the destination be one of them. A plain loop would
/// not do: the compiler guards its vector form with a test for overlap, and would run that case an element at a time.
#[inline(always)]
unsafe fn sweep<I: Instructions, R: Rule, const LANES: usize>(
    rule: &R,
    destination: *mut u8,
    terms: &[Term],
    mut start: usize,
    end: usize,
) -> usize {
    while end - start >= LANES {
        // SAFETY: these elements are before `end`, up to which the caller vouches for the memory.
        unsafe {
            let lanes = rule.apply::<I, LANES>(terms, start);
            destination.cast::<R::Element>().add(start).cast::<[R::Element; LANES]>().write_unaligned(lanes);
        }
        start += LANES;
    }
    start
}

unsafe fn bytewise<I: Instructions, R: Rule<Element = u8>, E>(
    destination: *mut u8,
    terms: &[Term],
    count: usize,
    ranks: usize,
) {
    // SAFETY: this is the same memory, counted in bytes.
    unsafe { I::fold::<R, 128>(destination, terms, count * size_of::<E>(), ranks) }
}

/// No processor divides vectors of integers, so the division has a plain pass of its own.
unsafe fn integer_mean<I: Instructions, E: Integer, Unsigned: Element, const LANES: usize>(
    destination: *mut u8,
    terms: &[Term],
    count: usize,
    ranks: usize,
) {
    // SAFETY: the caller vouches for `count` elements of all the memory, and `Unsigned` has the size of `E`.
    unsafe {
        I::fold::<Sum<Unsigned>, LANES>(destination, terms, count, ranks);
        if total_weight(terms) == ranks {
            for index in 0..count {
                let element = destination.cast::<E>().add(index);
                element.write_unaligned(element.read_unaligned().divided_by(ranks));
            }
        }
    }
}
