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

pub const ALL_REDUCE_WHOLE: Form = Form::new(Direct, AllReduce, Whole, all_reduce_whole, whole_load);
pub const ALL_REDUCE: Form =
    Form::new(Direct, AllReduce, Shares, all_reduce, |size| shares_load(size).reducing().then(all_gather_load(size)));
pub const BROADCAST: Form =
    Form::new(Direct, Broadcast, Whole, broadcast, |size| Load { copied: 1.0, ..root_load(size, (size - 1) as f64) });
pub const REDUCE_WHOLE: Form =
    Form::new(Direct, Reduce, Whole, reduce_whole, |size| root_load(size, (size - 1) as f64).reducing());
pub const REDUCE: Form =
    Form::new(Direct, Reduce, Shares, reduce, |size| shares_load(size).reducing().then(root_load(size, foreign(size))));
pub const ALL_GATHER: Form = Form::new(Direct, AllGather, Shares, all_gather, all_gather_load);
pub const REDUCE_SCATTER: Form =
    Form::new(Direct, ReduceScatter, Shares, reduce_scatter, |size| shares_load(size).reducing());
pub const GATHER: Form = Form::new(Direct, Gather, Shares, gather, |size| root_load(size, foreign(size)));
pub const SCATTER: Form = Form::new(Direct, Scatter, Shares, scatter, |size| root_load(size, foreign(size)));
pub const ALL_TO_ALL: Form = Form::new(Direct, AllToAll, Shares, all_to_all, shares_load);
pub const SCAN: Form = Form::new(Direct, Scan, Whole, scan, |size| Load {
    activity: 0.5,
    ..root_load(size, (size - 1) as f64).reducing()
});
pub const BARRIER: Form = Form::new(Direct, Barrier, Whole, all_reduce_whole, whole_load);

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

/// One round in which a member exchanges `moved` with all the others together.
fn fan_load(size: usize, moved: f64) -> Load {
    Load { frames: size - 1, ..Load::exchange(1, moved, size - 1) }
}

fn shares_load(size: usize) -> Load {
    fan_load(size, foreign(size))
}

/// Shared memory writes a member's share once for all its readers.
fn all_gather_load(size: usize) -> Load {
    Load { copied: 1.0, ..shares_load(size) }
}

fn whole_load(size: usize) -> Load {
    Load { copied: size as f64, ..fan_load(size, (size - 1) as f64).reducing() }
}

/// Only the root has many peers, and it only sends or only receives.
fn root_load(size: usize, moved: f64) -> Load {
    Load { copied: moved, activity: 1.0 / size as f64, flow: Flow::Pipeline { stages: 0 }, ..fan_load(size, moved) }
}
