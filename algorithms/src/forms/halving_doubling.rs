//! Halving and doubling on a circulant graph, which needs no power of two.
//!
//! A member's **slot** `i` is the share of the member `i` places after it. Each round of the reduce-scatter halves
//! the run of slots in play: the upper half goes to the member for which those shares are the lower half. A run of
//! odd length first sets its lowest slot aside, and one last round sends what was set aside to its owners. That way
//! all blocks of a frame have the same weight and lie in one buffer. The allgather runs the same rounds backwards.

use std::ops::Range;

use super::Cut::Shares;
use super::{Form, tree};
use crate::Algorithm::HalvingDoubling;
use crate::Blocks;
use crate::Buffer::{self, Scratch};
use crate::Collective::*;
use crate::load::{Load, ceil_log2, foreign};
use crate::team::{Team, local};

pub const ALL_REDUCE: Form =
    Form::new(HalvingDoubling, AllReduce, Shares, all_reduce, |size| load(size).reducing().then(load(size)));
pub const REDUCE: Form = Form::new(HalvingDoubling, Reduce, Shares, reduce, reduce_load);
pub const ALL_GATHER: Form = Form::new(HalvingDoubling, AllGather, Shares, all_gather, load);
pub const REDUCE_SCATTER: Form =
    Form::new(HalvingDoubling, ReduceScatter, Shares, reduce_scatter, |size| load(size).reducing());

fn all_reduce(team: &mut Team) {
    reduce_scatter(team);
    team.next_phase(ceil_log2(team.size()));
    all_gather(team);
}

fn reduce(team: &mut Team) {
    if team.me != team.root {
        team.output = Scratch;
    }
    reduce_scatter(team);
    team.next_phase(ceil_log2(team.size()));
    tree::gather(team);
}

fn reduce_scatter(team: &mut Team) {
    let (size, input) = (team.size(), team.input);
    let last = ceil_log2(size) - 1;
    let buffer_before = |round| if round == 0 { input } else { Scratch };
    // Before round k, a member's slots in play hold the inputs of the members `lags[..2^k]` places before it.
    let mut lags = vec![0];
    let weight = |team: &Team, lags: &[usize], behind| team.weight(lags.iter().map(|lag| team.before(behind + lag)));

    for (round, Halving { kept, given }) in halvings(size).enumerate() {
        let (distance, source) = (kept.len(), buffer_before(round));
        team.send(round, slots(team, source, given), [team.after(distance)]);
        let own = local(slots(team, source, kept.clone()), weight(team, &lags, 0));
        let arriving = team.frame(team.before(distance), weight(team, &lags, distance));
        team.reduce(round, slots(team, if round == last { team.output } else { Scratch }, kept), [own, arriving]);
        lags.extend_from_within(..);
        lags[1 << round..].iter_mut().for_each(|lag| *lag += distance);
    }

    if !size.is_power_of_two() {
        // Slot i was set aside before the round whose number is the size's i-th set bit.
        let mut operands = Vec::new();
        for (slot, round) in (0..=last).filter(|bit| size >> bit & 1 == 1).enumerate() {
            let partial = team.share(buffer_before(round), team.after(slot));
            let weight = weight(team, &lags[..1 << round], slot);
            if slot == 0 {
                operands.push(local(partial, weight));
            } else {
                team.send(last, partial, [team.after(slot)]);
                operands.push(team.frame(team.before(slot), weight));
            }
        }
        team.reduce(last, team.share(team.output, team.me), operands);
    }
}

fn all_gather(team: &mut Team) {
    let last = ceil_log2(team.size()) - 1;
    team.keep_share(0);

    let set_aside = 1..team.size().count_ones() as usize;
    let readers: Vec<_> = set_aside.clone().map(|slot| team.before(slot)).collect();
    team.send(0, team.share(team.input, team.me), readers);
    for slot in set_aside {
        team.receive(0, team.share(team.output, team.after(slot)), team.after(slot));
    }

    for (halving, Halving { kept, given }) in halvings(team.size()).enumerate() {
        let (round, distance) = (last - halving, kept.len());
        team.send(round, slots(team, if round == 0 { team.input } else { team.output }, kept), [team.before(distance)]);
        team.receive(round, slots(team, team.output, given), team.after(distance));
    }
}

/// One round's two runs of slots, which are equally long and adjacent.
struct Halving {
    kept: Range<usize>,
    given: Range<usize>,
}

fn halvings(size: usize) -> impl Iterator<Item = Halving> {
    (0..size.ilog2()).scan(0, move |start, round| {
        let (length, half) = (size >> round, size >> (round + 1));
        *start += length % 2;
        Some(Halving { kept: *start..*start + half, given: *start + half..*start + 2 * half })
    })
}

fn slots(team: &Team, buffer: Buffer, slots: Range<usize>) -> Blocks {
    team.shares(buffer, slots.map(|slot| team.after(slot)))
}

fn reduce_load(size: usize) -> Load {
    let (halving, gather) = (load(size).reducing(), tree::shares_load(size));
    Load { peers: (halving.peers + gather.peers).min(size - 1), ..halving.then(gather) }
}

fn load(size: usize) -> Load {
    let frames = (size.ilog2() + size.count_ones() - 1) as usize;
    Load { frames, ..Load::exchange(ceil_log2(size), foreign(size), (2 * frames).min(size - 1)) }
}
