//! Holds a run to the library's promises.

use std::collections::BTreeSet;
use std::time::Duration;

use allhands_transport::watch::Warning;

use super::log::Log;
use super::scenario::{Mishap, Scenario};
use super::trouble::{Damage, Trouble};
use super::world::History;
use crate::{Collective, Error, ErrorKind};

/// How soon a silent host must be warned of.
const WARNING_TIME: Duration = Duration::from_secs(10);

/// Says which promise was broken, if any was.
pub fn judge(scenario: &Scenario, history: &History) -> Result<(), String> {
    let case = Case { scenario, history };
    for (rank, log) in history.logs.iter().enumerate() {
        let mut outcome = case.judge_results(rank, log);
        if !case.is_one_long_outage() {
            outcome =
                outcome.and_then(|()| case.judge_errors(rank, log)).and_then(|()| case.judge_survivors(rank, log));
        }
        outcome.map_err(|complaint| format!("rank {rank} {complaint}"))?;
    }
    let is_told = |log: &Log| log.failure.is_some() || log.late_failure.is_some();
    if scenario.mishap == Mishap::Mismatch && !history.logs.iter().any(is_told) {
        return Err("no rank noticed the mismatch".into());
    }
    case.judge_warnings()
}

struct Case<'a> {
    scenario: &'a Scenario,
    history: &'a History,
}

impl Case<'_> {
    fn judge_results(&self, rank: usize, log: &Log) -> Result<(), String> {
        if log.ended.is_none() {
            return Err(format!("hung after {} calls", log.results.len()));
        }
        for (number, (result, order)) in log.results.iter().zip(self.scenario.orders_of(rank)).enumerate() {
            if *result != order.expected(rank) {
                return Err(format!("got {result:?} from call #{number}, not {:?}", order.expected(rank)));
            }
            // A barrier has no result that could be wrong.
            if order.collective == Collective::Barrier && self.history.logs.iter().any(|log| log.begun.len() <= number)
            {
                return Err(format!("passed barrier #{number}, which another rank never reached"));
            }
        }
        match log.transfers.iter().find(|(_, outcome)| *outcome == Ok(false)) {
            Some((index, _)) => Err(format!("got wrong data in message {index}")),
            None => Ok(()),
        }
    }

    fn judge_errors(&self, rank: usize, log: &Log) -> Result<(), String> {
        let Scenario { mishap, victim, call, .. } = *self.scenario;
        // A rank that wakes to find the others gone cannot tell what became of them.
        if rank == victim && mishap == Mishap::Freeze {
            return Ok(());
        }
        let mut errors = log.failure.iter().map(|(_, error)| error).chain(&log.late_failure);
        if let Some(error) = errors.find(|error| !self.is_just(rank, error)) {
            return Err(format!("blamed wrongly: {error:?}"));
        }
        for (index, error) in log.transfers.iter().filter_map(|(index, outcome)| Some((index, outcome.as_ref().err()?)))
        {
            if !self.is_just(rank, error) && !self.follows_from_a_close(error) {
                return Err(format!("failed in message {index}: {error:?}"));
            }
        }
        let Some((failed, error)) = &log.failure else { return Ok(()) };
        if !mishap.is_sudden() && log.results.len() < call {
            return Err(format!("failed a call that every rank had made alike: {error:?}"));
        }
        // Nothing can be asked of a rank before it calls, nor of a stall before all that will call have.
        let begun = self.history.logs.iter().flat_map(|log| &log.begun).map(|&(time, _)| time);
        let since = begun.filter(|time| time <= failed).chain(self.history.struck).max().unwrap_or_default();
        let was_waiting = log.begun.len() > log.results.len();
        if was_waiting && *failed > since + self.patience(rank) {
            return Err(format!("took {:?} to fail: {error:?}", *failed - since));
        }
        Ok(())
    }

    /// No healthy rank is taken for dead, and ranks that recover together agree on their group.
    fn judge_survivors(&self, rank: usize, log: &Log) -> Result<(), String> {
        match &log.recovery {
            Some(Ok(members)) => {
                for (other, theirs) in self.history.logs.iter().map(|log| &log.recovery).enumerate() {
                    let is_right = match theirs {
                        Some(Ok(theirs)) => {
                            theirs == members || !members.contains(&other) && self.may_give_up(rank, other)
                        }
                        _ => !members.contains(&other),
                    };
                    if !is_right {
                        return Err(format!("recovered with {members:?}, but rank {other} with {theirs:?}"));
                    }
                }
            }
            Some(Err(error)) => return Err(format!("could not recover: {error:?}")),
            None => {}
        }
        let Some(closed) = log.closed else { return Ok(()) };
        let was_there =
            |other: usize| self.history.logs[other].closed.or(self.history.logs[other].ended) > Some(closed);
        match log.departed.iter().find(|&&other| was_there(other) && !self.may_give_up(rank, other)) {
            Some(other) => Err(format!("took rank {other} for dead")),
            None => Ok(()),
        }
    }

    /// One rank warns of a silent host, in time, and none of any other trouble.
    fn judge_warnings(&self) -> Result<(), String> {
        let Scenario { mishap, victim, ref hosts, ref trouble, .. } = *self.scenario;
        // Whoever takes over from a rank that has left may repeat its warning.
        let first_end = self.history.logs.iter().filter_map(|log| log.closed.or(log.ended)).min().unwrap_or_default();
        let ranks = (0..hosts.len()).filter(|rank| !trouble.side.contains(rank));
        let warnings = ranks.flat_map(|rank| &self.history.logs[rank].warnings).filter(|(time, _)| *time < first_end);
        let warnings: Vec<_> = warnings.collect();
        let is_right = match (mishap, self.history.struck) {
            _ if self.scenario.loss_odds.is_some() => true,
            (Mishap::Network(Damage::Outage), Some(struck)) => {
                let host = hosts.iter().position(|&host| host == hosts[victim]).unwrap_or(victim);
                match warnings[..] {
                    [] => first_end.min(struck + trouble.length.min(self.scenario.limit())) < struck + WARNING_TIME,
                    [&(time, warning)] => warning == Warning::Silent(host) && time < struck + WARNING_TIME,
                    _ => false,
                }
            }
            (Mishap::Network(_), _) => true,
            _ => warnings.is_empty(),
        };
        if is_right { Ok(()) } else { Err(format!("the warnings were {warnings:?}")) }
    }

    /// Whether `error`, as seen by `rank`, is of the right kind and names the right ranks.
    fn is_just(&self, rank: usize, error: &Error) -> bool {
        let Scenario { mishap, victim, .. } = *self.scenario;
        match (mishap, error.kind(), error.ranks()) {
            (Mishap::Network(_), ..) if self.scenario.must_be_survived() => false,
            (Mishap::Death(other), ErrorKind::Died, &[named]) => named == victim || named == other,
            (Mishap::Abort, ErrorKind::Aborted, &[named]) | (Mishap::Leave, ErrorKind::Left, &[named]) => {
                named == victim
            }
            (Mishap::Network(Damage::Cut(other) | Damage::BlackHole(other)), ErrorKind::Unreachable, named) => {
                named == [victim.min(other), victim.max(other)]
            }
            (Mishap::Network(_), ErrorKind::Died, &[named]) => self.may_give_up(rank, named),
            // A call may run out of time between the heal and TCP's next try, when nobody is suspected any more.
            (Mishap::Network(_), ErrorKind::Timeout, _) => {
                let healed = self.history.struck.map(|struck| struck + self.scenario.trouble.length);
                self.scenario.silence_limit == Duration::MAX && healed <= Some(self.first_failure())
            }
            (Mishap::Mismatch, ErrorKind::Mismatch, named) => named.len() == 2 && named.contains(&victim),
            // A receive from any rank goes on waiting while some rank is left that might send.
            (Mishap::Leave, ErrorKind::Timeout, _) => {
                let stayed = self.history.logs.iter().filter(|log| log.closed >= Some(self.scenario.timeout));
                error.to_string().contains("receive from any rank") && stayed.count() > 1
            }
            // A message's timeout names its peer, which the victim may only be holding up.
            (Mishap::Freeze | Mishap::Absence, ErrorKind::Timeout, _) if error.to_string().contains(" with tag ") => {
                true
            }
            // Ranks that the victim holds up in an earlier call have not made the one that timed out either.
            (Mishap::Freeze | Mishap::Absence, ErrorKind::Timeout, named) => {
                let begun = |rank: usize| self.history.logs[rank].begun.len();
                let furthest = (0..self.scenario.size()).map(begun).max().unwrap_or(0);
                named.contains(&victim) && named.iter().all(|&rank| rank == victim || begun(rank) < furthest)
            }
            _ => false,
        }
    }

    /// Whether a message's `error` is due to a rank that closed without making all its calls.
    fn follows_from_a_close(&self, error: &Error) -> bool {
        let is_early = |log: &Log| log.results.len() < self.scenario.orders.len();
        matches!(error.kind(), ErrorKind::Left | ErrorKind::Closed) && self.history.logs.iter().any(is_early)
    }

    /// Whether `rank` has a reason to take the live rank `other` for dead.
    fn may_give_up(&self, rank: usize, other: usize) -> bool {
        let Scenario { mishap, victim, ref trouble, ref hosts, .. } = *self.scenario;
        match mishap {
            Mishap::Network(_) if self.scenario.must_be_survived() => false,
            Mishap::Network(Damage::Outage | Damage::Partition) => {
                let hosts_of_side = |is_victims: bool| {
                    let ranks = (0..hosts.len()).filter(|it| trouble.side.contains(it) == is_victims);
                    ranks.map(|it| hosts[it]).collect::<BTreeSet<_>>().len()
                };
                // If the heal comes when only part of the smaller side has been given up, that side splits too.
                let [own, others] = [rank, other].map(|it| trouble.side.contains(&it));
                own != others || hosts_of_side(own) <= hosts_of_side(!own)
            }
            // With no third rank to ask, a cut looks like silence.
            Mishap::Network(Damage::Cut(peer)) => {
                [[victim, peer], [peer, victim]].contains(&[rank, other]) && !self.has_witness(rank, [victim, peer])
            }
            _ => false,
        }
    }

    /// Whether two short outages in a row kept two hosts apart for longer than the limit. That is a cut between them,
    /// or with no third host left, silence.
    fn is_one_long_outage(&self) -> bool {
        let Trouble { blockages, side, second_side, .. } = &self.scenario.trouble;
        let (Some(struck), [first, second]) = (self.history.struck, &blockages[..]) else { return false };
        let is_third = |rank| !side.contains(&rank) && !second_side.contains(&rank);
        let mut thirds = self.history.logs.iter().enumerate().filter(|&(rank, _)| is_third(rank));
        let mut errors =
            self.history.logs.iter().flat_map(|log| log.failure.iter().map(|it| &it.1).chain(&log.late_failure));
        let is_their_cut = |error: &Error| {
            let names_one_of = |side: &[usize]| error.ranks().iter().any(|rank| side.contains(rank));
            match error.kind() {
                ErrorKind::Unreachable => names_one_of(side) && names_one_of(second_side),
                // If the two overlap, the host that is still out has had no time in which to object.
                ErrorKind::Died if second.start <= first.end => {
                    names_one_of(second_side) && self.first_failure() >= struck + self.scenario.limit()
                }
                _ => false,
            }
        };
        second.start < first.end + Duration::from_secs(3)
            && second.end >= self.scenario.limit()
            && (errors.any(is_their_cut) || thirds.all(|(_, log)| log.closed < Some(struck + second.end)))
    }

    /// Whether both of a `pair` and some third rank were still there when `rank` gave up.
    fn has_witness(&self, rank: usize, pair: [usize; 2]) -> bool {
        let logs = &self.history.logs;
        let failed = logs[rank].failure.as_ref().map(|&(time, _)| time).or(logs[rank].closed);
        let is_there = |other: usize| logs[other].closed >= failed;
        pair.into_iter().all(is_there) && (0..logs.len()).any(|third| !pair.contains(&third) && is_there(third))
    }

    fn first_failure(&self) -> Duration {
        let failed =
            |log: &Log| log.failure.as_ref().map(|&(time, _)| time).or(log.late_failure.as_ref().and(log.closed));
        self.history.logs.iter().filter_map(failed).min().unwrap_or_default()
    }

    /// How soon a waiting call of `rank` must fail.
    fn patience(&self, rank: usize) -> Duration {
        let (seconds, side) = (Duration::from_secs, &self.scenario.trouble.side);
        let prompt = match self.scenario.mishap {
            // If most ranks are on the silent host, this one may have lost all its neighbours, and be a small side too.
            Mishap::Network(Damage::Outage) if !side.contains(&rank) && 2 * side.len() <= self.scenario.size() => {
                self.scenario.limit() + seconds(5)
            }
            // A small side first makes sure that it is one, and a cut between ranks that had no link must first be met.
            Mishap::Network(_) => self.scenario.limit() + seconds(12),
            Mishap::Freeze | Mishap::Absence => self.scenario.timeout + seconds(1),
            Mishap::Abort => Duration::from_millis(200),
            _ => seconds(1),
        };
        prompt + if self.scenario.loss_odds.is_some() { seconds(10) } else { Duration::ZERO }
    }
}
