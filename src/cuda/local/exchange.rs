//! Moves and reduces data among the devices of one process.
//!
//! Data that is only moved goes by peer copy where two devices allow it. The rest passes through pinned windows a
//! segment at a time: while one is being fetched, the one before is folded by the processor and the one before that is
//! stored.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use cudarc::driver::sys::{self, CUresult};

use crate::buffer::View;
use crate::cuda::copier::{Copiers, Ticket};
use crate::cuda::driver::Device;
use crate::cuda::pinned::Pinned;
use crate::reduce::{Kernel, Term};
use crate::{Reduction, Result};

/// The most that one segment of all sources together may take.
pub(super) const PINNED_BYTES_PER_SEGMENT: usize = 8 << 20;
const SEGMENT_BYTES: usize = 1 << 20;
const WINDOWS: usize = 3;

/// The state of one list of devices. All buffers given to it are on those devices, and their gate has opened.
pub(super) struct Exchange {
    /// Dropped first, which ends their copies.
    fetchers: Copiers,
    storers: Copiers,
    memory: Pinned,
    /// The pairs of devices of which the first can read the second's memory.
    peers: HashSet<[usize; 2]>,
}

/// Some bytes of each of several buffers.
#[derive(Clone, Copy)]
struct Ends<'a> {
    buffers: &'a [View],
    offset: usize,
}

impl Exchange {
    pub fn new(ordinals: &[usize]) -> Result<Self> {
        let devices = ordinals.iter().map(|&ordinal| Device::get(ordinal)).collect::<Result<Vec<_>>>()?;
        let pairs = devices.iter().flat_map(|&reader| devices.iter().map(move |&owner| [reader, owner]));
        let peers = pairs.filter(|&[reader, owner]| reader == owner || enable_peer_access(reader, owner));
        Ok(Self {
            fetchers: Copiers::new(false),
            storers: Copiers::new(false),
            memory: Pinned::private(WINDOWS * PINNED_BYTES_PER_SEGMENT, Default::default())?,
            peers: peers.map(|pair| pair.map(|device| device.ordinal)).collect(),
        })
    }

    /// Makes dropping it return without waiting for the devices.
    pub fn unpin_in_background(&mut self) {
        self.memory.unpins_in_background = true;
    }

    /// Runs `work`, and waits for its copies even if it fails or a user's function panics.
    pub fn run(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        let drained = self.fetchers.drain().and(self.storers.drain());
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(drained)
    }

    /// Copies `source` to `offset` in each of `destinations`, except where it lies already. Only within `run`.
    pub fn spread(&mut self, source: &View, destinations: &[View], offset: usize) -> Result<()> {
        let (owner, mut runs, mut distant) = (Device::get(ordinal(source))?, Vec::new(), Vec::new());
        source.locate(0, source.bytes(), |run| runs.push(run));
        for destination in destinations {
            let reader = ordinal(destination);
            if reader == owner.ordinal && destination.clashes_with(source, None) {
                continue;
            }
            if !self.peers.contains(&[reader, owner.ordinal]) {
                distant.push(destination.clone());
                continue;
            }
            let storer = self.storers.on(reader)?;
            let context = storer.device.context;
            // SAFETY: both are the call's buffers, and `run` waits for the copy.
            storer.copy("copying from a device", destination, offset, runs.clone(), |to, from, stream| unsafe {
                sys::cuMemcpyPeerAsync(to, context, from.data as _, owner.context, from.bytes, stream)
            })?;
        }
        let sources = Ends { buffers: std::slice::from_ref(source), offset: 0 };
        self.pass(sources, None, Ends { buffers: &distant, offset }, source.bytes())
    }

    /// Fills each of `destinations` with the reduction of what is at `offset` in `sources`. Only within `run`.
    pub fn fold(
        &mut self,
        sources: &[View],
        offset: usize,
        reduction: &Reduction,
        destinations: &[View],
    ) -> Result<()> {
        if let [source] = sources {
            return self.spread(source, destinations, 0);
        }
        let element = sources[0].element;
        let kernel = reduction.kernel(element.dtype, element.bytes, sources.len()).ok();
        let (sources, bytes) = (Ends { buffers: sources, offset }, destinations[0].bytes());
        self.pass(sources, kernel, Ends { buffers: destinations, offset: 0 }, bytes)
    }

    /// Takes `bytes` through the windows. With more than one source there is a `kernel`.
    fn pass(&mut self, sources: Ends, kernel: Option<Kernel>, destinations: Ends, bytes: usize) -> Result<()> {
        if bytes == 0 || destinations.buffers.is_empty() {
            return Ok(());
        }
        let (count, grain) = (sources.buffers.len(), kernel.map_or(1, |_| sources.buffers[0].element.bytes));
        let stride = (bytes.min(SEGMENT_BYTES).min(PINNED_BYTES_PER_SEGMENT / count) / grain).max(1) * grain;
        let segments = bytes.div_ceil(stride);
        let memory = self.memory.pin(0..segments.min(WINDOWS) * count * stride, ordinal(&sources.buffers[0]))?;
        let part = |segment: usize, source: usize| {
            memory.part((segment % WINDOWS * count + source) * stride, stride.min(bytes - segment * stride))
        };
        // An earlier pass may still be storing from the windows.
        self.storers.drain()?;
        let [mut fetches, mut stores]: [[Vec<(usize, Ticket)>; WINDOWS]; 2] = Default::default();

        for next in 0..=segments {
            if next < segments {
                wait(&mut self.storers, &mut stores[next % WINDOWS])?;
                for (index, source) in sources.buffers.iter().enumerate() {
                    let fetcher = self.fetchers.on(ordinal(source))?;
                    // SAFETY: the window's earlier copies have landed, and `run` waits for this one.
                    unsafe { fetcher.fetch(source, sources.offset + next * stride, part(next, index)) }?;
                    fetches[next % WINDOWS].push((ordinal(source), fetcher.ticket()?));
                }
            }
            let Some(segment) = next.checked_sub(1) else { continue };
            wait(&mut self.fetchers, &mut fetches[segment % WINDOWS])?;
            let result = part(segment, 0);
            if let Some(kernel) = kernel {
                let term = |source| Term { data: part(segment, source).run().data, weight: 1 };
                // SAFETY: the terms have landed, and the destination is the first of them.
                unsafe {
                    kernel.fold(result.run().data, &(0..count).map(term).collect::<Vec<_>>(), result.bytes / grain)
                };
            }
            for destination in destinations.buffers {
                let storer = self.storers.on(ordinal(destination))?;
                // SAFETY: what it overwrites has been fetched, and `run` waits for the copy.
                unsafe { storer.store(result, destination, destinations.offset + segment * stride) }?;
                stores[segment % WINDOWS].push((ordinal(destination), storer.ticket()?));
            }
        }
        Ok(())
    }
}

fn ordinal(buffer: &View) -> usize {
    buffer.place.device().expect("a list holds only device buffers")
}

fn wait(copiers: &mut Copiers, tickets: &mut Vec<(usize, Ticket)>) -> Result<()> {
    tickets.drain(..).try_for_each(|(device, ticket)| copiers.on(device)?.wait(ticket))
}

/// Lets `reader` reach the memory of `owner`, and says whether it now can.
fn enable_peer_access(reader: Device, owner: Device) -> bool {
    let mut is_possible = 0;
    // SAFETY: both devices are open, and the result is written to a local.
    let enabled = reader.call("enabling peer access", || unsafe {
        sys::cuDeviceCanAccessPeer(&mut is_possible, reader.handle, owner.handle);
        match (is_possible != 0).then(|| sys::cuCtxEnablePeerAccess(owner.context, 0)) {
            None | Some(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => CUresult::CUDA_SUCCESS,
            Some(status) => status,
        }
    });
    enabled.is_ok() && is_possible != 0
}
