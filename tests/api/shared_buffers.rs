//! Shared buffers, alone and beside ordinary ones. `tests/processes` has what needs real processes.

use allhands::Collective::*;
use allhands::testing::Harness;
use allhands::{Algorithm, Collective, DType, ErrorKind, Group, Op, Place, RawBuffer, SharedBuffer};

use crate::reference::{noise, tiled};
use crate::support::assert_fails;

/// With the least pinned memory a segment of all blocks is 64 KiB, so these take several, and the last is short.
const PINNED_BYTES: usize = 1 << 20;
const BLOCK: usize = 9001;

/// The bits of this rank's memory after a call in it. That has room for two whole vectors, and begins unaligned.
fn call(group: &Group, collective: Collective, in_place: bool, memory: &mut [f32]) -> Vec<u32> {
    let (rank, whole) = (group.rank(), BLOCK * group.size());
    // Sums of these depend on their order.
    memory.copy_from_slice(&tiled(0..memory.len(), |at| (noise(rank, at) % 100_000) as f32 / 7.0));
    let (input, output) = memory[1..].split_at_mut(whole);
    let at_root = if rank == 1 { whole } else { 0 };
    let start = input.as_mut_ptr();
    // SAFETY: the regions lie in the input, which is not otherwise used during a call that takes them.
    let raw =
        |first, count| unsafe { RawBuffer::new(&[(start.add(first).cast(), count)], DType::F32, Place::Host, ()) };
    let (mut all, mut own) = (raw(0, whole).unwrap(), raw(rank * BLOCK, BLOCK).unwrap());
    match collective {
        AllGather if in_place => group.all_gather(&own, &mut all),
        ReduceScatter if in_place => group.reduce_scatter(&all, &mut own, Op::Sum),
        AllReduce if in_place => group.all_reduce(input, Op::Sum),
        AllReduce => group.all_reduce_into(input, output, Op::Avg),
        Reduce if in_place => group.reduce(input, Op::Sum, 1),
        Reduce => group.reduce_into(input, &mut output[..at_root], Op::Sum, 1),
        Broadcast => group.broadcast(input, 1),
        Scan => group.scan(input, Op::Sum),
        AllGather => group.all_gather(&input[..BLOCK], output),
        ReduceScatter => group.reduce_scatter(input, &mut output[..BLOCK], Op::Sum),
        Gather => group.gather(&input[..BLOCK], &mut output[..at_root], 1),
        Scatter => group.scatter(&input[..at_root], &mut output[..BLOCK], 1),
        AllToAll => group.all_to_all(input, output),
        _ => group.barrier(),
    }
    .unwrap();
    let bits = bytemuck::cast_slice(memory).to_vec();
    // A peer that was still reading would now go wrong.
    bytemuck::fill_zeroes(memory);
    bits
}

#[test]
fn any_mix_of_shared_and_ordinary_buffers_gives_the_same_bits() {
    for hosts in [&[0, 0][..], &[0, 0, 0, 0, 0], &[0, 1, 0, 1, 1]] {
        for &algorithm in Algorithm::ALL {
            let configure = move |builder: allhands::Builder| builder.algorithm(algorithm).pinned_memory(PINNED_BYTES);
            Harness::on_hosts(hosts).configure(configure).run(move |group| {
                let mut ordinary = vec![0.0; 1 + 2 * BLOCK * group.size()];
                let mut shared = SharedBuffer::zeroed(ordinary.len()).unwrap();
                let collectives = Collective::ALL.iter().filter(|&&collective| algorithm.supports(collective));
                let can_be_in_place =
                    [AllReduce, Reduce, AllGather, ReduceScatter].map(|collective| (collective, true));
                for (collective, in_place) in collectives.map(|&collective| (collective, false)).chain(can_be_in_place)
                {
                    let expected = call(&group, collective, in_place, &mut ordinary);
                    for sharers in [0b11111, 0b10101, 0b01010] {
                        let memory = if sharers >> group.rank() & 1 == 1 { &mut shared[..] } else { &mut ordinary };
                        let is_same = call(&group, collective, in_place, memory) == expected;
                        assert!(is_same, "{collective} by {algorithm} on {hosts:?}, shared by {sharers:05b}");
                    }
                }
            });
        }
    }
}

#[test]
fn a_started_call_gives_a_shared_buffer_back() {
    Harness::new(3).run(|group| {
        let mut buffer = SharedBuffer::<u64>::zeroed(100_000).unwrap();
        buffer.fill(group.rank() as u64);
        let buffer = group.start_all_reduce(buffer, Op::Sum).unwrap().wait().unwrap();
        assert!(buffer[..] == [3; 100_000]);
    });
}

#[test]
fn a_new_buffer_is_zeros_where_an_old_one_was() {
    let _keeps_the_file = SharedBuffer::<u8>::zeroed(1).unwrap();
    for len in [0, 1, 70_000, 70_000, 5] {
        let mut buffer = SharedBuffer::<u32>::zeroed(len).unwrap();
        assert_eq!(buffer.is_shared(), cfg!(all(target_os = "linux", not(allhands_portable))));
        assert!(buffer[..] == vec![0; len]);
        buffer.fill(7);
    }
}

#[test]
fn an_impossible_size_is_refused() {
    assert_fails(SharedBuffer::<u64>::zeroed(usize::MAX / 8), ErrorKind::InvalidArgument, &["overflows"]);
    assert_fails(SharedBuffer::<u8>::zeroed(usize::MAX / 4), ErrorKind::System, &["cannot allocate"]);
}
