//! What each op computes, a few lanes at a time.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use super::Term;
use super::instructions::Instructions;
use super::number::{Arithmetic, Element, Float, each_lane};

/// An op on one type. No lane's result depends on another's, or on how many there are.
pub(super) trait Rule {
    type Element: Element;

    fn new(terms: &[Term], ranks: usize) -> Self;

    /// Folds `LANES` elements from index `start` on. Every term must hold them, and the processor must have `I`.
    unsafe fn apply<I: Instructions, const LANES: usize>(&self, terms: &[Term], start: usize)
    -> [Self::Element; LANES];
}

macro_rules! rules {
    ($($rule:ident: $bound:path => $combine:ident),* $(,)?) => {$(
        pub(super) struct $rule<E>(PhantomData<E>);

        impl<E: Element<Wide = W>, W: Copy + $bound> Rule for $rule<E> {
            type Element = E;

            #[inline(always)]
            fn new(_: &[Term], _: usize) -> Self {
                Self(PhantomData)
            }

            #[inline(always)]
            unsafe fn apply<I: Instructions, const LANES: usize>(&self, terms: &[Term], start: usize) -> [E; LANES] {
                // SAFETY: the caller vouches for the terms and the processor.
                unsafe {
                    let mut total = load::<I, E, LANES>(&terms[0], start);
                    for term in &terms[1..] {
                        let next = load::<I, E, LANES>(term, start);
                        each_lane!(lane in LANES => total[lane] = total[lane].$combine(next[lane]));
                    }
                    E::narrow::<I, LANES>(total)
                }
            }
        }
    )*};
}
rules! {
    Sum: Arithmetic => sum,
    Product: Arithmetic => product,
    Min: Arithmetic => least,
    Max: Arithmetic => greatest,
    And: BitAnd<Output = W> => bitand,
    Or: BitOr<Output = W> => bitor,
    Xor: BitXor<Output = W> => bitxor,
}

/// The average of floats.
///
/// A partial result of weight w is stored as its sum over 2^⌈log₂ w⌉. That is no larger than its greatest input, loses
/// no bit short of underflow, and for w = 1 is the input itself. A fold scales its terms back to sums, adds them and
/// divides: by the number of ranks if it holds them all, else by its own power of two.
pub(super) struct Mean<E: Element> {
    divisor: E::Wide,
    /// Stands in for a divisor that is a power of two: the same bits, several times sooner.
    reciprocal: Option<E::Wide>,
    /// Dividing every sum by two to this power makes overflow impossible.
    headroom: i32,
}

impl<E: Element<Wide = W>, W: Float> Rule for Mean<E> {
    type Element = E;

    #[inline(always)]
    fn new(terms: &[Term], ranks: usize) -> Self {
        let weight = total_weight(terms);
        let exponent = exponent(weight);
        let divisor = if weight == ranks { ranks } else { 1 << exponent };
        Self {
            divisor: W::from_count(divisor),
            reciprocal: divisor.is_power_of_two().then_some(W::two_to_the(-exponent)),
            // The terms' scales add up to less than twice the result's, and one more bit absorbs rounding.
            headroom: exponent + 2,
        }
    }

    #[inline(always)]
    unsafe fn apply<I: Instructions, const LANES: usize>(&self, terms: &[Term], start: usize) -> [E; LANES] {
        // SAFETY: the caller vouches for the terms and the processor.
        unsafe {
            let mut mean = scaled_sum::<I, E, LANES>(terms, start, 0);
            match self.reciprocal {
                Some(reciprocal) => each_lane!(lane in LANES => mean[lane] = mean[lane] * reciprocal),
                None => each_lane!(lane in LANES => mean[lane] = mean[lane] / self.divisor),
            }
            let mut all_fit = true;
            each_lane!(lane in LANES => all_fit &= mean[lane].magnitude() <= E::LIMIT);
            if !all_fit {
                // Scaling down first would cost tiny numbers their low bits, so only lanes that need it take this result.
                let small = scaled_sum::<I, E, LANES>(terms, start, self.headroom);
                each_lane!(lane in LANES => mean[lane] = self.rescue(mean[lane], small[lane]));
            }
            E::narrow::<I, LANES>(mean)
        }
    }
}

impl<E: Element<Wide = W>, W: Float> Mean<E> {
    /// `mean` if it fits the type, else the mean made from `small_sum`, the sum with headroom.
    #[inline(always)]
    fn rescue(&self, mean: W, small_sum: W) -> W {
        // The mean of finite numbers is within the limit: only rounding can carry it past.
        let quotient = small_sum / (self.divisor * W::two_to_the(-self.headroom));
        let quotient = if quotient > E::LIMIT { E::LIMIT } else { quotient };
        let quotient = if quotient < -E::LIMIT { -E::LIMIT } else { quotient };
        let rescued = if small_sum.magnitude() < W::INFINITY { quotient } else { small_sum };
        if mean.magnitude() <= E::LIMIT { mean } else { rescued }
    }
}

/// The sum of all the ranks that partial averages hold, over two to the power `headroom`.
#[inline(always)]
unsafe fn scaled_sum<I: Instructions, E: Element<Wide: Float>, const LANES: usize>(
    terms: &[Term],
    start: usize,
    headroom: i32,
) -> [E::Wide; LANES] {
    // SAFETY: the caller vouches for the terms and the processor.
    unsafe {
        let mut total = load::<I, E, LANES>(&terms[0], start);
        let scale = E::Wide::two_to_the(exponent(terms[0].weight) - headroom);
        each_lane!(lane in LANES => total[lane] = total[lane] * scale);
        for term in &terms[1..] {
            let next = load::<I, E, LANES>(term, start);
            let scale = E::Wide::two_to_the(exponent(term.weight) - headroom);
            each_lane!(lane in LANES => total[lane] = total[lane] + next[lane] * scale);
        }
        total
    }
}

#[inline(always)]
pub(super) fn total_weight(terms: &[Term]) -> usize {
    terms.iter().map(|term| term.weight).sum()
}

/// ⌈log₂ weight⌉.
#[inline(always)]
fn exponent(weight: usize) -> i32 {
    ((weight.wrapping_sub(1) << 1) | 1).ilog2() as i32
}

#[inline(always)]
unsafe fn load<I: Instructions, E: Element, const LANES: usize>(term: &Term, start: usize) -> [E::Wide; LANES] {
    // SAFETY: the caller vouches for the term and the processor, and any bits make a number.
    unsafe { E::widen::<I, LANES>(term.data.cast::<E>().add(start).cast::<[E; LANES]>().read_unaligned()) }
}
