//! Calls that check their own results.

use allhands::{Group, Op, Result};

use crate::rank::Rank;

/// How many kinds of call [`checked_call`] makes.
pub const KINDS: usize = 11;
/// A count of four-byte elements that takes several segments and does not fit in a socket.
pub const LARGE: usize = 4 << 20;

/// Makes a call of this `kind` with blocks of `count` elements, and panics if it succeeds with a wrong result.
pub fn checked_call(group: &Group, kind: usize, count: usize, round: u32) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let root = round as usize % size;
    // A short pattern, repeated, keeps an unoptimised test inside its calls for most of the time.
    let pattern = |value: u32| {
        let mut block = [value, value * 2, value * 3].repeat(count / 3 + 1);
        block.truncate(count);
        block
    };
    let value = |from: usize, to: usize| round % 1000 + (1 + from * size + to) as u32 * 1000;
    let block = |from, to| pattern(value(from, to));
    let sum = |ranks: usize, to| pattern((0..ranks).map(|from| value(from, to)).sum());
    let blocks = |block: &dyn Fn(usize) -> Vec<u32>| (0..size).map(block).collect::<Vec<_>>().concat();
    let check = |found: &[u32], expected: Vec<u32>| assert!(found == expected, "a wrong value in call kind {kind}");

    let (mut own, mut all) = (block(rank, 0), vec![0; count * size]);
    match kind {
        0 => group.all_reduce(&mut own, Op::Sum).map(|()| check(&own, sum(size, 0))),
        1 => group.broadcast(&mut own, root).map(|()| check(&own, block(root, 0))),
        2 => {
            let expected = if rank == root { sum(size, 0) } else { own.clone() };
            group.reduce(&mut own, Op::Sum, root).map(|()| check(&own, expected))
        }
        3 => group.all_gather(&own, &mut all).map(|()| check(&all, blocks(&|from| block(from, 0)))),
        4 => {
            let input = blocks(&|to| block(rank, to));
            group.reduce_scatter(&input, &mut own, Op::Sum).map(|()| check(&own, sum(size, rank)))
        }
        5 => {
            let expected = if rank == root { blocks(&|from| block(from, 0)) } else { all.clone() };
            group.gather(&own, &mut all, root).map(|()| check(&all, expected))
        }
        6 => group.scatter(&blocks(&|to| block(rank, to)), &mut own, root).map(|()| check(&own, block(root, rank))),
        7 => {
            let input = blocks(&|to| block(rank, to));
            group.all_to_all(&input, &mut all).map(|()| check(&all, blocks(&|from| block(from, rank))))
        }
        8 => group.scan(&mut own, Op::Sum).map(|()| check(&own, sum(rank + 1, 0))),
        9 if size > 1 => {
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            group.send_recv(&block(rank, 0), next, &mut own, previous, 0).map(|_| check(&own, block(previous, 0)))
        }
        _ => group.barrier(),
    }
}

/// Makes every kind of call, small and then larger than a segment.
pub fn every_call(group: &Group) -> Result<()> {
    [2, 150_000].into_iter().try_for_each(|count| (0..KINDS).try_for_each(|kind| checked_call(group, kind, count, 1)))
}

/// Repeats a large allreduce until it fails.
pub fn transfer_for_ever(rank: &mut Rank) -> Result<()> {
    let mut buffer = vec![0f32; LARGE];
    loop {
        rank.all_reduce(&mut buffer, Op::Sum)?;
    }
}

/// Starts calls of every sort that cannot finish while rank [`Rank::number`] does nothing.
pub fn start_calls_that_wait(rank: &mut Rank) -> Result<()> {
    let idle = rank.number;
    rank.keep(|group| group.start_all_reduce(vec![0f32; LARGE], Op::Sum))?;
    rank.keep(|group| group.start_broadcast(vec![0u8; 8], group.rank()))?;
    rank.keep(|group| group.start_barrier())?;
    rank.keep(|group| group.start_send(vec![0f32; LARGE], idle, 1))?;
    rank.keep(|group| group.start_receive(vec![0u8; 8], idle, 2))?;
    rank.keep(|group| group.start_receive(vec![0u8; 8], None, 3))
}
