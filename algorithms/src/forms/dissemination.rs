//! A barrier in which each round doubles the number of members that every member has heard from.

use super::Cut::Whole;
use super::Form;
use crate::Algorithm::Dissemination;
use crate::Buffer::Scratch;
use crate::Collective::Barrier;
use crate::load::{Load, ceil_log2};
use crate::team::Team;

pub const BARRIER: Form = Form::new(Dissemination, Barrier, Whole, barrier, load);

fn barrier(team: &mut Team) {
    for round in 0..ceil_log2(team.size()) {
        team.send(round, team.whole(Scratch), [team.after(1 << round)]);
        team.receive(round, team.whole(Scratch), team.before(1 << round));
    }
}

fn load(size: usize) -> Load {
    let rounds = ceil_log2(size);
    Load::exchange(rounds, 0.0, (2 * rounds).min(size - 1))
}
