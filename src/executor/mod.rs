//! The one executor: it runs any schedule over any links and any memory, and never blocks.
//!
//! A **slot** is one round of one segment. With W segments in flight, every rank takes slots in the order
//! (segment / W, round, segment), which is therefore the order of frames on every link. Two cursors walk that order,
//! one sending and one doing the steps. Each may pass the other, but not beyond the slot W places back, which is the
//! same segment's previous round, or the last round of the segment that had its slice of scratch.
//!
//! This cannot deadlock. Take the earliest slot that some rank has not finished: every earlier frame has been
//! consumed, so each link has room for this slot's, and within a slot all sends and steps are tried together. A step
//! may also wait for a loan to come back, but only for one of an earlier slot.

pub(crate) mod codec;
mod combine;
mod converter;
mod data;
mod fold;
mod geometry;
mod halt;
mod memory;
mod program;
mod round;
mod shortcut;

use allhands_algorithms::{Blocks, Source};
use allhands_transport::{Header, Lend, Mesh, Run, Stamp};

use self::combine::Combination;
use self::converter::{Converter, Frame};
pub(crate) use self::data::{Data, Division, Offsets};
pub(crate) use self::geometry::{Geometry, extent, holds_only_own_block};
pub(crate) use self::halt::Halt;
use self::memory::locate;
pub(crate) use self::memory::{InPlace, Job, Memory};
pub(crate) use self::program::{Program, Target};
use self::round::Step;
use self::shortcut::Stop;
use crate::reduce::{Kernel, Term};

/// How far one call has got. It is reused from call to call, so that running one allocates nothing.
#[derive(Default)]
pub(crate) struct Executor {
    stamp: Stamp,
    /// The segments in flight: W, or fewer if there are no more.
    width: usize,
    /// Whether nothing has been tried yet.
    is_fresh: bool,
    sending: Cursor,
    stepping: Cursor,
    runs: Vec<Run>,
    heads: Vec<usize>,
    terms: Vec<Term>,
    converter: Converter,
}

#[derive(Default)]
struct Cursor {
    /// The first segment of those in flight.
    base: usize,
    round: usize,
    offset: usize,
    /// The slot's place in the order, as if the last segments in flight were as many as the others.
    place: usize,
    /// Which of the slot's sends or steps are done. Empty until one must wait.
    done: Vec<bool>,
}

impl Executor {
    /// Begins a call.
    #[inline]
    pub fn reset(&mut self, job: Job, stamp: Stamp) {
        (self.stamp, self.is_fresh) = (stamp, true);
        self.width = job.program.in_flight.min(job.program.geometry.segments);
        for cursor in [&mut self.sending, &mut self.stepping] {
            (cursor.base, cursor.round, cursor.offset, cursor.place) = (0, 0, 0, 0);
            cursor.done.clear();
        }
    }

    /// Does a bounded amount of work. Says whether the call is complete, and sets `moved` if it got anywhere.
    #[inline(always)]
    pub fn advance<M: Memory>(
        &mut self,
        job: Job,
        kernel: Option<Kernel>,
        memory: &mut M,
        mesh: &mut Mesh,
        moved: &mut bool,
    ) -> Result<bool, Halt> {
        if std::mem::take(&mut self.is_fresh)
            && let Some(shortcut) = &job.program.shortcut
            && let Some(buffers) = memory.whole_buffers(job)
        {
            // SAFETY: `Memory` vouches for the buffers, and nothing has moved.
            match unsafe { shortcut.take(buffers, self.stamp, kernel, &mut self.terms, mesh) }? {
                Some(stop) => self.skip_to(job, stop),
                None => return Ok(true),
            }
        }
        self.walk(job, kernel, memory, mesh, moved)
    }

    /// Sends what can be sent and does at most one slot's steps, so that it returns soon.
    #[inline(never)]
    fn walk<M: Memory>(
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
        let segments = job.program.geometry.segments;
        Ok(self.sending.base == segments
            && self.stepping.base == segments
            && memory.is_settled()
            && mesh.lending().returned_loans() == mesh.lending().loans())
    }

    /// Frees the memory that it keeps between calls.
    pub fn trim(&mut self) {
        self.converter = Converter::default();
    }

    /// The ranks that the call is waiting for, some perhaps twice. One that has done its part is not among them: it may
    /// have left.
    pub fn awaited<'a>(&'a self, job: Job<'a>, mesh: &'a Mesh) -> impl Iterator<Item = usize> + 'a {
        let round = |cursor: &Cursor, other: &Cursor| {
            let is_free = cursor.base < job.program.geometry.segments && cursor.place < other.place + self.width;
            is_free.then(|| &job.program.rounds[cursor.round]).into_iter()
        };
        let sends = round(&self.sending, &self.stepping).flat_map(|round| self.sending.pending(&round.sends));
        let steps = round(&self.stepping, &self.sending).flat_map(|round| self.stepping.pending(&round.steps));
        let readers = sends.flat_map(|send| mesh.blockers(&send.peers));
        readers.chain(steps.flat_map(Step::peers).filter(|&peer| !mesh.has_received(peer)))
    }

    /// Puts the cursors of a call of one segment where its shortcut stopped. The shortcut has made every move before
    /// `stop`, so at a step the round's sends are all done, and at a send none of its steps is.
    fn skip_to(&mut self, job: Job, stop: Stop) {
        let (Stop::Send { round, index } | Stop::Step { round, index }) = stop;
        for cursor in [&mut self.sending, &mut self.stepping] {
            (cursor.round, cursor.place) = (round, round);
        }
        let work = &job.program.rounds[round];
        if let Stop::Send { .. } = stop {
            self.sending.done.extend((0..work.sends.len()).map(|send| send < index));
        } else {
            self.sending.next(job, self.width);
            self.stepping.done.extend((0..work.steps.len()).map(|step| step < index));
        }
    }

    /// Tries the sends of the current slot, and says whether all are done.
    #[inline]
    fn send<M: Memory>(&mut self, job: Job, memory: &M, mesh: &mut Mesh) -> Result<bool, Halt> {
        let Self { sending, runs, stamp, converter, .. } = self;
        let (segment, is_repeated) = (sending.segment(), !sending.done.is_empty());
        attempt_all(&job.program.rounds[sending.round].sends, &mut sending.done, |index, send| {
            let mut only = memory.only_run(job, &send.blocks, segment);
            let mut payload = runs_of(job, memory, &send.blocks, segment, &only, runs);
            if segment > 0 && Run::total(payload) == 0 {
                return Ok(true);
            }
            if send.is_encoded {
                let frame = Frame { job, blocks: &send.blocks, segment };
                // SAFETY: `Memory` vouches for the runs of a segment that it has admitted.
                only = Some(unsafe { converter.encode(frame, payload, index, is_repeated) });
                payload = only.as_slice();
            }
            let stamp = frame_stamp(job, *stamp, &send.blocks);
            let lend = match M::IS_IN_PLACE {
                true if send.is_lent => Lend::FromAnywhere,
                true if send.is_lent_if_shared => Lend::FromShared,
                false if send.is_stable && memory.lends() => Lend::FromWindows,
                _ => Lend::Never,
            };
            // SAFETY: as above, or the converter holds the frame. The call does not end before its loans are back, and
            // no step overwrites one.
            Ok(unsafe { mesh.send(&send.peers, stamp, payload, lend) }?)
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
            let only = memory.only_run(job, &step.destination, segment);
            let destination = runs_of(job, memory, &step.destination, segment, &only, runs);
            let expected =
                Header { stamp: frame_stamp(job, *stamp, &step.destination), bytes: Run::total(destination) };
            if segment > 0 && expected.bytes == 0 {
                return Ok(true);
            }
            if step.follows_loans && mesh.lending().is_lent(destination) {
                return Ok(false);
            }
            if let Some(peer) = if memory.folds_own_input() { step.peers().next() } else { step.lands_from() } {
                if step.is_final
                    && let Some(consumed) = memory.adopt(job, mesh, peer, expected, &step.destination, segment)?
                {
                    return Ok(consumed);
                }
                // SAFETY: `Memory` vouches for the runs, and no unfinished send reads them.
                return Ok(unsafe { mesh.receive(peer, expected.stamp, destination, step.cache_policy) }?);
            }

            // Every frame is pulled in even when another is missing, since its sender may be waiting for room.
            let (mut ready, mut only) = (sent || !step.follows_sends, only);
            let frame = || Frame { job, blocks: &step.destination, segment };
            terms.clear();
            for operand in &step.operands {
                let data = match &operand.source {
                    Source::Local(blocks) => {
                        let run = memory.only_run(job, blocks, segment);
                        only = run.and(only);
                        run.map(|run| run.data.cast_const())
                    }
                    &Source::Peer(peer) => {
                        let payload = match step.is_encoded(peer) {
                            true => mesh.peek(peer, Header { bytes: frame().encoded_bytes(), ..expected })?,
                            // A user's function must not see what a recalled loan may hold.
                            false if kernel.is_some_and(|kernel| kernel.is_custom()) => mesh.peek(peer, expected)?,
                            false => mesh.borrow(peer, expected)?,
                        };
                        ready &= payload.is_some();
                        only = only.filter(|_| mesh.borrowed(peer).len() <= 1);
                        payload
                    }
                };
                terms.push(Term { data: data.unwrap_or(std::ptr::null()), weight: operand.weight });
            }
            if !ready {
                return Ok(false);
            }
            let combination =
                Combination { step, kernel, pool: mesh.pool(), eviction: memory.eviction(step.cache_policy) };
            // SAFETY: the terms come from `Memory` and from frames that are not yet released, and the checker has
            // proved that every operand is as long as the destination.
            unsafe {
                if !step.encoded_peers.is_empty() {
                    converter.decode(frame(), step, terms, destination);
                }
                match only {
                    Some(destination) => combination.of_contiguous(destination, terms),
                    None => combination.of_scattered((job, memory, segment), mesh, terms, runs, heads),
                }
                if step.rounds_result {
                    converter.round(frame(), runs_of(job, memory, &step.destination, segment, &only, runs));
                }
            }
            for peer in step.peers() {
                mesh.release_borrowed(peer)?;
            }
            Ok(true)
        })
    }
}

impl Cursor {
    #[inline]
    fn segment(&self) -> usize {
        self.base + self.offset
    }

    /// Moves to the next slot. After the last, `base` is the number of segments.
    #[inline]
    fn next(&mut self, job: Job, width: usize) {
        let segments = job.program.geometry.segments;
        if self.offset + 1 < width && self.segment() + 1 < segments {
            (self.offset, self.place) = (self.offset + 1, self.place + 1);
            return;
        }
        (self.place, self.offset, self.round) = (self.place + width - self.offset, 0, self.round + 1);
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
#[inline(always)]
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

/// The memory of `segment` of `blocks`: its `only` run, or else a list that is made in `runs`.
#[inline(always)]
fn runs_of<'a>(
    job: Job,
    memory: &impl Memory,
    blocks: &Blocks,
    segment: usize,
    only: &'a Option<Run>,
    runs: &'a mut Vec<Run>,
) -> &'a [Run] {
    if only.is_some() {
        return only.as_slice();
    }
    runs.clear();
    locate(job, memory, blocks, segment, runs);
    runs
}

/// The stamp of a frame that holds `blocks`. Where only two ranks know a block's size, they compare it here.
#[inline]
fn frame_stamp(job: Job, mut stamp: Stamp, blocks: &Blocks) -> Stamp {
    if let (Division::Private { .. }, Some(range)) = (&job.data.division, blocks.ranges.first()) {
        stamp.signature[1] = extent(job.data, blocks.buffer, range.start).len() as u64;
    }
    stamp
}
