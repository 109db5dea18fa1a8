//! Joins the watch to the sockets: their events go in, and its actions come out.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::data_links::DataLinks;
use super::warnings;
use super::watch_links::WatchLinks;
use crate::fault::Fault;
use crate::membership::Membership;
use crate::net::{Connection, Connector, DialError, DialFailure, Lane, Outcome, Route};
use crate::roster::Roster;
use crate::watch::{Action, DIAL_TIMEOUT, Loss, Report, Watch};

/// A watch link's token is its peer, and the last is the waker's.
const CONNECTOR: Token = Token(usize::MAX - 1);
/// How long a rank may be unable to accept a link before its waiting calls fail.
const ACCEPT_PATIENCE: Duration = Duration::from_secs(3);
/// How many links may wait for groups that this rank has not entered yet, for each rank of the roster.
const EARLY_LINKS_PER_RANK: usize = 64;

/// The listeners, the dials in progress and the watch's links. Dropping it closes them all.
pub struct Sockets {
    roster: Arc<Roster>,
    rank: usize,
    silence_limit: Duration,
    connector: Connector,
    watch_links: WatchLinks,
    data_links: DataLinks,
    registry: Registry,
    /// Data links from members that entered their group before this rank did.
    early: Vec<(Route, Connection)>,
}

impl Sockets {
    pub fn new(
        roster: Arc<Roster>,
        rank: usize,
        connector: Connector,
        registry: Registry,
        silence_limit: Duration,
    ) -> io::Result<Self> {
        registry.register(&mut SourceFd(&connector.as_fd().as_raw_fd()), CONNECTOR, Interest::READABLE)?;
        let (watch_links, data_links) = (WatchLinks::default(), DataLinks::new(silence_limit));
        Ok(Self { roster, rank, silence_limit, connector, watch_links, data_links, registry, early: Vec::new() })
    }

    /// Serves the sockets whose tokens are `ready` and then all timers, and returns when it next has work.
    pub fn advance(&mut self, watch: &mut Watch, ready: impl Iterator<Item = Token>, now: Instant) -> Option<Instant> {
        let mut messages = Vec::new();
        for Token(peer) in ready {
            let end = self.watch_links.receive(peer, &mut messages);
            messages.drain(..).for_each(|message| watch.receive(peer, message, now));
            if let Err((loss, reason)) = end {
                watch.link_lost(peer, loss, &reason, now);
            }
        }
        for peer in self.watch_links.drop_silent(watch.link_timeout(), now) {
            watch.link_lost(peer, Loss::Silent(watch.link_timeout()), "its host does not answer", now);
        }
        self.act(watch);

        let mut outcomes = Vec::new();
        self.connector.advance(now, &mut outcomes);
        outcomes.into_iter().for_each(|outcome| self.take(watch, outcome, now));
        for route in self.connector.answered() {
            match route.lane {
                Lane::Watch => watch.host_answered(route.peer, now),
                _ => self.data_links.forget_dial(route),
            }
        }

        for route in self.data_links.due_dials(now) {
            self.dial(route, self.roster.shares_memory(self.rank, route.peer) && route.lane.stripe() == 0);
        }
        if let Some(stuck) = self.data_links.check(now) {
            watch.set_stuck_links(&stuck, now);
        }
        watch.tick(now);
        self.act(watch);

        let links = [self.watch_links.next_deadline(), self.data_links.next_deadline()];
        [watch.next_deadline(), self.connector.next_deadline()].into_iter().chain(links).flatten().min()
    }

    /// Does what the watch asks for.
    pub fn act(&mut self, watch: &mut Watch) {
        let route = |peer| Route { group: 0, lane: Lane::Watch, peer };
        let mut failures = Vec::new();
        while let Some(action) = watch.next_action() {
            match action {
                Action::Dial(peer) => self.dial(route(peer), self.roster.shares_memory(self.rank, peer)),
                Action::Send(peers, message) => self.watch_links.send(&peers, &message),
                Action::Offer(peers, message) => self.watch_links.offer(peers, &message),
                Action::HangUp(peer) => {
                    self.watch_links.close(peer);
                    self.connector.hang_up(route(peer));
                }
                Action::Fail(group, fault) => failures.push((group, fault)),
                Action::Warn(warning) => {
                    warnings::print(&warnings::onset(&self.roster, self.rank, warning, self.silence_limit));
                }
                Action::Withdraw(warning) => warnings::print(&warnings::end(&self.roster, self.rank, warning)),
            }
        }
        self.watch_links.flush();
        failures.into_iter().for_each(|(group, fault)| group.fail(fault));
    }

    /// Asks for a connection, which with `local` is a Unix socket.
    pub fn dial(&mut self, route: Route, local: bool) {
        self.connector.dial(route, local, DIAL_TIMEOUT);
    }

    /// Checks this rank's own sockets for why a call of `group` has had to wait.
    pub fn look_into_wait(&mut self, watch: &mut Watch, group: &Arc<Membership>, now: Instant) {
        // Only a message's sender dials. If this rank cannot accept that link, nobody else can tell.
        if let Some(error) = self.connector.accept_failure(ACCEPT_PATIENCE, now) {
            watch.report(group, Report::Failed(Fault::exhausted(group.rank(), "accepting", error)), now);
        }
        self.data_links.check_soon(now);
    }

    /// Gives the links that came early to their groups, if those have now been entered.
    pub fn hand_over_early_links(&mut self, watch: &Watch) {
        for (route, connection) in std::mem::take(&mut self.early) {
            self.hand_over(watch, route, connection);
        }
    }

    pub fn forget_group(&mut self, group: u128) {
        self.connector.forget_group(group);
        self.data_links.forget_group(group);
    }

    /// Writes all that the watch has sent, and says whether its links can now be closed without loss.
    pub fn finish_sending(&mut self) -> bool {
        self.watch_links.finish_sending()
    }

    fn take(&mut self, watch: &mut Watch, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Connected(Route { lane: Lane::Watch, peer, .. }, connection) => {
                self.data_links.note_contact(peer, now);
                match self.watch_links.open(peer, connection, watch.link_timeout(), &self.registry) {
                    Ok(()) => watch.link_opened(peer, now),
                    Err(error) => watch.link_lost(peer, Loss::Inconclusive, &error.to_string(), now),
                }
            }
            Outcome::Connected(route, connection) => {
                let is_remote = self.roster.members[route.peer].host_key != self.roster.members[self.rank].host_key;
                self.data_links.add(route, connection.monitor().filter(|_| is_remote), now);
                self.hand_over(watch, route, connection);
            }
            // The peer's own dial was admitted in the same pass.
            Outcome::Failed(route, _) if self.connector.is_up(route) => {}
            Outcome::Failed(Route { lane: Lane::Watch, peer, .. }, error) => {
                let loss = match error.kind {
                    _ if error.was_turned_away => Loss::Inconclusive,
                    DialFailure::Refused | DialFailure::Rejected => Loss::Refused,
                    DialFailure::Silent => Loss::Silent(Duration::ZERO),
                    DialFailure::Local => Loss::Inconclusive,
                };
                watch.link_lost(peer, loss, &error.reason(), now);
            }
            Outcome::Failed(route, error) => self.take_failed_data_dial(watch, route, &error, now),
        }
    }

    fn take_failed_data_dial(&mut self, watch: &mut Watch, route: Route, error: &DialError, now: Instant) {
        let Some(group) = watch.group(route.group).cloned() else { return };
        let Some(rank) = group.rank_of(route.peer) else { return };
        let may_pass = error.kind == DialFailure::Silent || error.was_turned_away;
        if may_pass && group.fault().is_none() && !watch.has_departed(route.peer) {
            return self.data_links.dial_again(route, now);
        }
        self.data_links.forget_dial(route);
        let report = match error.kind {
            DialFailure::Local => Report::Failed(Fault::Exhausted { rank: group.rank(), reason: error.reason() }),
            _ => Report::Broken(rank, error.reason()),
        };
        watch.report(&group, report, now);
    }

    fn hand_over(&mut self, watch: &Watch, route: Route, connection: Connection) {
        if let Some(group) = watch.group(route.group) {
            if let Some(rank) = group.rank_of(route.peer) {
                group.deliver(route.lane, rank, connection);
            }
            return;
        }
        let Self { early, connector, .. } = self;
        early.push((route, connection));
        let excess = early.len().saturating_sub(EARLY_LINKS_PER_RANK * self.roster.members.len());
        early.drain(..excess).for_each(|(route, _)| connector.hang_up(route));
        // A group that has ended will never be entered.
        early.extract_if(.., |(route, _)| watch.has_ended(route.group)).for_each(|(route, _)| connector.hang_up(route));
    }
}
