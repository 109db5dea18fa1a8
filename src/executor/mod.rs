//! The one executor: it runs any schedule over any links and any memory, and never blocks.
//!
//! A **slot** is one round of one segment. With W segments in flight, every rank takes slots in the order
//! (segment / W, round, segment), which is therefore the order of frames on every link. Two cursors walk that order, one
//! sending and one doing the steps. Each may pass the other, but not beyond the slot W places back, which is the same
//! segment's previous round, or the last round of the segment that had its scratch window.
//!
//! This cannot deadlock. Take the earliest slot that some rank has not finished: every earlier frame has been
//! consumed, so each link has room for this slot's, and within a slot all sends and steps are tried together.

mod combine;
mod geometry;
mod memory;
mod narrow;
mod program;

use allhands_algorithms::{Blocks, Source};
use allhands_transport::{Header, Lend, LinkError, Mesh, Run, Stamp};

use self::combine::{Tools, combine};
pub(crate) use self::geometry::Geometry;
#[cfg(feature = "cuda-unversioned")]
pub(crate) use self::geometry::holds_only_own_block;
pub(crate) use self::memory::{InPlace, Job, Memory};
use self::narrow::Converter;
use self::program::Step;
pub(crate) use self::program::{Program, Target};
use crate::Error;
use crate::call::Division;
use crate::reduce::{Kernel, Term};

/// Why an execution cannot go on.
#[derive(Debug)]
pub(crate) enum Halt {
    Link(Box<LinkError>),
    /// Something failed on this rank.
    #[cfg_attr(not(feature = "cuda-unversioned"), allow(dead_code))]
    Local(Error),
}

impl From<Box<LinkError>> for Halt {
    fn from(error: Box<LinkError>) -> Self {
        Self::Link(error)
    }
}

/// How far one call has got. It is reused from call to call, so that running one allocates nothing.
#[derive(Default)]
pub(crate) struct Executor {
    stamp: Stamp,
    /// The segments in flight: W, or fewer if there are no more.
    width: usize,
    sending: Cursor,
    stepping: Cursor,
    runs: Vec<Run>,
    /// For a step's destination and then each operand, the first of its `runs` that is not used up.
    heads: Vec<usize>,
    terms: Vec<Term>,
    converter: Converter,
}

#[derive(Default)]
struct Cursor {
    /// The first segment of those in flight.
    base: usize,
    round: usize,
    lane: usize,
    /// The slot's place in the order, as if the last segments in flight were as many as the others.
    place: usize,
    /// Which of the slot's sends or steps are done. Empty until one must wait.
    done: Vec<bool>,
}

impl Executor {
    /// Begins a call.
    #[inline]
    pub fn reset(&mut self, job: Job, stamp: Stamp) {
        self.stamp = stamp;
        self.width = job.program.in_flight.min(job.geometry.segments);
        for cursor in [&mut self.sending, &mut self.stepping] {
            (cursor.base, cursor.round, cursor.lane, cursor.place) = (0, 0, 0, 0);
            cursor.done.clear();
        }
    }

    /// Sends what can be sent and does at most one slot's steps, so that it returns soon. Says whether the call is
    /// complete, and sets `moved` if it got anywhere.
    #[inline]
    pub fn advance<M: Memory>(
        &mut self,
        job: Job,
        kernel: Option<Kernel>,
        memory: &mut M,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt> {
        let finished = self.sending.finished_segments(job).min(self.stepping.finished_segments(job));
        let ready = memory.poll(job, mesh, finished)?;
        let before = self.sending.place + self.stepping.place;

        while self.sending.segment() < ready
            && self.sending.place < self.stepping.place + self.width
            && self.send(job, memory, mesh)?
        {
            self.sending.next(job, self.width);
        }
        mesh.flush();
        if self.stepping.segment() < ready
            && self.stepping.place < self.sending.place + self.width
            && self.step(job, kernel, memory, mesh)?
        {
            self.stepping.next(job, self.width);
        }
        mesh.flush();

        *moved |= mesh.take_progress() | (self.sending.place + self.stepping.place != before);
        let segments = job.geometry.segments;
        Ok(self.sending.base == segments
            && self.stepping.base == segments
            && memory.is_settled()
            && mesh.returned_loans() == mesh.loans())
    }

    /// The ranks that the call is waiting for.
    pub fn awaited(&self, job: Job) -> Vec<usize> {
        let mut peers = Vec::new();
        if self.sending.base < job.geometry.segments && self.sending.place < self.stepping.place + self.width {
            let sends = self.sending.pending(&job.program.rounds[self.sending.round].sends);
            peers.extend(sends.flat_map(|send| &send.peers));
        }
        if self.stepping.base < job.geometry.segments && self.stepping.place < self.sending.place + self.width {
            peers.extend(self.stepping.pending(&job.program.rounds[self.stepping.round].steps).flat_map(Step::peers));
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Tries the sends of the current slot, and says whether all are done.
    #[inline]
    fn send<M: Memory>(&mut self, job: Job, memory: &M, mesh: &mut Mesh) -> Result<bool, Halt> {
        let Self { sending, runs, stamp, converter, .. } = self;
        let (segment, is_repeated) = (sending.segment(), !sending.done.is_empty());
        attempt_all(&job.program.rounds[sending.round].sends, &mut sending.done, |index, send| {
            runs.clear();
            locate(job, memory, &send.blocks, segment, runs);
            if runs.is_empty() && segment > 0 {
                return Ok(true);
            }
            let stamp = frame_stamp(job, *stamp, &send.blocks);
            if send.is_narrow {
                // SAFETY: as below.
                unsafe { converter.narrow(index, runs, is_repeated) };
            }
            let lend = match send.is_lent && M::IS_IN_PLACE {
                true => Lend::FromAnywhere,
                false if send.is_stable && memory.lends() => Lend::FromWindows,
                false => Lend::Never,
            };
            // SAFETY: `Memory` vouches for the runs of a segment that it has admitted.
            Ok(unsafe { mesh.send(&send.peers, stamp, runs, lend) }?)
        })
    }

    /// Tries the steps of the current slot, and says whether all are done.
    #[inline]
    fn step<M: Memory>(
        &mut self,
        job: Job,
        kernel: Option<Kernel>,
        memory: &mut M,
        mesh: &mut Mesh,
    ) -> Result<bool, Halt> {
        let Self { stepping, runs, heads, terms, stamp, converter, .. } = self;
        let (segment, sent) = (stepping.segment(), self.sending.place > stepping.place);
        attempt_all(&job.program.rounds[stepping.round].steps, &mut stepping.done, |_, step| {
            runs.clear();
            locate(job, memory, &step.destination, segment, runs);
            if runs.is_empty() && segment > 0 {
                return Ok(true);
            }
            let expected = Header { stamp: frame_stamp(job, *stamp, &step.destination), bytes: Run::total(runs) };
            if let ([operand], false, []) = (&step.operands[..], step.follows_sends, &step.narrow_peers[..])
                && let Source::Peer(peer) = operand.source
            {
                if step.is_final
                    && let Some(consumed) = memory.adopt(job, mesh, peer, expected, &step.destination, segment)?
                {
                    return Ok(consumed);
                }
                // SAFETY: `Memory` vouches for the runs, and no unfinished send reads them.
                return Ok(unsafe { mesh.receive(peer, expected.stamp, runs) }?);
            }

            // Every frame is pulled in even when another is missing, since its sender may be waiting for room.
            let mut ready = sent || !step.follows_sends;
            heads.clear();
            heads.push(0);
            for operand in &step.operands {
                heads.push(runs.len());
                match &operand.source {
                    Source::Local(blocks) => locate(job, memory, blocks, segment, runs),
                    &Source::Peer(peer) => {
                        let bytes = if step.narrow_peers.contains(&peer) { expected.bytes / 2 } else { expected.bytes };
                        match mesh.peek(peer, Header { bytes, ..expected })? {
                            Some(payload) => runs.push(Run { data: payload.cast_mut(), bytes }),
                            None => ready = false,
                        }
                    }
                }
            }
            if ready {
                for (index, operand) in step.operands.iter().enumerate().filter(|_| !step.narrow_peers.is_empty()) {
                    if matches!(operand.source, Source::Peer(peer) if step.narrow_peers.contains(&peer)) {
                        let payload = &mut runs[heads[1 + index]];
                        // SAFETY: the frame is not yet released.
                        *payload = unsafe { converter.widen(index, *payload) };
                    }
                }
                // SAFETY: the runs come from `Memory` and from frames that are not yet released, and the checker has
                // proved that every operand is as long as the destination.
                unsafe { combine(step, Tools { kernel, mesh, terms }, expected.bytes, runs, heads) };
                step.peers().for_each(|peer| mesh.release(peer));
            }
            Ok(ready)
        })
    }
}

impl Cursor {
    #[inline]
    fn segment(&self) -> usize {
        self.base + self.lane
    }

    /// Moves to the next slot. After the last, `base` is the number of segments.
    #[inline]
    fn next(&mut self, job: Job, width: usize) {
        let segments = job.geometry.segments;
        if self.lane + 1 < width && self.segment() + 1 < segments {
            (self.lane, self.place) = (self.lane + 1, self.place + 1);
            return;
        }
        (self.place, self.lane, self.round) = (self.place + width - self.lane, 0, self.round + 1);
        if self.round == job.program.rounds.len() {
            (self.round, self.base) = (0, segments.min(self.base + width));
        }
    }

    /// How many segments it has taken through the last round.
    #[inline]
    fn finished_segments(&self, job: Job) -> usize {
        if self.round + 1 == job.program.rounds.len() { self.segment() } else { self.base }
    }

    fn pending<'a, T>(&self, items: &'a [T]) -> impl Iterator<Item = &'a T> {
        (0..).zip(items).filter(|&(index, _)| self.done.get(index) != Some(&true)).map(|(_, item)| item)
    }
}

/// Attempts each of `items` that is not `done`, and says whether all now are, which clears `done`.
#[inline]
fn attempt_all<T>(
    items: &[T],
    done: &mut Vec<bool>,
    mut attempt: impl FnMut(usize, &T) -> Result<bool, Halt>,
) -> Result<bool, Halt> {
    let mut all = true;
    for (index, item) in items.iter().enumerate() {
        let succeeded = done.get(index) == Some(&true) || attempt(index, item)?;
        if !succeeded && done.is_empty() {
            done.extend((0..items.len()).map(|earlier| earlier < index));
        }
        if let Some(flag) = done.get_mut(index) {
            *flag = succeeded;
        }
        all &= succeeded;
    }
    if all {
        done.clear();
    }
    Ok(all)
}

/// Appends the memory of `segment` of `blocks` to `runs`, joining neighbours.
#[inline]
fn locate<M: Memory>(job: Job, memory: &M, blocks: &Blocks, segment: usize, runs: &mut Vec<Run>) {
    let first = runs.len();
    memory.locate(job, blocks, segment, |run| match runs[first..].last_mut() {
        Some(last) if last.data.wrapping_add(last.bytes) == run.data => last.bytes += run.bytes,
        _ => runs.push(run),
    });
}

/// The stamp of a frame that holds `blocks`. Where only two ranks know a block's size, they compare it here.
#[inline]
fn frame_stamp(job: Job, mut stamp: Stamp, blocks: &Blocks) -> Stamp {
    if let (Division::Private { .. }, Some(range)) = (&job.call.division, blocks.ranges.first()) {
        stamp.signature[1] = geometry::extent(job.call, blocks.buffer, range.start).len() as u64;
    }
    stamp
}
