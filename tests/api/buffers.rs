//! The kinds of memory that calls take.

use std::ops::Range;
use std::sync::Arc;

use allhands::testing::{self, Harness};
use allhands::{Algorithm, DType, ErrorKind, Group, Op, Place, RawBuffer};

use crate::reference::{assert_same, noise};
use crate::support::*;

/// Memory that several raw buffers may share, as tensors' views do.
struct Storage(*mut [u32]);

impl Storage {
    fn new(values: impl Iterator<Item = u32>) -> Self {
        Self(Box::into_raw(values.collect()))
    }

    fn regions(&self, ranges: &[Range<usize>]) -> RawBuffer {
        let region = |range: &Range<usize>| (self.0.cast::<u32>().wrapping_add(range.start).cast(), range.len());
        assert!(ranges.iter().all(|range| range.end <= self.0.len()));
        // SAFETY: the ranges are in bounds, and these tests use the buffers only in blocking calls while `self` lives.
        unsafe { RawBuffer::new(&ranges.iter().map(region).collect::<Vec<_>>(), DType::U32, Place::Host, ()) }.unwrap()
    }

    fn slice(&self, range: Range<usize>) -> RawBuffer {
        self.regions(&[range])
    }

    fn read(&self) -> Vec<u32> {
        // SAFETY: no call is using the memory.
        unsafe { (*self.0).to_vec() }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

fn value(rank: usize, at: usize) -> u32 {
    noise(rank, at) as u32 >> 8
}

fn sum(group: &Group, at: usize) -> u32 {
    (0..group.size()).map(|rank| value(rank, at)).sum()
}

/// Runs `body` on four ranks over two hosts, with small segments and several algorithms.
fn with_several_algorithms(body: fn(Group)) {
    use Algorithm::*;
    for algorithm in [Direct, Ring, HalvingDoubling, Tree, Hierarchical] {
        let harness = Harness::on_hosts(&[0, 1, 1, 0]);
        harness.configure(move |builder| builder.algorithm(algorithm).pinned_memory(1 << 20)).run(body);
    }
}

#[test]
fn any_plain_data_is_moved() {
    on_each_transport(3, |group| {
        let rank = group.rank() as u8;
        let mut gathered = [[0u8; 7]; 3];
        group.all_gather(&[[rank; 7]], &mut gathered).unwrap();
        assert_eq!(gathered, [[0; 7], [1; 7], [2; 7]]);

        let mut wide = [u128::MAX - u128::from(rank)];
        group.broadcast(&mut wide, 2).unwrap();
        assert_eq!(wide, [u128::MAX - 2]);

        // One element is larger than a segment.
        let mut huge: Vec<[[u8; 1024]; 1024]> = bytemuck::cast_slice(&pattern(group.rank(), 1 << 20)).to_vec();
        group.broadcast(&mut huge, 1).unwrap();
        assert!(bytemuck::cast_slice::<_, u8>(&huge) == pattern(1, 1 << 20));

        group.all_to_all(&[(); 3], &mut [(); 3]).unwrap();
    });
}

#[test]
fn boxes_arcs_arrays_and_references_are_buffers() {
    testing::run(2, |group| {
        let (shared, boxed): (Arc<[u8]>, Box<[u8]>) = ([1, 2].into(), [0, 0].into());
        let (_, boxed) = group.start_all_reduce_into(shared, boxed, Op::Sum).unwrap().wait().unwrap();
        let (_, array) = group.start_all_gather(b"a", [0u8; 2]).unwrap().wait().unwrap();
        assert_eq!((&boxed[..], &array), (&[2, 4][..], b"aa"));
    });
}

#[test]
fn a_coalesced_allreduce_takes_many_buffers_in_one_call() {
    with_several_algorithms(|group| {
        let lengths = || (0..600).map(|index| index % 7).chain([40_000, 0, 1]).enumerate();
        let fill = |value: &dyn Fn(usize) -> u32| -> Vec<Vec<_>> {
            lengths().map(|(index, length)| (index..index + length).map(value).collect()).collect()
        };
        let (input, expected) = (fill(&|at| value(group.rank(), at)), fill(&|at| sum(&group, at)));
        let (mut buffers, before) = (input.clone(), group.stats().cache);
        group.all_reduce_coalesced(&mut buffers, Op::Sum).unwrap();
        assert_same(&buffers, &expected, "blocking");
        assert_same(&group.start_all_reduce_coalesced(input, Op::Sum).unwrap().wait().unwrap(), &expected, "started");
        assert_eq!((group.stats().cache.misses, group.stats().cache.hits), (before.misses + 1, before.hits + 1));
    });
}

#[test]
fn regions_act_as_one_buffer_however_each_rank_cuts_them() {
    with_several_algorithms(|group| {
        const COUNT: usize = 40_000;
        // The regions run backwards through the storage.
        let (rank, step) = (group.rank(), [COUNT, 5, 333, 17_001][group.rank()]);
        let ranges: Vec<_> = (0..COUNT).step_by(step).rev().map(|start| start..COUNT.min(start + step)).collect();
        let places: Vec<_> = ranges.iter().cloned().flatten().collect();
        let mut values = vec![0; COUNT];
        places.iter().enumerate().for_each(|(at, &place)| values[place] = value(rank, at));
        let storage = Storage::new(values.into_iter());
        let mut buffer = storage.regions(&ranges);
        let check = |expected: &dyn Fn(usize) -> u32, call| {
            let values = storage.read();
            let found: Vec<_> = places.iter().map(|&place| values[place]).collect();
            assert_same(&found, &(0..COUNT).map(expected).collect::<Vec<_>>(), call);
        };

        let mut passed = vec![0u32; COUNT];
        group.send_recv(&buffer, rank ^ 1, &mut passed, rank ^ 1, 0).unwrap();
        group.send_recv(&passed, rank ^ 3, &mut buffer, rank ^ 3, 0).unwrap();
        check(&|at| value(rank ^ 2, at), "send_recv");
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
        check(&|at| sum(&group, at), "all_reduce");
        group.all_to_all(&passed, &mut buffer).unwrap();
        check(&|at| value((at / 10_000) ^ 1, rank * 10_000 + at % 10_000), "all_to_all");
    });
}

#[test]
fn a_ranks_own_block_may_lie_in_the_whole() {
    with_several_algorithms(|group| {
        for block in [3, 10_001] {
            let (rank, whole) = (group.rank(), 0..4 * block);
            let own = rank * block..(rank + 1) * block;
            let fresh = || Storage::new(whole.clone().map(|at| value(rank, at)));
            let gathered: Vec<_> = whole.clone().map(|at| value(at / block, at)).collect();

            let storage = fresh();
            group.all_gather(&storage.slice(own.clone()), &mut storage.slice(whole.clone())).unwrap();
            assert_same(&storage.read(), &gathered, "all_gather");

            let storage = fresh();
            group.reduce_scatter(&storage.slice(whole.clone()), &mut storage.slice(own.clone()), Op::Sum).unwrap();
            let expected = whole.clone().map(|at| if own.contains(&at) { sum(&group, at) } else { value(rank, at) });
            assert_same(&storage.read(), &expected.collect::<Vec<_>>(), "reduce_scatter");

            let storage = fresh();
            group.gather(&storage.slice(own.clone()), &mut storage.slice(whole.clone()), 2).unwrap();
            assert!(rank != 2 || storage.read() == gathered);

            let storage = fresh();
            group.scatter(&storage.slice(whole.clone()), &mut storage.slice(own.clone()), 1).unwrap();
            assert!(storage.read()[own.clone()].iter().copied().eq(own.map(|at| value(1, at))));
        }
    });
}

#[test]
fn any_other_overlap_is_refused() {
    testing::run(2, |group| {
        let storage = Storage::new(0..16);
        let (slice, other) = (|range| storage.slice(range), 4 * (1 - group.rank()));
        let results = [
            group.all_reduce_into(&slice(0..8), &mut slice(1..9), Op::Sum),
            group.all_reduce_into(&slice(0..8), &mut storage.regions(&[4..8, 0..4]), Op::Sum),
            group.all_reduce_into(&storage.regions(&[0..2, 9..11]), &mut storage.regions(&[10..12, 4..6]), Op::Sum),
            group.all_reduce_into(&storage.regions(&[0..2, 9..11]), &mut slice(1..5), Op::Sum),
            group.all_gather(&slice(other..other + 4), &mut slice(0..8)),
            group.reduce_scatter(&slice(0..8), &mut slice(other..other + 4), Op::Sum),
            group.all_to_all(&slice(0..8), &mut slice(0..8)),
            group.all_reduce_coalesced(&mut [slice(4..8), slice(0..5)], Op::Sum),
            group.send_recv(&slice(0..8), 1 - group.rank(), &mut slice(7..15), None, 0).map(drop),
        ];
        results.into_iter().for_each(|result| drop(assert_fails(result, ErrorKind::InvalidArgument, &["overlap"])));
        assert!(storage.read().into_iter().eq(0..16));
        assert_usable(&group);
    });
}

#[test]
fn interleaved_regions_do_not_overlap_and_equal_ones_are_in_place() {
    testing::run(2, |group| {
        let storage = Storage::new(0..60_000);
        let column = |first| storage.regions(&(first..60_000).step_by(2).map(|at| at..at + 1).collect::<Vec<_>>());
        group.all_reduce_into(&column(0), &mut column(1), Op::Sum).unwrap();
        group.all_reduce_into(&column(1), &mut column(1), Op::Sum).unwrap();
        assert!(storage.read().into_iter().eq((0..30_000).flat_map(|row| [2 * row, 8 * row])));
    });
}

#[test]
fn inputs_are_neither_written_nor_staged() {
    /// It lies in read-only memory, so a write would end the process.
    static SEVENS: [u8; 200_000] = [7; _];
    with_several_algorithms(|group| {
        let mut own = vec![7u8; SEVENS.len()];
        let mut buffer = |is_input: bool| {
            let data = if is_input { SEVENS.as_ptr().cast_mut() } else { own.as_mut_ptr() };
            // SAFETY: the vector outlives the calls, which must not write their inputs.
            unsafe { RawBuffer::new(&[(data, SEVENS.len())], DType::U8, Place::Host, ()) }.unwrap()
        };
        group.broadcast(&mut buffer(group.rank() == 1), 1).unwrap();
        assert!(group.rank() != 1 || group.stats().cache.bytes_held == 0);
        group.reduce(&mut buffer(group.rank() != 2), Op::Sum, 2).unwrap();
        assert!(own == vec![if group.rank() == 2 { 28 } else { 7 }; SEVENS.len()]);
    });
}

#[test]
fn memory_need_not_be_aligned() {
    on_each_transport(2, |group| {
        let mut bytes = [vec![0], 1.5f64.to_ne_bytes().repeat(99)].concat();
        // SAFETY: the vector outlives the buffer.
        let buffer = unsafe { RawBuffer::new(&[(bytes[1..].as_mut_ptr(), 99)], DType::F64, Place::Host, ()) };
        group.all_reduce(&mut buffer.unwrap(), Op::Sum).unwrap();
        assert_eq!(bytes[1..], 3f64.to_ne_bytes().repeat(99));
    });
}

#[test]
fn impossible_regions_are_refused() {
    // SAFETY: none of these makes a buffer.
    let make = |regions: &[_]| unsafe { RawBuffer::new(regions, DType::F32, Place::Host, ()) };
    let somewhere = std::ptr::dangling_mut();
    assert_fails(make(&[(std::ptr::null_mut(), 3)]), ErrorKind::InvalidArgument, &["3 x f32", "0x0"]);
    assert_fails(make(&[(somewhere, usize::MAX / 2)]), ErrorKind::InvalidArgument, &["x f32"]);
    assert_fails(make(&[(somewhere, usize::MAX / 6)]), ErrorKind::InvalidArgument, &[]);
    assert_fails(make(&[(somewhere, usize::MAX / 12); 2]), ErrorKind::InvalidArgument, &["overflow"]);
}
