//! Buffers whose lengths and sizes need more than 32 bits.

use std::time::Duration;

use allhands::testing::Harness;
use allhands::{Op, Transport};

use crate::reference::noise;

const COUNT: usize = (1 << 31) + 100_003;
/// Values repeat with this period, so that filling and checking are copies and comparisons. It is prime, so an offset
/// that is wrong by a power of two shows.
const PERIOD: usize = 65_521;

fn period(seed: usize) -> Vec<u16> {
    (0..PERIOD).map(|at| noise(seed, at) as u16).collect()
}

fn fill(buffer: &mut [u16], period: &[u16]) {
    buffer.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

#[track_caller]
fn check(buffer: &[u16], period: &[u16]) {
    assert_eq!(buffer.chunks(PERIOD).position(|chunk| chunk != &period[..chunk.len()]), None);
}

#[test]
#[ignore = "slow, and needs 9 GiB of memory"]
fn more_than_2_31_elements_and_4_gib_are_right_to_the_last() {
    for transport in [Transport::Auto, Transport::Tcp] {
        let harness = Harness::new(2).deadline(Duration::from_secs(900));
        harness.configure(move |builder| builder.transport(transport)).run(|group| {
            let mut buffer = vec![0u16; COUNT];
            fill(&mut buffer, &period(group.rank()));
            group.all_reduce(&mut buffer, Op::Sum).unwrap();
            check(&buffer, &period(0).iter().zip(period(1)).map(|(a, b)| a.wrapping_add(b)).collect::<Vec<_>>());

            if group.rank() == 1 {
                fill(&mut buffer, &period(2));
            }
            group.broadcast(&mut buffer, 1).unwrap();
            check(&buffer, &period(2));

            if group.rank() == 0 {
                fill(&mut buffer, &period(3));
                group.send(&buffer, 1, 0).unwrap();
            } else {
                assert_eq!(group.receive(&mut buffer, 0, 0).unwrap().count, COUNT);
                check(&buffer, &period(3));
            }
        });
    }
}
