//! The table of built-in kernels for each instruction set, and the choice among the sets.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::floats::{self, FloatFold};
use super::integers::{self, Integer, IntegerFold};
use super::interface::{Body, Entry, Instructions};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::vector::{Element, Holds};
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{Op, Term};
use crate::DType;

/// Every built-in kernel, compiled for one instruction set.
pub(super) struct InstructionSet {
    pub name: &'static str,
    pub is_available: fn() -> bool,
    entries: [[Option<Entry>; Op::ALL.len()]; DType::ALL.len()],
}

/// Fastest first. The last runs anywhere.
pub(super) static INSTRUCTION_SETS: &[InstructionSet] = &[
    #[cfg(target_arch = "x86_64")]
    InstructionSet::of::<Avx512>("avx512"),
    #[cfg(target_arch = "x86_64")]
    InstructionSet::of::<Avx2>("avx2"),
    #[cfg(target_arch = "aarch64")]
    InstructionSet::of::<Neon>("neon"),
    InstructionSet::of::<Portable>("portable"),
];

impl InstructionSet {
    #[inline]
    pub fn best() -> &'static Self {
        static BEST: LazyLock<&InstructionSet> = LazyLock::new(|| {
            INSTRUCTION_SETS.iter().find(|set| (set.is_available)()).expect("the portable set is always available")
        });
        &BEST
    }

    /// The kernel of `op` on `dtype`, if there is such a thing.
    #[inline]
    pub fn find(&self, dtype: DType, op: Op) -> Option<Entry> {
        self.entries[dtype as usize][op as usize]
    }

    const fn of<I: Instructions>(name: &'static str) -> Self {
        let mut entries = [[None; Op::ALL.len()]; DType::ALL.len()];
        let mut index = 0;
        while index < DType::ALL.len() * Op::ALL.len() {
            let (dtype, op) = (DType::ALL[index / Op::ALL.len()], Op::ALL[index % Op::ALL.len()]);
            entries[dtype as usize][op as usize] = entry::<I>(dtype, op);
            index += 1;
        }
        Self { name, is_available: I::is_available, entries }
    }
}

/// Plain arrays, which the compiler may vectorise with what the build's target always has.
struct Portable;

impl Instructions for Portable {
    type Singles = [f32; 8];
    type Doubles = [f64; 4];

    fn is_available() -> bool {
        true
    }

    unsafe fn enter<B: Body>(destination: *mut u8, terms: &[Term], count: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe { B::fold(destination, terms, count, ranks) }
    }
}

const fn entry<I: Instructions>(dtype: DType, op: Op) -> Option<Entry> {
    match dtype {
        DType::F16 => float_entry::<I, f16, I::Singles>(op),
        DType::Bf16 => float_entry::<I, bf16, I::Singles>(op),
        DType::F32 => float_entry::<I, f32, I::Singles>(op),
        DType::F64 => float_entry::<I, f64, I::Doubles>(op),
        DType::I8 => Some(integer_entry::<I, i8, u8>(op)),
        DType::I16 => Some(integer_entry::<I, i16, u16>(op)),
        DType::I32 => Some(integer_entry::<I, i32, u32>(op)),
        DType::I64 => Some(integer_entry::<I, i64, u64>(op)),
        DType::U8 => Some(integer_entry::<I, u8, u8>(op)),
        DType::U16 => Some(integer_entry::<I, u16, u16>(op)),
        DType::U32 => Some(integer_entry::<I, u32, u32>(op)),
        DType::U64 => Some(integer_entry::<I, u64, u64>(op)),
    }
}

const fn float_entry<I: Instructions, E: Element, L: Holds<E>>(op: Op) -> Option<Entry>
where
    [E::Float; 1]: Holds<E>,
{
    match op {
        Op::Sum => Some(I::enter::<FloatFold<E, L, floats::Sum>>),
        Op::Product => Some(I::enter::<FloatFold<E, L, floats::Product>>),
        Op::Min => Some(I::enter::<FloatFold<E, L, floats::Min>>),
        Op::Max => Some(I::enter::<FloatFold<E, L, floats::Max>>),
        Op::Avg => Some(I::enter::<FloatFold<E, L, floats::Mean>>),
        Op::BitAnd | Op::BitOr | Op::BitXor => None,
    }
}

/// Wrapping arithmetic ignores the sign and bitwise ops ignore the type, so many of these share their code.
const fn integer_entry<I: Instructions, E: Integer, Unsigned: Integer>(op: Op) -> Entry {
    match op {
        Op::Sum => I::enter::<IntegerFold<Unsigned, integers::Sum>>,
        Op::Product => I::enter::<IntegerFold<Unsigned, integers::Product>>,
        Op::Min => I::enter::<IntegerFold<E, integers::Min>>,
        Op::Max => I::enter::<IntegerFold<E, integers::Max>>,
        Op::Avg => integers::mean::<I, E, Unsigned>,
        Op::BitAnd => integers::bytewise::<I, Unsigned, integers::And>,
        Op::BitOr => integers::bytewise::<I, Unsigned, integers::Or>,
        Op::BitXor => integers::bytewise::<I, Unsigned, integers::Xor>,
    }
}
