//! One process's way from epoch to epoch, under one identity.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::agent::Agent;
use super::agreement::{Agreement, Outcome, Readiness};
use super::directory::{Directory, Listing, Lookup};
use super::epoch::{Epoch, Id, Process, Shortfall, Stage};
use super::error::ChangeError;
use super::message::Refusal;
use super::proposal::{ANSWER_TIME, MAX_WAITING};
use super::publisher::Publisher;
use crate::mesh::can_share_memory;
use crate::net::{AgentConnector, Connector, Credentials, Listeners, NetOptions};
use crate::rendezvous::{StoreLocation, reserve_descriptors};
use crate::roster::{HostKey, Member, Roster};
use crate::store::deadline_after;

/// How often a wait asks whether it has been cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a newcomer reads the directory again.
const DIRECTORY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a full range of ports is tried again. A process that has been killed takes a while to give its own up.
const PORT_PATIENCE: Duration = Duration::from_secs(5);

/// What a process brings to a job whose members change.
#[derive(Clone)]
pub struct ElasticOptions {
    /// Where the job first met.
    pub location: StoreLocation,
    /// Keeps apart jobs that share a store.
    pub run: String,
    /// Where to listen, and how to prove oneself.
    pub net: NetOptions,
    /// The names and values of settings that must be equal in all processes.
    pub agreed: Vec<(String, String)>,
    /// Whether only most of an epoch's members can decide the next.
    pub needs_majority: bool,
    /// How long a member's host may be silent before it is left out.
    pub silence_limit: Duration,
}

/// What a rank knows of the epoch that it wants to end. Ranks are numbered within that.
pub struct Standing {
    /// How far its group got.
    pub stage: Stage,
    /// The ranks that left on purpose, having dropped their [`Incarnation`] before it took part in any change.
    pub left: Vec<usize>,
    /// The ranks that the watch has given up.
    pub doubted: Vec<usize>,
    /// Whether this rank may still lack the program's state.
    pub is_new: bool,
}

/// This process's place in a new epoch.
pub struct Next {
    /// Its rank.
    pub rank: usize,
    /// The same on every rank.
    pub roster: Arc<Roster>,
    /// Makes its connections to the others.
    pub connector: Connector,
}

/// A member of a job whose members change. Once it is dropped the others find it gone.
pub struct Incarnation {
    /// What it will bring to the next change. Entering an epoch resets it.
    pub standing: Standing,
    agent: Agent,
    me: Process,
    epoch: Epoch,
    site: Site,
    secret: Option<[u8; 32]>,
    credentials: Credentials,
    /// For the next epoch. A proposal may name them, so they are kept until that is decided.
    listeners: Option<Listeners>,
    directory: Directory,
    publisher: Publisher,
}

/// Where a process listens.
struct Site {
    net: NetOptions,
    route: Option<IpAddr>,
    loopback_only: bool,
}

impl Incarnation {
    /// Makes the job of `roster` the first epoch. `exchange` gives every rank's bytes to all, in rank order, and
    /// `explain` gives this call's own errors the same type as its.
    pub fn found<E>(
        options: &ElasticOptions,
        roster: &Roster,
        rank: usize,
        exchange: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, E>,
        explain: fn(ChangeError) -> E,
    ) -> Result<Self, E> {
        let (directory, member) = (options.directory().map_err(explain)?, roster.members[rank].clone());
        let site = Site::new(options, &directory, member.addresses.first().map(|address| address.ip()));
        // The next epoch's are bound now, so that too few ports show at the start and not at the first death.
        let listeners = site.listen_as_agent().map_err(explain)?;
        let next = site.listen(&Epoch::default(), member.host_key).map_err(explain)?;
        let agent = Member { host_key: member.host_key, ..listeners.member() };
        let id = Id::from_le_bytes(random().map_err(explain)?);
        let me = Process { id, agent, member, votes: true, is_new: false };

        let own = postcard::to_stdvec(&(&me, random::<32>().map_err(explain)?)).expect("a record is plain data");
        let records: Result<(Vec<Process>, Vec<[u8; 32]>), _> =
            exchange(&own)?.iter().map(|record| postcard::from_bytes::<(Process, [u8; 32])>(record)).collect();
        let (processes, secrets) =
            records.map_err(|_| explain(ChangeError::Setting("not all ranks are forming an elastic job".into())))?;
        let has_token = options.net.token.as_ref().is_some_and(|token| !token.is_empty());
        let secret = secrets.first().copied().filter(|_| !has_token);
        let epoch = Epoch { number: 1, id: roster.job, processes, declined: Vec::new() };
        let this = Self::start(options, directory, site, listeners, me, Listing { secret, epoch }).map_err(explain)?;
        Ok(Self { listeners: Some(next), ..this })
    }

    /// Asks to join a running job, and waits up to `patience` to be admitted.
    pub fn join(
        options: &ElasticOptions,
        patience: Duration,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(Self, Next), ChangeError> {
        let (directory, start) = (options.directory()?, Instant::now());
        let check_time = |failure: &str| match start.elapsed() {
            _ if cancelled() => Err(ChangeError::Cancelled),
            waited if waited >= patience => Err(ChangeError::TimedOut(format!("after {patience:.1?} {failure}"))),
            _ => Ok(()),
        };
        let (Listing { secret, epoch: listed }, route) = loop {
            match directory.look_up()? {
                Lookup::Found(listing, route) => break (listing, route),
                Lookup::Missing(reason) => check_time(&format!("no elastic job has been found ({reason})"))?,
            }
            thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), POLL_INTERVAL));
        };
        let site = Site::new(options, &directory, route);
        let own = site.listen_as_agent()?;
        let next = site.listen(&listed, own.member().host_key)?;
        let id = Id::from_le_bytes(random()?);
        let me = Process { id, agent: own.member(), member: next.member(), votes: false, is_new: true };
        let mut this = Self::start(options, directory, site, own, me, Listing { secret, epoch: Epoch::default() })?;
        this.listeners = Some(next);
        let epoch = this.await_admission(listed, &check_time)?;
        this.enter(epoch).map(|next| (this, next))
    }

    /// Agrees with the other members on the next epoch. Those that live are waited for up to `patience`.
    pub fn change(&mut self, patience: Duration, cancelled: &dyn Fn() -> bool) -> Result<Next, ChangeError> {
        // The rendezvous may have told this host from its clones.
        let Member { host_key, machine_key, .. } = self.me.member;
        let listeners = self.listeners.take().map_or_else(|| self.site.listen(&self.epoch, host_key), Ok)?;
        let member = Member { host_key, machine_key, ..self.listeners.insert(listeners).member() };
        let ids = |ranks: &[usize]| BTreeSet::from_iter(ranks.iter().map(|&rank| self.epoch.processes[rank].id));
        let standing = &self.standing;
        let readiness = Readiness {
            me: Process { member, is_new: standing.is_new, ..self.me.clone() },
            stage: standing.stage,
            left: ids(&standing.left),
            doubted: ids(&standing.doubted),
            deadline: deadline_after(patience),
        };
        self.agent.tell(|agreement| agreement.begin(readiness, Instant::now()));
        loop {
            match self.wait()? {
                Some(Outcome::Next(epoch)) if !self.is_superseded(&epoch) => return self.enter(epoch),
                Some(Outcome::Minority(Shortfall { present, of })) => {
                    return Err(ChangeError::Minority { present, of });
                }
                Some(_) => return Err(ChangeError::Replaced),
                None if cancelled() => {
                    self.agent.tell(Agreement::cancel);
                    return Err(ChangeError::Cancelled);
                }
                None => {}
            }
        }
    }

    /// Tells newcomers of this epoch, in the background.
    pub fn publish(&mut self) {
        if let Some(rank) = self.epoch.rank_of(self.me.id) {
            self.publisher.publish(&Listing { secret: self.secret, epoch: self.epoch.clone() }, rank);
        }
    }

    /// How many newcomers wait at this rank. Each waits at a few.
    pub fn waiting(&mut self) -> usize {
        self.publisher.retry();
        self.agent.waiting()
    }

    /// The epoch's number, from 1.
    pub fn epoch(&self) -> u64 {
        self.epoch.number
    }

    /// The identity of each of its ranks.
    pub fn members(&self) -> Vec<u128> {
        self.epoch.processes.iter().map(|process| process.id).collect()
    }

    /// Its ranks that may lack the program's state.
    pub fn new_ranks(&self) -> Vec<usize> {
        (0..self.epoch.processes.len()).filter(|&rank| self.epoch.processes[rank].is_new).collect()
    }

    /// Whether it has ranks that count only from [`Stage::Formed`].
    pub fn has_newcomers(&self) -> bool {
        self.epoch.processes.iter().any(|process| !process.votes)
    }

    /// Whether this rank is one of those.
    pub fn is_newcomer(&self) -> bool {
        !self.me.votes
    }

    fn start(
        options: &ElasticOptions,
        directory: Directory,
        site: Site,
        listeners: Listeners,
        me: Process,
        Listing { secret, epoch }: Listing,
    ) -> Result<Self, ChangeError> {
        let given = &directory.credentials;
        let credentials = secret.map_or_else(|| given.clone(), |secret| given.with_secret(&secret));
        let agreement = Agreement::new(me.clone(), epoch.clone(), options.needs_majority);
        let agent = AgentConnector::new(listeners, me.id, me.agent.clone(), credentials.clone())
            .and_then(|connector| Agent::start(agreement, connector, options.silence_limit))
            .map_err(|error| ChangeError::io("start the agent", &error))?;
        let (standing, publisher) = (Standing::new(Stage::Formed, me.is_new), Publisher::new(directory.clone()));
        Ok(Self { standing, agent, me, epoch, site, secret, credentials, listeners: None, directory, publisher })
    }

    fn await_admission(
        &self,
        mut listed: Epoch,
        check_time: &dyn Fn(&str) -> Result<(), ChangeError>,
    ) -> Result<Epoch, ChangeError> {
        let mut unanswered_since = None;
        loop {
            let knocked = Instant::now();
            self.agent.tell(|agreement| agreement.knock(listed.processes.clone(), knocked));
            let outcome = loop {
                let outcome = self.wait()?;
                if let Some(Outcome::Next(epoch)) = outcome {
                    return Ok(epoch);
                }
                check_time("the job has not admitted this process")?;
                if outcome.is_some() || knocked.elapsed() >= DIRECTORY_INTERVAL {
                    break outcome;
                }
            };
            let refuse = |reason: String| Err(ChangeError::Refused(reason));
            match outcome {
                Some(Outcome::Refused(Refusal::Full)) => return refuse(format!("{MAX_WAITING} are waiting already")),
                Some(Outcome::Refused(Refusal::Unanswered)) => {
                    let advice = "it was stopped, or needs an ALLHANDS_INTERFACE or ALLHANDS_ADVERTISE";
                    return refuse(format!("this process did not answer when it was admitted: {advice}"));
                }
                Some(Outcome::Unanswered) if unanswered_since.get_or_insert(knocked).elapsed() >= ANSWER_TIME => {
                    return Err(ChangeError::Ended(self.agent.last_failure()));
                }
                Some(Outcome::Unanswered) => thread::sleep(POLL_INTERVAL),
                // It was admitted and then left out while it was stopped.
                Some(_) => return Err(ChangeError::Replaced),
                None => unanswered_since = None,
            }
            if let Some(epoch) = self.directory.glance().filter(|epoch| epoch.id != listed.id) {
                (listed, unanswered_since) = (epoch, None);
            }
        }
    }

    /// Waits a little for an outcome.
    fn wait(&self) -> Result<Option<Outcome>, ChangeError> {
        let outcome = self.agent.wait(POLL_INTERVAL)?;
        // If they have a dead member's port after all, whoever dials that must not take it for a rank that is stopped.
        self.listeners.iter().filter(|_| outcome.is_none()).for_each(Listeners::turn_away_backlog);
        Ok(outcome)
    }

    /// Whether the job has gone on elsewhere. A rank that wakes after all that it knew have been replaced finds nobody
    /// to tell it so, and without the majority rule it would go on by itself.
    fn is_superseded(&self, next: &Epoch) -> bool {
        let kept = next.processes.iter().filter(|process| self.epoch.has(process.id)).count();
        2 * kept <= self.epoch.processes.len()
            && self.directory.glance().is_some_and(|listed| listed.number >= next.number && listed.id != next.id)
    }

    fn enter(&mut self, epoch: Epoch) -> Result<Next, ChangeError> {
        let (Some(rank), Some(listeners)) = (epoch.rank_of(self.me.id), self.listeners.take()) else {
            return Err(ChangeError::Replaced);
        };
        let members = epoch.processes.iter().map(|process| process.member.clone()).collect();
        let roster = Arc::new(Roster { job: epoch.id, members });
        (self.me.votes, self.epoch) = (epoch.processes[rank].votes, epoch);
        self.standing = Standing::new(Stage::Agreed, self.standing.is_new);
        reserve_descriptors(roster.members.len(), rank == 0)
            .map_err(|error| ChangeError::Setting(error.to_string()))?;
        let connector = Connector::new(listeners, roster.clone(), rank, self.credentials.clone());
        Ok(Next { rank, roster, connector: connector.map_err(|error| ChangeError::io("listen", &error))? })
    }
}

impl ElasticOptions {
    fn directory(&self) -> Result<Directory, ChangeError> {
        Directory::new(self.location.clone(), &self.run, &self.net, &self.agreed)
    }
}

impl Standing {
    fn new(stage: Stage, is_new: bool) -> Self {
        Self { stage, left: Vec::new(), doubted: Vec::new(), is_new }
    }
}

impl Site {
    fn new(options: &ElasticOptions, directory: &Directory, route: Option<IpAddr>) -> Self {
        let net = NetOptions { tcp_only: options.net.tcp_only || !can_share_memory(), ..options.net.clone() };
        Self { net, route, loopback_only: directory.is_confined_to_host() }
    }

    /// Nobody serves these until the next epoch, so they keep off the ports that `epoch` has on this `host` if they can:
    /// a port that refuses connections is how a death is told at once.
    fn listen(&self, epoch: &Epoch, host: HostKey) -> Result<Listeners, ChangeError> {
        let records = epoch.processes.iter().flat_map(|process| [&process.agent, &process.member]);
        let addresses = records.filter(|member| member.host_key == host).filter_map(|member| member.addresses.first());
        self.listen_with(&self.net, &Vec::from_iter(addresses.map(SocketAddr::port)))
    }

    fn listen_as_agent(&self) -> Result<Listeners, ChangeError> {
        self.listen_with(&NetOptions { tcp_only: true, ..self.net.clone() }, &[])
    }

    fn listen_with(&self, net: &NetOptions, avoided: &[u16]) -> Result<Listeners, ChangeError> {
        let deadline = Instant::now() + PORT_PATIENCE;
        loop {
            match Listeners::bind_avoiding(avoided, net, self.route, self.loopback_only) {
                Err(error) if error.kind() != ErrorKind::AddrInUse => return Err(ChangeError::io("listen", &error)),
                Err(_) if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
                Err(error) => {
                    return Err(ChangeError::Setting(format!("{error}, and three or more for each in an elastic job")));
                }
                Ok(listeners) => return Ok(listeners),
            }
        }
    }
}

fn random<const N: usize>() -> Result<[u8; N], ChangeError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| ChangeError::io("get random numbers", &error.into()))?;
    Ok(bytes)
}
