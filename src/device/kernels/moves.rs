//! The lists of copies and folds that the kernel `run_step` reads from pinned memory.

use allhands_transport::Run;

use crate::device::api::DeviceAddress;

const WORDS: usize = 4096;
/// The words of a move before its sources.
const HEADER_WORDS: usize = 3;

/// Writes a list of **moves**. A move copies its one source to its destination, or folds several in their order.
///
/// The moves of a list run in no order, so none may write what another reads or writes. A destination is either the
/// very memory of one of its sources, or overlaps none.
///
/// The list is of 64-bit words. The first is the number of those that follow, and each move is its destination, its
/// bytes, its number of sources, and those. It is complete after every method.
pub(in crate::device) struct MoveList {
    memory: Run,
    /// Where the last move begins, and where the next will. They are equal if there is none.
    last: usize,
    end: usize,
}

impl MoveList {
    /// The memory that a list needs.
    pub const BYTES: usize = WORDS * size_of::<u64>();
    pub const MOST_SOURCES: usize = 16;

    /// An empty list in `memory`, which has at least [`BYTES`](Self::BYTES) and is aligned to 8.
    ///
    /// # Safety
    /// `memory` is writable, and nothing else uses it, now and during every later method.
    pub unsafe fn new(memory: Run) -> Self {
        assert!(memory.bytes >= Self::BYTES && memory.data.cast::<u64>().is_aligned());
        let mut list = Self { memory, last: 1, end: 1 };
        list.words()[0] = 0;
        list
    }

    /// Adds a move, or returns false if there is no room for it. If all its addresses continue those of the last move,
    /// that one is lengthened instead.
    ///
    /// # Panics
    /// Unless it has from one to [`MOST_SOURCES`](Self::MOST_SOURCES) sources.
    #[must_use]
    pub fn push(&mut self, destination: DeviceAddress, bytes: usize, sources: &[DeviceAddress]) -> bool {
        assert!((1..=Self::MOST_SOURCES).contains(&sources.len()));
        if bytes == 0 {
            return true;
        }
        let (last, start) = (self.last, self.end);
        let (words, end) = (self.words(), start + HEADER_WORDS + sources.len());
        if let [last_destination, last_bytes, _, last_sources @ ..] = &mut words[last..start]
            && *last_destination + *last_bytes == destination
            && last_sources.iter().map(|source| source + *last_bytes).eq(sources.iter().copied())
        {
            *last_bytes += bytes as u64;
            return true;
        }
        let Some(room) = words.get_mut(start..end) else { return false };
        room[..HEADER_WORDS].copy_from_slice(&[destination, bytes as u64, sources.len() as u64]);
        room[HEADER_WORDS..].copy_from_slice(sources);
        words[0] = end as u64 - 1;
        (self.last, self.end) = (start, end);
        true
    }

    fn words(&mut self) -> &mut [u64; WORDS] {
        // SAFETY: `new` checked the size and the alignment, and its caller vouches that nothing else uses the memory.
        unsafe { &mut *self.memory.data.cast() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_list(body: impl FnOnce(&mut MoveList)) -> Vec<u64> {
        let mut words = vec![u64::MAX; WORDS];
        // SAFETY: the words outlive the list, and only it uses them meanwhile.
        body(&mut unsafe { MoveList::new(Run { data: words.as_mut_ptr().cast(), bytes: MoveList::BYTES }) });
        words[1..=words[0] as usize].into()
    }

    #[test]
    fn a_move_joins_the_last_only_if_all_its_addresses_continue_it() {
        let words = with_list(|list| {
            assert!(list.push(100, 8, &[200, 300]) && list.push(7, 0, &[7]) && list.push(108, 4, &[208, 308]));
            assert!(list.push(112, 4, &[212, 400]) && list.push(116, 4, &[216]) && list.push(500, 4, &[220]));
        });
        assert_eq!(
            words,
            [&[100, 12, 2, 200, 300][..], &[112, 4, 2, 212, 400], &[116, 4, 1, 216], &[500, 4, 1, 220]].concat()
        );
    }

    #[test]
    fn a_full_list_refuses_a_move() {
        let fill = |list: &mut MoveList| (0..).take_while(|index| list.push(16 * index, 8, &[1, 2])).count();
        assert_eq!(with_list(|list| assert_eq!(fill(list), 819)).len(), 4095);
    }
}
