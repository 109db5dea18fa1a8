//! Virtual time, and connections in memory that behave as TCP does at its least helpful.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transport::net::Lane;
use allhands_transport::watch::{DIAL_TIMEOUT, StuckLink};
use parking_lot::Mutex;

use super::faults::{Blockage, Faults, KEEP_ALIVE, NEVER};
use super::random::Random;

/// A data link counts as stuck once its oldest packet has been under way for this long, which is three tries.
const STUCK_AFTER: Duration = Duration::from_millis(1400);

/// One of a rank's two threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Thread {
    Caller(usize),
    Watcher(usize),
}

/// Why a thread wakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// Something happened on one of its sockets, or to its group.
    Signal,
    /// The time that it asked for has come.
    Alarm,
}

pub type SharedNetwork = Arc<Mutex<Network>>;

/// The clock, what is due, and every connection.
pub struct Network {
    pub now: Duration,
    pub random: Random,
    latency: Duration,
    faults: Faults,
    agenda: BTreeSet<(Duration, Cause, Thread)>,
    /// For each rank, the alarms of its two threads.
    alarms: Vec<[Duration; 2]>,
    /// The two ends of a connection are neighbours: the peer of `end` is `end ^ 1`.
    pub ends: Vec<End>,
    /// For each rank that still listens, the connections that it has yet to accept.
    backlogs: Vec<Option<Vec<usize>>>,
    /// The ends of data links that their owners have yet to take, by owner, peer, group and lane.
    unclaimed: BTreeMap<(usize, usize, u128, Lane), usize>,
    /// The ends of data links to which a packet has been seriously delayed.
    delayed: BTreeSet<usize>,
}

/// One end of a connection, with all that has been sent to it and not read.
pub struct End {
    pub owner: Thread,
    /// The group of a data link.
    group: u128,
    pub capacity_bytes: usize,
    pub unread: VecDeque<u8>,
    pub arrived_bytes: usize,
    under_way: VecDeque<Packet>,
    /// What reading gives once the bytes that have arrived are read.
    pub ending: Option<ErrorKind>,
    /// When TCP's own handshake is done.
    made: Duration,
    /// After how much silence the kernel ends it, and when that will be.
    timeout: Option<Duration>,
    times_out: Option<Duration>,
    is_closed: bool,
}

struct Packet {
    sent: Duration,
    due: Duration,
    /// So many bytes, or the end of the stream.
    content: Result<usize, ErrorKind>,
}

impl Thread {
    pub fn rank(self) -> usize {
        let (Self::Caller(rank) | Self::Watcher(rank)) = self;
        rank
    }

    fn is_watcher(self) -> bool {
        matches!(self, Self::Watcher(_))
    }
}

impl End {
    /// Half of the capacity is the reader's kernel's. The rest is the writer's, though a read may go on into it.
    pub fn delivered_bytes(&self) -> usize {
        self.arrived_bytes.min(self.capacity_bytes / 2)
    }
}

/// Time.
impl Network {
    /// A network on which a packet takes up to `latency`, unless `faults` hold it up.
    pub fn new(latency: Duration, faults: Faults, random: Random) -> SharedNetwork {
        let ((now, agenda, ends, unclaimed, delayed), size) = (Default::default(), faults.hosts.len());
        let (alarms, backlogs) = (vec![[now; 2]; size], vec![Some(Vec::new()); size]);
        Arc::new(Mutex::new(Self { now, random, latency, faults, agenda, alarms, ends, backlogs, unclaimed, delayed }))
    }

    /// Moves the clock to the next waking.
    pub fn advance(&mut self) -> Option<(Thread, Cause)> {
        let (due, cause, thread) = self.agenda.pop_first()?;
        self.now = due;
        Some((thread, cause))
    }

    pub fn signal(&mut self, thread: Thread, due: Duration) {
        self.agenda.insert((due.max(self.now), Cause::Signal, thread));
    }

    /// Replaces the alarm of `thread`.
    pub fn set_alarm(&mut self, thread: Thread, due: Duration) {
        let alarm = &mut self.alarms[thread.rank()][usize::from(thread.is_watcher())];
        self.agenda.remove(&(*alarm, Cause::Alarm, thread));
        *alarm = due.max(self.now);
        self.agenda.insert((*alarm, Cause::Alarm, thread));
    }
}

/// Trouble.
impl Network {
    /// Adds blockages, which begin now or later, and from now on loses one packet in `loss_odds`.
    pub fn damage(&mut self, blockages: Vec<Blockage>, loss_odds: Option<usize>) {
        self.faults.loss_odds = loss_odds;
        self.faults.blockages.extend(blockages);
        (0..self.ends.len()).for_each(|end| self.plan_timeout(end));
    }

    /// Resets one of the watch's links between `rank` and another host, as a firewall may. One end may hear of it later.
    pub fn reset_a_watch_link(&mut self, rank: usize) {
        let is_candidate = |&end: &usize| {
            let (End { owner, is_closed, made, .. }, (from, to)) = (&self.ends[end], self.path(end));
            *owner == Thread::Watcher(rank)
                && !is_closed
                && *made <= self.now
                && self.faults.hosts[from] != self.faults.hosts[to]
        };
        let candidates: Vec<_> = (0..self.ends.len()).filter(is_candidate).collect();
        if !candidates.is_empty() {
            let end = self.random.pick(&candidates);
            self.end_at(end, self.now, ErrorKind::ConnectionReset);
            self.reset(end);
        }
    }

    /// The data links on which the packets of `rank` are stuck, with times that count from `origin`.
    pub fn stuck_links(&mut self, rank: usize, origin: Instant) -> Vec<StuckLink> {
        let mut stuck = Vec::new();
        for end in self.delayed.clone() {
            let (now, (from, peer), is_closed) = (self.now, self.path(end), self.ends[end ^ 1].is_closed);
            let &mut End { group, ref under_way, .. } = self.settle(end);
            let oldest = under_way.front().map(|packet| packet.sent);
            if let Some(sent) = oldest.filter(|&sent| from == rank && !is_closed && sent + STUCK_AFTER <= now) {
                let last_try = origin + self.faults.last_try(sent, now - self.latency);
                stuck.push(StuckLink { group, peer, since: origin + sent, last_try });
            }
        }
        stuck
    }

    /// For how long `end` has heard nothing.
    pub fn silence(&self, end: usize) -> Duration {
        let since = self.faults.blocked_since(self.path(end), self.ends[end].made, self.now);
        since.map_or(Duration::ZERO, |since| self.now.saturating_sub(since))
    }

    fn plan_timeout(&mut self, end: usize) {
        if let End { timeout: Some(timeout), times_out: None, is_closed: false, made, owner, .. } = self.ends[end] {
            self.ends[end].times_out = self.faults.silence(self.path(end), made, timeout, &mut self.random);
            self.ends[end].times_out.inspect(|&due| self.signal(owner, due));
        }
    }
}

/// Connections.
impl Network {
    /// Refuses the connections to `rank` that it has not accepted, and all later ones.
    pub fn stop_listening(&mut self, rank: usize) {
        self.backlogs[rank].take().into_iter().flatten().for_each(|end| self.reset(end));
        let unclaimed = self.unclaimed.iter().filter(|(key, _)| key.0 == rank).map(|(_, &end)| end);
        unclaimed.collect::<Vec<_>>().into_iter().for_each(|end| self.reset(end));
    }

    /// The end that `rank` has of its data link to `peer`. Whichever of the two asks first makes the link.
    pub fn data_link(&mut self, group: u128, lane: Lane, [rank, peer]: [usize; 2], capacity_bytes: usize) -> usize {
        self.unclaimed.remove(&(rank, peer, group, lane)).unwrap_or_else(|| {
            let [end, far_end] = self.connect([rank, peer].map(Thread::Caller), group, capacity_bytes);
            match self.backlogs[peer] {
                Some(_) => _ = self.unclaimed.insert((peer, rank, group, lane), far_end),
                None => self.reset(far_end),
            }
            end
        })
    }

    fn connect(&mut self, owners: [Thread; 2], group: u128, capacity_bytes: usize) -> [usize; 2] {
        self.ends.extend(owners.map(|owner| {
            let (unread, under_way, ending, timeout, times_out) = Default::default();
            let (arrived_bytes, made, is_closed) = (0, self.now, false);
            End {
                owner,
                group,
                capacity_bytes,
                unread,
                arrived_bytes,
                under_way,
                ending,
                made,
                timeout,
                times_out,
                is_closed,
            }
        }));
        [self.ends.len() - 2, self.ends.len() - 1]
    }

    /// After `pause`, connects one rank's watcher to another's, or fails to. Returns the dialler's end.
    pub fn dial(&mut self, from: usize, to: usize, pause: Duration) -> usize {
        let [end, far_end] = self.connect([from, to].map(Thread::Watcher), 0, usize::MAX);
        let start = self.now + pause;
        let passes = |&time: &Duration| {
            [(from, to), (to, from)].into_iter().all(|path| !self.faults.drops(path, true, time, &mut self.random))
        };
        let made = [start, start + KEEP_ALIVE].into_iter().find(passes);
        let answered = made.map(|made| made + self.random.time(self.latency));
        [end, far_end].into_iter().for_each(|end| self.ends[end].made = answered.unwrap_or(NEVER));
        match (answered, &mut self.backlogs[to]) {
            (None, _) => self.end_at(end, start + DIAL_TIMEOUT, ErrorKind::TimedOut),
            (Some(answered), None) => self.end_at(end, answered, ErrorKind::ConnectionRefused),
            (Some(answered), Some(backlog)) => {
                backlog.push(far_end);
                self.signal(Thread::Watcher(from), answered);
                self.set_timeout(end, 2 * DIAL_TIMEOUT);
            }
        }
        end
    }

    /// Whether the dial of this `end` has been accepted by the peer's host.
    pub fn is_answered(&self, end: usize) -> bool {
        self.ends[end].made <= self.now && self.backlogs[self.path(end).0].is_some()
    }

    /// The end of a connection that was dialled to `rank` and has sent something.
    pub fn accept(&mut self, rank: usize) -> Option<usize> {
        let backlog = self.backlogs[rank].clone()?;
        let place = backlog.iter().position(|&end| self.settle(end).arrived_bytes > 0)?;
        Some(self.backlogs[rank].as_mut()?.remove(place))
    }

    /// Has `end` fail once it has heard nothing for `timeout`.
    pub fn set_timeout(&mut self, end: usize, timeout: Duration) {
        (self.ends[end].timeout, self.ends[end].times_out) = (Some(timeout), None);
        self.plan_timeout(end);
    }

    /// The ranks that send to `end` and that own it.
    pub fn path(&self, end: usize) -> (usize, usize) {
        (self.ends[end ^ 1].owner.rank(), self.ends[end].owner.rank())
    }

    pub fn transmit(&mut self, to: usize, content: Result<usize, ErrorKind>) {
        let (End { owner, made, .. }, path) = (&self.ends[to], self.path(to));
        let (owner, sent) = (*owner, self.now.max(*made));
        let passed = self.faults.crossing_time(path, owner.is_watcher(), sent, &mut self.random);
        let due = passed + self.random.time(self.latency);
        let due = self.ends[to].under_way.back().map_or(due, |previous| due.max(previous.due));
        self.ends[to].under_way.push_back(Packet { sent, due, content });
        self.signal(owner, due);
        if !owner.is_watcher() && due >= sent + STUCK_AFTER {
            self.delayed.insert(to);
            self.signal(Thread::Watcher(path.0), sent + STUCK_AFTER);
        }
    }

    /// Takes in the packets that have reached `end`.
    pub fn settle(&mut self, end: usize) -> &mut End {
        let end = &mut self.ends[end];
        let until = end.times_out.map_or(self.now, |due| due.min(self.now));
        while end.ending.is_none() && end.under_way.front().is_some_and(|packet| packet.due <= until) {
            match end.under_way.pop_front().map_or(Ok(0), |packet| packet.content) {
                Ok(bytes) => end.arrived_bytes += bytes,
                Err(kind) => end.ending = Some(kind),
            }
        }
        if end.times_out.is_some_and(|due| due <= self.now) {
            end.ending.get_or_insert(ErrorKind::TimedOut);
        }
        end
    }

    /// A close that finds unread bytes is a reset.
    pub fn close(&mut self, end: usize) {
        if self.settle(end).arrived_bytes > 0 || !self.ends[end].owner.is_watcher() && !self.ends[end].unread.is_empty()
        {
            self.reset(end);
        } else if !std::mem::replace(&mut self.ends[end].is_closed, true) {
            self.transmit(end ^ 1, Err(ErrorKind::UnexpectedEof));
        }
    }

    /// Ends a connection at once. What is still queued is lost, and so is all that would have had to be repeated.
    pub fn reset(&mut self, end: usize) {
        if std::mem::replace(&mut self.ends[end].is_closed, true) {
            return;
        }
        let (path, is_watch) = (self.path(end ^ 1), self.ends[end].owner.is_watcher());
        let mut sent = self.now.max(self.ends[end].made);
        // A reset is sent once. If it is lost, the peer gets another when its kernel next asks.
        while sent < self.now + 200 * KEEP_ALIVE && self.faults.drops(path, is_watch, sent, &mut self.random) {
            sent += KEEP_ALIVE;
        }
        let (latency, peer) = (self.latency, self.settle(end ^ 1));
        if is_watch {
            let in_flight = peer.under_way.iter().take_while(|packet| packet.due <= packet.sent + 2 * latency).count();
            peer.under_way.truncate(in_flight);
        } else {
            peer.arrived_bytes = peer.delivered_bytes();
            peer.under_way.clear();
        }
        let due = sent + self.random.time(latency);
        self.end_at(end ^ 1, due, ErrorKind::ConnectionReset);
    }

    fn end_at(&mut self, end: usize, due: Duration, kind: ErrorKind) {
        let End { owner, ref mut under_way, .. } = self.ends[end];
        let due = under_way.back().map_or(due, |previous| due.max(previous.due));
        under_way.push_back(Packet { sent: due, due, content: Err(kind) });
        self.signal(owner, due);
    }
}
