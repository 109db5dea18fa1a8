//! Sends and receives.

use std::thread;
use std::time::Duration;

use allhands::{ErrorKind, Op, testing};

use crate::reference::noise;
use crate::support::*;

/// Around the edges of a cell in shared memory, of an eager message, and of the parts of a large one.
const SIZES: [usize; 11] = [0, 1, 96, 97, 5000, 32 << 10, (32 << 10) + 1, 128 << 10, 300_001, 1 << 20, (3 << 20) + 5];
const LARGE: usize = 1 << 20;

#[test]
fn every_size_arrives_whichever_end_is_first() {
    on_each_transport(2, |group| {
        for late in [0, 1] {
            for bytes in SIZES {
                thread::sleep(if group.rank() == late { PAUSE / 4 } else { Duration::ZERO });
                if group.rank() == 0 {
                    group.send(&pattern(bytes, bytes), 1, u64::MAX).unwrap();
                } else {
                    let mut buffer = vec![0xEEu8; bytes + 3];
                    let received = group.receive(&mut buffer, 0, u64::MAX).unwrap();
                    assert_eq!((received.from, received.count), (0, bytes));
                    assert!(buffer[..bytes] == pattern(bytes, bytes) && buffer[bytes..] == [0xEE; 3], "{bytes} bytes");
                }
            }
        }
    });
}

#[test]
fn tags_are_matched_in_any_order_and_each_keeps_its_own() {
    on_each_transport(2, |group| {
        let message = |tag: usize, index: usize| pattern(tag * 100 + index, SIZES[(tag + index * 5) % 9]);
        if group.rank() == 0 {
            let sends = (0..30).flat_map(|index| (0..3).map(move |tag| (tag, index)));
            let works: Vec<_> =
                sends.map(|(tag, index)| group.start_send(message(tag, index), 1, tag as u64).unwrap()).collect();
            works.into_iter().for_each(|work| drop(work.wait().unwrap()));
        } else {
            let mut buffer = vec![0u8; LARGE];
            for (tag, index) in [2, 0, 1].into_iter().flat_map(|tag| (0..30).map(move |index| (tag, index))) {
                let count = group.receive(&mut buffer, 0, tag as u64).unwrap().count;
                assert!(buffer[..count] == message(tag, index), "message {index} with tag {tag}");
            }
        }
    });
}

#[test]
fn a_receive_from_anyone_names_the_sender_and_keeps_its_order() {
    on_each_transport(4, |group| {
        if group.rank() > 0 {
            let send = |index| group.send(&vec![[group.rank(), index]; 1 + index % 2 * 4000], 0, 5).unwrap();
            return (0..20).for_each(send);
        }
        let (mut buffer, mut next) = (vec![[0usize; 2]; 4001], [0; 4]);
        for _ in 0..60 {
            let received = group.receive(&mut buffer, None, 5).unwrap();
            assert_eq!(buffer[received.count - 1], [received.from, next[received.from]]);
            next[received.from] += 1;
        }
        assert_eq!(next, [0, 20, 20, 20]);
    });
}

#[test]
fn receives_are_matched_in_the_order_they_were_made() {
    on_each_transport(2, |group| {
        if group.rank() == 0 {
            testing::barrier();
            return (0..3u32).for_each(|value| group.send(&[value], 1, 0).unwrap());
        }
        let works = [None, Some(0), None].map(|from| group.start_receive([9u32], from, 0).unwrap());
        testing::barrier();
        assert_eq!(works.map(|work| work.wait().unwrap().0), [[0], [1], [2]]);
    });
}

#[test]
fn polling_alone_completes_them() {
    on_each_transport(2, |group| {
        let peer = 1 - group.rank();
        for bytes in [8, 3 * LARGE] {
            let receive = group.start_receive(vec![0u8; bytes], peer, 0).unwrap();
            thread::sleep(PAUSE);
            let send = group.start_send(pattern(group.rank(), bytes), peer, 0).unwrap();
            eventually(|| send.is_done() && receive.is_done());
            assert!(receive.wait().unwrap().0 == pattern(peer, bytes));
        }
    });
}

#[test]
fn two_ranks_that_both_start_a_32_mib_send_before_receiving_finish() {
    on_each_transport(2, |group| {
        let (peer, mut buffer) = (1 - group.rank(), vec![0u8; 32 << 20]);
        let send = group.start_send(pattern(group.rank(), 32 << 20), peer, 0).unwrap();
        testing::barrier();
        group.receive(&mut buffer, peer, 0).unwrap();
        send.wait().unwrap();
        assert!(buffer == pattern(peer, 32 << 20));
    });
}

#[test]
fn send_recv_passes_data_round_a_ring() {
    on_each_transport(3, |group| {
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        for bytes in SIZES {
            let (input, mut output) = (pattern(group.rank(), bytes), vec![0u8; bytes]);
            assert_eq!(group.send_recv(&input, next, &mut output, previous, 1).unwrap().count, bytes);
            assert!(output == pattern(previous, bytes));
            let (_, back, received) =
                group.start_send_recv(output, previous, vec![0u8; bytes], None, 2).unwrap().wait().unwrap();
            assert!(received.from == next && back == input);
        }
    });
}

#[test]
fn unexpected_messages_wait_at_their_sender() {
    on_each_transport(2, |group| {
        const BYTES: usize = 16 << 10;
        if group.rank() == 0 {
            let works: Vec<_> = (0..500).map(|index| group.start_send(pattern(index, BYTES), 1, 0).unwrap()).collect();
            // This one overtakes the others, so the receiver has by then heard of them all.
            group.send(&[0u8], 1, 1).unwrap();
            testing::barrier();
            let held_bytes = works.iter().filter(|work| work.is_done()).count() * BYTES;
            assert!((1..=256 << 10).contains(&held_bytes), "{held_bytes}");
            testing::barrier();
            return works.into_iter().for_each(|work| drop(work.wait().unwrap()));
        }
        let mut buffer = vec![0u8; BYTES];
        group.receive(&mut buffer, 0, 1).unwrap();
        testing::barrier();
        testing::barrier();
        for index in 0..500 {
            group.receive(&mut buffer, 0, 0).unwrap();
            assert!(buffer == pattern(index, BYTES));
        }
    });
}

/// Pauses of about the spin times catch each thread as it goes to sleep.
#[test]
fn no_wake_up_is_lost_among_threads_and_collectives() {
    on_each_transport(3, |group| {
        let (rank, group) = (group.rank(), &group);
        let dawdle =
            |seed, round| thread::sleep(Duration::from_micros([0, 0, 40, 1000][noise(seed, round) as usize % 4]));
        let circulate = |tag: usize| {
            for round in 0..100 {
                let bytes = SIZES[noise(tag, round) as usize % 8];
                dawdle(rank + 3 * tag, round);
                let send = group.start_send(pattern(rank + round, bytes), (rank + 1) % 3, tag as u64).unwrap();
                dawdle(rank + 3 * tag + 50, round);
                let receive = group.start_receive(vec![0u8; bytes], None, tag as u64).unwrap();
                if round % 3 == 0 {
                    eventually(|| receive.is_done());
                }
                assert!(receive.wait().unwrap().0 == pattern((rank + 2) % 3 + round, bytes));
                send.wait().unwrap();
            }
        };
        thread::scope(|scope| {
            (0..2).for_each(|tag| drop(scope.spawn(move || circulate(tag))));
            for round in 0..100 {
                dawdle(rank + 100, round);
                let work = group.start_all_reduce([round as u64], Op::Sum).unwrap();
                dawdle(rank + 200, round);
                assert_eq!(work.wait().unwrap(), [3 * round as u64]);
            }
        });
    });
}

#[test]
fn a_message_that_does_not_fit_its_receive_fails_the_group() {
    for (count, parts) in [(5, ["5 x u32", "4 x u32"]), (100_000, ["100000 x u32", "4 x u32"]), (0, ["x f32", "x u32"])]
    {
        on_each_transport(2, move |group| {
            let result = match (group.rank(), count) {
                (0, 0) => group.send(&[0f32; 4], 1, 3).and_then(|()| group.barrier()),
                (0, _) => group.send(&vec![0u32; count], 1, 3).and_then(|()| group.barrier()),
                _ => group.receive(&mut [0u32; 4], 0, 3).map(drop),
            };
            assert_eq!(assert_fails(result, ErrorKind::Mismatch, &parts).ranks(), [0, 1]);
        });
    }
}

#[test]
fn a_receive_times_out_naming_its_sender() {
    on_each_transport(2, |group| {
        if group.rank() == 0 {
            let result = group.with_timeout(PAUSE).receive(&mut [0u8], 1, 7);
            assert_eq!(assert_fails(result, ErrorKind::Timeout, &["receive from rank 1 with tag 7"]).ranks(), [1]);
        }
    });
}

#[test]
fn what_was_sent_before_closing_arrives_and_nothing_waits_for_more() {
    on_each_transport(2, |group| {
        if group.rank() == 0 {
            (0..50u32).for_each(|value| group.send(&[value], 1, 0).unwrap());
            drop(group.start_send(pattern(0, LARGE), 1, 1).unwrap());
            group.close().unwrap();
            return testing::barrier();
        }
        thread::sleep(PAUSE);
        assert!(group.start_receive(vec![0u8; LARGE], 0, 1).unwrap().wait().unwrap().0 == pattern(0, LARGE));
        testing::barrier();
        for value in 0..50u32 {
            assert_eq!(group.start_receive([0u32], None, 0).unwrap().wait().unwrap().0, [value]);
        }
        assert_fails(group.receive(&mut [0u32], 0, 0), ErrorKind::Left, &["rank 0"]);
        assert_fails(group.receive(&mut [0u32], None, 0), ErrorKind::Left, &["rank 0"]);
        assert_fails(group.send(&[0u32], 0, 0), ErrorKind::Left, &["rank 0"]);
    });
}

#[test]
fn closing_ends_sends_and_receives_that_nobody_will_match() {
    on_each_transport(2, |group| {
        let send = group.start_send(vec![0u8; LARGE], 1 - group.rank(), 0).unwrap();
        let receive = group.start_receive([0u8], None, 1).unwrap();
        testing::barrier();
        group.close().unwrap();
        assert_fails(send.wait(), ErrorKind::Left, &["send to rank"]);
        assert!(matches!(receive.wait().unwrap_err().error.kind(), ErrorKind::Closed | ErrorKind::Left));
    });
}

#[test]
fn the_others_go_on_after_one_has_left() {
    on_each_transport(3, |group| match group.rank() {
        2 => group.close().unwrap(),
        rank => {
            assert_fails(group.receive(&mut [0u8], 2, 0), ErrorKind::Left, &["rank 2"]);
            let mut output = [9];
            group.send_recv(&[rank], 1 - rank, &mut output, None, 0).unwrap();
            assert_eq!(output, [1 - rank]);
        }
    });
}

#[test]
fn receiving_messages_that_came_early_gives_their_credit_back() {
    // Eight of these use nearly all of a sender's credit.
    const BYTES: usize = 31 << 10;
    on_each_transport(2, |group| {
        let settle = || {
            group.barrier().unwrap();
            std::thread::sleep(10 * PAUSE);
        };
        for count in [8, 4] {
            if group.rank() == 0 {
                let sends = Vec::from_iter((0..count).map(|_| group.start_send(vec![1u8; BYTES], 1, 0).unwrap()));
                eventually(|| sends.iter().all(allhands::Work::is_done));
            }
            settle();
            if group.rank() == 1 {
                (0..count).for_each(|_| _ = group.receive(&mut [0u8; BYTES], 0, 0).unwrap());
            }
            settle();
        }
    });
}
