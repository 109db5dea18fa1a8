//! Jobs whose ranks come and go.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allhands_algorithms::CostModel;
use allhands_transport::elastic::{ChangeError, ElasticOptions, Incarnation, Next, Stage, latecomer_key};
use allhands_transport::rendezvous::{Joined, StoreLocation};

use super::builder::Builder;
use super::joining::{Config, explain_change};
use crate::{Error, ErrorKind, Group, Op, Result};

/// How long an epoch's first barriers wait while nothing moves. All its ranks have just been heard from.
const FORMING_TIMEOUT: Duration = Duration::from_secs(10);
/// A bound on the record that each founder sends.
const MAX_RECORD_BYTES: usize = 64 << 10;

/// One process's place in a job that ranks leave and join. `docs/elastic.md` is the manual.
///
/// Each change gives a new [`group`](Self::group), in which the ranks that stay keep their order and newcomers come
/// last. Nothing changes except in [`admit`](Self::admit) and [`recover`](Self::recover).
///
/// ```no_run
/// # fn step(_: &allhands::Group) -> allhands::Result<()> { Ok(()) }
/// # fn share_state(_: &allhands::Group) -> allhands::Result<()> { Ok(()) }
/// fn train(job: &mut allhands::Elastic) -> allhands::Result<()> {
///     share_state(job.group())?;
///     for _ in 0..1000 {
///         step(job.group())?;
///         if job.admit()? {
///             share_state(job.group())?;
///         }
///     }
///     Ok(())
/// }
///
/// let mut job = allhands::Elastic::from_env()?;
/// while let Err(error) = train(&mut job) {
///     if !error.is_recoverable() {
///         return Err(error);
///     }
///     job.recover()?;
/// }
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct Elastic {
    /// `None` once this process is out of the job.
    incarnation: Option<Incarnation>,
    group: Group,
    /// The incarnation's epoch when `group` formed. Those count from 1.
    epoch: u64,
    newcomers: Vec<usize>,
    recipe: Recipe,
}

/// What each epoch's group is made from.
struct Recipe {
    config: Config,
    costs: CostModel,
    options: ElasticOptions,
}

impl Builder {
    /// Forms a job that ranks may leave and join. A [`newcomer`](Self::newcomer) waits to be admitted to one instead.
    pub fn connect_elastic(self) -> Result<Elastic> {
        let mut config = self.checked()?;
        let (costs, options) = config.prepare_elastic()?;
        let recipe = Recipe { config, costs, options };
        let (incarnation, group) = if recipe.config.is_newcomer { recipe.join()? } else { recipe.found()? };
        let (epoch, newcomers) = (incarnation.epoch(), incarnation.new_ranks());
        Ok(Elastic { incarnation: Some(incarnation), group, epoch, newcomers, recipe })
    }
}

impl Elastic {
    /// As [`Group::from_env`]. With `ALLHANDS_JOIN=1` this process is a newcomer.
    pub fn from_env() -> Result<Self> {
        Builder::from_env()?.connect_elastic()
    }

    /// The present members. A change closes it. Form its subgroups again: they keep their old members.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The number of the present group. It starts at 0, rises with each change, and is the same on all ranks.
    pub fn epoch(&self) -> u64 {
        self.epoch - 1
    }

    /// The ranks of the group that may lack the program's state: at the last change, they had not called
    /// [`admit`](Self::admit) since they joined. It is the same on all ranks.
    pub fn newcomers(&self) -> &[usize] {
        &self.newcomers
    }

    /// How many processes wait to join. Every rank calls this and gets the same answer, from one small allreduce.
    pub fn waiting(&mut self) -> Result<usize> {
        let mut waiting = [self.waiting_here()?];
        self.group.all_reduce(&mut waiting, Op::Max).map_err(|error| error.within("waiting"))?;
        Ok(waiting[0] as usize)
    }

    /// Takes in the processes that wait and lets go of the ranks that [`leave`](Self::leave), and says whether the group
    /// is a new one. Every rank calls this. With nothing to do it costs one small allreduce.
    pub fn admit(&mut self) -> Result<bool> {
        let waiting = self.waiting_here()?;
        if let Some(incarnation) = &mut self.incarnation {
            incarnation.standing.is_new = false;
        }
        let (waiting, left) = collect_requests(&self.group, waiting, false).map_err(|error| error.within("admit"))?;
        if waiting == 0 && left.is_empty() {
            return Ok(false);
        }
        if let Some(incarnation) = &mut self.incarnation {
            incarnation.standing.left.clone_from(&left);
        }
        self.change("admit").map(|()| true)
    }

    /// Leaves the job, with no error on the other ranks. Call it where they call [`admit`](Self::admit).
    pub fn leave(mut self) -> Result<()> {
        // The others will stop counting this rank, which is safe only if it can no longer vote.
        self.incarnation = None;
        collect_requests(&self.group, 0, true).map_err(|error| error.within("leave"))?;
        self.group.close()
    }

    /// After an error, forms a new group of the ranks that also call this, and of the processes that wait to join.
    ///
    /// It fails the old group and all its subgroups, so that no rank goes on waiting for this one. A rank that lives is
    /// waited for as long as the group's timeout, and then left out. The call that failed may have succeeded on some
    /// ranks, so agree on the state afterwards.
    ///
    /// # Errors
    /// [`ErrorKind::Replaced`] if the others have gone on without this rank, and [`ErrorKind::Minority`] if too few
    /// remain. After any error but the first it may be called again.
    pub fn recover(&mut self) -> Result<()> {
        self.group.context().check_process()?;
        self.abort_all("is recovering");
        // The incarnation is ahead of the group if a later one did not form.
        if let Some(incarnation) = self.incarnation.as_mut().filter(|incarnation| incarnation.epoch() == self.epoch) {
            let endpoint = &self.group.context().runtime.endpoint;
            incarnation.standing.doubted = (0..self.group.size()).filter(|&rank| endpoint.has_departed(rank)).collect();
        }
        self.change("recover")
    }

    /// Gives up this rank's place, if it still has one, and waits to be admitted as a newcomer.
    pub fn rejoin(&mut self) -> Result<()> {
        self.group.context().check_process()?;
        self.abort_all("is joining anew");
        self.incarnation = None;
        let (incarnation, group) = self.recipe.join()?;
        self.incarnation = Some(incarnation);
        self.replace_group(group);
        Ok(())
    }

    /// Whether the group or any of its subgroups has met an error that [is recoverable](Error::is_recoverable). It is
    /// for Python, where torch hides the error itself.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        let context = self.group.context();
        !context.is_inherited() && context.runtime.has_recoverable_failure()
    }

    fn abort_all(&self, reason: &str) {
        for group in self.group.context().runtime.users_groups() {
            group.raise(ErrorKind::Aborted, reason);
        }
    }

    fn waiting_here(&mut self) -> Result<u32> {
        self.group.context().check_process()?;
        Ok(self.incarnation.as_mut().map_or(0, Incarnation::waiting) as u32)
    }

    fn change(&mut self, call: &str) -> Result<()> {
        let outcome = match &mut self.incarnation {
            Some(incarnation) => self.recipe.change(incarnation, None),
            None => Err(explain_change(ChangeError::Replaced)),
        };
        outcome.map(|group| self.replace_group(group)).map_err(|error| {
            // This rank may have voted. Failing its group keeps it from leaving on purpose, which would lose that vote.
            self.abort_all("could not form the next group");
            if error.kind() == ErrorKind::Replaced {
                self.incarnation = None;
            }
            error.within(call)
        })
    }

    fn replace_group(&mut self, group: Group) {
        if let Some(incarnation) = &self.incarnation {
            (self.epoch, self.newcomers) = (incarnation.epoch(), incarnation.new_ranks());
        }
        // The old group may have failed, which is why there is a new one, so the result of its close is of no interest.
        let _ = std::mem::replace(&mut self.group, group).close();
    }
}

impl Recipe {
    /// Forms the job's first group, whose ranks are its founders.
    fn found(&self) -> Result<(Incarnation, Group)> {
        let group = self.config.clone().connect(&Arc::default())?;
        let (roster, timeout) = (&group.context().runtime.roster, group.timeout().max(FORMING_TIMEOUT));
        let exchange = |record: &[u8]| gather_records(&group.with_timeout(timeout), record);
        let mut incarnation = Incarnation::found(&self.options, roster, group.rank(), exchange, explain_change)?;
        incarnation.publish();
        Ok((incarnation, group))
    }

    /// Waits to be admitted as a newcomer, and asks again if the job goes on without this process.
    fn join(&self) -> Result<(Incarnation, Group)> {
        let join = || {
            let patience = self.config.settings.connect_timeout;
            let (mut incarnation, next) = Incarnation::join(&self.options, patience, &|| self.config.is_interrupted())
                .inspect_err(|error| self.note_if_late(error))
                .map_err(explain_change)?;
            let group = self.change(&mut incarnation, Some(next))?;
            Ok::<_, Error>((incarnation, group))
        };
        loop {
            match join() {
                Err(error) if error.kind() == ErrorKind::Replaced => {}
                outcome => return outcome.map_err(|error| error.within("cannot join the job")),
            }
        }
    }

    /// Lets `allhands run` tell a restart that was not admitted from a failure.
    fn note_if_late(&self, error: &ChangeError) {
        if let (ChangeError::Ended(_) | ChangeError::TimedOut(_), StoreLocation::Store(store)) =
            (error, &self.options.location)
        {
            let note = format!("{} {:?}", std::process::id(), SystemTime::now());
            let _ = store.set(&latecomer_key(&self.options.run, self.config.rank), note.as_bytes());
        }
    }

    /// Goes from epoch to epoch, starting with `next` if that is known, until one's group forms.
    fn change(&self, incarnation: &mut Incarnation, mut next: Option<Next>) -> Result<Group> {
        let mut failed_members = Vec::new();
        loop {
            let agree = || incarnation.change(self.config.settings.timeout, &|| self.config.is_interrupted());
            let next = next.take().map_or_else(agree, Ok).map_err(explain_change)?;
            let rank = next.rank;
            let error = match self.form(next, incarnation.has_newcomers(), &mut incarnation.standing.stage) {
                Ok(group) => {
                    incarnation.publish();
                    return Ok(group);
                }
                Err(error) => error,
            };
            tracing::info!(%error, epoch = incarnation.epoch(), "an epoch's group did not form");
            // When the same ranks fail twice, the newcomers give up. If there are none, all do.
            let members = incarnation.members();
            let is_repeat = members == failed_members;
            failed_members = members;
            let must_yield = incarnation.is_newcomer() || !incarnation.has_newcomers();
            let was_interrupted = error.kind() == ErrorKind::Aborted && error.ranks() == [rank];
            if is_repeat && must_yield || was_interrupted {
                return Err(error);
            }
        }
    }

    fn form(&self, Next { rank, roster, connector }: Next, has_newcomers: bool, stage: &mut Stage) -> Result<Group> {
        let (joined, interrupt) = (Joined { roster, connector, server: None }, self.config.interrupt.clone());
        let interrupt = interrupt.unwrap_or_else(|| Arc::new(|| false));
        let group = self.config.form(rank, joined, self.costs.clone(), interrupt, || FORMING_TIMEOUT)?;
        if has_newcomers {
            *stage = Stage::Linked;
            group.with_timeout(FORMING_TIMEOUT).barrier()?;
        }
        *stage = Stage::Formed;
        Ok(group)
    }
}

impl fmt::Debug for Elastic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Elastic")
            .field("epoch", &self.epoch())
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}

/// Gives all ranks the most newcomers that wait at any, and the ranks that are leaving.
fn collect_requests(group: &Group, waiting: u32, is_leaving: bool) -> Result<(u32, Vec<usize>)> {
    let mut most = [waiting, is_leaving.into()];
    group.all_reduce(&mut most, Op::Max)?;
    if most[1] == 0 {
        return Ok((most[0], Vec::new()));
    }
    let mut leaving = vec![0u8; group.size()];
    group.all_gather(&[u8::from(is_leaving)], &mut leaving)?;
    Ok((most[0], (0..group.size()).filter(|&rank| leaving[rank] != 0).collect()))
}

/// Every rank's `record`, padded with zeros to the longest.
fn gather_records(group: &Group, record: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut longest = [record.len() as u64];
    group.all_reduce(&mut longest, Op::Max)?;
    let bytes = longest[0].clamp(1, MAX_RECORD_BYTES as u64) as usize;
    let (mut own, mut all) = (record.to_vec(), vec![0; bytes * group.size()]);
    own.resize(bytes, 0);
    group.all_gather(&own, &mut all)?;
    Ok(all.chunks(bytes).map(<[u8]>::to_vec).collect())
}
