//! Reductions, and the kernels that compute them.
//!
//! A [`Reduction`] is what the caller asks for. Joined with an element type it gives a [`Kernel`], which **folds** any
//! number of [`Term`]s into a destination in one pass.
//!
//! The built-in kernels in `floats` and `integers` are written once and compiled for each instruction set, and
//! `instructions` picks a set at run time. The compiler vectorises the integers' plain loops. Floats are converted and
//! held in registers across terms, which it does poorly, so they use the explicit vectors of `vector`, `x86`
//! and `neon`.

/// `for index in 0..count`, but several times faster in an unoptimised build, where a range is a chain of calls.
macro_rules! each {
    ($index:ident in $count:expr => $body:expr) => {{
        let mut $index = 0;
        while $index < $count {
            $body;
            $index += 1;
        }
    }};
}

/// An expression for each half of a pair. A closure would not be compiled with its caller's instructions.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! both {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

mod custom;
mod eviction;
mod floats;
mod instructions;
mod integers;
mod interface;
#[cfg(target_arch = "aarch64")]
mod neon;
mod op;
mod term;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use allhands_transport::{Run, ThreadPool};
use bytemuck::Pod;

use self::custom::Custom;
pub(crate) use self::eviction::Eviction;
use self::instructions::InstructionSet;
use self::interface::Entry;
pub use self::op::Op;
pub(crate) use self::term::Term;
use crate::DType;

/// How a collective combines the ranks' elements: an [`Op`], or a function of your own.
///
/// Calls take `impl Into<Reduction>`, so an `Op` is passed as it is. Cloning is cheap.
#[derive(Clone)]
pub struct Reduction(Kind);

#[derive(Clone)]
enum Kind {
    Builtin(Op),
    Custom(Arc<Custom>),
}

impl Reduction {
    /// A reduction by `function`, which folds its right slice into its left, element by element.
    ///
    /// It must be associative and commutative, and the same on every rank. It is called with two slices of equal
    /// length that hold some part of the buffers, and perhaps on another thread, so it should not block.
    ///
    /// ```
    /// // The greatest score, with the rank that has it.
    /// let best = allhands::Reduction::custom::<[u32; 2]>(|left, right| {
    ///     for (left, right) in left.iter_mut().zip(right) {
    ///         *left = (*left).max(*right);
    ///     }
    /// });
    /// ```
    pub fn custom<T: Pod>(function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Self {
        Self(Kind::Custom(Arc::new(Custom::new(function, false))))
    }

    /// As [`custom`](Self::custom), for a function that is not commutative: ranks are combined in order, and the left
    /// slice always holds the lower ones. That rules out some of the faster algorithms.
    pub fn ordered<T: Pod>(function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Self {
        Self(Kind::Custom(Arc::new(Custom::new(function, true))))
    }

    /// A reduction of elements whose size is known only at run time, for the C interface. `function` is given the left
    /// elements, the right ones and their number. Both lists are aligned for any type of that size, up to 64 bytes.
    #[doc(hidden)]
    pub fn untyped(
        element_bytes: NonZeroUsize,
        is_ordered: bool,
        function: impl Fn(*mut u8, *const u8, usize) + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Custom(Arc::new(Custom::untyped(element_bytes.get(), is_ordered, function))))
    }

    /// The op, unless this is a user's function.
    #[inline]
    pub(crate) fn op(&self) -> Option<Op> {
        match self.0 {
            Kind::Builtin(op) => Some(op),
            Kind::Custom(_) => None,
        }
    }

    /// Whether terms must be folded in rank order.
    #[inline]
    pub(crate) fn is_ordered(&self) -> bool {
        matches!(&self.0, Kind::Custom(custom) if custom.is_ordered)
    }

    /// The kernel for elements of `element_bytes`, which are numbers if they have a `dtype`. An average is complete
    /// when it holds `ranks` ranks.
    #[inline]
    pub(crate) fn kernel(
        &self,
        dtype: Option<DType>,
        element_bytes: usize,
        ranks: usize,
    ) -> Result<Kernel<'_>, String> {
        let kernel = match &self.0 {
            Kind::Builtin(op) => dtype
                .and_then(|dtype| InstructionSet::best().find(dtype, *op))
                .map(|fold| Code::Builtin { fold, ranks }),
            Kind::Custom(custom) => custom.takes(dtype, element_bytes).then_some(Code::Custom(custom)),
        };
        kernel.map(|code| Kernel { code, element_bytes }).ok_or_else(|| self.refusal(dtype, element_bytes))
    }

    #[cold]
    fn refusal(&self, dtype: Option<DType>, element_bytes: usize) -> String {
        let held = dtype.map_or_else(|| format!("{element_bytes}-byte elements"), |dtype| dtype.to_string());
        match (&self.0, dtype) {
            (Kind::Builtin(op), Some(_)) => format!("{op} needs integers, but the buffer holds {held}"),
            (Kind::Builtin(op), None) => {
                format!("{op} needs a built-in number type, but the buffer holds {held}; use Reduction::custom")
            }
            (Kind::Custom(custom), _) => {
                format!("the reduction's function takes {}, but the buffer holds {held}", custom.type_name)
            }
        }
    }
}

impl From<Op> for Reduction {
    #[inline]
    fn from(op: Op) -> Self {
        Self(Kind::Builtin(op))
    }
}

impl fmt::Debug for Reduction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Builtin(op) => op.fmt(formatter),
            Kind::Custom(custom) if custom.is_ordered => write!(formatter, "Ordered<{}>", custom.type_name),
            Kind::Custom(custom) => write!(formatter, "Custom<{}>", custom.type_name),
        }
    }
}

/// A reduction bound to an element type and to this processor.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<'a> {
    code: Code<'a>,
    element_bytes: usize,
}

#[derive(Clone, Copy)]
enum Code<'a> {
    Builtin { fold: Entry, ranks: usize },
    Custom(&'a Custom),
}

impl Kernel<'_> {
    /// Whether it runs a user's function.
    #[inline]
    pub(crate) fn is_custom(&self) -> bool {
        matches!(self.code, Code::Custom(_))
    }

    /// As [`fold`](Self::fold), sharing a large built-in reduction among the `pool`.
    ///
    /// # Safety
    ///
    /// As for `fold`.
    #[inline]
    pub(crate) unsafe fn fold_with(&self, pool: &ThreadPool, destination: Run, terms: &[Term]) {
        if self.is_custom() || !pool.would_split(destination.bytes) {
            // SAFETY: the caller's promise.
            return unsafe { self.fold(destination.data, terms, destination.bytes / self.element_bytes) };
        }
        let shared = &destination;
        pool.split(destination.bytes, |part| {
            let terms = Term::shifted(terms, part.start);
            // SAFETY: the caller's promise covers each part, and parts begin between numbers.
            unsafe { self.fold(shared.data.add(part.start), &terms, part.len() / self.element_bytes) };
        });
    }

    /// Combines `count` elements of two or more `terms`, left to right, into `destination`.
    ///
    /// An average whose weights add up to fewer than all ranks is a partial result, good only as a later term with
    /// that total weight. A panic in a user's function passes through to the caller.
    ///
    /// # Safety
    ///
    /// Each term must be readable, and `destination` writable, for `count` elements. `destination` is either the very
    /// memory of one term, or overlaps none. Nothing needs to be aligned. No reference to this memory is made and no
    /// address depends on its contents, so a process that scribbles on a shared term can only spoil the result.
    #[inline]
    pub(crate) unsafe fn fold(&self, destination: *mut u8, terms: &[Term], count: usize) {
        debug_assert!(terms.len() >= 2);
        match self.code {
            // SAFETY: the caller vouches for the memory, and `fold` came from an instruction set that was detected.
            Code::Builtin { fold, ranks } => unsafe { fold(destination, terms, count, ranks) },
            // SAFETY: the caller vouches for the memory, whose elements have the size that the function takes.
            Code::Custom(custom) => unsafe { custom.fold(destination, terms, count) },
        }
    }
}

/// The name of the instruction set that kernels use on this processor.
pub(crate) fn instruction_set() -> &'static str {
    InstructionSet::best().name
}
