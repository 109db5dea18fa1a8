//! The kernels for floats.

use std::marker::PhantomData;

use super::interface::Body;
use super::term::{Term, total_weight};
use super::vector::{Element, Float, Holds, Vector};

/// Folds floats `E` by rule `R`, a vector `L` at a time and then singly.
///
/// Each step takes all the terms through registers before it stores. So 16-bit floats are rounded only once, and the
/// destination may be any term.
pub(super) struct FloatFold<E, L, R>(PhantomData<(E, L, R)>);

impl<E: Element, L: Holds<E>, R: Rule> Body for FloatFold<E, L, R>
where
    [E::Float; 1]: Holds<E>,
{
    #[inline(always)]
    unsafe fn fold(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe {
            match *terms {
                // In a local copy of known length, the loop over terms unrolls and their addresses stay in registers.
                [left, right] => sweep::<E, L, R>(destination.cast(), &[left, right], count, ranks),
                _ => sweep::<E, L, R>(destination.cast(), terms, count, ranks),
            }
        }
    }
}

#[inline(always)]
unsafe fn sweep<E: Element, L: Holds<E>, R: Rule>(destination: *mut E, terms: &[Term], count: usize, ranks: usize)
where
    [E::Float; 1]: Holds<E>,
{
    let rule = R::new(terms, ranks);
    let singles = count % L::COUNT;
    // SAFETY: the two loops cover `count` elements, for which the caller vouches, as it does for `L`'s instructions.
    unsafe {
        each!(step in count / L::COUNT => {
            let start = step * L::COUNT;
            rule.apply::<E, L>(terms, start).store(destination.add(start));
        });
        each!(single in singles => {
            let start = count - singles + single;
            rule.apply::<E, [E::Float; 1]>(terms, start).store(destination.add(start));
        });
    }
}

/// An op on floats. No element's result depends on another's, or on how many there are.
pub(super) trait Rule {
    fn new(terms: &[Term], ranks: usize) -> Self;

    /// Folds `L::COUNT` elements from `start` on. Every term must hold them, and the processor must have `L`.
    unsafe fn apply<E: Element, L: Holds<E>>(&self, terms: &[Term], start: usize) -> L;
}

macro_rules! rules {
    ($($rule:ident => $combine:ident),*) => {$(
        pub(super) struct $rule;

        impl Rule for $rule {
            #[inline(always)]
            fn new(_: &[Term], _: usize) -> Self {
                Self
            }

            #[inline(always)]
            unsafe fn apply<E: Element, L: Holds<E>>(&self, terms: &[Term], start: usize) -> L {
                // SAFETY: the caller vouches for the terms and the processor.
                unsafe {
                    let mut total = load::<E, L>(&terms[0], start);
                    each!(index in terms.len() - 1 => total = total.$combine(load::<E, L>(&terms[index + 1], start)));
                    total
                }
            }
        }
    )*};
}
rules!(Sum => add, Product => multiply, Min => least, Max => greatest);

/// The average.
///
/// A partial result of weight w is stored as its sum over 2^⌈log₂ w⌉. That is no larger than its greatest input, loses
/// no bit short of underflow, and for w = 1 is the input itself. A fold scales its terms back to sums, adds them and
/// divides: by the number of ranks if it holds them all, else by its own power of two.
pub(super) struct Mean {
    divisor: usize,
    /// ⌈log₂ divisor⌉.
    exponent: i32,
}

impl Rule for Mean {
    #[inline(always)]
    fn new(terms: &[Term], ranks: usize) -> Self {
        let weight = total_weight(terms);
        let exponent = exponent(weight);
        Self { divisor: if weight == ranks { ranks } else { 1 << exponent }, exponent }
    }

    #[inline(always)]
    unsafe fn apply<E: Element, L: Holds<E>>(&self, terms: &[Term], start: usize) -> L {
        // SAFETY: the caller vouches for the terms and the processor.
        unsafe {
            let mean = self.divide(scaled_sum::<E, L>(terms, start, 0), 0);
            if mean.all_within(E::LIMIT) {
                return mean;
            }
            // The terms' scales add up to less than twice the result's, and one more bit absorbs rounding. So with this
            // much headroom, only an infinite term makes an infinite sum.
            let headroom = self.exponent + 2;
            let small_sum = scaled_sum::<E, L>(terms, start, headroom);
            // The mean of finite numbers is within the limit: only rounding can carry it past.
            let clamped = self.divide(small_sum, headroom).least(L::splat(E::LIMIT)).greatest(L::splat(-E::LIMIT));
            let rescued = small_sum.select_within(E::Float::MAX, clamped, small_sum);
            // Headroom costs tiny numbers their low bits, so only the elements that need it take this result.
            mean.select_within(E::LIMIT, mean, rescued)
        }
    }
}

impl Mean {
    /// Divides a [`scaled_sum`] by the divisor, and takes out its headroom. The processor must have `L`.
    #[inline(always)]
    unsafe fn divide<L: Vector>(&self, sum: L, headroom: i32) -> L {
        // SAFETY: the caller vouches for the processor.
        unsafe {
            if self.divisor == 1 << self.exponent {
                // The same bits, several times sooner.
                sum.multiply(L::splat(Float::two_to_the(headroom - self.exponent)))
            } else {
                sum.divide(L::splat(L::Float::from_count(self.divisor) * Float::two_to_the(-headroom)))
            }
        }
    }
}

/// The sum of all the ranks that partial averages hold, over two to the power `headroom`.
#[inline(always)]
unsafe fn scaled_sum<E: Element, L: Holds<E>>(terms: &[Term], start: usize, headroom: i32) -> L {
    // SAFETY: the caller vouches for the terms and the processor.
    unsafe {
        let mut total = load_scaled::<E, L>(&terms[0], start, headroom);
        each!(index in terms.len() - 1 => total = total.add(load_scaled::<E, L>(&terms[index + 1], start, headroom)));
        total
    }
}

#[inline(always)]
unsafe fn load_scaled<E: Element, L: Holds<E>>(term: &Term, start: usize, headroom: i32) -> L {
    // SAFETY: the caller vouches for the term and the processor.
    unsafe {
        let elements = load::<E, L>(term, start);
        if term.weight == 1 && headroom == 0 {
            return elements;
        }
        elements.multiply(L::splat(Float::two_to_the(exponent(term.weight) - headroom)))
    }
}

#[inline(always)]
unsafe fn load<E: Element, L: Holds<E>>(term: &Term, start: usize) -> L {
    // SAFETY: the caller vouches for the term and the processor.
    unsafe { L::load(term.data.cast::<E>().add(start)) }
}

/// ⌈log₂ weight⌉, for a weight of at least 1.
#[inline(always)]
fn exponent(weight: usize) -> i32 {
    (usize::BITS - (weight - 1).leading_zeros()) as i32
}
