//! One end of a simulated connection, as its owner holds it.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

use allhands_transport::Pipe;
use allhands_transport::net::Lane;

use super::network::{End, SharedNetwork};
use super::random::Random;

/// Reads and writes are often short. Dropping it closes it.
pub struct Socket {
    network: SharedNetwork,
    end: usize,
}

impl Socket {
    /// The first of two `ranks`' end of their data link in a `lane` of `group`, which holds `capacity_bytes` each way.
    pub fn data_link(
        network: &SharedNetwork,
        group: u128,
        lane: Lane,
        ranks: [usize; 2],
        capacity_bytes: usize,
    ) -> Self {
        Self { network: network.clone(), end: network.lock().data_link(group, lane, ranks, capacity_bytes) }
    }

    /// A connection from one rank's watcher to another's, which may turn out to be refused or to lead nowhere.
    pub fn dial(network: &SharedNetwork, from: usize, to: usize, pause: Duration) -> Self {
        Self { network: network.clone(), end: network.lock().dial(from, to, pause) }
    }

    /// A connection that was dialled to `rank` and has sent something, with the rank that dialled it.
    pub fn accept(shared: &SharedNetwork, rank: usize) -> Option<(usize, Self)> {
        let mut network = shared.lock();
        let end = network.accept(rank)?;
        Some((network.path(end).0, Self { network: shared.clone(), end }))
    }

    /// Whether the host that was dialled has accepted the connection.
    pub fn is_answered(&self) -> bool {
        self.network.lock().is_answered(self.end)
    }

    /// Has it fail once it has heard nothing for `timeout`.
    pub fn set_timeout(&self, timeout: Duration) {
        self.network.lock().set_timeout(self.end, timeout);
    }

    /// For how long it has heard nothing.
    pub fn silence(&self) -> Duration {
        self.network.lock().silence(self.end)
    }

    pub fn reset(self) {
        self.network.lock().reset(self.end);
    }
}

/// All of `bytes`, or now and then only some.
fn shorten(bytes: usize, random: &mut Random) -> usize {
    if bytes > 1 && random.one_in(4) { 1 + random.below(bytes) } else { bytes }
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
        let bytes = shorten(arrived_bytes.min(buffers.iter().map(|buffer| buffer.len()).sum()), &mut network.random);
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
        let bytes = shorten(room.min(buffers.iter().map(|buffer| buffer.len()).sum()), &mut network.random);
        let mut left = bytes;
        for buffer in buffers {
            let part = left.min(buffer.len());
            network.ends[peer].unread.extend(&buffer[..part]);
            left -= part;
        }
        network.transmit(peer, Ok(bytes));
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
