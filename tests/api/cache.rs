//! The algorithm cache.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

use allhands::testing::Harness;
use allhands::{Algorithm, Group, Op};

use crate::support::*;

/// The system's allocator, counting for each thread.
struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn is_hit(group: &Group, call: impl FnOnce() -> allhands::Result<()>) -> bool {
    let before = group.stats().cache;
    call().unwrap();
    let after = group.stats().cache;
    assert_eq!(after.hits + after.misses, before.hits + before.misses + 1);
    after.hits > before.hits
}

#[test]
fn an_entry_is_reused_by_the_same_shape_of_call_and_no_other() {
    Harness::new(2).run(|group| {
        for is_known in [false, true] {
            let hits = [
                is_hit(&group, || group.all_reduce(&mut [0f32; 4], Op::Sum)),
                is_hit(&group, || group.all_reduce(&mut [0f32; 5], Op::Sum)),
                is_hit(&group, || group.all_reduce(&mut [0i32; 4], Op::Sum)),
                is_hit(&group, || group.all_reduce(&mut [0f32; 4], Op::Max)),
                is_hit(&group, || group.reduce(&mut [0f32; 4], Op::Sum, 0)),
                is_hit(&group, || group.reduce(&mut [0f32; 4], Op::Sum, 1)),
            ];
            assert_eq!(hits, [is_known; 6]);
        }
    });
}

#[test]
fn the_least_recently_used_entry_is_evicted() {
    Harness::new(2).configure(|builder| builder.cache_entries(2)).run(|group| {
        let hits = [1, 2, 1, 3, 1, 2].map(|count| is_hit(&group, || group.all_reduce(&mut vec![0u8; count], Op::Sum)));
        assert_eq!(hits, [false, false, true, false, true, false]);
        assert_eq!((group.stats().cache.entries, group.stats().cache.evictions), (2, 3));
    });
}

#[test]
fn an_idle_group_gives_its_scratch_back_and_goes_on_working() {
    Harness::new(3).configure(|builder| builder.algorithm(Algorithm::Ring)).run(|group| {
        for _ in 0..2 {
            let mut output = vec![0u64; 10_000];
            group.reduce_scatter(&vec![1u64; 30_000], &mut output, Op::Sum).unwrap();
            assert!(output == [3; 10_000] && group.stats().cache.bytes_held > 0);
            eventually(|| group.stats().cache.bytes_held == 0);
        }
    });
}

#[test]
fn the_bytes_held_grow_with_neither_the_number_of_shapes_nor_their_size() {
    let harness = Harness::new(3).configure(|builder| builder.algorithm(Algorithm::Ring).pinned_memory(1 << 20));
    harness.run(|group| {
        let (input, mut output) = (vec![1u64; 3 * 100_000], vec![0u64; 100_000]);
        let mut held_after = |count: usize| {
            group.reduce_scatter(&input[..3 * count], &mut output[..count], Op::Sum).unwrap();
            group.stats().cache.bytes_held
        };
        let held = held_after(25_000);
        assert!((1..=1 << 20).contains(&held), "{held}");
        assert!((1..300).chain([100_000]).all(|count| held_after(count) == held));
        assert_eq!(group.stats().cache.entries, 256);
    });
}

#[test]
fn threads_that_share_an_entry_never_see_each_others_data() {
    Harness::new(3).configure(|builder| builder.algorithm(Algorithm::Ring)).run(|group| {
        // Ranks may run their threads in different orders, so each rank has a digit in which to say whose turn it was.
        let (group, digit) = (&group, 10u32.pow(group.rank() as u32));
        let work = move |thread: u32| {
            for round in 0..15 {
                let (input, mut output) = (vec![thread * digit; 3 * 5000], vec![0u32; 5000]);
                match round % 2 {
                    0 => group.reduce_scatter(&input, &mut output, Op::Sum).unwrap(),
                    _ => output = group.start_reduce_scatter(input, output, Op::Sum).unwrap().wait().unwrap().1,
                }
                assert!(output == [output[0]; 5000] && output[0] / digit % 10 == thread);
            }
        };
        thread::scope(|scope| (1..=4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        let stats = group.stats().cache;
        assert!(stats.hits == 59 && stats.bytes_held > 0, "{stats:?}");
    });
}

#[test]
fn a_hit_allocates_nothing() {
    on_each_transport(3, |group| {
        let (mut whole, mut block) = (vec![0u64; 3 * 20_000], vec![0u64; 20_000]);
        let mut allocations = || {
            let before = ALLOCATIONS.get();
            for count in [1, 20_000] {
                let (whole, block) = (&mut whole[..3 * count], &mut block[..count]);
                group.all_reduce(whole, Op::Sum).unwrap();
                group.broadcast(whole, 1).unwrap();
                group.all_gather(block, whole).unwrap();
                group.reduce_scatter(whole, block, Op::Max).unwrap();
                group.gather(block, whole, 0).unwrap();
                group.barrier().unwrap();
            }
            ALLOCATIONS.get() - before
        };
        // A call that a busy machine stalls reports to the watch, which does allocate.
        let counts = [(); 8].map(|()| allocations());
        assert!(counts[0] > 0 && counts.contains(&0), "{counts:?}");
    });
}
