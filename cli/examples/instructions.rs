//! Makes 8-byte allreduces for `bench/instructions` to count under callgrind, in a group of as many ranks as the
//! argument says.

use std::thread;
use std::time::Duration;

use allhands::{Group, Op, testing};
use anyhow::{Context, Result};

const WARM_UP_CALLS: usize = 10;
const COUNTED_CALLS: usize = 100;
/// Long enough for the other ranks to have sent their part and gone to sleep, so that rank 0 never spins.
const HEAD_START: Duration = Duration::from_millis(30);

fn main() -> Result<()> {
    let ranks = std::env::args().nth(1).context("usage: instructions RANKS")?.parse()?;
    testing::run(ranks, |group| {
        for call in 0..WARM_UP_CALLS + COUNTED_CALLS {
            if group.rank() == 0 && call >= WARM_UP_CALLS {
                thread::sleep(HEAD_START);
                counted_call(&group);
            } else {
                group.all_reduce(&mut [2f32; 2], Op::Sum).expect("the allreduce failed");
            }
        }
    });
    println!("{COUNTED_CALLS}");
    Ok(())
}

#[inline(never)]
fn counted_call(group: &Group) {
    group.all_reduce(&mut [1f32; 2], Op::Sum).expect("the allreduce failed");
}
