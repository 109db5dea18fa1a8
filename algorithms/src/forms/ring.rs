//! Each member sends only to the next.
//!
//! Collectives of shares go around a ring. Those of a whole vector go down a chain, whose members all work at once
//! on different segments, so a large one takes about one transfer's time however long the chain is.

use super::Cut::{Shares, Whole};
use super::Form;
use crate::Algorithm::Ring;
use crate::Buffer::Scratch;
use crate::Collective::*;
use crate::load::{Flow, Load, foreign};
use crate::team::{Team, local};

pub const ALL_REDUCE: Form =
    Form::new(Ring, AllReduce, Shares, all_reduce, |size| ring_load(size).reducing().then(ring_load(size)));
pub const ALL_GATHER: Form = Form::new(Ring, AllGather, Shares, all_gather, ring_load);
pub const REDUCE_SCATTER: Form =
    Form::new(Ring, ReduceScatter, Shares, reduce_scatter, |size| ring_load(size).reducing());
pub const BROADCAST: Form = Form::new(Ring, Broadcast, Whole, broadcast, chain_load);
pub const REDUCE: Form = Form::new(Ring, Reduce, Whole, reduce, |size| chain_load(size).reducing());
pub const SCAN: Form = Form::new(Ring, Scan, Whole, scan, |size| chain_load(size).reducing());

fn all_reduce(team: &mut Team) {
    reduce_scatter(team);
    team.next_phase(team.size() - 1);
    all_gather(team);
}

/// Each share starts at the member after its owner and gathers one input a hop.
fn reduce_scatter(team: &mut Team) {
    let (next, previous) = (team.after(1), team.before(1));
    let own_weight = team.weight([team.me]);
    let mut arriving_weight = 0;
    for round in 0..team.size() - 1 {
        let (leaving, arriving) = (team.before(round + 1), team.before(round + 2));
        team.send(round, team.share(if round == 0 { team.input } else { Scratch }, leaving), [next]);

        arriving_weight += team.weight([team.before(round + 1)]);
        let destination = team.share(if arriving == team.me { team.output } else { Scratch }, arriving);
        let operands = [team.frame(previous, arriving_weight), local(team.share(team.input, arriving), own_weight)];
        team.reduce(round, destination, operands);
    }
}

fn all_gather(team: &mut Team) {
    team.keep_share(0);
    for round in 0..team.size() - 1 {
        let source = if round == 0 { team.input } else { team.output };
        team.send(round, team.share(source, team.before(round)), [team.after(1)]);
        team.receive(round, team.share(team.output, team.before(round + 1)), team.before(1));
    }
}

fn broadcast(team: &mut Team) {
    let place = team.place();
    if place > 0 {
        team.receive(place - 1, team.whole(team.output), team.before(1));
    }
    if place + 1 < team.size() {
        team.send(place, team.whole(if place == 0 { team.input } else { team.output }), [team.after(1)]);
    }
}

/// A broadcast backwards: the chain ends at the root.
fn reduce(team: &mut Team) {
    let place = team.place();
    let upstream = team.size() - 1 - place;
    let mut partial = team.input;
    if upstream > 0 {
        partial = if place == 0 { team.output } else { Scratch };
        let arriving = team.frame(team.after(1), team.weight((1..=upstream).map(|distance| team.after(distance))));
        let own = local(team.whole(team.input), team.weight([team.me]));
        team.reduce(upstream - 1, team.whole(partial), [own, arriving]);
    }
    if place > 0 {
        team.send(upstream, team.whole(partial), [team.before(1)]);
    }
}

fn scan(team: &mut Team) {
    let me = team.me;
    let (input, output) = (team.whole(team.input), team.whole(team.output));
    if me + 1 < team.size() {
        team.send(me, if me == 0 { input.clone() } else { output.clone() }, [me + 1]);
    }
    if me == 0 {
        team.copy(0, output, input);
    } else {
        team.reduce(me - 1, output, [team.frame(me - 1, team.weight(0..me)), local(input, team.weight([me]))]);
    }
}

fn ring_load(size: usize) -> Load {
    Load::exchange(size - 1, foreign(size), 2)
}

fn chain_load(size: usize) -> Load {
    Load { frames: 1, flow: Flow::Pipeline { stages: size - 2 }, ..Load::exchange(size - 1, 1.0, 2) }
}
