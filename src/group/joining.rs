//! From settings to a group: the rendezvous, the endpoint and the first barrier.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allhands_algorithms::CostModel;
use allhands_transport::ForeignPool;
use allhands_transport::elastic::{ChangeError, ElasticOptions};
use allhands_transport::net::{Credentials, NetOptions, TlsFiles};
use allhands_transport::rendezvous::{JoinError, JoinOptions, Joined, MAX_RANKS, StoreLocation, join, open_store};
use allhands_transport::roster::{HostKey, Roster};
use allhands_transport::store::{TcpStore, TcpStoreServer, TorchStore};

use crate::progress::{Hooks, Interrupt, Purpose, Runtime};
use crate::settings::Settings;
use crate::store::{MemoryStore, Store};
use crate::{Error, ErrorKind, Group, Result, Transport, insight, tuning};

/// The least time that the first barrier gets, however late the last rank came.
const MIN_FORMING_TIMEOUT: Duration = Duration::from_secs(10);
/// Deadlines are sums of instants and durations, which must not overflow.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// How long to wait for the last links of the watch. All ranks have just been heard from.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A group that is forming in the background. Dropping this gives up.
#[derive(Debug)]
#[must_use]
pub struct Connecting {
    thread: Option<JoinHandle<Result<Group>>>,
    aborted: Arc<AtomicBool>,
}

impl Connecting {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Gives up, and tells the ranks that have come so far. [`wait`](Self::wait) then returns promptly, with
    /// [`ErrorKind::Aborted`] unless the group had already formed.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
    }

    /// Waits for the group.
    pub fn wait(mut self) -> Result<Group> {
        let thread = self.thread.take().expect("only `wait` and `drop` take the thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub(crate) fn start(config: Config) -> Result<Self> {
        let aborted = Arc::<AtomicBool>::default();
        let flag = aborted.clone();
        let thread = allhands_transport::spawn_thread("allhands-connect", move || config.connect(&flag));
        Ok(Self { thread: Some(thread.map_err(|error| Error::system("join", &error))?), aborted })
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.abort();
            let _ = thread.join();
        }
    }
}

/// Ranks that have met and made no link. The `allhands` program probes a cluster from here, even one in which no group
/// could form. It is no part of the stable API.
pub struct Gathering {
    /// This rank.
    pub rank: usize,
    /// Every rank.
    pub roster: Arc<Roster>,
    /// The store in which they met.
    pub store: Arc<dyn Store>,
    _server: Option<TcpStoreServer>,
}

/// All that a [`Builder`](crate::Builder) has been told.
#[derive(Clone)]
pub(crate) struct Config {
    pub rank: usize,
    pub size: usize,
    /// Whether it joins a running job, which gives it a rank and a size.
    pub is_newcomer: bool,
    pub rendezvous: Rendezvous,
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
        let (start, timeout) = (Instant::now(), self.settings.connect_timeout.min(MAX_CONNECT_TIMEOUT));
        if self.is_newcomer {
            let text = "this process is to join a running job (ALLHANDS_JOIN), which only an elastic one allows";
            return Err(bad_setting(text.into()));
        }
        let costs = self.prepare()?;

        // An abort reaches the first barrier the way an interruption does, and means nothing after it.
        let is_forming = Arc::new(AtomicBool::new(true));
        let (forming, aborted, interrupt) = (is_forming.clone(), aborted.clone(), self.interrupt.clone());
        let interrupt: Interrupt = Arc::new(move || {
            forming.load(Relaxed) && aborted.load(Relaxed) || interrupt.as_ref().is_some_and(|interrupt| interrupt())
        });

        let Self { rank, size, .. } = self;
        let (location, run, net, agreed) =
            (self.location(timeout, &*interrupt)?, self.run.clone(), self.net_options(), self.agreed(&costs));
        let options = JoinOptions { rank, size, location, run, patience: timeout, net, agreed, cancelled: &*interrupt };
        let joined = join(options).map_err(explain)?;

        let time_left = || timeout.saturating_sub(start.elapsed()).max(MIN_FORMING_TIMEOUT);
        let group = self.form(rank, joined, costs, interrupt, time_left)?;
        is_forming.store(false, Relaxed);
        tracing::info!(rank, size, took = ?start.elapsed(), "joined");
        Ok(group)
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
            return Err(bad_setting("a newcomer needs the job's address or store: set ALLHANDS_ADDR".into()));
        }
        let (costs, Settings { connect_timeout, majority, silence_timeout, .. }) = (self.prepare()?, &self.settings);
        let location = self.location(*connect_timeout, &|| self.interrupt.as_ref().is_some_and(|hook| hook()))?;
        if let StoreLocation::Store(store) = &location {
            self.rendezvous = Rendezvous::Store(store.clone());
        }
        let (run, net, agreed) = (self.run.clone(), self.net_options(), self.agreed(&costs));
        Ok((
            costs,
            ElasticOptions { location, run, net, agreed, needs_majority: *majority, silence_limit: *silence_timeout },
        ))
    }

    pub fn gather(self) -> Result<Gathering> {
        self.check()?;
        let (rank, size, timeout) = (self.rank, self.size, self.settings.connect_timeout.min(MAX_CONNECT_TIMEOUT));
        let (location, run, net) = (self.location(timeout, &|| false)?, self.run.clone(), self.net_options());
        let credentials = Credentials::new(net.token.as_deref().unwrap_or_default().as_bytes(), net.tls.as_ref());
        let agreed = self.agreed(&CostModel::default());
        let options = JoinOptions {
            rank,
            size,
            location: location.clone(),
            run,
            patience: timeout,
            net,
            agreed,
            cancelled: &|| false,
        };
        let Joined { roster, server, .. } = join(options).map_err(explain)?;

        let store = credentials.and_then(|credentials| {
            let connect = |host: &str, port| TcpStore::connect(host, port, &credentials, MIN_FORMING_TIMEOUT);
            Ok::<Arc<dyn Store>, _>(match location {
                _ if size == 1 => Arc::new(MemoryStore::new()),
                StoreLocation::Store(store) => store,
                // Behind address translation, a host may not reach itself by the name that others use.
                StoreLocation::Address { host, port } if rank == 0 => {
                    Arc::new(connect(&host, port).or_else(|_| connect("localhost", port))?)
                }
                StoreLocation::Address { host, port } => Arc::new(connect(&host, port)?),
                StoreLocation::TorchAddress { host, port } => Arc::new(TorchStore::connect(&host, port, timeout)?),
            })
        });
        let store = store.map_err(|error| Error::system("return to the store", &error))?;
        Ok(Gathering { rank, roster, store, _server: server })
    }

    /// Checks the settings, makes their directories and reads their costs.
    fn prepare(&mut self) -> Result<CostModel> {
        self.check()?;
        insight::prepare_directories(&mut self.settings).map_err(bad_setting)?;
        self.settings.tuning.as_deref().map_or(Ok(CostModel::default()), tuning::load).map_err(bad_setting)
    }

    fn check(&self) -> Result<()> {
        let Self { rank, size, .. } = *self;
        if !(1..=MAX_RANKS).contains(&size) {
            Err(Error::invalid(format!("a group has 1 to {MAX_RANKS} ranks, not {size}")))
        } else if rank >= size {
            Err(Error::invalid(format!("rank {rank} is outside a group of {size} ranks")))
        } else {
            self.settings.check().map_err(bad_setting)
        }
    }

    fn location(&self, timeout: Duration, cancelled: &dyn Fn() -> bool) -> Result<StoreLocation> {
        Ok(match self.rendezvous.clone() {
            Rendezvous::Address(host, port) => StoreLocation::Address { host, port },
            Rendezvous::TorchAddress(host, port) => StoreLocation::TorchAddress { host, port },
            Rendezvous::Store(store) => StoreLocation::Store(store),
            Rendezvous::Named(name) => StoreLocation::Store(open_store(&name, timeout, cancelled).map_err(explain)?),
            Rendezvous::Unknown if self.size == 1 => StoreLocation::Store(Arc::new(MemoryStore::new())),
            Rendezvous::Unknown => {
                return Err(bad_setting(
                    "the ranks have nowhere to meet: give the builder an address or a store".into(),
                ));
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

fn bad_setting(text: String) -> Error {
    Error::new(ErrorKind::Settings, [], text)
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
