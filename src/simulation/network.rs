//! Virtual time, and connections in memory that behave as TCP does at its least helpful.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use allhands_transport::Pipe;
use allhands_transport::watch::SILENCE;
use parking_lot::Mutex;

use super::random::Random;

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
    agenda: BTreeSet<(Duration, Cause, Thread)>,
    /// For each rank, the alarms of its two threads.
    alarms: Vec<[Duration; 2]>,
    /// The two ends of a connection are neighbours.
    ends: Vec<End>,
    /// For each rank that still listens, the connections that it has yet to accept.
    backlogs: Vec<Option<Vec<usize>>>,
    severed: BTreeSet<(usize, usize)>,
}

/// One end of a connection, with all that has been sent to it and not read.
struct End {
    owner: Thread,
    capacity_bytes: usize,
    unread: VecDeque<u8>,
    arrived_bytes: usize,
    under_way: VecDeque<(Duration, Packet)>,
    /// What reading gives once the bytes that have arrived are read.
    ending: Option<ErrorKind>,
}

#[derive(Clone, Copy)]
enum Packet {
    Bytes(usize),
    Ending(ErrorKind),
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
    fn delivered_bytes(&self) -> usize {
        self.arrived_bytes.min(self.capacity_bytes / 2)
    }
}

/// Time.
impl Network {
    /// A network of `size` ranks, on which a packet takes up to `latency`.
    pub fn new(size: usize, latency: Duration, random: Random) -> SharedNetwork {
        let (now, agenda, ends, severed) = Default::default();
        let (alarms, backlogs) = (vec![[now; 2]; size], vec![Some(Vec::new()); size]);
        Arc::new(Mutex::new(Self { now, random, latency, agenda, alarms, ends, backlogs, severed }))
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

/// Connections.
impl Network {
    /// From now on drops every packet between two ranks. Only the watch's sockets ever notice.
    pub fn sever(&mut self, one: usize, other: usize) {
        self.severed.extend([(one, other), (other, one)]);
        for end in 0..self.ends.len() {
            if [(one, other), (other, one)].contains(&self.path(end)) {
                self.settle(end).under_way.clear();
                self.time_out(end);
            }
        }
    }

    /// Refuses the connections to `rank` that it has not accepted, and all later ones.
    pub fn stop_listening(&mut self, rank: usize) {
        self.backlogs[rank].take().into_iter().flatten().for_each(|end| self.close(end));
    }

    fn connect(&mut self, owners: [Thread; 2], capacity_bytes: usize) -> [usize; 2] {
        self.ends.extend(owners.map(|owner| {
            let (unread, under_way) = Default::default();
            End { owner, capacity_bytes, unread, arrived_bytes: 0, under_way, ending: None }
        }));
        [self.ends.len() - 2, self.ends.len() - 1]
    }

    fn path(&self, end: usize) -> (usize, usize) {
        (self.ends[end ^ 1].owner.rank(), self.ends[end].owner.rank())
    }

    /// The kernel counts from the last answer or from the first unanswered byte, so its verdict may be early or late.
    fn time_out(&mut self, end: usize) {
        if self.ends[end].owner.is_watcher() {
            let due = self.now + SILENCE * 2 / 3 + self.random.time(SILENCE * 2 / 3);
            self.ends[end].under_way.push_back((due, Packet::Ending(ErrorKind::TimedOut)));
            self.signal(self.ends[end].owner, due);
        }
    }

    fn transmit(&mut self, to: usize, packet: Packet) {
        if !self.severed.contains(&self.path(to)) {
            let End { owner, ref mut under_way, .. } = self.ends[to];
            let due = self.now + self.random.time(self.latency);
            let due = under_way.back().map_or(due, |&(previous, _)| due.max(previous));
            under_way.push_back((due, packet));
            self.signal(owner, due);
        }
    }

    /// Takes in the packets that have reached `end`.
    fn settle(&mut self, end: usize) -> &mut End {
        let end = &mut self.ends[end];
        while let Some(&(_, packet)) = end.under_way.front().filter(|&&(due, _)| due <= self.now) {
            end.under_way.pop_front();
            match packet {
                Packet::Bytes(bytes) => end.arrived_bytes += bytes,
                Packet::Ending(kind) => _ = end.ending.get_or_insert(kind),
            }
        }
        end
    }

    /// A close that finds unread bytes is a reset, and loses what is still queued. The watch never queues anything.
    fn close(&mut self, end: usize) {
        let is_reset = !self.ends[end].unread.is_empty();
        if is_reset && !self.ends[end].owner.is_watcher() {
            let peer = self.settle(end ^ 1);
            peer.arrived_bytes = peer.delivered_bytes();
            peer.under_way.clear();
        }
        let kind = if is_reset { ErrorKind::ConnectionReset } else { ErrorKind::UnexpectedEof };
        self.transmit(end ^ 1, Packet::Ending(kind));
    }

    /// All of `bytes`, or now and then only some.
    fn shorten(&mut self, bytes: usize) -> usize {
        if bytes > 1 && self.random.one_in(4) { 1 + self.random.below(bytes) } else { bytes }
    }
}

/// One end of a connection. Dropping it closes it.
pub struct Socket {
    network: SharedNetwork,
    end: usize,
}

impl Socket {
    /// A connection between two ranks' callers, which holds `capacity_bytes` each way.
    pub fn pair(network: &SharedNetwork, ranks: [usize; 2], capacity_bytes: usize) -> [Self; 2] {
        let ends = network.lock().connect(ranks.map(Thread::Caller), capacity_bytes);
        ends.map(|end| Self { network: network.clone(), end })
    }

    /// A connection from one rank's watcher to another's, which may turn out to be refused or to lead nowhere.
    pub fn dial(shared: &SharedNetwork, from: usize, to: usize) -> Self {
        let mut network = shared.lock();
        let [end, far_end] = network.connect([from, to].map(Thread::Watcher), usize::MAX);
        if network.severed.contains(&(from, to)) {
            let due = network.now + SILENCE;
            network.ends[end].under_way.push_back((due, Packet::Ending(ErrorKind::TimedOut)));
            network.signal(Thread::Watcher(from), due);
        } else if let Some(backlog) = &mut network.backlogs[to] {
            backlog.push(far_end);
        } else {
            network.close(far_end);
        }
        Self { network: shared.clone(), end }
    }

    /// A connection that was dialled to `rank` and has sent something, with the rank that dialled it.
    pub fn accept(shared: &SharedNetwork, rank: usize) -> Option<(usize, Self)> {
        let mut network = shared.lock();
        let backlog = network.backlogs[rank].clone()?;
        let place = backlog.iter().position(|&end| network.settle(end).arrived_bytes > 0)?;
        let end = network.backlogs[rank].as_mut()?.remove(place);
        Some((network.path(end).0, Self { network: shared.clone(), end }))
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut network = self.network.lock();
        let &mut End { arrived_bytes, ending, .. } = network.settle(self.end);
        match (arrived_bytes, ending) {
            (0, Some(ErrorKind::UnexpectedEof)) => return Ok(0),
            (0, ending) => return Err(ending.unwrap_or(ErrorKind::WouldBlock).into()),
            _ => {}
        }
        let bytes = network.shorten(arrived_bytes.min(buffers.iter().map(|buffer| buffer.len()).sum()));
        let end = &mut network.ends[self.end];
        let (was_full, mut left) = (end.unread.len() == end.capacity_bytes, bytes);
        for buffer in buffers {
            let part = left.min(buffer.len());
            end.unread.read_exact(&mut buffer[..part])?;
            left -= part;
        }
        end.arrived_bytes -= bytes;
        if was_full {
            let (writer, now) = (network.ends[self.end ^ 1].owner, network.now);
            network.signal(writer, now);
        }
        Ok(bytes)
    }
}

impl Write for Socket {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice]) -> io::Result<usize> {
        let (mut network, peer) = (self.network.lock(), self.end ^ 1);
        if network.settle(self.end).ending.is_some() {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let room = network.ends[peer].capacity_bytes - network.ends[peer].unread.len();
        if room == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let bytes = network.shorten(room.min(buffers.iter().map(|buffer| buffer.len()).sum()));
        let mut left = bytes;
        for buffer in buffers {
            let part = left.min(buffer.len());
            network.ends[peer].unread.extend(&buffer[..part]);
            left -= part;
        }
        network.transmit(peer, Packet::Bytes(bytes));
        Ok(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pipe for Socket {
    fn is_delivered(&self) -> bool {
        let mut network = self.network.lock();
        let peer = network.settle(self.end ^ 1);
        peer.delivered_bytes() == peer.unread.len()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.lock().close(self.end);
    }
}
