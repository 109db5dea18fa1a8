//! Bruck's all-to-all, which forwards blocks to save rounds.
//!
//! A block that has `d` places to go hops `2^k` of them in round `k` if bit `k` of `d` is set. On the way it rests
//! in the output block of the member `d` places back, which is where it belongs once it has arrived, so nothing is
//! rotated at the end. Blocks take each other's places, so they must be equal.

use super::Cut::Shares;
use super::Form;
use crate::Algorithm::Bruck;
use crate::Collective::AllToAll;
use crate::load::{Load, ceil_log2};
use crate::team::Team;

pub const ALL_TO_ALL: Form = Form::new(Bruck, AllToAll, Shares, all_to_all, load);

fn all_to_all(team: &mut Team) {
    let size = team.size();
    // Falling distances are rising block numbers in the output, so that neighbours merge into ranges.
    let distances = |bit: usize, value: usize| (0..size).rev().filter(move |distance| distance >> bit & 1 == value);
    let fresh = |team: &Team, bit, value| team.shares(team.input, distances(bit, value).map(|d| team.after(d)));
    let resting = |team: &Team, bit, value| team.shares(team.output, distances(bit, value).map(|d| team.before(d)));

    // A frame comes from one buffer, so what sits out the first round joins the rest in the output.
    team.copy(0, resting(team, 0, 0), fresh(team, 0, 0));
    for round in 0..ceil_log2(size) {
        let leaving = if round == 0 { fresh(team, 0, 1) } else { resting(team, round, 1) };
        team.send(round, leaving, [team.after(1 << round)]);
        team.receive(round, resting(team, round, 1), team.before(1 << round));
    }
}

fn load(size: usize) -> Load {
    let rounds = ceil_log2(size);
    let with_bit = |bit: usize| (size >> (bit + 1) << bit) + (size % (2 << bit)).saturating_sub(1 << bit);
    let hops: usize = (0..rounds).map(with_bit).sum();
    Load::exchange(rounds, hops as f64 / size as f64, (2 * rounds).min(size - 1))
}
