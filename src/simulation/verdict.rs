//! Holds a run to the library's promises.

use std::time::Duration;

use super::rank::Log;
use super::scenario::{Mishap, Scenario};
use super::world::History;
use crate::{Collective, Error, ErrorKind};

/// Says which promise was broken, if any was.
pub fn judge(scenario: &Scenario, history: &History) -> Result<(), String> {
    let case = Case { scenario, history };
    for (rank, log) in history.logs.iter().enumerate() {
        case.judge_rank(rank, log).map_err(|complaint| format!("rank {rank} {complaint}"))?;
    }
    let is_told = |log: &Log| log.failure.is_some() || log.late_failure.is_some();
    if scenario.mishap == Mishap::Mismatch && !history.logs.iter().any(is_told) {
        return Err("no rank noticed the mismatch".into());
    }
    Ok(())
}

struct Case<'a> {
    scenario: &'a Scenario,
    history: &'a History,
}

impl Case<'_> {
    fn judge_rank(&self, rank: usize, log: &Log) -> Result<(), String> {
        let Scenario { mishap, victim, call, .. } = *self.scenario;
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
        // A rank that is alone with its trouble cannot tell it from trouble of all the others.
        if rank == victim && matches!(mishap, Mishap::Silence | Mishap::Freeze) {
            return Ok(());
        }
        let mut errors = log.failure.iter().map(|(_, error)| error).chain(&log.late_failure);
        if let Some(error) = errors.find(|error| !self.is_just(rank, error)) {
            return Err(format!("blamed wrongly: {error:?}"));
        }
        let Some((failed, error)) = &log.failure else { return Ok(()) };
        if !mishap.is_sudden() && log.results.len() < call {
            return Err(format!("failed a call that every rank had made alike: {error:?}"));
        }
        // Nothing can be asked of a rank before it calls, nor of a stall before all that will call have.
        let begun = self.history.logs.iter().flat_map(|log| &log.begun).map(|&(time, _)| time);
        let since = begun.filter(|time| time <= failed).chain(self.history.struck).max().unwrap_or_default();
        let was_waiting = log.begun.len() > log.results.len();
        if was_waiting && *failed > since + self.patience() {
            return Err(format!("took {:?} to fail: {error:?}", *failed - since));
        }
        Ok(())
    }

    /// Whether `error`, as seen by `rank`, is of the right kind and names the right ranks.
    fn is_just(&self, rank: usize, error: &Error) -> bool {
        let Scenario { mishap, victim, .. } = *self.scenario;
        match (mishap, error.kind(), error.ranks()) {
            (Mishap::Death(other), ErrorKind::Died, &[named]) => named == victim || named == other,
            (Mishap::Silence, ErrorKind::Died, &[named])
            | (Mishap::Abort, ErrorKind::Aborted, &[named])
            | (Mishap::Leave, ErrorKind::Left, &[named]) => named == victim,
            (Mishap::Cut(other), ErrorKind::Unreachable, named) => named == [victim.min(other), victim.max(other)],
            // With no third rank to ask, a cut looks like silence.
            (Mishap::Cut(other), ErrorKind::Died, &[named]) => {
                [[victim, other], [other, victim]].contains(&[rank, named]) && !self.has_witness(rank, [victim, other])
            }
            (Mishap::Mismatch, ErrorKind::Mismatch, named) => named.len() == 2 && named.contains(&victim),
            // Ranks that the victim holds up in an earlier call have not made the one that timed out either.
            (Mishap::Freeze | Mishap::Absence, ErrorKind::Timeout, named) => {
                let begun = |rank: usize| self.history.logs[rank].begun.len();
                let furthest = (0..self.scenario.size()).map(begun).max().unwrap_or(0);
                named.contains(&victim) && named.iter().all(|&rank| rank == victim || begun(rank) < furthest)
            }
            _ => false,
        }
    }

    /// Whether both of a `pair` and some third rank were still there when `rank` gave up.
    fn has_witness(&self, rank: usize, pair: [usize; 2]) -> bool {
        let logs = &self.history.logs;
        let failed = logs[rank].failure.as_ref().map(|&(time, _)| time).or(logs[rank].ended);
        let is_there = |other: usize| logs[other].ended >= failed;
        pair.into_iter().all(is_there) && (0..logs.len()).any(|third| !pair.contains(&third) && is_there(third))
    }

    /// How soon a waiting call must fail.
    fn patience(&self) -> Duration {
        match self.scenario.mishap {
            Mishap::Silence | Mishap::Cut(_) => Duration::from_secs(10),
            Mishap::Freeze | Mishap::Absence => self.scenario.timeout + Duration::from_secs(1),
            Mishap::Abort => Duration::from_millis(200),
            _ => Duration::from_secs(1),
        }
    }
}
