//! Floats sent as 8-bit integers between hosts.

use std::sync::Arc;

use allhands::store::MemoryStore;
use allhands::testing::Harness;
use allhands::{Algorithm, Builder, Collective, DType, ErrorKind, Group, Op, Place, RawBuffer, bf16, f16};
use bytemuck::Pod;

use crate::reference::{assert_same, noise};
use crate::support::assert_fails;

/// Just over 64 KiB of 16-bit floats, in blocks that are not whole chunks. It divides among 2, 4 and 5 ranks.
const COUNT: usize = 32_780;
/// Even, uneven and interleaved hosts.
const LAYOUTS: [&[usize]; 3] = [&[0, 1], &[0, 0, 1, 1], &[0, 1, 0, 2, 1]];

trait Float: Pod + Into<f64> + Send + Sync {
    /// The most by which the type's own rounding changes a value, as a fraction of it.
    const ROUNDING: f64;
    const NEAREST: fn(f32) -> Self;
}

impl Float for f32 {
    const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
    const NEAREST: fn(f32) -> Self = |value| value;
}

impl Float for f16 {
    const ROUNDING: f64 = f16::EPSILON.to_f64_const() / 2.0;
    const NEAREST: fn(f32) -> Self = f16::from_f32;
}

impl Float for bf16 {
    const ROUNDING: f64 = bf16::EPSILON.to_f64_const() / 2.0;
    const NEAREST: fn(f32) -> Self = bf16::from_f32;
}

/// Values of both signs whose scale drifts, with a few that are not finite. Some of those meet their opposites.
fn gradients<F: Float>(rank: usize) -> Vec<F> {
    let value = |at: usize| match (at % 1009, rank) {
        (0, 0) => f32::NAN,
        (200, 1) | (400, 1) => f32::INFINITY,
        (400, 0) | (600, _) => f32::NEG_INFINITY,
        _ => noise(rank, at) as i32 as f32 / (1u64 << (23 + (at / 150 + rank) % 13)) as f32,
    };
    (0..COUNT).map(value).map(F::NEAREST).collect()
}

fn widened<F: Float>(values: &[F]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The exact sums of the first ranks' [`gradients`], each with the documented bound on its error.
struct Expected(Vec<(f64, f64)>);

impl Expected {
    fn of<F: Float>(ranks: usize) -> Self {
        let mut expected = vec![(0.0, 0.0); COUNT];
        for input in (0..ranks).map(|rank| widened(&gradients::<F>(rank))) {
            // The bits of magnitudes are in their order.
            let finite = |value: &f64| if value.is_finite() { value.abs().to_bits() } else { 0 };
            let magnitudes = Vec::from_iter(input.iter().map(finite));
            for (at, (sum, bound)) in expected.iter_mut().enumerate() {
                let largest = magnitudes[at.saturating_sub(31)..COUNT.min(at + 32)].iter().max().unwrap();
                *sum += input[at];
                *bound += ranks as f64 * (1.0 / 126.0 + F::ROUNDING) * f64::from_bits(*largest);
            }
        }
        Self(expected)
    }

    /// Asserts that `results` times `divisor` are within the bound.
    fn check<F: Float>(&self, results: &[F], divisor: usize, job: &str) {
        assert_eq!(results.len(), COUNT);
        for (at, (found, &(sum, bound))) in widened(results).into_iter().zip(&self.0).enumerate() {
            let found = found * divisor as f64;
            let is_right = found == sum || found.is_nan() && sum.is_nan() || (found - sum).abs() <= bound;
            assert!(is_right, "{job}: {found} at {at} is not within {bound} of {sum}");
        }
    }
}

/// Runs `call` by each algorithm of `collective`, and returns each job's description and results.
fn by_each_algorithm<T: Send + 'static>(
    collective: Collective,
    hosts: &[usize],
    call: impl Fn(Group) -> T + Copy + Send + Sync + 'static,
) -> impl Iterator<Item = (String, Vec<T>)> {
    let forced = Algorithm::ALL.iter().copied().filter(move |algorithm| algorithm.supports(collective));
    forced.map(move |algorithm| {
        let harness =
            Harness::on_hosts(hosts).configure(move |builder| builder.int8_between_hosts(true).algorithm(algorithm));
        (format!("{collective} by {algorithm} on {hosts:?}"), harness.run(call))
    })
}

fn allreduces_agree_within_the_bound<F: Float>(hosts: &[usize], op: Op) {
    let expected = Expected::of::<F>(hosts.len());
    let call = move |group: Group| {
        let mut values = gradients::<F>(group.rank());
        group.all_reduce(&mut values, op).map(|()| values).unwrap()
    };
    for (job, results) in by_each_algorithm(Collective::AllReduce, hosts, call) {
        let bytes = |rank: usize| bytemuck::cast_slice::<F, u8>(&results[rank]);
        (1..hosts.len()).for_each(|rank| assert_same(bytes(rank), bytes(0), &job));
        expected.check(&results[0], if op == Op::Avg { hosts.len() } else { 1 }, &job);
        let zeros = widened(&results[0]).into_iter().filter(|&result| result == 0.0).count();
        assert!(zeros > 100, "{job} was not encoded: only {zeros} small results were rounded to zero");
    }
}

#[test]
fn an_allreduce_gives_all_ranks_the_same_bits_within_the_bound() {
    LAYOUTS.into_iter().for_each(|hosts| allreduces_agree_within_the_bound::<f32>(hosts, Op::Sum));
    allreduces_agree_within_the_bound::<f32>(&[0, 1, 2], Op::Avg);
    allreduces_agree_within_the_bound::<f16>(&[0, 1, 2, 3], Op::Sum);
    allreduces_agree_within_the_bound::<bf16>(LAYOUTS[2], Op::Avg);
}

#[test]
fn the_other_reductions_are_within_the_bound() {
    let hosts = LAYOUTS[2];
    let expected = Vec::from_iter((1..=hosts.len()).map(Expected::of::<f32>));
    let scatter = |group: Group| {
        let mut own = vec![0f32; COUNT / group.size()];
        group.reduce_scatter(&gradients::<f32>(group.rank()), &mut own, Op::Sum).map(|()| own).unwrap()
    };
    for (job, results) in by_each_algorithm(Collective::ReduceScatter, hosts, scatter) {
        expected[4].check(&results.concat(), 1, &job);
    }
    let reduce = |group: Group| {
        let mut values = gradients::<f32>(group.rank());
        group.reduce(&mut values, Op::Sum, 1).map(|()| values).unwrap()
    };
    for (job, results) in by_each_algorithm(Collective::Reduce, hosts, reduce) {
        expected[4].check(&results[1], 1, &job);
    }
    let scan = |group: Group| {
        let mut values = gradients::<f32>(group.rank());
        group.scan(&mut values, Op::Sum).map(|()| values).unwrap()
    };
    for (job, results) in by_each_algorithm(Collective::Scan, hosts, scan) {
        expected.iter().zip(results).for_each(|(expected, sums)| expected.check(&sums, 1, &job));
    }
}

/// Small whole numbers come through exactly, so a misplaced one shows.
#[test]
fn blocks_may_be_uneven_or_empty() {
    const COUNTS: [usize; 4] = [70_001, 0, 33, 1];
    let value = |rank, at| (noise(rank, at) % 30) as f32;
    for algorithm in [Algorithm::Direct, Algorithm::Ring, Algorithm::HalvingDoubling, Algorithm::Hierarchical] {
        let configure =
            move |builder: Builder| builder.int8_between_hosts(true).algorithm(algorithm).pinned_memory(1 << 20);
        Harness::on_hosts(&[0, 1, 1, 2]).configure(configure).run(move |group| {
            let (rank, first) = (group.rank(), COUNTS[..group.rank()].iter().sum::<usize>());
            let input = Vec::from_iter((0..COUNTS.iter().sum()).map(|at| value(rank, at)));
            let mut own = vec![0f32; COUNTS[rank]];
            group.reduce_scatter_uneven(&input, &mut own, &COUNTS, Op::Sum).unwrap();
            let sums = (first..first + own.len()).map(|at| (0..4).map(|rank| value(rank, at)).sum::<f32>());
            assert_same(&own, &Vec::from_iter(sums), algorithm);
        });
    }
}

#[test]
fn the_bits_do_not_depend_on_how_a_rank_holds_its_data() {
    for algorithm in [Algorithm::Direct, Algorithm::Ring, Algorithm::HalvingDoubling, Algorithm::Hierarchical] {
        // With the least pinned memory these calls have several segments.
        let configure =
            move |builder: Builder| builder.int8_between_hosts(true).algorithm(algorithm).pinned_memory(1 << 20);
        let results = Harness::on_hosts(LAYOUTS[2]).configure(configure).run(|group| {
            let input = gradients::<f32>(group.rank());
            let (mut in_place, mut apart) = (input.clone(), vec![0f32; COUNT]);
            let mut pieces = Vec::from_iter(input.chunks(1001).map(Vec::from));
            let mut scattered = Vec::from_iter(input.chunks(7 + 500 * group.rank()).map(Vec::from));
            let regions = Vec::from_iter(scattered.iter_mut().map(|piece| (piece.as_mut_ptr().cast(), piece.len())));
            // SAFETY: the regions are used only by the blocking call below, which `scattered` outlives.
            let mut raw = unsafe { RawBuffer::new(&regions, DType::F32, Place::Host, ()) }.unwrap();
            group.all_reduce(&mut raw, Op::Sum).unwrap();
            group.all_reduce(&mut in_place, Op::Sum).unwrap();
            group.all_reduce_into(&input, &mut apart, Op::Sum).unwrap();
            group.all_reduce_coalesced(&mut pieces, Op::Sum).unwrap();
            [in_place, apart, pieces.concat(), scattered.concat()]
                .map(|sums| Vec::from_iter(sums.into_iter().map(f32::to_bits)))
        });
        results.iter().flatten().for_each(|bits| assert_same(bits, &results[0][0], algorithm));
    }
}

#[test]
fn f16_still_overflows_only_where_its_sum_does() {
    let sums = Harness::on_hosts(&[0, 1, 2, 3]).configure(|builder| builder.int8_between_hosts(true)).run(|group| {
        let mut values = vec![f16::from_f32(if group.rank() < 2 { 60_000.0 } else { -60_000.0 }); 1 << 20];
        group.all_reduce(&mut values, Op::Sum).map(|()| values).unwrap()
    });
    assert!(sums[0].iter().all(|sum| sum.to_f32().abs() <= 4.0 * 60_000.0 / 126.0));
}

#[test]
fn other_calls_stay_exact() {
    let last_of = |hosts: &[usize], configure: fn(Builder) -> Builder, count: usize, op: Op| {
        let harness = Harness::on_hosts(hosts).configure(move |builder| configure(builder.int8_between_hosts(true)));
        harness.run(move |group| {
            let mut values = vec![if group.rank() == 0 { 1.007_812_5_f32 } else { 0.0 }; count];
            group.all_reduce(&mut values, op).map(|()| values[count - 1]).unwrap()
        })[1]
    };
    assert_eq!(last_of(&[0, 1], |builder| builder, 1 << 14, Op::Sum), 1.0);
    assert_eq!(last_of(&[0, 1], |builder| builder.bf16_between_hosts(true), 1 << 14, Op::Sum), 1.0);
    assert_eq!(last_of(&[0, 1], |builder| builder.reproducible(true), 1 << 14, Op::Sum), 1.007_812_5);
    assert_eq!(last_of(&[0, 1], |builder| builder, (1 << 14) - 1, Op::Sum), 1.007_812_5);
    assert_eq!(last_of(&[0, 1], |builder| builder, 1 << 14, Op::Max), 1.007_812_5);
    assert_eq!(last_of(&[0, 0], |builder| builder, 1 << 14, Op::Sum), 1.007_812_5);
}

#[test]
fn ranks_that_disagree_on_it_are_refused() {
    let store = Arc::new(MemoryStore::new());
    let builders = [0, 1].map(|rank| Group::builder(rank, 2).store(store.clone()).int8_between_hosts(rank == 0));
    for connecting in builders.map(|builder| builder.start_connect().unwrap()) {
        assert_fails(connecting.wait(), ErrorKind::Settings, &["ALLHANDS_INT8_BETWEEN_HOSTS"]);
    }
}
