//! The whole vector travels twice as far in each round. No algorithm of few peers has fewer rounds.

use super::Cut::Whole;
use super::Form;
use crate::Algorithm::RecursiveDoubling;
use crate::Buffer::Scratch;
use crate::Collective::*;
use crate::load::{Flow, Load, ceil_log2};
use crate::team::{Team, local};

pub const ALL_REDUCE: Form = Form::new(RecursiveDoubling, AllReduce, Whole, all_reduce, all_reduce_load);
pub const SCAN: Form = Form::new(RecursiveDoubling, Scan, Whole, scan, scan_load);

/// The exchanges have a power of two of **seats**. Where members outnumber them, the first seats are each shared by
/// two neighbours: the second hands its input to the first beforehand, and is given the result afterwards.
fn all_reduce(team: &mut Team) {
    let me = team.me;
    let levels = team.size().ilog2() as usize;
    let pairs = team.size() - (1 << levels);
    let first_exchange = usize::from(pairs > 0);
    let hand_back = first_exchange + levels;
    let paired = me < 2 * pairs;
    if paired && me % 2 == 1 {
        team.send(0, team.whole(team.input), [me - 1]);
        team.receive(hand_back, team.whole(team.output), me - 1);
        return;
    }

    let (mut partial, mut weight) = (team.input, team.weight([me]));
    if paired {
        let operands = [local(team.whole(partial), weight), team.frame(me + 1, team.weight([me + 1]))];
        team.reduce(0, team.whole(Scratch), operands);
        (partial, weight) = (Scratch, team.weight([me, me + 1]));
    }

    let seat = if paired { me / 2 } else { me - pairs };
    let occupant = |seat: usize| seat + seat.min(pairs);
    for level in 0..levels {
        let other = seat ^ (1 << level);
        let other_half = other >> level << level;
        let other_weight = team.weight(occupant(other_half)..occupant(other_half + (1 << level)));
        let mut operands = [local(team.whole(partial), weight), team.frame(occupant(other), other_weight)];
        // Both sides put the lower seat first, so that they get the same bits.
        if other < seat {
            operands.reverse();
        }
        let destination = if level + 1 == levels { team.output } else { Scratch };
        team.send(first_exchange + level, team.whole(partial), [occupant(other)]);
        team.reduce(first_exchange + level, team.whole(destination), operands);
        (partial, weight) = (destination, weight + other_weight);
    }

    if paired {
        team.send(hand_back, team.whole(team.output), [me + 1]);
    }
}

/// Before the round of a given distance, a member holds the reduction of that many inputs, ending with its own.
fn scan(team: &mut Team) {
    let me = team.me;
    let mut partial = team.input;
    if me == 0 {
        team.copy(0, team.whole(team.output), team.whole(team.input));
    }
    for round in 0..ceil_log2(team.size()) {
        let distance = 1 << round;
        if me + distance < team.size() {
            team.send(round, team.whole(partial), [me + distance]);
        }
        if let Some(peer) = me.checked_sub(distance) {
            let weight = |last: usize| team.weight((last + 1).saturating_sub(distance)..=last);
            let operands = [team.frame(peer, weight(peer)), local(team.whole(partial), weight(me))];
            partial = if peer < distance { team.output } else { Scratch };
            team.reduce(round, team.whole(partial), operands);
        }
    }
}

fn all_reduce_load(size: usize) -> Load {
    let (levels, shared_seats) = (size.ilog2() as usize, usize::from(!size.is_power_of_two()));
    let rounds = levels + 2 * shared_seats;
    Load::exchange(rounds, rounds as f64, levels + shared_seats).reducing()
}

fn scan_load(size: usize) -> Load {
    let rounds = ceil_log2(size);
    let load = Load::exchange(rounds, rounds as f64, (2 * rounds).min(size - 1)).reducing();
    Load { flow: Flow::Pipeline { stages: 0 }, ..load }
}
