//! The checker rejects each kind of broken schedule.

use super::*;
use crate::Algorithm::*;
use crate::Buffer::{self, *};
use crate::Collective::*;
use crate::team::local;
use crate::{Blocks, CheckError, Fault, Operand, Order, Round, Sizes, Source, Step, check};

#[test]
fn malformed_schedules() {
    let ring = |damage: fn(&mut [Schedule])| fault(AllReduce, Ring, damage);
    assert_eq!(ring(|all| all[2].blocks = 5), Fault::BlockCount(5));
    assert_eq!(ring(|all| all[0].blocks = usize::MAX), Fault::BlockCount(usize::MAX));
    assert_eq!(ring(|all| all[1].rounds.swap(0, 1)), Fault::RoundOrder);
    assert_eq!(ring(|all| all[1].rounds[0].sends[0].peers = vec![1]), Fault::NoSuchPeer(1));
    assert_eq!(ring(|all| step(all, 1, 0).operands[0].source = Source::Peer(4)), Fault::NoSuchPeer(4));
    assert_eq!(ring(|all| all[1].rounds[0].sends[0].peers.push(2)), Fault::RepeatedFrame(2));
    assert_eq!(ring(|all| step(all, 1, 0).operands[1].source = Source::Peer(0)), Fault::RepeatedFrame(0));
    assert_eq!(ring(|all| step(all, 1, 0).destination.buffer = Input), Fault::WritesInput);
    assert_eq!(ring(|all| step(all, 1, 0).operands.clear()), Fault::OperandCount(0));
    assert_eq!(ring(|all| all[1].rounds[0].sends[0].blocks.ranges = vec![0..4, 0..1]), Fault::Overflow(5));

    let reducing = fault(Broadcast, Direct, |all| step(all, 1, 0).operands.push(local(block(Output, 0), 1)));
    assert_eq!(reducing, Fault::OperandCount(2));
}

#[test]
fn absent_blocks() {
    let sending = |collective, algorithm, rank: usize, blocks| {
        fault(collective, algorithm, |all| all[rank].rounds[0].sends[0].blocks = blocks)
    };
    assert_eq!(sending(AllReduce, Ring, 0, block(Input, 4)), Fault::AbsentBlock(Input, 4));
    assert_eq!(sending(AllGather, Ring, 0, block(Input, 1)), Fault::AbsentBlock(Input, 1));
    assert_eq!(sending(Broadcast, Tree, 0, block(Output, 0)), Fault::AbsentBlock(Output, 0));
    assert_eq!(sending(Reduce, Tree, 1, block(Output, 0)), Fault::AbsentBlock(Output, 0));
}

#[test]
fn forwarding_blocks_of_unknown_size() {
    let private = |collective, algorithm| {
        misused(collective, algorithm, Request { sizes: Sizes::Private, ..Request::new(collective, 0) })
    };
    assert_eq!(private(Gather, Tree), Fault::AbsentBlock(Scratch, 3));
    assert_eq!(private(AllToAll, Bruck), Fault::BlockMismatch);
}

#[test]
fn steps_that_get_in_each_others_way() {
    let twice = fault(AllGather, Direct, |all| step(all, 0, 0).destination = block(Output, 0));
    assert_eq!(twice, Fault::Conflict(Output, 0));
    let read = fault(AllGather, Direct, |all| all[0].rounds[0].steps.push(copy(block(Scratch, 1), block(Output, 1))));
    assert_eq!(read, Fault::Conflict(Output, 1));
}

#[test]
fn faults_that_show_only_in_place() {
    let racing = error(AllReduce, Direct, |all| all[0].rounds[0].steps.push(copy(block(Scratch, 0), block(Input, 0))));
    assert_eq!((racing.in_place, racing.fault), (true, Fault::Conflict(Output, 0)));

    // Rank 0 leaves a partial result in an output block, and then reads that block of the input again.
    let stale = error(AllReduce, Ring, |all| {
        let round = &mut all[0].rounds[0];
        round.steps[0].destination.buffer = Output;
        let partial = round.steps[0].destination.clone();
        all[0].rounds[1].sends[0].blocks = partial.clone();
        let saved = Blocks { buffer: Scratch, ..partial.clone() };
        all[0].rounds[1].steps.push(copy(saved.clone(), Blocks { buffer: Input, ..partial }));
        let unused = Step { destination: saved.clone(), operands: vec![local(saved.clone(), 1), local(saved, 1)] };
        all[0].rounds[2].steps.push(unused);
    });
    assert_eq!(stale.to_string(), "rank 0, round 2, in place: an operand of weight 1 holds 2 inputs");
}

#[test]
fn a_fault_that_shows_only_out_of_place() {
    let uncopied = error(AllGather, Direct, |all| drop(all[3].rounds[0].steps.remove(0)));
    assert_eq!(uncopied, CheckError { rank: 3, round: None, in_place: false, fault: Fault::Unwritten(Output, 3) });
}

#[test]
fn frames_that_never_meet() {
    let unsent = error(AllReduce, Ring, |all| all[1].rounds[2].sends.clear());
    assert_eq!((unsent.rank, unsent.round, unsent.fault), (2, Some(2), Fault::Deadlock(1)));

    let unread = error(Broadcast, Direct, |all| all[3].rounds.clear());
    assert_eq!((unread.rank, unread.round, unread.fault), (0, Some(0), Fault::UnreadFrame(3)));

    assert_eq!(fault(Broadcast, Direct, |all| all[3].rounds[0].number = 1), Fault::UnreadFrame(3));

    let everyone_receives_first = fault(Barrier, Direct, |all| {
        for schedule in all {
            let sends = std::mem::take(&mut schedule.rounds[0].sends);
            schedule.rounds.push(Round { number: 1, sends, steps: Vec::new() });
        }
    });
    assert_eq!(everyone_receives_first, Fault::Deadlock(1));
}

#[test]
fn wrong_operands() {
    let ring = |damage: fn(&mut [Schedule])| fault(AllReduce, Ring, damage);
    assert_eq!(ring(|all| all[0].rounds[0].sends[0].blocks.buffer = Scratch), Fault::Unwritten(Scratch, 3));
    assert_eq!(ring(|all| all[0].rounds[0].sends[0].blocks = block(Input, 1)), Fault::BlockMismatch);
    assert_eq!(ring(|all| all[0].rounds[0].sends[0].blocks.ranges.push(0..1)), Fault::BlockMismatch);
    assert_eq!(ring(|all| step(all, 0, 1).operands[0].weight = 1), Fault::Weight { stated: 1, actual: 2 });
}

#[test]
fn wrong_results() {
    let dropped = fault(ReduceScatter, Direct, |all| drop(step(all, 2, 0).operands.remove(2)));
    assert_eq!(dropped, Fault::MissingInput { block: 2, from: 2 });

    let doubled = fault(ReduceScatter, Direct, |all| step(all, 2, 0).operands.push(local(block(Input, 2), 1)));
    assert_eq!(doubled, Fault::ExtraInput { block: 2, from: 2 });

    let misrouted = fault(AllToAll, Pairwise, |all| all[0].rounds[0].sends[0].blocks = block(Input, 2));
    assert_eq!(misrouted, Fault::ExtraInput { block: 0, from: 0 });

    let everything = misused(AllReduce, RecursiveDoubling, Request::new(Scan, MIB));
    assert_eq!(everything, Fault::ExtraInput { block: 0, from: 1 });
}

#[test]
fn wrong_orders() {
    let swapped = fault(AllReduce, RecursiveDoubling, |all| step(all, 3, 0).operands.reverse());
    assert_eq!(swapped, Fault::DivergentOrder(0));

    // A chain is a left fold too, but it rounds at every hop.
    let serial = |collective| Request { order: Order::Serial, ..Request::new(collective, MIB) };
    assert_eq!(misused(Scan, Ring, serial(Scan)), Fault::NotSerial(0));

    let mut all = sound(ReduceScatter, Direct);
    step(&mut all, 1, 0).operands.swap(2, 3);
    assert_eq!(check(&Request::new(ReduceScatter, MIB), &all, 2), Ok(()));
    assert_eq!(check(&serial(ReduceScatter), &all, 2).unwrap_err().fault, Fault::NotSerial(1));
}

#[test]
fn a_barrier_that_is_one_round_short() {
    let short = fault(Barrier, Dissemination, |all| all.iter_mut().for_each(|schedule| schedule.rounds.truncate(1)));
    assert_eq!(short, Fault::Unsynchronised(1));
}

/// Schedules for four ranks that pass the checker.
fn sound(collective: Collective, algorithm: Algorithm) -> Vec<Schedule> {
    let topology = cluster(1, 4);
    let plan = choose(&forced(collective, algorithm, MIB), &topology);
    assert_eq!((plan.algorithm(), plan.check(&topology)), (algorithm, Ok(())));
    schedules(&plan, &topology)
}

fn error(collective: Collective, algorithm: Algorithm, damage: impl FnOnce(&mut [Schedule])) -> CheckError {
    let mut all = sound(collective, algorithm);
    damage(&mut all);
    check(&Request::new(collective, MIB), &all, 2).unwrap_err()
}

fn fault(collective: Collective, algorithm: Algorithm, damage: impl FnOnce(&mut [Schedule])) -> Fault {
    error(collective, algorithm, damage).fault
}

/// What is wrong with using sound schedules for a request that they were not made for.
fn misused(collective: Collective, algorithm: Algorithm, request: Request) -> Fault {
    check(&request, &sound(collective, algorithm), 2).unwrap_err().fault
}

/// The last step of a round.
fn step(all: &mut [Schedule], rank: usize, round: usize) -> &mut Step {
    all[rank].rounds[round].steps.last_mut().unwrap()
}

fn block(buffer: Buffer, block: usize) -> Blocks {
    Blocks { buffer, ranges: Vec::from_iter(Some(block..block + 1)) }
}

fn copy(destination: Blocks, source: Blocks) -> Step {
    Step { destination, operands: vec![Operand { source: Source::Local(source), weight: 1 }] }
}
