//! Takes a collective's device buffers through pinned windows, so that copies and the exchange overlap.
//!
//! A segment is **fetched** into a window of the cache's input buffer, **admitted** to the executor once that copy has
//! landed, **stored** from a window of the output buffer once the executor has finished it, and then its two windows
//! are **recycled**. Where the windows are shared memory, peers are lent them: they reduce straight out of them, and
//! copy final results from there to their own devices, so that the processor copies nothing.
//!
//! A window is recycled only once every loan made before its segment finished has come back, and those may be of the
//! next W segments. With 2W windows the executor's argument against deadlock still holds, since the earliest
//! unfinished slot then waits only for loans of earlier slots. With fewer, nothing is lent.

use std::collections::{HashMap, VecDeque};
use std::ptr::null_mut;

use allhands_algorithms::{Blocks, Buffer};
use allhands_transport::{Header, Mesh, Run};

use super::copier::{Copiers, Ticket};
use super::driver::failure;
use super::gate::Gate;
use super::pinned::{Pinned, Span};
use crate::Result;
use crate::collective::Guard;
use crate::device::Options;
use crate::executor::{Division, Halt, InPlace, Job, Memory, holds_only_own_block};

/// How many segments may be between their fetch and their recycling.
const MOST_WINDOWS: usize = 8;
/// Ranks that share a device share its copy engine, and one that queued many fetches would delay the others' first.
const FETCHES_AT_ONCE: usize = 1;
const WINDOW_ALIGNMENT: usize = 256;
/// A smaller frame costs less to copy into the output window, where it joins its neighbours in one store.
const ADOPTED_FROM_BYTES: usize = 128 << 10;

/// A group's staging of collectives. It is reused from call to call, so that running one allocates nothing.
pub(crate) struct Pipeline {
    options: Options,
    rank: usize,
    fetchers: Copiers,
    storers: Copiers,
    /// Each peer's windows as mapped here, if it has any.
    peers: HashMap<usize, Option<PeerWindows>>,
    /// The peers whose frames are being copied from where they lie, oldest first.
    held: VecDeque<(usize, Ticket)>,
    windows: Vec<Window>,
    /// For each window and block, whether a peer's frame has gone straight to the device.
    adopted: Vec<bool>,
    selection: Blocks,
    call: Progress,
}

struct PeerWindows {
    memory: Pinned,
    /// Set once a chunk could not be pinned. The earlier ones stay so, since unpinning waits for the whole device.
    is_refused: bool,
}

/// What must happen before a window's segment moves on.
#[derive(Clone, Copy, Default)]
struct Window {
    fetch: Ticket,
    store: Ticket,
    loans: u64,
}

/// The state of the current call.
struct Progress {
    input: Option<Side>,
    output: Option<Side>,
    /// The scratch, and a buffer that is on the host.
    host: InPlace,
    window_bytes: usize,
    lends: bool,
    /// Whether the call's gate has opened.
    is_open: bool,
    /// How many segments there are, and how many have reached each stage.
    segments: usize,
    fetched: usize,
    admitted: usize,
    stored: usize,
    recycled: usize,
}

/// A buffer on a device, and its ring of windows.
#[derive(Clone, Copy)]
struct Side {
    device: usize,
    ring: Span,
}

impl Pipeline {
    pub fn new(options: &Options, rank: usize) -> Result<Self> {
        Ok(Self {
            options: options.clone(),
            rank,
            fetchers: Copiers::new(options.high_priority),
            storers: Copiers::new(options.high_priority),
            peers: HashMap::new(),
            held: VecDeque::new(),
            windows: Vec::new(),
            adopted: Vec::new(),
            selection: Blocks { buffer: Buffer::Input, ranges: Vec::new() },
            call: Progress::new(Run { data: null_mut(), bytes: 0 }, 0),
        })
    }

    /// Sets up for `job`, which keeps `buffers` locked until it is settled or has been [drained](Self::drain).
    pub fn begin(&mut self, job: Job, buffers: &mut Guard, scratch: Run, mesh: &mut Mesh) -> Result<()> {
        let (Job { data, program }, geometry) = (job, &job.program.geometry);
        let devices = [&data.input, &data.output].map(|view| view.place.device().filter(|_| view.bytes() > 0));
        let window_bytes = geometry.slice_bytes().next_multiple_of(WINDOW_ALIGNMENT);
        let limit = self.options.collective_bytes();
        // With nobody to lend to, a reduction works in place, on cache lines that it has just read.
        let is_in_place = devices.iter().all(Option::is_some)
            && matches!(data.division, Division::Sliced(_))
            && mesh.windows().is_none();
        let rings = [devices[0].is_some(), devices[1].is_some() && !is_in_place].map(usize::from);
        let room = limit / (window_bytes * (rings[0] + rings[1])).max(1);
        let depth = room.min(MOST_WINDOWS.max(2 * program.in_flight)).min(geometry.segments);
        if depth < program.in_flight.min(geometry.segments) {
            return Err(failure(format!(
                "a lack of pinned memory: {limit} bytes hold too few windows of {window_bytes}"
            )));
        }
        if let Some(device) = devices[0].or(devices[1]) {
            buffers.pin_buffers(rings.map(|rings| rings * depth * window_bytes), device, &self.options, mesh)?;
        }
        self.windows.clear();
        self.windows.resize(depth, Window::default());
        self.adopted.clear();
        self.adopted.resize(depth * program.geometry.blocks, false);
        self.call = Progress {
            input: devices[0].map(|device| Side { device, ring: buffers.input_buffer() }),
            output: devices[1].map(|device| Side {
                device,
                ring: if is_in_place { buffers.input_buffer() } else { buffers.output_buffer() },
            }),
            window_bytes,
            lends: depth >= geometry.segments.min(2 * program.in_flight),
            ..Progress::new(scratch, geometry.segments)
        };
        Ok(())
    }

    /// Lets the call go on once its `gate` has opened.
    pub fn poll_gate(&mut self, gate: &Gate) -> Result<()> {
        self.call.is_open = self.call.is_open || gate.is_open()?;
        Ok(())
    }

    /// Whether the call has yet to see its caller's streams get to it.
    pub fn is_gated(&self) -> bool {
        !self.call.is_open
    }

    /// Whether the call may move on with no news from any link.
    pub fn needs_polling(&self) -> bool {
        self.is_gated() || self.fetchers.is_busy() || self.storers.is_busy()
    }

    /// Ends a call that has failed: when this returns, no copy is running.
    pub fn drain(&mut self) {
        // The call has its error already.
        let _ = (self.fetchers.drain(), self.storers.drain());
        self.held.clear();
    }

    /// Moves every segment on as far as it can go, and returns how many have been admitted.
    fn advance(&mut self, job: Job, mesh: &mut Mesh, finished: usize) -> Result<usize> {
        if !self.call.is_open {
            return Ok(0);
        }
        while self.call.stored < finished {
            self.store(job, mesh.loans())?;
        }
        let stores = self.call.output.map_or(Ok(0), |side| self.storers.on(side.device)?.landed())?;
        while let Some(&(peer, _)) = self.held.front().filter(|&&(_, ticket)| ticket <= stores) {
            self.held.pop_front();
            mesh.give_back(peer);
        }
        let (depth, returned_loans) = (self.windows.len(), mesh.returned_loans());
        let is_free = |window: Window| window.store <= stores && window.loans <= returned_loans;
        while self.call.recycled < self.call.stored && is_free(self.windows[self.call.recycled % depth]) {
            self.call.recycled += 1;
        }
        let fetches = self.call.input.map_or(Ok(0), |side| self.fetchers.on(side.device)?.landed())?;
        while self.call.admitted < self.call.fetched && self.windows[self.call.admitted % depth].fetch <= fetches {
            self.call.admitted += 1;
        }
        while self.call.fetched
            < self.call.segments.min(self.call.recycled + depth).min(self.call.admitted + FETCHES_AT_ONCE)
        {
            self.fetch(job)?;
            // A segment for which no copy was needed has nothing to wait for.
            if self.windows[(self.call.fetched - 1) % depth].fetch <= fetches {
                self.call.admitted = self.call.fetched;
            }
        }
        Ok(self.call.admitted)
    }

    /// Starts bringing in the next segment of the input.
    fn fetch(&mut self, job: Job) -> Result<()> {
        let segment = self.call.fetched;
        let index = segment % self.windows.len();
        self.adopted[index * job.program.geometry.blocks..][..job.program.geometry.blocks].fill(false);
        if let Some(side) = self.call.input {
            self.select(job, Buffer::Input, index);
            let (window, fetcher) = (self.window(side, segment), self.fetchers.on(side.device)?);
            // SAFETY: the window is recycled, and the call does not end before its copies have.
            each_stretch(job, &self.selection, segment, window, |span, offset| unsafe {
                fetcher.fetch(&job.data.input, offset, span)
            })?;
            self.windows[index].fetch = fetcher.ticket()?;
        }
        self.call.fetched += 1;
        Ok(())
    }

    /// Starts sending out the next segment of the output, which was finished after this many `loans`.
    fn store(&mut self, job: Job, loans: u64) -> Result<()> {
        let segment = self.call.stored;
        let index = segment % self.windows.len();
        if let Some(side) = self.call.output {
            self.select(job, Buffer::Output, index);
            let (window, storer) = (self.window(side, segment), self.storers.on(side.device)?);
            // SAFETY: the executor has finished with the window, and the call does not end before its copies have.
            each_stretch(job, &self.selection, segment, window, |span, offset| unsafe {
                storer.store(span, &job.data.output, offset)
            })?;
            self.windows[index].store = storer.ticket()?;
        }
        self.windows[index].loans = loans;
        self.call.stored += 1;
        Ok(())
    }

    /// Selects the blocks that `buffer` holds and that were not adopted in the window of this `index`.
    fn select(&mut self, job: Job, buffer: Buffer, index: usize) {
        let blocks = job.program.geometry.blocks;
        let held = if holds_only_own_block(job.data.collective, buffer) { self.rank..self.rank + 1 } else { 0..blocks };
        self.selection.buffer = buffer;
        self.selection.ranges.clear();
        let wanted = held.filter(|block| !self.adopted[index * blocks + block]);
        self.selection.ranges.extend(wanted.map(|block| block..block + 1));
    }

    fn window(&self, side: Side, segment: usize) -> Span {
        side.ring.part(segment % self.windows.len() * self.call.window_bytes, self.call.window_bytes)
    }

    /// The `bytes` at `payload`, if they lie in the windows of `peer` and those can be pinned.
    fn borrow(&mut self, mesh: &Mesh, peer: usize, payload: *const u8, bytes: usize, device: usize) -> Option<Span> {
        // The pages are the peer's, which has pinned and counted them already.
        let map = |windows| PeerWindows {
            memory: Pinned::shared(windows, self.options.collective_bytes(), Default::default()),
            is_refused: false,
        };
        let windows = self.peers.entry(peer).or_insert_with(|| mesh.peer_windows(peer).map(map));
        let PeerWindows { memory, is_refused } = windows.as_mut().filter(|windows| !windows.is_refused)?;
        let span = memory.pin(memory.find(payload, bytes)?, device);
        if let Err(error) = &span {
            tracing::warn!(peer, %error, "cannot pin a peer's memory; the processor will copy its frames");
            *is_refused = true;
        }
        span.ok()
    }
}

// SAFETY: a segment has its windows from its admission until after it is finished, and each block has its own part of a
// window, which is the same for input and output. `InPlace` vouches for the rest.
unsafe impl Memory for Pipeline {
    fn lends(&self) -> bool {
        self.call.lends
    }

    fn poll(&mut self, job: Job, mesh: &mut Mesh, finished: usize) -> Result<usize, Halt> {
        self.advance(job, mesh, finished).map_err(Halt::Local)
    }

    fn locate(&self, job: Job, blocks: &Blocks, segment: usize, mut emit: impl FnMut(Run)) {
        let side = match blocks.buffer {
            Buffer::Input => self.call.input,
            Buffer::Output => self.call.output,
            Buffer::Scratch => None,
        };
        let Some(side) = side else { return self.call.host.locate(job, blocks, segment, emit) };
        let window = self.window(side, segment);
        job.program.geometry.pieces(job.data, blocks, segment, |piece| {
            if piece.bytes > 0 {
                emit(window.part(piece.slice_offset, piece.bytes).run());
            }
        });
    }

    fn adopt(
        &mut self,
        job: Job,
        mesh: &mut Mesh,
        peer: usize,
        expected: Header,
        blocks: &Blocks,
        segment: usize,
    ) -> Result<Option<bool>, Halt> {
        let is_worthwhile = expected.bytes >= ADOPTED_FROM_BYTES && mesh.is_shared(peer) == Some(true);
        let Some(side) = self.call.output.filter(|_| is_worthwhile) else { return Ok(None) };
        let Some(payload) = mesh.peek(peer, expected)? else { return Ok(Some(false)) };
        let Some(frame) = self.borrow(mesh, peer, payload, expected.bytes, side.device) else { return Ok(None) };

        let storer = self.storers.on(side.device).map_err(Halt::Local)?;
        let (mut start, mut outcome) = (0, Ok(()));
        job.program.geometry.pieces(job.data, blocks, segment, |piece| {
            if outcome.is_ok() {
                // SAFETY: the frame is held until the copy has landed, and the segment's input has been fetched.
                outcome = unsafe { storer.store(frame.part(start, piece.bytes), &job.data.output, piece.offset) };
            }
            start += piece.bytes;
        });
        self.held.push_back((peer, outcome.and_then(|()| storer.ticket()).map_err(Halt::Local)?));
        mesh.hold(peer);
        let adopted = &mut self.adopted[segment % self.windows.len() * job.program.geometry.blocks..];
        blocks.ranges.iter().for_each(|range| adopted[range.clone()].fill(true));
        Ok(Some(true))
    }

    fn is_settled(&self) -> bool {
        self.call.stored == self.call.segments && self.held.is_empty() && !self.storers.is_busy()
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.drain();
    }
}

impl Progress {
    fn new(scratch: Run, segments: usize) -> Self {
        Self {
            input: None,
            output: None,
            host: InPlace { scratch },
            window_bytes: 0,
            lends: false,
            is_open: false,
            segments,
            fetched: 0,
            admitted: 0,
            stored: 0,
            recycled: 0,
        }
    }
}

/// Passes to `copy` each stretch of `segment` of `blocks` that is contiguous both in `window` and in the caller's
/// buffer, with its offset in the latter.
fn each_stretch(
    job: Job,
    blocks: &Blocks,
    segment: usize,
    window: Span,
    mut copy: impl FnMut(Span, usize) -> Result<()>,
) -> Result<()> {
    let (mut offset, mut slice_offset, mut bytes, mut outcome) = (0, 0, 0, Ok(()));
    job.program.geometry.pieces(job.data, blocks, segment, |piece| {
        if piece.bytes > 0 && (piece.offset, piece.slice_offset) != (offset + bytes, slice_offset + bytes) {
            if bytes > 0 && outcome.is_ok() {
                outcome = copy(window.part(slice_offset, bytes), offset);
            }
            (offset, slice_offset, bytes) = (piece.offset, piece.slice_offset, 0);
        }
        bytes += piece.bytes;
    });
    outcome.and_then(|()| copy(window.part(slice_offset, bytes), offset))
}
