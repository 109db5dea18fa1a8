//! How many windows a collective gets, and the pinned buffers in which they lie.

use allhands_transport::Mesh;

use super::api::device_error;
use super::options::Options;
use super::pinned::{PinnedMemory, Span};
use crate::Result;
use crate::executor::{Division, Job};

/// How many segments may have windows at once, unless the schedule has more than half as many in flight.
const MOST_DEPTH: usize = 8;
const WINDOW_ALIGNMENT: usize = 256;

/// The windows of one collective. Its input and its output each have a ring of `depth` windows if they are on a device,
/// and segment k uses window k modulo `depth` of each ring.
#[derive(Clone, Copy, Default)]
pub(crate) struct Layout {
    /// The devices of the input and the output. An empty buffer counts as being on the host.
    pub(super) devices: [Option<usize>; 2],
    /// Whether the output uses the input's ring.
    pub(super) is_in_place: bool,
    pub(super) depth: usize,
    pub(super) window_bytes: usize,
}

/// The memory behind the input and output buffers of all of a group's cache entries.
#[derive(Default)]
pub(crate) struct PinnedBuffers {
    pub input: Span,
    pub output: Span,
    memory: Option<PinnedMemory>,
}

impl Layout {
    /// As many windows as `job` can use and `options` allow.
    ///
    /// # Errors
    /// If they do not allow one for each segment in flight.
    pub fn new(job: Job, options: &Options, mesh: &mut Mesh) -> Result<Self> {
        let (program, limit) = (job.program, options.collective_bytes());
        let devices = [&job.data.input, &job.data.output].map(|view| view.place.device().filter(|_| view.bytes() > 0));
        // With no peer to read the windows, a reduction works in place, on cache lines that it has just read.
        let is_in_place = devices.iter().all(Option::is_some)
            && matches!(job.data.division, Division::Sliced(_))
            && mesh.lending().windows().is_none();
        let window_bytes = program.geometry.slice_bytes().next_multiple_of(WINDOW_ALIGNMENT);
        let bytes_per_segment: usize = Self { devices, is_in_place, depth: 1, window_bytes }.ring_bytes().iter().sum();
        let room = limit / bytes_per_segment.max(1);
        let depth = room.min(MOST_DEPTH.max(2 * program.in_flight)).min(program.geometry.segments);
        if depth < program.in_flight.min(program.geometry.segments) {
            let reason = format!("{limit} bytes hold too few windows of {window_bytes}");
            return Err(device_error(format!("a lack of pinned memory: {reason}")));
        }
        Ok(Self { devices, is_in_place, depth, window_bytes })
    }

    /// Whether the input and the output have rings of their own.
    pub(super) fn has_rings(&self) -> [bool; 2] {
        [self.devices[0].is_some(), self.devices[1].is_some() && !self.is_in_place]
    }

    fn ring_bytes(&self) -> [usize; 2] {
        self.has_rings().map(|has_ring| usize::from(has_ring) * self.depth * self.window_bytes)
    }
}

impl PinnedBuffers {
    /// Makes the input and output buffers as large as the rings of `layout`, and pins what is not pinned yet.
    pub fn resize(&mut self, layout: &Layout, options: &Options, mesh: &mut Mesh) -> Result<()> {
        let Some(device) = layout.devices[0].or(layout.devices[1]) else { return Ok(()) };
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => none.insert(choose_memory(device, options, mesh)?),
        };
        let [input, output] = layout.ring_bytes();
        let both = memory.pin(0..input + output, device)?;
        (self.input, self.output) = (both.part(0, input), both.part(input, output));
        Ok(())
    }
}

/// The shared memory of `mesh` if it has enough that `device` can pin, so that peers can read the windows. Otherwise
/// private memory.
fn choose_memory(device: usize, options: &Options, mesh: &mut Mesh) -> Result<PinnedMemory> {
    let limit = options.collective_bytes();
    if let Some(windows) = mesh.lending().windows() {
        let mut shared = PinnedMemory::shared(windows, limit, options.pinned_bytes.clone());
        match shared.pin(0..1, device) {
            Ok(_) if shared.capacity() == limit => return Ok(shared),
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot pin shared memory; staging will use private memory"),
        }
    }
    PinnedMemory::private(limit, options.pinned_bytes.clone())
}
