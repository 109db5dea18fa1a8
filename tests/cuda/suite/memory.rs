//! Pinned memory is bounded, counted, and never seen by two calls at once.

use std::time::Duration;

use allhands::cuda::Devices;
use allhands::cuda::cudarc::driver::CudaSlice;
use allhands::testing::{self, Harness};
use allhands::{Group, Op, Transport};

use crate::queued::queue_sum;
use crate::rig::{self, Hold, download, stream, upload, values};

/// How long a held stream keeps an unpinning waiting.
const UNPINNING: Duration = Duration::from_secs(4);

#[test]
fn pinned_memory_is_bounded_for_any_size_and_number_of_shapes() {
    let _turn = rig::begin();
    for job in rig::transports(2, |builder| builder.pinned_memory(3 << 20)) {
        job.run(|group| {
            assert_eq!(group.stats().cache.pinned_bytes, 0);
            let (stream, peer) = (stream(group.rank()), 1 - group.rank());
            let [mut buffer, mut other] = [0, 1].map(|_| stream.alloc_zeros::<i32>(2 << 20).unwrap());
            for count in (1..300).chain([100_000, 2 << 20]) {
                group.all_reduce(&mut buffer.slice_mut(..count), Op::Sum).unwrap();
            }
            group.send_recv(&buffer, peer, &mut other, peer, 0).unwrap();
            let stats = group.stats().cache;
            assert!((1 << 20..=3 << 20).contains(&stats.pinned_bytes), "{stats:?}");
            assert!(stats.bytes_held >= stats.pinned_bytes && stats.evictions > 0, "{stats:?}");
        });
    }
}

#[test]
fn the_cache_counts_what_the_driver_has_pinned_and_closing_frees_it() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its count of pinned bytes") else { return };
    let before = driver.count(c"pinned bytes");
    let counts = Harness::new(2).configure(|builder| builder.transport(Transport::Tcp)).run(move |group| {
        let mut buffer = stream(group.rank()).alloc_zeros::<u8>(20 << 20).unwrap();
        let unpinned = driver.count(c"unpinned copies");
        group.broadcast(&mut buffer, 0).unwrap();
        if group.rank() == 0 {
            group.send(&buffer, 1, 0).unwrap()
        } else {
            _ = group.receive(&mut buffer, 0, 0).unwrap()
        }
        assert_eq!(driver.count(c"unpinned copies"), unpinned);
        testing::barrier();
        (group.stats().cache.pinned_bytes as usize, driver.count(c"pinned bytes"))
    });
    assert!(counts[0].0 > 0);
    assert_eq!(counts[0].0 + counts[1].0, counts[0].1 - before);
    assert_eq!(driver.count(c"pinned bytes"), before);
}

#[test]
fn peers_pin_each_others_windows_for_large_frames() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its count of pinned bytes") else { return };
    let before = driver.count(c"pinned bytes");
    let counts = testing::run(2, move |group| {
        group.all_reduce(&mut stream(group.rank()).alloc_zeros::<i32>(1 << 20).unwrap(), Op::Sum).unwrap();
        testing::barrier();
        (group.stats().cache.pinned_bytes as usize, driver.count(c"pinned bytes"))
    });
    assert!(counts[0].1 - before > counts[0].0 + counts[1].0, "{counts:?}");
}

/// Where the kernel copies a pinned page on write after a fork, the device would keep the old one.
#[test]
fn a_forked_child_inherits_no_pinned_memory() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its list of pinned memory") else { return };
    let inherited = move || driver.count(c"pinned ranges that a child inherits");
    // Other tests leave the flags of their `Hold`s pinned.
    let before = inherited();
    for job in rig::transports(2, |builder| builder) {
        job.run(move |group| {
            let (rank, peer) = (group.rank(), 1 - group.rank());
            let mut buffers = [rank, rank + 2].map(|device| upload(&stream(device), &[1; 1000]));
            let devices = Devices::new(&[rank, rank + 2]).unwrap();
            devices.all_reduce(&mut buffers, Op::Sum).unwrap();
            let [input, output] = &mut buffers;
            group.all_reduce(&mut *input, Op::Sum).unwrap();
            group.send_recv(&*input, peer, output, peer, 0).unwrap();
            testing::barrier();
            let found = inherited();
            testing::barrier();
            assert_eq!(found, before);
        });
    }
}

/// The child may have mapped something of its own at those addresses.
#[test]
fn a_forked_child_does_not_release_its_parents_pinned_memory() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its count of calls") else { return };
    // It forks in a process of its own, where no other test's thread can be holding a lock.
    if rig::has_run_as_child("memory::a_forked_child_does_not_release_its_parents_pinned_memory") {
        return;
    }
    let devices = Devices::new(&[0, 2]).unwrap();
    devices.all_reduce(&mut [0, 2].map(|device| upload(&stream(device), &[1])), Op::Sum).unwrap();
    // SAFETY: no other thread is running.
    let child = unsafe { libc::fork() };
    drop(devices);
    let (released, mut status) = (driver.count(c"cuMemHostUnregister") as i32, -1);
    // SAFETY: the child ends here, and the parent waits for it.
    unsafe { if child == 0 { libc::_exit(released) } else { libc::waitpid(child, &mut status, 0) } };
    assert_eq!((released, status), (1, 0));
}

/// The unpinning would go on to wait for rank 0's stream, and so for rank 1, which cannot make its own meanwhile.
#[test]
fn no_stream_is_held_while_a_closed_groups_memory_is_being_unpinned() {
    let _turn = rig::begin();
    let Some(driver) = rig::stand_in_for("its count of calls") else { return };
    check_call_during_unpinning(driver, |group, buffer| download(&queue_sum(group, buffer).wait().unwrap()) == [2]);
    check_call_during_unpinning(driver, |group, buffer| match group.rank() {
        // Its timeout begins only after the unpinning.
        0 => group.with_timeout(UNPINNING / 2).start_receive(buffer, 1, 0).unwrap().wait().is_ok(),
        _ => group.start_send(buffer, 0, 0).unwrap().wait().is_ok(),
    });
}

fn check_call_during_unpinning(driver: rig::StandIn, succeeds: fn(&Group, CudaSlice<i32>) -> bool) {
    rig::eventually(|| !rig::has_thread("allhands-unpin"));
    Harness::new(2).configure(rig::ordered).run(move |group| {
        let (closed, first) = (group.subgroup(&[0, 1]).unwrap(), stream(0));
        for group in [&group, &closed] {
            queue_sum(group, upload(&first, &[1])).wait().unwrap();
        }
        let (buffer, other, unpinned) = (upload(&first, &[1]), stream(0), driver.count(c"cuMemHostUnregister"));
        testing::barrier();
        let hold = Hold::new(&other);
        testing::barrier();
        closed.close().unwrap();
        rig::eventually(|| driver.count(c"cuMemHostUnregister") > unpinned);
        testing::barrier();
        hold.release_after(UNPINNING);
        let buffer = if group.rank() == 0 { buffer } else { upload(&stream(0), &[1]) };
        assert!(succeeds(&group, buffer));
    });
}

/// An idle group gives pages back. If pinned ones were among them, the device would go on using the old ones.
#[test]
fn results_are_right_after_a_group_has_been_idle() {
    let _turn = rig::begin();
    if rig::stand_in().is_some() {
        return println!("skipped: it needs a real GPU, which holds on to the pages that were pinned");
    }
    const COUNT: usize = 4 << 20;
    testing::run(2, |group| {
        let (rank, stream) = (group.rank(), stream(group.rank()));
        for (pause, count) in [(0, COUNT), (5, COUNT - 1)] {
            std::thread::sleep(Duration::from_secs(pause));
            let [mut own, mut other] = [0, 1].map(|_| upload(&stream, &values(rank, count)));
            group.send_recv(&own, 1 - rank, &mut other, 1 - rank, 0).unwrap();
            group.all_reduce(&mut own, Op::Sum).unwrap();
            assert!(download(&own) == rig::sums(2, count) && download(&other) == values(1 - rank, count));
        }
    });
}

#[test]
fn threads_that_share_an_entry_never_see_each_others_data() {
    let _turn = rig::begin();
    const COUNT: usize = 50_000;
    Harness::new(2).configure(rig::cramped).run(|group| {
        // Rank 1 gives zeros, so whichever of its calls a call of rank 0 meets, that gets its own values back.
        let misses = group.stats().cache.misses;
        let work = |thread: usize| {
            let stream = stream(group.rank());
            for round in 0..10 {
                let own = if group.rank() == 0 { values(thread * 10 + round, COUNT) } else { vec![0; COUNT] };
                let mut buffer = upload(&stream, &own);
                group.all_reduce(&mut buffer, Op::Sum).unwrap();
                assert!(group.rank() == 1 || download(&buffer) == own);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
        assert_eq!(group.stats().cache.misses, misses + 1);
    });
}

#[test]
fn a_buffer_may_have_more_than_two_to_the_31_elements() {
    let _turn = rig::begin();
    const COUNT: usize = (1 << 31) + 4099;
    testing::run(2, |group| {
        let stream = stream(group.rank());
        // SAFETY: any bytes will do. Left untouched, the root's cost the stand-in no memory.
        let mut buffer = unsafe { stream.alloc::<u8>(COUNT) }.unwrap();
        let places = [0, (1 << 31) - 2, COUNT - 4];
        let mark = |rank: usize, place: usize| [rank as u8, place as u8, (place >> 24) as u8, 9];
        for place in places {
            stream.memcpy_htod(&mark(group.rank(), place), &mut buffer.slice_mut(place..place + 4)).unwrap();
        }
        group.broadcast(&mut buffer, 1).unwrap();
        for place in places {
            assert_eq!(stream.clone_dtoh(&buffer.slice(place..place + 4)).unwrap(), mark(1, place));
        }
        assert!(group.stats().cache.pinned_bytes <= 64 << 20);
    });
}
