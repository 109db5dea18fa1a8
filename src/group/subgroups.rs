//! Groups made from other groups.

use std::sync::Arc;
use std::time::Duration;

use crate::progress::Purpose;
use crate::settings::Settings;
use crate::{Error, Group, Result};

/// Subgroups. They share this rank's endpoint and threads, start with this group's settings, and outlive it if need
/// be. Each has links of its own, so one can stall or fail without harming another.
impl Group {
    /// Forms a group of `ranks`, which are numbered in it in the order given. Only they call this, all with the same
    /// list, and it returns when all have. Ranks that form several subgroups together do so in the same order.
    ///
    /// It works on a group that has failed, which is how [`survivors`](Self::survivors) go on.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Group> {
        self.derive(ranks, Settings { name: None, ..self.context().settings.clone() }, Purpose::User)
    }

    /// As [`subgroup`](Self::subgroup), with a name for its errors.
    pub fn named_subgroup(&self, ranks: &[usize], name: &str) -> Result<Group> {
        self.derive(ranks, Settings { name: Some(name.into()), ..self.context().settings.clone() }, Purpose::User)
    }

    /// Forms a group of the ranks that pass the same `colour`, ordered by `key` and then by their rank here. Every rank
    /// calls this.
    ///
    /// ```
    /// allhands::testing::run(4, |world| {
    ///     let row = world.split(world.rank() / 2, 0).unwrap();
    ///     assert_eq!((row.rank(), row.size()), (world.rank() % 2, 2));
    /// });
    /// ```
    pub fn split(&self, colour: usize, key: i64) -> Result<Group> {
        let mut choices = vec![[0i64; 2]; self.size()];
        self.all_gather(&[[colour as i64, key]], &mut choices).map_err(|error| error.within("split"))?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| choices[rank][0] == colour as i64).collect();
        ranks.sort_by_key(|&rank| choices[rank][1]);
        self.subgroup(&ranks)
    }

    /// The ranks that are not known to have died or closed this group. Pass them to [`subgroup`](Self::subgroup) after
    /// a failure. If another rank has died meanwhile, that fails too and can be tried again.
    pub fn survivors(&self) -> Vec<usize> {
        if self.context().is_inherited() {
            return Vec::new();
        }
        let (membership, endpoint) = (self.context().membership(), &self.context().runtime.endpoint);
        let is_gone = |rank| membership.left(rank).is_some() || endpoint.has_departed(membership.members()[rank]);
        (0..self.size()).filter(|&rank| !is_gone(rank)).collect()
    }

    /// The number that `rank` of this group has in the first group, from which all others descend.
    pub fn world_rank(&self, rank: usize) -> Option<usize> {
        self.context().membership().members().get(rank).copied()
    }

    /// The number that `rank` of this group has in `other`, if it is in both and they descend from the same group.
    pub fn translate(&self, rank: usize, other: &Group) -> Option<usize> {
        let is_related = Arc::ptr_eq(&self.context().runtime, &other.context().runtime);
        other.context().membership().rank_of(self.world_rank(rank)?).filter(|_| is_related)
    }

    pub(super) fn derive(&self, ranks: &[usize], settings: Settings, purpose: Purpose) -> Result<Group> {
        self.context().check_open()?;
        let refuse = |reason: String| Error::invalid(format!("subgroup: {reason}"));
        let mut is_listed = vec![false; self.size()];
        for &rank in ranks {
            let outside = || refuse(format!("rank {rank} is outside a group of {} ranks", self.size()));
            if std::mem::replace(is_listed.get_mut(rank).ok_or_else(outside)?, true) {
                return Err(refuse(format!("rank {rank} is listed twice")));
            }
        }
        let (runtime, parent) = (&self.context().runtime, self.context().membership());
        let members: Vec<_> = ranks.iter().map(|&rank| parent.members()[rank]).collect();
        let mut attempts = self.owner.attempts.lock();
        let membership =
            runtime.endpoint.enter(parent, members.clone(), attempts.entry(members).or_default(), runtime.waker());
        drop(attempts);
        let membership = membership.ok_or_else(|| {
            refuse(format!("rank {} is not among {}; only members call it", self.rank(), crate::error::list(ranks)))
        })?;

        let mut group = Group::new(runtime, membership, settings, purpose)?;
        // Had another thread closed this rank's last group meanwhile, the endpoint would have stopped.
        self.context().check_open().inspect_err(|_| _ = group.communicator.close(Duration::ZERO))?;
        (group.timeout, group.on_panic) = (self.timeout, self.on_panic);
        // The caller knows ranks by their numbers here, as there is no new group to speak of.
        group.barrier().map(|()| group).map_err(|error| {
            let blamed: Vec<_> = error.ranks().iter().map(|&rank| ranks[rank]).collect();
            let numbering = format!("subgroup of {} (numbered from 0 in what follows)", crate::error::list(ranks));
            Error::new(error.kind(), blamed, format!("{numbering}: {error}"))
        })
    }
}
