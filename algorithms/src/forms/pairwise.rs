//! An all-to-all in which each member has one sender and one receiver at a time, so that no link is contended.

use super::Cut::Shares;
use super::Form;
use crate::Algorithm::Pairwise;
use crate::Collective::AllToAll;
use crate::load::{Load, foreign};
use crate::team::Team;

pub const ALL_TO_ALL: Form = Form::new(Pairwise, AllToAll, Shares, all_to_all, load);

fn all_to_all(team: &mut Team) {
    team.keep_share(0);
    for round in 0..team.size() - 1 {
        let (to, from) = (team.after(round + 1), team.before(round + 1));
        team.send(round, team.share(team.input, to), [to]);
        team.receive(round, team.share(team.output, from), from);
    }
}

fn load(size: usize) -> Load {
    Load { streams: 1, ..Load::exchange(size - 1, foreign(size), size - 1) }
}
