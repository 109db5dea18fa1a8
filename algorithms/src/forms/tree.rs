//! Binomial trees.
//!
//! Members are placed around a circle, starting at the root. The subtree of the member at place `v` is the run of
//! places from `v` that is as long as `v`'s lowest set bit, so its children are at `v + 1`, `v + 2`, `v + 4` and so
//! on. The edge that spans `2^k` places is at level `k`. Data climbs from level 0 and descends to it.

use std::ops::Range;

use super::Cut::{Shares, Whole};
use super::Form;
use crate::Algorithm::Tree;
use crate::Blocks;
use crate::Buffer::{self, Scratch};
use crate::Collective::*;
use crate::load::{Flow, Load, ceil_log2, foreign};
use crate::team::{Team, local};

pub const ALL_REDUCE: Form = Form::new(Tree, AllReduce, Whole, all_reduce, all_reduce_load);
pub const BROADCAST: Form = Form::new(Tree, Broadcast, Whole, broadcast, whole_load);
pub const REDUCE: Form = Form::new(Tree, Reduce, Whole, reduce, |size| whole_load(size).reducing());
pub const GATHER: Form = Form::new(Tree, Gather, Shares, gather, shares_load);
pub const SCATTER: Form = Form::new(Tree, Scatter, Shares, scatter, shares_load);
pub const BARRIER: Form = Form::new(Tree, Barrier, Whole, all_reduce, all_reduce_load);

fn all_reduce(team: &mut Team) {
    reduce(team);
    team.next_phase(ceil_log2(team.size()));
    broadcast(team);
}

fn broadcast(team: &mut Team) {
    let top = ceil_log2(team.size()) - 1;
    let mut source = team.input;
    if let Some(edge) = Edge::to_parent(team) {
        team.receive(top - edge.level, team.whole(team.output), edge.peer);
        source = team.output;
    }
    for edge in Edge::to_children(team) {
        team.send(top - edge.level, team.whole(source), [edge.peer]);
    }
}

fn reduce(team: &mut Team) {
    let children = Edge::to_children(team);
    let (mut partial, mut weight) = (team.input, team.weight([team.me]));
    for edge in &children {
        let complete = team.me == team.root && edge.level + 1 == children.len();
        let destination = if complete { team.output } else { Scratch };
        let arriving = team.frame(edge.peer, team.weight(edge.subtree(team)));
        let operands = [local(team.whole(partial), weight), arriving.clone()];
        team.reduce(edge.level, team.whole(destination), operands);
        (partial, weight) = (destination, weight + arriving.weight);
    }
    if let Some(edge) = Edge::to_parent(team) {
        team.send(edge.level, team.whole(partial), [edge.peer]);
    }
}

pub(super) fn gather(team: &mut Team) {
    let children = Edge::to_children(team);
    let holder = holder(team, &children, team.output, team.input);
    team.copy(0, team.share(holder, team.me), team.share(team.input, team.me));
    for edge in children {
        team.receive(edge.level, edge.shares(team, holder), edge.peer);
    }
    if let Some(edge) = Edge::to_parent(team) {
        team.send(edge.level, edge.shares(team, holder), [edge.peer]);
    }
}

fn scatter(team: &mut Team) {
    let top = ceil_log2(team.size()) - 1;
    let children = Edge::to_children(team);
    let holder = holder(team, &children, team.input, team.output);
    if let Some(edge) = Edge::to_parent(team) {
        team.receive(top - edge.level, edge.shares(team, holder), edge.peer);
    }
    for edge in children {
        team.send(top - edge.level, edge.shares(team, holder), [edge.peer]);
    }
    team.copy(top, team.share(team.output, team.me), team.share(holder, team.me));
}

/// The buffer in which this member holds its subtree's shares.
fn holder(team: &Team, children: &[Edge], at_root: Buffer, at_leaf: Buffer) -> Buffer {
    match children {
        _ if team.me == team.root => at_root,
        [] => at_leaf,
        _ => Scratch,
    }
}

/// An edge of the tree, seen from one end.
struct Edge {
    level: usize,
    peer: usize,
    /// The places of the subtree that hangs from it.
    places: Range<usize>,
}

impl Edge {
    fn to_parent(team: &Team) -> Option<Self> {
        let place = team.place();
        let level = place.trailing_zeros() as usize;
        (place > 0).then(|| Self::new(team, level, team.before(1 << level), place))
    }

    /// By rising level.
    fn to_children(team: &Team) -> Vec<Self> {
        let place = team.place();
        let levels = (0..place.trailing_zeros() as usize).take_while(|level| place + (1 << level) < team.size());
        levels.map(|level| Self::new(team, level, team.after(1 << level), place + (1 << level))).collect()
    }

    fn new(team: &Team, level: usize, peer: usize, lower_end: usize) -> Self {
        Self { level, peer, places: lower_end..team.size().min(lower_end + (1 << level)) }
    }

    fn subtree(&self, team: &Team) -> impl Iterator<Item = usize> {
        self.places.clone().map(|place| team.at_place(place))
    }

    fn shares(&self, team: &Team, buffer: Buffer) -> Blocks {
        team.shares(buffer, self.subtree(team))
    }
}

fn all_reduce_load(size: usize) -> Load {
    whole_load(size).reducing().then(whole_load(size))
}

fn whole_load(size: usize) -> Load {
    let levels = ceil_log2(size);
    Load {
        activity: foreign(size) / levels as f64,
        flow: Flow::Pipeline { stages: 0 },
        ..Load::exchange(levels, levels as f64, levels)
    }
}

/// The root moves every other share once, and waits while up to half of them are forwarded.
pub(super) fn shares_load(size: usize) -> Load {
    let moved = foreign(size) + (size / 2 - 1) as f64 / size as f64;
    Load { moved, copied: moved, ..whole_load(size) }
}
