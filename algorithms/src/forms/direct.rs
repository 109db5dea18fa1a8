//! Everything goes straight to the rank that needs it.
//!
//! Each reduction is one step over all members in order, so 16-bit floats round once and the bits are those of the
//! serial loop. The price is a link to every peer, which shared memory has for free.

use super::Cut::{Shares, Whole};
use super::Form;
use crate::Algorithm::Direct;
use crate::Collective::*;
use crate::load::{Flow, Load, foreign};
use crate::team::{Team, local};
use crate::{Blocks, Buffer};

pub const ALL_REDUCE_WHOLE: Form = Form::new(Direct, AllReduce, Whole, all_reduce_whole, all_reduce_whole_load);
pub const ALL_REDUCE: Form = Form::new(Direct, AllReduce, Shares, all_reduce, all_reduce_load);
pub const BROADCAST: Form = Form::new(Direct, Broadcast, Whole, broadcast, broadcast_load);
pub const REDUCE_WHOLE: Form = Form::new(Direct, Reduce, Whole, reduce_whole, reduce_whole_load);
pub const REDUCE: Form = Form::new(Direct, Reduce, Shares, reduce, reduce_load);
pub const ALL_GATHER: Form = Form::new(Direct, AllGather, Shares, all_gather, all_gather_load);
pub const REDUCE_SCATTER: Form = Form::new(Direct, ReduceScatter, Shares, reduce_scatter, reduce_scatter_load);
pub const GATHER: Form = Form::new(Direct, Gather, Shares, gather, gather_load);
pub const SCATTER: Form = Form::new(Direct, Scatter, Shares, scatter, gather_load);
pub const ALL_TO_ALL: Form = Form::new(Direct, AllToAll, Shares, all_to_all, all_to_all_load);
pub const SCAN: Form = Form::new(Direct, Scan, Whole, scan, scan_load);
pub const BARRIER: Form = Form::new(Direct, Barrier, Whole, all_reduce_whole, all_reduce_whole_load);

/// One round in place of two, for small vectors: everyone reduces everything.
fn all_reduce_whole(team: &mut Team) {
    team.send(0, team.whole(team.input), team.others());
    fold(team, team.whole(team.output), team.size());
}

fn all_reduce(team: &mut Team) {
    reduce_scatter(team);
    team.next_phase(1);
    all_gather(team);
}

fn broadcast(team: &mut Team) {
    if team.me == team.root {
        team.send(0, team.whole(team.input), team.others());
    } else {
        team.receive(0, team.whole(team.output), team.root);
    }
}

fn reduce_whole(team: &mut Team) {
    if team.me == team.root {
        fold(team, team.whole(team.output), team.size());
    } else {
        team.send(0, team.whole(team.input), [team.root]);
    }
}

/// Spreads the arithmetic over all members, and collects the results.
fn reduce(team: &mut Team) {
    if team.me != team.root {
        team.output = Buffer::Scratch;
    }
    reduce_scatter(team);
    team.next_phase(1);
    gather(team);
}

fn all_gather(team: &mut Team) {
    team.send(0, team.share(team.input, team.me), team.others());
    collect(team);
}

fn reduce_scatter(team: &mut Team) {
    distribute(team);
    fold(team, team.share(team.output, team.me), team.size());
}

fn gather(team: &mut Team) {
    if team.me == team.root {
        collect(team);
    } else {
        team.send(0, team.share(team.input, team.me), [team.root]);
    }
}

fn scatter(team: &mut Team) {
    if team.me == team.root {
        distribute(team);
        team.keep_share(0);
    } else {
        team.receive(0, team.share(team.output, team.me), team.root);
    }
}

fn all_to_all(team: &mut Team) {
    distribute(team);
    collect(team);
}

fn scan(team: &mut Team) {
    team.send(0, team.whole(team.input), team.me + 1..team.size());
    fold(team, team.whole(team.output), team.me + 1);
}

/// Sends every other member its share of the input.
fn distribute(team: &mut Team) {
    for peer in team.others() {
        team.send(0, team.share(team.input, peer), [peer]);
    }
}

/// Fills each share of the output from its member.
fn collect(team: &mut Team) {
    team.keep_share(0);
    for distance in 1..team.size() {
        let peer = team.before(distance);
        team.receive(0, team.share(team.output, peer), peer);
    }
}

/// Reduces the inputs of the first `members` members, in order.
fn fold(team: &mut Team, destination: Blocks, members: usize) {
    let operand = |member| {
        let weight = team.weight([member]);
        if member == team.me {
            local(Blocks { buffer: team.input, ranges: destination.ranges.clone() }, weight)
        } else {
            team.frame(member, weight)
        }
    };
    let operands: Vec<_> = (0..members).map(operand).collect();
    team.reduce(0, destination, operands);
}

// Shared memory helps these forms twice. A frame for many readers is written once, and a fold reads many operands
// but writes once, so that each operand costs half a copy.

fn all_reduce_whole_load(size: usize) -> Load {
    Load { copied: 1.0 + size as f64 / 2.0, ..fan_load(size, (size - 1) as f64).reducing() }
}

fn all_reduce_load(size: usize) -> Load {
    reduce_scatter_load(size).then(all_gather_load(size))
}

fn broadcast_load(size: usize) -> Load {
    Load { copied: 1.0, ..root_load(size, (size - 1) as f64) }
}

fn reduce_whole_load(size: usize) -> Load {
    Load { copied: size as f64 / 2.0, ..root_load(size, (size - 1) as f64).reducing() }
}

fn reduce_load(size: usize) -> Load {
    reduce_scatter_load(size).then(gather_load(size))
}

fn all_gather_load(size: usize) -> Load {
    Load { copied: 1.0, ..all_to_all_load(size) }
}

fn reduce_scatter_load(size: usize) -> Load {
    Load { copied: foreign(size) + 0.5, ..all_to_all_load(size).reducing() }
}

fn gather_load(size: usize) -> Load {
    root_load(size, foreign(size))
}

fn all_to_all_load(size: usize) -> Load {
    fan_load(size, foreign(size))
}

fn scan_load(size: usize) -> Load {
    Load { activity: 0.5, ..reduce_whole_load(size) }
}

/// Only the root has many peers, and it only sends or only receives.
fn root_load(size: usize, moved: f64) -> Load {
    Load { copied: moved, activity: 1.0 / size as f64, flow: Flow::Pipeline { stages: 0 }, ..fan_load(size, moved) }
}

/// One round in which a member exchanges `moved` with all the others together.
fn fan_load(size: usize, moved: f64) -> Load {
    Load { frames: size - 1, ..Load::exchange(1, moved, size - 1) }
}
