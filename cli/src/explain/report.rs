//! Puts what a job's records show into words. Ranks are numbered as in the job's first group.

use std::collections::BTreeMap;

use super::cause::Cause;
use super::group::{Call, Difference, Group, Ranks};
use super::records::{Collective, Direction, Message, Record, State};
use crate::units;

/// How many runs of ranks a list has at most, and how many lines of one kind a group.
const SHOWN: usize = 8;

/// A line with the cause, and a paragraph for each of the job's `groups`.
pub fn job(id: &str, groups: &[Group]) -> String {
    let mut text = format!("job {id}: {}\n", cause(groups));
    for group in groups {
        let is_renumbered = group.members().iter().enumerate().any(|(rank, &world_rank)| rank != world_rank);
        let error = group.failure().map(|failure| {
            format!("error{}: {}", if is_renumbered { ", in the group's own numbering" } else { "" }, failure.message)
        });
        let calls = group.difference().map_or_else(|| collectives(group), |difference| sides(&difference));
        let missing = Some(group.missing()).filter(|ranks| !ranks.is_empty());
        let missing = missing.map(|ranks| format!("no record from {}", list(&ranks)));
        text += &format!("  {}\n", name(group));
        for line in error.into_iter().chain(shorten(calls)).chain(shorten(messages(group))).chain(missing) {
            text += &format!("    {line}\n");
        }
    }
    text
}

fn cause(groups: &[Group]) -> String {
    match Cause::find(groups) {
        Cause::Difference(group, Difference { number, .. }) => {
            format!("the calls first differed at #{number} of {}", name(group))
        }
        Cause::Failure(group, failure) => {
            let ranks = group.in_world(&failure.ranks);
            let who = located(&ranks, groups);
            match failure.kind.as_str() {
                _ if ranks.is_empty() => format!("{} failed", name(group)),
                "Died" => format!("{who} died"),
                "Left" => format!("{who} left {} too soon", name(group)),
                "Unreachable" => format!("{who} could not reach each other"),
                "Timeout" => format!("{who} held up the others"),
                "Mismatch" => format!("the calls of {who} did not match"),
                _ => format!("{who} made {} fail", name(group)),
            }
        }
        Cause::Late(ranks) => format!("{} held up the others", located(&ranks, groups)),
        Cause::Circle(ranks) => format!("{} waited for each other", list(&ranks)),
        Cause::Nothing => "no group had failed, and no rank was waiting for a certain other".into(),
    }
}

fn sides(Difference { number, sides }: &Difference) -> Vec<String> {
    sides.iter().map(|(call, ranks)| format!("call #{number} was {call} on {}", list(ranks))).collect()
}

/// Who waited in each unfinished collective and for whom, then how far the other ranks had come.
fn collectives(group: &Group) -> Vec<String> {
    let mut waits = BTreeMap::<_, (Ranks, f64)>::new();
    for wait in group.waits() {
        if let Call::Collective(call) = wait.call {
            let (ranks, longest) = waits.entry((call.number, label(call), wait.held_by)).or_default();
            ranks.insert(wait.record.world_rank());
            *longest = longest.max(call.waited_seconds);
        }
    }
    let mut outside = BTreeMap::<_, Ranks>::new();
    for (&rank, record) in group.records.iter().filter(|(_, record)| record.unfinished().is_none()) {
        outside.entry(record.collectives.last().map(|call| (call.number, label(call)))).or_default().insert(rank);
    }
    let waits = waits.into_iter().map(|((_, call, held_by), (ranks, longest))| match held_by.len() {
        0 => format!("{} had begun {call}, and waited for nobody", list(&ranks)),
        _ => format!("{} waited {} for {} in {call}", list(&ranks), units::seconds(longest), list(&held_by)),
    });
    let outside = outside.into_iter().map(|(call, ranks)| match call {
        Some((_, call)) => format!("{} had finished {call}, and begun no other", list(&ranks)),
        None => format!("{} had begun no call", list(&ranks)),
    });
    waits.chain(outside).collect()
}

fn messages(group: &Group) -> Vec<String> {
    let lines = group.waits().into_iter().filter_map(|wait| {
        let Call::Message(message) = wait.call else { return None };
        let peer = wait.held_by.first();
        let verb = if message.call == Direction::Send { "send to" } else { "receive from" };
        let other_end = peer.and_then(|peer| group.records.get(peer));
        Some(format!(
            "rank {} waited {} to {verb} {} with tag {}{}",
            wait.record.world_rank(),
            units::seconds(message.waited_seconds),
            peer.map_or("any rank".into(), |peer| format!("rank {peer}")),
            message.tag,
            other_end.map(|peer| counterpart(message, wait.record.rank, peer)).unwrap_or_default(),
        ))
    });
    lines.collect()
}

/// What `peer` last did towards the `message` of `rank`, which is numbered within its group.
fn counterpart(message: &Message, rank: usize, peer: &Record) -> String {
    let fits = |other: &&Message| other.call != message.call && other.peer.is_none_or(|other| other == rank);
    let call = if message.call == Direction::Send { "receive from it" } else { "send to it" };
    match peer.messages.iter().rfind(fits) {
        Some(last) => {
            let state = if last.state == State::Done { "finished" } else { "did not finish" };
            format!("; rank {}'s last {call} had tag {}, and {state}", peer.world_rank(), last.tag)
        }
        None => format!("; rank {} recorded no {call}", peer.world_rank()),
    }
}

fn label(call: &Collective) -> String {
    format!("#{} {}", call.number, call.call)
}

fn name(group: &Group) -> String {
    let members = list(&group.members().iter().copied().collect());
    match &group.earliest.group.name {
        Some(name) => format!("the group {name:?} of {members}"),
        None => format!("the group of {members}"),
    }
}

/// As [`list`], but a single rank comes with its process, if any record has that.
fn located(ranks: &Ranks, groups: &[Group]) -> String {
    let only = ranks.first().filter(|_| ranks.len() == 1);
    match only.and_then(|rank| groups.iter().find_map(|group| group.records.get(rank))) {
        Some(record) => format!("{} ({}, pid {})", list(ranks), record.host, record.pid),
        None => list(ranks),
    }
}

/// "rank 2", or "ranks 0-3, 5, 6".
fn list(ranks: &Ranks) -> String {
    let ranks = Vec::from_iter(ranks);
    let mut runs = ranks.chunk_by(|&&one, &&next| next - one == 1);
    let shown = runs.by_ref().take(SHOWN).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
    });
    let shown = shown.collect::<Vec<_>>().join(", ");
    match (ranks.len(), runs.flatten().count()) {
        (1, _) => format!("rank {shown}"),
        (_, 0) => format!("ranks {shown}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    }
}

fn shorten(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > SHOWN + 1 {
        let more = lines.split_off(SHOWN).len();
        lines.push(format!("and {more} more such lines"));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_any_length_is_short() {
        assert_eq!(list(&[0, 1, 2, 3, 5, 6, 9].into()), "ranks 0-3, 5, 6, 9");
        assert_eq!(list(&(0..4096).step_by(2).collect()), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2040 more");
    }
}
