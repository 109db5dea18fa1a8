//! The two lists of moves that a step's kernel runs, in a group's pinned memory.

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::buffer::{ExchangeBuffer, WORKSPACE_OFFSET};
use crate::buffer::View;
use crate::device::api::{DeviceAddress, device_error};
use crate::device::context::Device;
use crate::device::copies::DeviceStream;
use crate::device::kernels::{Kernels, MoveList, Step};
use crate::device::options::Options;
use crate::device::pinned::{PinnedMemory, Span};
use crate::{DType, Op, Result};

/// After the lists come a gate that is always open at this value, and room for a word of each rank.
const OPEN: u32 = 1;
const GATE_OFFSET: usize = 2 * MoveList::BYTES;
const WORDS_OFFSET: usize = GATE_OFFSET + size_of::<u64>();

/// One end of a move.
#[derive(Clone, Copy)]
pub(in crate::device) enum Address<'a> {
    /// An offset in a buffer that may have several regions.
    In(&'a View, usize),
    At(DeviceAddress),
}

/// The lists, and the kernel that runs them. A group has one call at a time, and that has one step at a time.
pub(in crate::device) struct Lists {
    pub device: Device,
    pub kernels: &'static Kernels,
    span: Span,
    workspace: DeviceAddress,
    _memory: Mutex<PinnedMemory>,
}

/// Fills a list.
pub(in crate::device) struct ListWriter(MoveList);

impl Lists {
    /// How many regions a call's buffers may have together, and how many pieces a step may move, for a list to hold it.
    pub const MOST_REGIONS: usize = 128;
    pub const MOST_PIECES: usize = 768;

    /// `buffer` must be kept for as long as they are used.
    pub(super) fn new(buffer: &ExchangeBuffer, options: &Options) -> Result<Self> {
        let (device, workspace) = (buffer.device, buffer.address + WORKSPACE_OFFSET);
        let kernels = Kernels::get(device)?;
        if !kernels.share_host_addresses {
            return Err(device_error("the device has other addresses for pinned memory than the host".into()));
        }
        let mut memory = PinnedMemory::private(options.list_bytes(), options.pinned_bytes.clone())?;
        memory.is_mapped_for_devices = true;
        let span = memory.pin(0..memory.capacity(), device.ordinal)?;
        // SAFETY: the word is aligned, and nothing else has the memory yet.
        unsafe { span.part(GATE_OFFSET, size_of::<u32>()).run().data.cast::<u32>().write(OPEN) };
        Ok(Self { device, kernels, span, workspace, _memory: Mutex::new(memory) })
    }

    /// Empties both lists, and returns them in the order in which they run. The first **collects** the call's output,
    /// from the peers' buffers or, after a lost vote, from windows. The second **publishes** its input, or output that
    /// has been collected, in this rank's buffer or in windows.
    ///
    /// # Safety
    /// No kernel is running the lists, or will before the writers are dropped. There are no other writers of them.
    pub unsafe fn rewrite(&self) -> [ListWriter; 2] {
        let list = |index| self.span.part(index * MoveList::BYTES, MoveList::BYTES).run();
        // SAFETY: the caller's promise.
        [0, 1].map(|index| ListWriter(unsafe { MoveList::new(list(index)) }))
    }

    /// Queues the kernel that runs both lists.
    ///
    /// # Safety
    /// As for [`Kernels::run_step`].
    pub unsafe fn launch(&self, stream: DeviceStream, fold: Option<(DType, Op)>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.kernels.run_step(stream, &self.arguments(fold)) }
    }

    /// The kernel's arguments, with a gate that is always open and no signal.
    pub fn arguments(&self, fold: Option<(DType, Op)>) -> Step {
        let (lists, workspace) = (self.span.address(), self.workspace);
        Step { lists, workspace, gate: (lists + GATE_OFFSET as DeviceAddress, OPEN), signal: None, fold }
    }

    /// A spare word of pinned memory for each of [`MoveList::MOST_SOURCES`] ranks.
    pub fn word(&self, rank: usize) -> Span {
        self.span.part(WORDS_OFFSET + rank * size_of::<u64>(), size_of::<u64>())
    }
}

impl ListWriter {
    /// Adds the copy of one source or the fold of several, cut wherever a region ends.
    ///
    /// # Panics
    /// If the limits of [`Lists`] were not kept.
    pub fn add(&mut self, destination: Address, sources: &[Address], bytes: usize) {
        let mut done = 0;
        while done < bytes {
            let mut length = bytes - done;
            let mut locate = |address: &Address| match *address {
                Address::At(start) => start + done as DeviceAddress,
                Address::In(buffer, offset) => {
                    let run = buffer.run_at(offset + done);
                    length = length.min(run.bytes);
                    run.data as DeviceAddress
                }
            };
            let to = locate(&destination);
            let from: SmallVec<[_; MoveList::MOST_SOURCES]> = sources.iter().map(locate).collect();
            assert!(*from == [to] || self.0.push(to, length, &from), "a list of moves is full");
            done += length;
        }
    }
}
