//! Shared memory with both its ends in one thread, for tests and the fuzzer.

use std::sync::Arc;

use super::outbox::{SLOTS, Slot};
use super::{Link, Mesh, MeshOptions};
use crate::frame::Run;
use crate::membership::Membership;
use crate::net::{Connection, Lane};
use crate::pool::ThreadPool;

#[doc(hidden)]
impl Mesh {
    /// Ranks 0 and 1 of a group, which share memory and have passed `count` frames each way.
    pub fn sharing_pair(count: u32) -> [Self; 2] {
        let (one, other) = Connection::local_pair().expect("sockets are to be had");
        let mut meshes = [(0, one), (1, other)].map(|(rank, connection)| {
            let group = Membership::new(0, vec![0, 1], 0, rank, Box::new(|| {})).expect("the rank is a member");
            group.deliver(Lane::Collective, 1 - rank, connection);
            let options = MeshOptions { window_bytes: 0, pool: Arc::new(ThreadPool::new(1)), streams: vec![1; 2] };
            let mesh = Self::new(Arc::new(group), Lane::Collective, vec![0, 1], options, Box::new(|_, _, _| {}));
            mesh.expect("descriptors are to be had")
        });
        while meshes[0].is_shared(1).and(meshes[1].is_shared(0)).is_none() {
            (0..2).for_each(|rank| _ = meshes[rank].header(1 - rank).expect("the link holds"));
        }
        for (rank, mesh) in meshes.iter_mut().enumerate() {
            let Link::Shared(link) = &mut mesh.links[1 - rank] else { panic!("memory cannot be shared here") };
            link.skip(count);
        }
        meshes
    }

    /// What a faulty `peer` could spoil in this rank's outbox: the first line, its cursor and its mailbox.
    pub fn control_words(&self, peer: usize) -> [Run; 3] {
        let outbox = self.host.outbox().expect("memory is shared");
        [
            Run { data: outbox.at(0), bytes: size_of_val(outbox.front()) },
            Run { data: outbox.cursor(peer).as_ptr().cast(), bytes: size_of::<u32>() },
            Run { data: outbox.mailbox(peer).cast(), bytes: SLOTS as usize * size_of::<Slot>() },
        ]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::{CachePolicy, Lend, LinkErrorKind, MAX_FRAME_BYTES, Stamp};

    fn stamp(number: u64) -> Stamp {
        Stamp { number, signature: [0; 2] }
    }

    fn send(mesh: &mut Mesh, number: u64, payload: &[u8]) -> Result<bool, LinkErrorKind> {
        let run = Run { data: payload.as_ptr().cast_mut(), bytes: payload.len() };
        // SAFETY: the run is the slice.
        unsafe { mesh.send(&[1], stamp(number), &[run], Lend::Never) }.map_err(|error| error.kind)
    }

    fn receive(mesh: &mut Mesh, number: u64, bytes: usize) -> Result<Option<Vec<u8>>, LinkErrorKind> {
        let mut payload = vec![0; bytes];
        // SAFETY: the run is the vector.
        let whole =
            unsafe { mesh.receive(0, stamp(number), &[Run { data: payload.as_mut_ptr(), bytes }], CachePolicy::Keep) };
        Ok(whole.map_err(|error| error.kind)?.then_some(payload))
    }

    #[test]
    fn a_full_mailbox_and_its_payloads_survive_the_wrap_of_the_counts() {
        let [mut sender, mut reader] = Mesh::sharing_pair(u32::MAX - 2 * SLOTS);
        let payload = |number: u64| vec![number as u8; [8, 5000, 40_000][number as usize % 3]];
        let (mut unread, mut next) = (VecDeque::new(), 0);
        for _ in 0..4 * SLOTS {
            while send(&mut sender, next, &payload(next)).unwrap() {
                unread.push_back(next);
                next += 1;
            }
            assert_eq!(unread.len(), SLOTS as usize);
            let number = unread.pop_front().unwrap();
            assert_eq!(receive(&mut reader, number, payload(number).len()).unwrap(), Some(payload(number)));
        }
    }

    #[test]
    fn a_full_arena_is_blamed_on_the_reader_that_fills_it() {
        let mut meshes = [0, 1, 2].map(|rank| {
            let group = Arc::new(Membership::new(0, vec![0, 1, 2], 0, rank, Box::new(|| {})).unwrap());
            let options = MeshOptions { window_bytes: 0, pool: Arc::new(ThreadPool::new(1)), streams: vec![1; 3] };
            Mesh::new(group, Lane::Collective, vec![0, 1, 2], options, Box::new(|_, _, _| {})).unwrap()
        });
        for peer in [1, 2] {
            let (ours, theirs) = Connection::local_pair().unwrap();
            meshes[0].membership.deliver(Lane::Collective, peer, ours);
            meshes[peer].membership.deliver(Lane::Collective, 0, theirs);
            while meshes[0].is_shared(peer).is_none() {
                [(0, peer), (peer, 0)].into_iter().for_each(|(rank, other)| _ = meshes[rank].header(other).unwrap());
            }
        }
        let mut payload = vec![0; MAX_FRAME_BYTES];
        while send(&mut meshes[0], 0, &payload).unwrap() {}
        let run = Run { data: payload.as_mut_ptr(), bytes: payload.len() };
        // SAFETY: the run is the vector.
        assert!(!unsafe { meshes[0].send(&[2], stamp(0), &[run], Lend::Never) }.unwrap());
        assert_eq!(Vec::from_iter(meshes[0].blockers(&[2])), [1, 1], "once for each unread frame");
    }

    #[test]
    fn no_old_slot_passes_for_new_as_the_counts_wrap() {
        let [mut sender, mut reader] = Mesh::sharing_pair(u32::MAX - SLOTS);
        for number in 0..u64::from(3 * SLOTS) {
            assert_eq!(receive(&mut reader, number, 1).unwrap(), None);
            assert!(send(&mut sender, number, &[7]).unwrap());
            assert_eq!(receive(&mut reader, number, 1).unwrap(), Some(vec![7]));
        }
    }

    #[test]
    fn a_spoilt_cursor_or_slot_is_an_error() {
        let [mut sender, mut reader] = Mesh::sharing_pair(0);
        while send(&mut sender, 0, &[0; 200]).unwrap() {}
        let [_, cursor, mailbox] = sender.control_words(1);
        let slot = mailbox.data.cast::<Slot>();
        for (bytes, offset) in [(200, u64::MAX), (200, 1 << 40), (MAX_FRAME_BYTES as u32 + 1, 0)] {
            // SAFETY: the slot is mapped, and no other thread uses it.
            unsafe { ((*slot).bytes, (*slot).body[0]) = (bytes, offset) };
            assert!(matches!(receive(&mut reader, 0, 200), Err(LinkErrorKind::Corrupt(_))));
        }
        // SAFETY: so is the cursor.
        unsafe { cursor.data.cast::<u32>().write(SLOTS + 1) };
        assert!(matches!(send(&mut sender, 0, &[]), Err(LinkErrorKind::Corrupt(_))));
    }
}
