//! A block that a rank keeps is put in place by its device, through pinned memory too.

use allhands::testing::Harness;
use allhands::{Builder, Op};

use crate::rig::{self, download, raw, stream, upload};

const LARGE: usize = 1 << 20;

/// Runs `call(group, input, output)` on two ranks, blocking and queued, with buffers of so many blocks of `count`. Rank
/// r's input block b holds 10 r + b. Checks each rank's `expected` blocks, and how many all move down and up.
fn check(
    count: usize,
    blocks: [usize; 2],
    call: fn(&allhands::Group, allhands::RawBuffer, allhands::RawBuffer),
    expected: [&'static [i32]; 2],
    moved_blocks: [usize; 2],
) {
    for is_ordered in [false, true] {
        Harness::new(2).configure(move |builder| builder.device_memory(false).stream_ordered(is_ordered)).run(
            move |group| {
                let (rank, stream) = (group.rank(), stream(group.rank()));
                let filled =
                    |values: &[i32]| values.iter().map(|&value| vec![value; count]).collect::<Vec<_>>().concat();
                let input = upload(&stream, &filled(&[10 * rank as i32, 10 * rank as i32 + 1][..blocks[0]]));
                let output = upload(&stream, &filled(&vec![-1; blocks[1]]));
                let moved = || {
                    group.barrier().unwrap();
                    let counts = rig::stand_in()
                        .map(|driver| [c"downloaded bytes", c"uploaded bytes"].map(|name| driver.count(name)));
                    group.barrier().map(|()| counts).unwrap()
                };
                let before = moved();
                call(&group, raw(&input, &[(0, input.len())]), raw(&output, &[(0, output.len())]));
                if let Some((before, after)) = before.zip(moved()) {
                    assert_eq!([0, 1].map(|way| (after[way] - before[way]) / (4 * count)), moved_blocks);
                }
                assert!(download(&output) == filled(expected[rank]));
            },
        );
    }
}

/// Makes a queued call, which loads the kernels. A staged one uses them only if they are loaded.
fn load_kernels() {
    Harness::new(2).configure(rig::ordered).run(|group| {
        group.start_all_reduce(upload(&stream(group.rank()), &[0]), Op::Sum).unwrap().wait().unwrap();
    });
}

#[test]
fn a_large_block_is_copied_or_folded_within_its_device() {
    let _turn = rig::begin();
    macro_rules! call {
        ($name:ident $(, $argument:expr)?) => {
            |group, input, output| drop(group.$name(input, output $(, $argument)?).unwrap().wait().unwrap())
        };
    }
    check(LARGE, [1, 2], call!(start_all_gather), [&[0, 10], &[0, 10]], [2, 2]);
    check(LARGE, [2, 2], call!(start_all_to_all), [&[0, 10], &[1, 11]], [2, 2]);
    check(LARGE, [1, 2], call!(start_gather, 1), [&[-1, -1], &[0, 10]], [1, 1]);
    check(LARGE, [2, 1], call!(start_scatter, 1), [&[10], &[11]], [1, 1]);
    load_kernels();
    check(LARGE, [2, 1], call!(start_reduce_scatter, Op::Sum), [&[10], &[12]], [2, 2]);
    // Work within the device would wait for its turn there.
    check(LARGE / 8, [2, 1], call!(start_reduce_scatter, Op::Sum), [&[10], &[12]], [4, 2]);
    check(LARGE / 8, [1, 2], call!(start_all_gather), [&[0, 10], &[0, 10]], [2, 4]);
}

#[test]
fn a_block_that_is_in_place_is_not_uploaded_whatever_its_size() {
    let _turn = rig::begin();
    const COUNT: usize = 50_000;
    for is_ordered in [false, true] {
        Harness::new(2).configure(move |builder| builder.stream_ordered(is_ordered)).run(|group| {
            let whole = upload(&stream(group.rank()), &vec![group.rank() as i32; 2 * COUNT]);
            let (own, all) = (raw(&whole, &[(group.rank() * COUNT, COUNT)]), raw(&whole, &[(0, 2 * COUNT)]));
            let uploaded = || {
                group.barrier().unwrap();
                let count = rig::stand_in().map(|driver| driver.count(c"uploaded bytes"));
                group.barrier().map(|()| count).unwrap()
            };
            let before = uploaded();
            group.start_all_gather(own, all).unwrap().wait().unwrap();
            assert_eq!(uploaded(), before.map(|bytes| bytes + 2 * 4 * COUNT));
            assert!(download(&whole) == [[0; COUNT], [1; COUNT]].concat());
        });
    }
}

/// Rank 0 is on a device, and rank 1 takes turns there and on the host. Their blocks differ in length.
#[test]
fn a_fold_on_the_device_gives_the_hosts_bits_whatever_the_peer_does() {
    let _turn = rig::begin();
    load_kernels();
    const COUNTS: [usize; 2] = [LARGE + 3, LARGE + 1001];
    let blocking: fn(Builder) -> Builder = |builder| builder.device_memory(false);
    for configure in [blocking, |builder| builder.device_memory(false).stream_ordered(true)] {
        for job in rig::transports(2, configure) {
            job.run(|group| {
                let (rank, stream) = (group.rank(), stream(group.rank()));
                // Any bits will do: they include NaNs of either sign, subnormals and sums that overflow.
                let bits = |index: u32| index.wrapping_add(rank as u32).wrapping_mul([2_654_435_761, 40_503][rank]);
                let values = Vec::from_iter((0..(COUNTS[0] + COUNTS[1]) as u32).map(bits).map(f32::from_bits));
                let as_bits = |values: &[f32]| bytemuck::cast_slice::<f32, u32>(values).to_vec();
                for (op, is_on_host) in [(Op::Avg, false), (Op::Max, rank == 1)] {
                    let on_host = || {
                        let mut output = vec![0.0; COUNTS[rank]];
                        group.reduce_scatter_uneven(&values[..], &mut output[..], &COUNTS, op).unwrap();
                        output
                    };
                    let expected = on_host();
                    let found = if is_on_host {
                        on_host()
                    } else {
                        let buffers = (upload(&stream, &values), upload(&stream, &vec![1.0_f32; COUNTS[rank]]));
                        let work = group.start_reduce_scatter_uneven(buffers.0, buffers.1, &COUNTS, op).unwrap();
                        let (input, output) = work.wait().unwrap();
                        assert!(as_bits(&download(&input)) == as_bits(&values));
                        download(&output)
                    };
                    assert!(as_bits(&found) == as_bits(&expected), "{op}");
                }
            });
        }
    }
}

#[test]
fn a_block_that_is_reduced_in_place_is_folded_by_the_host() {
    let _turn = rig::begin();
    load_kernels();
    for is_ordered in [false, true] {
        Harness::new(2).configure(move |builder| builder.device_memory(false).stream_ordered(is_ordered)).run(
            |group| {
                let (whole, own) =
                    (upload(&stream(group.rank()), &rig::values(group.rank(), 2 * LARGE)), group.rank() * LARGE);
                let (input, output) = (raw(&whole, &[(0, 2 * LARGE)]), raw(&whole, &[(own, LARGE)]));
                group.start_reduce_scatter(input, output, Op::Sum).unwrap().wait().unwrap();
                assert!(download(&whole)[own..][..LARGE] == rig::sums(2, 2 * LARGE)[own..][..LARGE]);
            },
        );
    }
}
