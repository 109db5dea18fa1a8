//! What the generic kernels and the instruction sets know of each other.

use half::{bf16, f16};

use super::term::Term;
use super::vector::Holds;

/// Has the contract of [`Kernel::fold`](super::Kernel::fold), and needs the instruction set that it was compiled for.
pub(super) type Entry = unsafe fn(destination: *mut u8, terms: &[Term], count: usize, ranks: usize);

/// What an instruction set brings to the generic kernels.
pub(super) trait Instructions {
    type Singles: Holds<f16> + Holds<bf16> + Holds<f32>;
    type Doubles: Holds<f64>;

    fn is_available() -> bool;

    /// An [`Entry`]: calls `B::fold`, and so has it compiled with these instructions.
    unsafe fn enter<B: Body>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize);
}

/// The source of a kernel. It and all that it calls are `inline(always)`, to take on their caller's instruction set.
pub(super) trait Body {
    /// Has the contract of an [`Entry`].
    unsafe fn fold(destination: *mut u8, terms: &[Term], count: usize, ranks: usize);
}
