//! Every collective gives on a device what it gives on the host.

use std::sync::Arc;

use allhands::cuda::cudarc::driver::{CudaSlice, CudaStream};
use allhands::testing::{self, Harness};
use allhands::{Algorithm, BufferMut, Builder, Group, Op, Reduction, bf16};

use crate::rig::{self, cramped, download, stream, sums, upload, values};

/// Where a rank keeps a buffer.
trait Home: Copy {
    type Buffer: BufferMut;
    fn put(self, values: Vec<i32>) -> Self::Buffer;
    fn get(self, buffer: Self::Buffer) -> Vec<i32>;
}

#[derive(Clone, Copy)]
struct Host;

impl Home for Host {
    type Buffer = Vec<i32>;

    fn put(self, values: Vec<i32>) -> Vec<i32> {
        values
    }

    fn get(self, buffer: Vec<i32>) -> Vec<i32> {
        buffer
    }
}

impl Home for &Arc<CudaStream> {
    type Buffer = CudaSlice<i32>;

    fn put(self, values: Vec<i32>) -> CudaSlice<i32> {
        upload(self, &values)
    }

    fn get(self, buffer: CudaSlice<i32>) -> Vec<i32> {
        download(&buffer)
    }
}

/// Makes every collective call with blocks of `count`, and returns each one's input and output as it left them.
fn every_call(
    group: &Group,
    inputs: impl Home,
    outputs: impl Home,
    count: usize,
) -> Vec<(&'static str, [Vec<i32>; 2])> {
    let (rank, size, root) = (group.rank(), group.size(), group.size() - 1);
    let counts: Vec<_> = (0..size).map(|peer| count * (peer % 3) / 2).collect();
    let pairs: Vec<_> = (0..size).map(|peer| count * ((peer + rank) % 3) / 2).collect();
    let (whole, own, total, paired) = (count * size, counts[rank], counts.iter().sum(), pairs.iter().sum());
    let mut results = Vec::new();
    macro_rules! calls {
        (|$input:ident, $output:ident| $([$given:expr, $taken:expr] $name:ident $arguments:tt;)*) => {$(
            let (given, mut taken) = (inputs.put(values(rank, $given)), outputs.put(values(rank + size, $taken)));
            #[allow(unused_variables)]
            let ($input, $output) = (&given, &mut taken);
            group.$name $arguments.unwrap();
            results.push((stringify!($name), [inputs.get(given), outputs.get(taken)]));
        )*};
    }
    calls! { |input, output|
        [0, whole] all_reduce(output, Op::Sum);
        [whole, whole] all_reduce_into(input, output, Op::Max);
        [0, whole] broadcast(output, root);
        [0, whole] reduce(output, Op::Sum, root);
        [whole, whole] reduce_into(input, output, Op::Avg, 0);
        [0, whole] scan(output, Op::Sum);
        [count, whole] all_gather(input, output);
        [own, total] all_gather_uneven(input, output, &counts);
        [whole, count] reduce_scatter(input, output, Op::Sum);
        [total, own] reduce_scatter_uneven(input, output, &counts, Op::Min);
        [count, whole] gather(input, output, root);
        [own, total] gather_uneven(input, output, &counts, root);
        [whole, count] scatter(input, output, root);
        [total, own] scatter_uneven(input, output, &counts, root);
        [whole, whole] all_to_all(input, output);
        [paired, paired] all_to_all_uneven(input, output, &pairs, &pairs);
    }
    results
}

/// With `is_mixed`, ranks take turns to keep their inputs, their outputs or both on the host.
fn compare(job: Harness, counts: &'static [usize], is_mixed: bool) {
    job.run(move |group| {
        let (device, other) = (&stream(group.rank()), &stream(group.rank() + 1));
        for (turn, &count) in counts.iter().enumerate() {
            let expected = every_call(&group, Host, Host, count);
            let found = match (group.rank() + turn) % 4 {
                _ if !is_mixed => every_call(&group, device, device, count),
                0 => every_call(&group, Host, Host, count),
                1 => every_call(&group, device, other, count),
                2 => every_call(&group, Host, device, count),
                _ => every_call(&group, device, Host, count),
            };
            for (found, expected) in found.iter().zip(&expected) {
                assert!(found == expected, "{} differs with blocks of {count}", found.0);
            }
        }
    });
}

#[test]
fn every_collective_takes_device_buffers() {
    let _turn = rig::begin();
    for job in [1, 2, 3].into_iter().flat_map(|ranks| rig::transports(ranks, cramped)) {
        compare(job, &[0, 1, 257, 60_001], false);
    }
}

#[test]
fn ranks_mix_host_and_device_buffers() {
    let _turn = rig::begin();
    for job in rig::transports(4, cramped).into_iter().chain([Harness::on_hosts(&[0, 0, 1, 1]).configure(cramped)]) {
        compare(job, &[3, 1000, 5000, 40_001], true);
    }
}

#[test]
fn large_frames_go_from_a_peers_windows_to_the_device() {
    let _turn = rig::begin();
    compare(Harness::new(3), &[150_001], false);
    compare(Harness::new(2), &[100_001, 100_001], true);
}

#[test]
fn every_algorithm_goes_round_its_windows() {
    let _turn = rig::begin();
    const COUNT: usize = 1_500_003;
    let expected = Arc::new(sums(4, COUNT));
    for &algorithm in Algorithm::ALL {
        for job in [Harness::new(4), Harness::on_hosts(&[0, 0, 1, 1])] {
            let expected = expected.clone();
            job.configure(move |builder| builder.algorithm(algorithm).pinned_memory(8 << 20)).run(move |group| {
                let mut buffer = upload(&stream(group.rank()), &values(group.rank(), COUNT));
                group.all_reduce(&mut buffer, Op::Sum).unwrap();
                assert!(download(&buffer) == *expected, "{algorithm}");
            });
        }
    }
}

#[test]
fn views_and_regions_touch_only_their_own_elements() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let (stream, own, sums) = (stream(group.rank()), values(group.rank(), 100), sums(2, 100));
        let summed = |is_summed: fn(usize) -> bool| -> Vec<_> {
            (0..100).map(|index| if is_summed(index) { sums[index] } else { own[index] }).collect()
        };
        let mut buffer = upload(&stream, &own);
        group.all_reduce(&mut buffer.slice_mut(3..10), Op::Sum).unwrap();
        assert_eq!(download(&buffer), summed(|index| (3..10).contains(&index)));

        let buffer = upload(&stream, &own);
        group.all_reduce(&mut rig::raw(&buffer, &[(50, 50), (1, 2)]), Op::Sum).unwrap();
        assert_eq!(download(&buffer), summed(|index| matches!(index, 1 | 2 | 50..)));

        let mut buffers = [upload(&stream, &own[..7]), upload(&stream, &own[7..])];
        group.all_reduce_coalesced(&mut buffers, Op::Sum).unwrap();
        assert_eq!(buffers.each_ref().map(download).concat(), sums);

        let (buffer, mut gathered) = (upload(&stream, &own), vec![0; 4]);
        group.all_gather(&buffer.slice(..2), &mut gathered).unwrap();
        assert_eq!(gathered, [values(0, 2), values(1, 2)].concat());
    });
}

#[test]
fn odd_numbers_of_bytes_arrive_whole() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        let stream = stream(group.rank());
        for count in [1, 2, 3, 1001, 32_767, 32_769] {
            let mut buffer = upload(&stream, &vec![group.rank() as u8 + 1; count + 2]);
            group.all_reduce(&mut buffer.slice_mut(1..=count), Op::Sum).unwrap();
            let own = [group.rank() as u8 + 1];
            assert!(download(&buffer) == [&own[..], &vec![3; count], &own].concat(), "{count} bytes");
        }
    });
}

#[test]
fn reductions_are_those_of_the_host() {
    let _turn = rig::begin();
    testing::run(5, |group| {
        let stream = stream(group.rank());
        let own = bf16::from_f32(if group.rank() == 2 { 256.0 } else { 1.0 });
        let mut bits = upload(&stream, &[own.to_bits()]);
        // SAFETY: any two bytes are a bf16.
        group.all_reduce(&mut unsafe { bits.transmute_mut::<bf16>(1) }.unwrap(), Op::Sum).unwrap();
        assert_eq!(bf16::from_bits(download(&bits)[0]).to_f32(), 260.0);

        let append =
            Reduction::ordered::<u32>(|left, right| left[0] = left[0] * 10u32.pow(right[0].ilog10() + 1) + right[0]);
        let mut digits = upload(&stream, &[group.rank() as u32 + 1]);
        group.all_reduce(&mut digits, append).unwrap();
        assert_eq!(download(&digits), [12345]);
    });
}

#[test]
fn started_calls_finish_in_the_background() {
    let _turn = rig::begin();
    for job in rig::transports(2, cramped) {
        job.run(|group| {
            let (stream, counts) = (stream(group.rank()), [5, 200_000, 1000]);
            let start = |count| group.start_all_reduce(upload(&stream, &values(group.rank(), count)), Op::Sum).unwrap();
            let works = counts.map(start);
            while !works[2].is_done() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            for (work, count) in works.into_iter().zip(counts) {
                assert!(download(&work.wait().unwrap()) == sums(2, count));
            }
        });
    }
}

#[test]
fn settings_that_change_the_path_hold_for_devices() {
    let _turn = rig::begin();
    const COUNT: usize = 700_001;
    let settings: [fn(Builder) -> Builder; 4] = [
        |builder| builder.threads(3),
        |builder| builder.streams(4),
        |builder| builder.bf16_between_hosts(true),
        |builder| builder.reproducible(true),
    ];
    for (index, configure) in settings.into_iter().enumerate() {
        let results = Harness::on_hosts(&[0, 0, 1]).configure(configure).run(|group| {
            let mut buffer = upload(&stream(group.rank()), &sevenths(group.rank()));
            group.all_reduce(&mut buffer, Op::Sum).unwrap();
            download(&buffer)
        });
        assert!(results.iter().all(|result| *result == results[0]), "setting {index}");
        let [first, second, third] = [0, 1, 2].map(sevenths);
        let tolerance = [1e-6, 1e-6, 2e-2, 0.0][index];
        for (at, found) in results[0].iter().enumerate() {
            let serial = first[at] + second[at] + third[at];
            assert!((found - serial).abs() <= tolerance * serial, "setting {index}: {found} for {serial} at {at}");
        }
    }

    fn sevenths(rank: usize) -> Vec<f32> {
        values(rank, COUNT).into_iter().map(|value| value as f32 / 7.0).collect()
    }
}

#[test]
fn int8_between_hosts_gives_devices_the_bits_that_it_gives_hosts() {
    let _turn = rig::begin();
    for algorithm in [Algorithm::Ring, Algorithm::Hierarchical] {
        let configure =
            move |builder: Builder| builder.int8_between_hosts(true).algorithm(algorithm).pinned_memory(1 << 20);
        let results = Harness::on_hosts(&[0, 0, 1]).configure(configure).run(|group| {
            let input = Vec::from_iter(values(group.rank(), 100_003).into_iter().map(|value| value as f32));
            let (mut on_host, mut on_device) = (input.clone(), upload(&stream(group.rank()), &input));
            group.all_reduce(&mut on_host, Op::Sum).unwrap();
            group.all_reduce(&mut on_device, Op::Sum).unwrap();
            assert!(download(&on_device) == on_host, "on rank {}", group.rank());
            on_host
        });
        assert!(results.iter().all(|result| *result == results[0]), "{algorithm}");
        let errors = results[0].iter().zip(sums(3, 100_003)).map(|(found, exact)| (found - exact as f32).abs());
        let worst = errors.fold(0.0, f32::max);
        assert!(worst > 0.0 && worst <= 3.0 / 126.0 * (3.0 * 65_521.0), "{algorithm} is off by {worst}");
    }
}
