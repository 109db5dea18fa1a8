//! From settings to a group: the rendezvous, the endpoint and the first barrier.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allhands_algorithms::CostModel;
use allhands_transport::ForeignPool;
use allhands_transport::elastic::{ChangeError, ElasticOptions};
use allhands_transport::net::{NetOptions, TlsFiles};
use allhands_transport::rendezvous::{JoinError, JoinOptions, Joined, MAX_RANKS, StoreLocation, join, open_store};
use allhands_transport::roster::{HostKey, Roster};

use crate::progress::{Hooks, Interrupt, Purpose, Runtime};
use crate::settings::Settings;
use crate::settings::parse::NEVER;
use crate::store::{MemoryStore, Store};
use crate::{Error, ErrorKind, Group, Result, Transport, insight, tuning};

/// The least time that the first barrier gets, however late the last rank came.
pub(super) const MIN_FORMING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the last links of the watch. All ranks have just been heard from.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// All that a [`Builder`](crate::Builder) has been told.
#[derive(Clone)]
pub(crate) struct Config {
    pub rank: usize,
    pub size: usize,
    /// Whether it joins a running job, which gives it a rank and a size.
    pub is_newcomer: bool,
    pub rendezvous: Rendezvous,
    /// Keeps this meeting apart from those of other runs at the same place. It may be empty.
    pub run: String,
    pub settings: Settings,
    pub interrupt: Option<Interrupt>,
    pub is_interrupt_reentrant: bool,
    pub foreign_pool: Option<Arc<dyn ForeignPool>>,
    /// The host that each rank pretends to be on, in tests.
    pub hosts: Option<Vec<usize>>,
}

/// Where the ranks meet.
#[derive(Clone)]
pub(crate) enum Rendezvous {
    Unknown,
    Address(String, u16),
    TorchAddress(String, u16),
    Store(Arc<dyn Store>),
    /// The value of `ALLHANDS_STORE`.
    Named(String),
}

impl Config {
    pub fn connect(mut self, aborted: &Arc<AtomicBool>) -> Result<Group> {
        let (start, timeout) = (Instant::now(), self.connect_timeout());
        if self.is_newcomer {
            let text = "this process is to join a running job (ALLHANDS_JOIN), which only an elastic one allows";
            return Err(Error::settings(text));
        }
        let costs = self.prepare()?;

        // An abort reaches the first barrier the way an interruption does, and means nothing after it.
        let is_forming = Arc::new(AtomicBool::new(true));
        let (forming, aborted, interrupt) = (is_forming.clone(), aborted.clone(), self.interrupt.clone());
        let interrupt: Interrupt = Arc::new(move || {
            forming.load(Relaxed) && aborted.load(Relaxed) || interrupt.as_ref().is_some_and(|interrupt| interrupt())
        });

        let Self { rank, size, .. } = self;
        let joined = self.meet(self.location(timeout, &*interrupt)?, &costs, &*interrupt)?;

        let time_left = || timeout.saturating_sub(start.elapsed()).max(MIN_FORMING_TIMEOUT);
        let group = self.form(rank, joined, costs, interrupt, time_left)?;
        is_forming.store(false, Relaxed);
        tracing::info!(rank, size, took = ?start.elapsed(), "joined");
        Ok(group)
    }

    /// The rendezvous: waits at `location` for all ranks, and checks that they agree on their settings and `costs`.
    pub fn meet(&self, location: StoreLocation, costs: &CostModel, cancelled: &dyn Fn() -> bool) -> Result<Joined> {
        let options = JoinOptions {
            rank: self.rank,
            size: self.size,
            location,
            run: self.run.clone(),
            patience: self.connect_timeout(),
            net: self.net_options(),
            agreed: self.agreed(costs),
            cancelled,
        };
        join(options).map_err(explain)
    }

    /// Starts the endpoint of ranks that have met, and passes the first barrier with them.
    pub fn form(
        &self,
        rank: usize,
        Joined { roster, connector, server }: Joined,
        costs: CostModel,
        interrupt: Interrupt,
        time_left: impl Fn() -> Duration,
    ) -> Result<Group> {
        let hooks = Hooks {
            interrupt,
            is_interrupt_reentrant: self.is_interrupt_reentrant,
            foreign_pool: self.foreign_pool.clone(),
        };
        let (runtime, world) =
            Runtime::start(self.apply_pretend_hosts(roster), rank, connector, &self.settings, costs, hooks)?;
        let group = Group::new(&runtime, world, self.settings.clone(), Purpose::User)?;
        group.with_timeout(time_left()).barrier()?;
        drop(server);
        group.start_timeline(time_left())?;
        runtime.endpoint.await_watch(WATCH_TIMEOUT);
        Ok(group)
    }

    /// Gets ready for a job whose ranks come and go. A named store is opened once, for all its epochs.
    pub fn prepare_elastic(&mut self) -> Result<(CostModel, ElasticOptions)> {
        if self.is_newcomer && matches!(self.rendezvous, Rendezvous::Unknown) {
            return Err(Error::settings("a newcomer needs the job's address or store: set ALLHANDS_ADDR"));
        }
        let (costs, Settings { connect_timeout, majority, silence_timeout, .. }) = (self.prepare()?, &self.settings);
        let location = self.location(*connect_timeout, &|| self.is_interrupted())?;
        if let StoreLocation::Store(store) = &location {
            self.rendezvous = Rendezvous::Store(store.clone());
        }
        let (run, net, agreed) = (self.run.clone(), self.net_options(), self.agreed(&costs));
        Ok((
            costs,
            ElasticOptions { location, run, net, agreed, needs_majority: *majority, silence_limit: *silence_timeout },
        ))
    }

    /// The setting, cut short enough to be added to an `Instant`.
    pub fn connect_timeout(&self) -> Duration {
        self.settings.connect_timeout.min(NEVER)
    }

    /// Runs the user's interrupt hook, if there is one.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(|interrupt| interrupt())
    }

    /// Checks the settings, makes their directories and reads their costs.
    fn prepare(&mut self) -> Result<CostModel> {
        self.check()?;
        insight::prepare_directories(&mut self.settings).map_err(Error::settings)?;
        self.settings.tuning.as_deref().map_or(Ok(CostModel::default()), tuning::load).map_err(Error::settings)
    }

    /// Refuses a rank, a size or a setting that is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { rank, size, .. } = *self;
        if !(1..=MAX_RANKS).contains(&size) {
            Err(Error::invalid(format!("a group has 1 to {MAX_RANKS} ranks, not {size}")))
        } else if rank >= size {
            Err(Error::invalid(format!("rank {rank} is outside a group of {size} ranks")))
        } else {
            self.settings.check().map_err(Error::settings)
        }
    }

    /// Where the ranks meet. A named store is opened, which may take up to `timeout`.
    pub fn location(&self, timeout: Duration, cancelled: &dyn Fn() -> bool) -> Result<StoreLocation> {
        Ok(match self.rendezvous.clone() {
            Rendezvous::Address(host, port) => StoreLocation::Address { host, port },
            Rendezvous::TorchAddress(host, port) => StoreLocation::TorchAddress { host, port },
            Rendezvous::Store(store) => StoreLocation::Store(store),
            Rendezvous::Named(name) => StoreLocation::Store(open_store(&name, timeout, cancelled).map_err(explain)?),
            Rendezvous::Unknown if self.size == 1 => StoreLocation::Store(Arc::new(MemoryStore::new())),
            Rendezvous::Unknown => {
                return Err(Error::settings("the ranks have nowhere to meet: give the builder an address or a store"));
            }
        })
    }

    pub fn net_options(&self) -> NetOptions {
        let Settings { interface, advertise, ports, token, tls_certificate, tls_key, tls_authority, .. } =
            self.settings.clone();
        let files = tls_certificate.zip(tls_key).zip(tls_authority);
        let tls = files.map(|((certificate, key), authority)| TlsFiles::new(certificate, key, authority));
        NetOptions { interface, advertise, ports, token, tls, tcp_only: self.settings.transport == Transport::Tcp }
    }

    /// What must be the same on all ranks, by the name of its variable.
    fn agreed(&self, costs: &CostModel) -> Vec<(String, String)> {
        let mut agreed = self.settings.agreed();
        agreed.push(("ALLHANDS_TUNING".into(), format!("{costs:?}")));
        agreed
    }

    fn apply_pretend_hosts(&self, roster: Arc<Roster>) -> Arc<Roster> {
        let Some(hosts) = &self.hosts else { return roster };
        let mut roster = Roster::clone(&roster);
        for (member, host) in roster.members.iter_mut().zip(hosts) {
            member.host_name = format!("host{host}");
            member.host_key = HostKey::named(&member.host_name);
        }
        Arc::new(roster)
    }
}

fn explain(error: JoinError) -> Error {
    let kind = match error {
        JoinError::Cancelled | JoinError::Abandoned { .. } => ErrorKind::Aborted,
        JoinError::Setting(_) | JoinError::Disagreement { .. } | JoinError::Duplicate { .. } => ErrorKind::Settings,
        _ if error.is_timeout() => ErrorKind::Timeout,
        _ => ErrorKind::Connect,
    };
    Error::new(kind, error.ranks(), error.to_string())
}

pub(super) fn explain_change(error: ChangeError) -> Error {
    let kind = match error {
        ChangeError::Replaced => ErrorKind::Replaced,
        ChangeError::Minority { .. } => ErrorKind::Minority,
        ChangeError::Setting(_) => ErrorKind::Settings,
        ChangeError::Ended(_) | ChangeError::Refused(_) => ErrorKind::Connect,
        ChangeError::TimedOut(_) => ErrorKind::Timeout,
        ChangeError::Cancelled => ErrorKind::Aborted,
        ChangeError::System(_) => ErrorKind::System,
    };
    Error::new(kind, [], error.to_string())
}
