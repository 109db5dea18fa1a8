//! The kernels for integers.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};
use std::ptr;

use super::interface::{Body, Instructions};
use super::term::{TILE_BYTES, Term, total_weight};

/// Folds integers `E` by rule `R`.
///
/// Every rule is exact and commutative, so terms can be taken in any order. The destination gathers them one at a time,
/// a tile at a time, which leaves it in the cache between them.
pub(super) struct IntegerFold<E, R>(PhantomData<(E, R)>);

impl<E: Integer, R: Rule> Body for IntegerFold<E, R> {
    #[inline(always)]
    unsafe fn fold(destination: *mut u8, terms: &[Term], count: usize, _ranks: usize) {
        let in_place = terms.iter().any(|term| term.data == destination);
        let mut start = 0;
        while start < count {
            let length = (count - start).min(TILE_BYTES / size_of::<E>());
            // SAFETY: the caller vouches for `count` elements of all the memory, and any bits make an integer.
            unsafe {
                let total = elements::<E>(destination, start, length);
                let tile = |term: &Term| elements::<E>(term.data, start, length);
                // The compiler guards a vectorised loop with a test for overlap, so the term that is the destination
                // must be read through `total`.
                let mut rest = terms;
                if !in_place {
                    let (left, right) = (tile(&terms[0]), tile(&terms[1]));
                    each!(index in length => (*total)[index].0 = R::combine((*left)[index].0, (*right)[index].0));
                    rest = &terms[2..];
                }
                for term in rest.iter().filter(|term| term.data != destination) {
                    let next = tile(term);
                    each!(index in length => (*total)[index].0 = R::combine((*total)[index].0, (*next)[index].0));
                }
            }
            start += length;
        }
    }
}

/// The [`Entry`](super::Entry) of a bitwise rule.
pub(super) unsafe fn bytewise<I: Instructions, E, R: Rule>(
    destination: *mut u8,
    terms: &[Term],
    count: usize,
    ranks: usize,
) {
    // SAFETY: this is the same memory, counted in bytes.
    unsafe { I::enter::<IntegerFold<u8, R>>(destination, terms, count * size_of::<E>(), ranks) }
}

/// The [`Entry`](super::Entry) of the average. x86 and NEON cannot divide vectors of integers, so the division has a
/// plain pass of its own.
pub(super) unsafe fn mean<I: Instructions, E: Integer, Unsigned: Integer>(
    destination: *mut u8,
    terms: &[Term],
    count: usize,
    ranks: usize,
) {
    // SAFETY: the caller vouches for `count` elements of all the memory, and `Unsigned` has the size of `E`.
    unsafe {
        I::enter::<IntegerFold<Unsigned, Sum>>(destination, terms, count, ranks);
        if total_weight(terms) == ranks {
            let total = elements::<E>(destination, 0, count);
            each!(index in count => (*total)[index].0 = E::divided_by((*total)[index].0, ranks));
        }
    }
}

#[repr(C, packed)]
struct Unaligned<E>(E);

/// Part of a buffer, as a raw slice: indexing it makes no reference.
#[inline(always)]
fn elements<E>(data: *const u8, start: usize, length: usize) -> *mut [Unaligned<E>] {
    ptr::slice_from_raw_parts_mut(data.cast::<Unaligned<E>>().cast_mut().wrapping_add(start), length)
}

/// An op on integers.
pub(super) trait Rule {
    fn combine<E: Integer>(left: E, right: E) -> E;
}

macro_rules! rules {
    ($($rule:ident => |$left:ident, $right:ident| $result:expr),* $(,)?) => {$(
        pub(super) struct $rule;

        impl Rule for $rule {
            #[inline(always)]
            fn combine<E: Integer>($left: E, $right: E) -> E {
                $result
            }
        }
    )*};
}
rules! {
    Sum => |left, right| left.wrapping_add(right),
    Product => |left, right| left.wrapping_mul(right),
    Min => |left, right| if right < left { right } else { left },
    Max => |left, right| if right > left { right } else { left },
    And => |left, right| left & right,
    Or => |left, right| left | right,
    Xor => |left, right| left ^ right,
}

pub(super) trait Integer:
    Copy + Ord + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    fn wrapping_add(self, other: Self) -> Self;
    fn wrapping_mul(self, other: Self) -> Self;
    /// Truncates. The divisor need not fit the type, but is at least 1.
    fn divided_by(self, ranks: usize) -> Self;
}

macro_rules! integers {
    ($($integer:ty as $widest:ty),*) => {$(
        impl Integer for $integer {
            #[inline(always)]
            fn wrapping_add(self, other: Self) -> Self {
                <$integer>::wrapping_add(self, other)
            }

            #[inline(always)]
            fn wrapping_mul(self, other: Self) -> Self {
                <$integer>::wrapping_mul(self, other)
            }

            #[inline(always)]
            fn divided_by(self, ranks: usize) -> Self {
                (self as $widest / ranks as $widest) as Self
            }
        }
    )*};
}
integers!(i8 as i64, i16 as i64, i32 as i64, i64 as i64, u8 as u64, u16 as u64, u32 as u64, u64 as u64);
