//! Compares every kernel that this processor can run with a serial reference that shares no code with it.

use std::sync::LazyLock;

use bytemuck::{cast_slice, pod_read_unaligned};
use half::{bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::instructions::INSTRUCTION_SETS;
use super::*;

const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];

static SETS: LazyLock<Vec<&InstructionSet>> = LazyLock::new(|| {
    let (available, missing): (Vec<&InstructionSet>, _) = INSTRUCTION_SETS.iter().partition(|set| (set.is_available)());
    for set in missing {
        crate::skip::because(&format!("this processor cannot run the {} kernels", set.name));
    }
    available
});

/// The bits of one element of any type.
type Bits = u64;

/// Where a fold's buffers lie.
#[derive(Clone, Copy, Debug, Default)]
struct Placement {
    /// The term that is also the destination.
    in_place: Option<usize>,
    misalignment: usize,
}

/// Folds `terms`, each with its weight, and checks that nothing but the destination changed.
fn fold_bytes(kernel: Kernel, terms: &[(&[u8], usize)], count: usize, placement: Placement) -> Vec<u8> {
    const GAP: [u8; 8] = [0xa5; 8];
    let bytes = terms[0].0.len();
    let mut memory = vec![0; placement.misalignment];
    let mut starts = Vec::new();
    for data in terms.iter().map(|term| term.0).chain([&vec![0x5a; bytes][..]]) {
        memory.extend(GAP);
        starts.push(memory.len());
        memory.extend(data);
    }
    memory.extend(GAP);

    let before = memory.clone();
    let base = memory.as_mut_ptr();
    let start = starts[placement.in_place.unwrap_or(terms.len())];
    let terms: Vec<_> =
        terms.iter().zip(starts).map(|(term, start)| Term { data: base.wrapping_add(start), weight: term.1 }).collect();
    // SAFETY: each buffer holds `count` elements, and the destination is one of them.
    unsafe { kernel.fold(base.add(start), &terms, count) };
    assert!(memory[..start] == before[..start] && memory[start + bytes..] == before[start + bytes..]);
    memory[start..start + bytes].to_vec()
}

/// The result of a built-in op, which must be the same on every instruction set.
fn fold(dtype: DType, op: Op, terms: &[(Vec<Bits>, usize)], ranks: usize, placement: Placement) -> Vec<Bits> {
    let encode = |values: &[Bits]| -> Vec<u8> {
        match dtype.bytes() {
            1 => values.iter().map(|&bits| bits as u8).collect(),
            2 => values.iter().flat_map(|&bits| (bits as u16).to_ne_bytes()).collect(),
            4 => values.iter().flat_map(|&bits| (bits as u32).to_ne_bytes()).collect(),
            _ => cast_slice(values).to_vec(),
        }
    };
    let decode = |bytes: &[u8]| match bytes.len() {
        1 => bytes[0].into(),
        2 => pod_read_unaligned::<u16>(bytes).into(),
        4 => pod_read_unaligned::<u32>(bytes).into(),
        _ => pod_read_unaligned::<u64>(bytes),
    };
    let encoded: Vec<_> = terms.iter().map(|term| encode(&term.0)).collect();
    let encoded: Vec<_> = encoded.iter().zip(terms).map(|(bytes, term)| (&bytes[..], term.1)).collect();
    let mut results = SETS.iter().map(|set| {
        let kernel =
            Kernel { code: Code::Builtin { fold: set.find(dtype, op).unwrap(), ranks }, element_bytes: dtype.bytes() };
        (set.name, fold_bytes(kernel, &encoded, terms[0].0.len(), placement))
    });
    let (first_set, first) = results.next().unwrap();
    for (set, result) in results {
        let byte = result.iter().zip(&first).position(|(one, other)| one != other);
        assert_eq!(byte, None, "{op} of {dtype} differs between {first_set} and {set}");
    }
    first.chunks(dtype.bytes()).map(decode).collect()
}

/// Folds the inputs of all ranks at once and compares the result with the reference.
fn check(dtype: DType, op: Op, inputs: Vec<Vec<Bits>>, placement: Placement) {
    let terms: Vec<_> = inputs.into_iter().map(|input| (input, 1)).collect();
    for (index, result) in fold(dtype, op, &terms, terms.len(), placement).into_iter().enumerate() {
        let column: Vec<_> = terms.iter().map(|term| term.0[index]).collect();
        match reference(dtype, op, &column) {
            Some(expected) => assert_eq!(result, expected, "{op} of {dtype} {column:x?} at {index}"),
            None => assert_near_mean(dtype, result, &column),
        }
    }
}

/// `None` for a mean of finite numbers whose serial sum overflows, since its bits are not specified.
fn reference(dtype: DType, op: Op, column: &[Bits]) -> Option<Bits> {
    if !dtype.is_float() {
        return Some(integer_reference(dtype, op, column));
    }
    // An f64 has enough bits that rounding its sums, products and quotients again gives exactly those of f32.
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let values = column.iter().map(|&bits| to_f64(dtype, bits));
    let total = values.clone().reduce(|left, right| match op {
        Op::Sum | Op::Avg => round(left + right),
        Op::Product => round(left * right),
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        Op::Min => std::cmp::min_by(left, right, f64::total_cmp),
        _ => std::cmp::max_by(left, right, f64::total_cmp),
    })?;
    let result = match op {
        Op::Avg if total.is_finite() => round(total / column.len() as f64),
        Op::Avg => values.filter(|value| !value.is_finite()).reduce(|left, right| left + right)?,
        _ => total,
    };
    Some(from_f64(dtype, result))
}

fn integer_reference(dtype: DType, op: Op, column: &[Bits]) -> Bits {
    let unused = 128 - 8 * dtype.bytes();
    let wrap = |value: i128| match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    };
    let total = column.iter().map(|&bits| wrap(bits.into())).reduce(|left, right| match op {
        Op::Sum | Op::Avg => wrap(left + right),
        Op::Product => wrap(left.wrapping_mul(right)),
        Op::Min => left.min(right),
        Op::Max => left.max(right),
        Op::BitAnd => left & right,
        Op::BitOr => left | right,
        Op::BitXor => left ^ right,
    });
    let divisor = if op == Op::Avg { column.len() as i128 } else { 1 };
    (total.unwrap() / divisor) as Bits & mask(dtype)
}

fn mask(dtype: DType) -> Bits {
    Bits::MAX >> (64 - 8 * dtype.bytes())
}

fn to_f64(dtype: DType, bits: Bits) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f64_const(),
        DType::Bf16 => bf16::from_bits(bits as u16).to_f64_const(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn from_f64(dtype: DType, value: f64) -> Bits {
    let (double, single) = if value.is_nan() { (f64::NAN, f32::NAN) } else { (value, value as f32) };
    match dtype {
        DType::F16 => f16::from_f32_const(single).to_bits().into(),
        DType::Bf16 => bf16::from_f32_const(single).to_bits().into(),
        DType::F32 => single.to_bits().into(),
        _ => double.to_bits(),
    }
}

/// The greatest finite float. The next bits are infinity's.
fn limit(dtype: DType) -> Bits {
    from_f64(dtype, f64::INFINITY) - 1
}

/// Allows a rounding error for each rank, at the size of the greatest input.
#[track_caller]
fn assert_near_mean(dtype: DType, result: Bits, column: &[Bits]) {
    let values = column.iter().map(|&bits| to_f64(dtype, bits));
    let half_mean: f64 = values.clone().map(|value| value / (2 * column.len()) as f64).sum();
    let epsilon = to_f64(dtype, from_f64(dtype, 1.0) + 1) - 1.0;
    let unit = values.map(f64::abs).fold(0.0, f64::max) * epsilon + 4.0 * to_f64(dtype, 1);
    let result = to_f64(dtype, result);
    let error = (result / 2.0 - half_mean).abs() * 2.0;
    assert!(error <= unit * column.len() as f64, "the mean of {dtype} {column:x?} is not {result}");
}

/// Shapes random bits into an element: any at all, one of the type's edge cases, or one of a size that makes sums round.
fn element(dtype: DType, (kind, bits): (u8, Bits)) -> Bits {
    let sign = bits & !(mask(dtype) >> 1);
    let pick = |edges: &[Bits]| edges[(bits % 251) as usize % edges.len()] | sign;
    mask(dtype)
        & match (kind % 4, dtype.is_float()) {
            (0, true) => pick(&[0, 1, limit(dtype), limit(dtype), limit(dtype) + 1, limit(dtype) + 2]),
            (0, false) => pick(&[0, 1, mask(dtype) >> 1]),
            (1 | 2, true) => from_f64(dtype, bits as i64 as f64 / 1e18),
            _ => bits,
        }
}

/// Random material for the inputs of 2 to 9 ranks, long enough for every width of loop.
fn material(longest: usize) -> impl Strategy<Value = Vec<Vec<(u8, Bits)>>> {
    (prop_oneof![Just(2usize), 3..10usize], 0..longest)
        .prop_flat_map(|(ranks, count)| vec(vec(any::<(u8, Bits)>(), count), ranks))
}

/// The average of `inputs`, folded up a tree whose shape `cuts` chooses.
fn tree_mean(dtype: DType, inputs: &[Vec<Bits>], ranks: usize, cuts: &mut impl FnMut(usize) -> usize) -> Vec<Bits> {
    if let [input] = inputs {
        return input.clone();
    }
    let (left, right) = inputs.split_at(cuts(inputs.len()));
    let terms = [left, right].map(|part| (tree_mean(dtype, part, ranks, cuts), part.len()));
    fold(dtype, Op::Avg, &terms, ranks, Placement::default())
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_op_on_every_type_matches_the_reference(material in material(300), in_place: Option<Index>, misalignment in 0..8usize) {
        let placement = Placement { in_place: in_place.map(|index| index.index(material.len())), misalignment };
        for &dtype in DType::ALL {
            let inputs: Vec<Vec<_>> = material.iter().map(|input| input.iter().map(|&raw| element(dtype, raw)).collect()).collect();
            for &op in Op::ALL.iter().filter(|&&op| SETS[0].find(dtype, op).is_some()) {
                check(dtype, op, inputs.clone(), placement);
            }
        }
    }

    #[test]
    fn any_tree_of_partial_averages_gives_the_mean(material in material(80), cuts: [Index; 8]) {
        for &dtype in DType::ALL {
            let inputs: Vec<Vec<_>> = material.iter().map(|input| input.iter().map(|&raw| element(dtype, raw)).collect()).collect();
            let mut cuts = cuts.iter();
            let means = tree_mean(dtype, &inputs, inputs.len(), &mut |ranks| 1 + cuts.next().unwrap().index(ranks - 1));
            for (index, mean) in means.into_iter().enumerate() {
                let column: Vec<_> = inputs.iter().map(|input| input[index]).collect();
                if dtype.is_float() && column.iter().all(|&bits| to_f64(dtype, bits).is_finite()) {
                    assert_near_mean(dtype, mean, &column);
                } else {
                    prop_assert_eq!(Some(mean), reference(dtype, Op::Avg, &column), "{} {:x?}", dtype, column);
                }
            }
        }
    }

    #[test]
    fn a_users_function_sees_the_terms_in_order(
        ranks in 2..6usize,
        count in select(&[0, 1, 681, 682, 683, 2000][..]),
        in_place: Option<Index>,
        misalignment in 0..8usize,
    ) {
        let append = |left: [u32; 3], right: [u32; 3]| [0, 1, 2].map(|part| left[part].wrapping_mul(31) ^ right[part]);
        let reduction = Reduction::ordered::<[u32; 3]>(move |left, right| {
            assert!(left.len() == right.len() && left.as_ptr().is_aligned() && right.as_ptr().is_aligned());
            left.iter_mut().zip(right).for_each(|(left, &right)| *left = append(*left, right));
        });
        let value = |rank: usize, index: usize| [rank, index, rank * index].map(|part| part as u32);
        let inputs: Vec<Vec<_>> = (0..ranks).map(|rank| (0..count).map(|index| value(rank, index)).collect()).collect();
        let terms: Vec<_> = inputs.iter().map(|input| (cast_slice(input), 1)).collect();
        let placement = Placement { in_place: in_place.map(|index| index.index(ranks)), misalignment };
        let result = fold_bytes(reduction.kernel(None, 12, ranks).unwrap(), &terms, count, placement);
        let expected: Vec<_> = (0..count).map(|index| (0..ranks).map(|rank| value(rank, index)).reduce(append).unwrap()).collect();
        prop_assert_eq!(result, cast_slice::<_, u8>(&expected));
    }
}

#[test]
fn every_16_bit_float_converts_and_rounds_exactly() {
    let all: Vec<Bits> = (0..1 << 16).collect();
    let next: Vec<Bits> = (1..1 << 16).chain([0]).collect();
    for dtype in [DType::F16, DType::Bf16] {
        let constant = |value| vec![from_f64(dtype, value); all.len()];
        // There and back; the tie between each two neighbours; and what lies on either side of ties.
        check(dtype, Op::Sum, vec![all.clone(), constant(-0.0)], Placement::default());
        check(dtype, Op::Avg, vec![all.clone(), next.clone()], Placement::default());
        check(dtype, Op::Product, vec![all.clone(), constant(1.007), constant(0.99)], Placement::default());
    }
}

#[test]
fn long_buffers_are_right_across_tiles() {
    let input =
        |rank: Bits| (0..20_011).map(|index: Bits| (index + rank).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48).collect();
    for in_place in [None, Some(0), Some(2)] {
        for op in [Op::Avg, Op::BitXor] {
            check(DType::I16, op, (0..3).map(input).collect(), Placement { in_place, misalignment: 1 });
        }
    }
}

#[test]
fn a_fold_that_evicts_gives_the_same_bits_and_touches_nothing_else() {
    let (pool, average) = (ThreadPool::new(3), Reduction::from(Op::Avg));
    for (dtype, count) in [(DType::Bf16, 3), (DType::F32, 4097), (DType::F64, 20_011), (DType::I8, 100_003)] {
        let (kernel, bytes) = (average.kernel(Some(dtype), dtype.bytes(), 3).unwrap(), count * dtype.bytes());
        let memory = Vec::from_iter((0..4 * bytes as u32 + 2).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
        // The destination is the first term, or lies after all three.
        for start in [1, 1 + 3 * bytes] {
            let fold = |eviction| {
                let mut memory = memory.clone();
                let base = memory.as_mut_ptr();
                let terms = [0, 1, 2].map(|index| Term { data: base.wrapping_add(1 + index * bytes), weight: 1 });
                let destination = Run { data: base.wrapping_add(start), bytes };
                // SAFETY: all four lie in `memory`, and are apart or the same.
                unsafe {
                    match eviction {
                        Some(eviction) => kernel.fold_evicting(&pool, destination, &terms, eviction),
                        None => kernel.fold(destination.data, &terms, count),
                    }
                }
                memory
            };
            for eviction in [Eviction::Result, Eviction::ResultAndTerms] {
                assert!(fold(Some(eviction)) == fold(None), "{count} x {dtype}, {eviction:?}");
            }
        }
    }
}

#[test]
fn small_terms_survive_beside_a_large_one() {
    for place in 0..5 {
        let terms: Vec<_> =
            (0..5).map(|rank| (vec![from_f64(DType::Bf16, if rank == place { 256.0 } else { 1.0 }); 41], 1)).collect();
        assert_eq!(fold(DType::Bf16, Op::Sum, &terms, 5, Placement::default()), [from_f64(DType::Bf16, 260.0); 41]);
    }
}

#[test]
fn the_average_of_the_greatest_floats_is_finite() {
    let mean =
        |dtype, bits, ranks| fold(dtype, Op::Avg, &vec![(vec![bits; 41], 1); ranks], ranks, Placement::default());
    assert_eq!(mean(DType::F16, from_f64(DType::F16, 60000.0), 7), [from_f64(DType::F16, 60000.0); 41]);
    for dtype in FLOATS {
        let input: Vec<_> =
            (0..41).map(|index| (limit(dtype) - index / 2) | (index % 2) << (8 * dtype.bytes() - 1)).collect();
        for ranks in [2, 3, 5, 8, 17, 513] {
            assert_near_mean(dtype, mean(dtype, limit(dtype), ranks)[0], &vec![limit(dtype); ranks]);
            let shapes: [fn(usize) -> usize; 2] = [|ranks| ranks - 1, |ranks| ranks / 2];
            for mut shape in shapes {
                let means = tree_mean(dtype, &vec![input.clone(); ranks], ranks, &mut shape);
                assert!(means.iter().all(|&bits| to_f64(dtype, bits).is_finite()), "{ranks} ranks of {dtype}");
            }
        }
    }
}

#[test]
fn partial_averages_that_have_drifted_upwards_stop_at_the_limit() {
    for dtype in FLOATS {
        let limits: Vec<_> = (0..41).map(|index| limit(dtype) | (index % 2) << (8 * dtype.bytes() - 1)).collect();
        let terms = [(limits.clone(), 3), (limits.clone(), 5)];
        assert_eq!(fold(dtype, Op::Avg, &terms, 8, Placement::default()), limits);
    }
}

#[test]
fn an_integer_average_may_have_more_ranks_than_its_type_can_count() {
    let terms = [(vec![0x80, 0x7f], 256), (vec![0, 0], 1)];
    assert_eq!(fold(DType::I8, Op::Avg, &terms, 257, Placement::default()), [0, 0]);
}

#[test]
fn a_users_elements_may_be_empty_or_larger_than_a_tile() {
    let empty = Reduction::custom::<()>(|_, _| unreachable!());
    assert_eq!(fold_bytes(empty.kernel(None, 0, 2).unwrap(), &[(&[], 1), (&[], 1)], 9, Placement::default()), [0u8; 0]);

    let last = Reduction::ordered::<[u64; 2048]>(|left, right| left.copy_from_slice(right));
    let (left, right) = (vec![1; 3 << 14], (0..3 << 14).map(|index| (index % 251) as u8).collect::<Vec<_>>());
    let placement = Placement { in_place: Some(0), misalignment: 1 };
    assert_eq!(fold_bytes(last.kernel(None, 1 << 14, 2).unwrap(), &[(&left, 1), (&right, 1)], 3, placement), right);
}

#[test]
fn a_reduction_that_does_not_fit_the_buffer_is_refused_by_name() {
    let refusal = |reduction: &Reduction, dtype, bytes| reduction.kernel(dtype, bytes, 2).err().unwrap_or_default();
    for &op in Op::ALL {
        for &dtype in DType::ALL {
            let fits = !(dtype.is_float() && matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor));
            let expected =
                if fits { String::new() } else { format!("{op} needs integers, but the buffer holds {dtype}") };
            assert_eq!(refusal(&op.into(), Some(dtype), dtype.bytes()), expected);
        }
        assert!(refusal(&op.into(), None, 12).contains("12-byte elements"));
    }
    let of_floats = Reduction::custom::<f32>(|_, _| {});
    assert_eq!(refusal(&of_floats, Some(DType::F32), 4), "");
    assert!(refusal(&of_floats, Some(DType::I32), 4).ends_with("takes f32, but the buffer holds i32"));
    assert!(refusal(&Reduction::custom::<[u8; 3]>(|_, _| {}), None, 4).contains("[u8; 3]"));
}

#[test]
fn a_reduction_describes_itself() {
    let describe = |reduction: Reduction| (reduction.op(), reduction.is_ordered(), format!("{reduction:?}"));
    assert_eq!(describe(Op::Max.into()), (Some(Op::Max), false, "Max".into()));
    assert_eq!(describe(Reduction::custom::<u8>(|_, _| {})), (None, false, "Custom<u8>".into()));
    assert_eq!(describe(Reduction::ordered::<u8>(|_, _| {})), (None, true, "Ordered<u8>".into()));
    assert_eq!(instruction_set(), SETS[0].name);
}
