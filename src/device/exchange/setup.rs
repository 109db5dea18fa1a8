//! Allocates a rank's exchange buffer and opens its peers', as the votes show that this is worth doing.
//!
//! That takes the driver, which the thread that runs queued calls must not use, and compiling the kernels takes about a
//! second. So it is done on a thread of its own, and calls go through the host meanwhile.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;

use super::buffer::{BUFFER_BYTES, BufferName, ExchangeBuffer, OpenBuffer, TOKEN_OFFSET, WORKSPACE_OFFSET};
use super::lists::{Address, Lists};
use super::memory::{ExchangeMemory, Opened, Own};
use super::notice::{Notices, State};
use crate::Result;
use crate::device::api::{DeviceAddress, Library, device_error};
use crate::device::background;
use crate::device::context::Device;
use crate::device::kernels::{Kernels, WORKSPACE_BYTES};
use crate::device::stream::CopyStream;

/// The thread that is setting up, if any is.
pub(in crate::device) struct Setup {
    pub memory: Arc<ExchangeMemory>,
    thread: Option<JoinHandle<()>>,
    /// Whether [`load_kernels`](Self::load_kernels) has started a thread.
    has_loaded_kernels: bool,
}

enum Stage {
    Allocate { device: usize },
    Open,
}

impl Setup {
    pub fn new(memory: Arc<ExchangeMemory>) -> Self {
        Self { memory, thread: None, has_loaded_kernels: false }
    }

    /// Starts the next stage if the `notices` of a vote allow it, without calling the driver. This rank's buffers in
    /// that call were on `device`.
    pub fn advance(&mut self, notices: &Notices, device: Option<usize>) {
        let (least, memory) = (notices.least_state(), self.memory.clone());
        memory.is_refused.fetch_or(least == State::REFUSES, SeqCst);
        // In this order, so that a stage which ends meanwhile is not run again.
        if self.is_busy() || memory.is_refused() || memory.ready().is_some() {
            return;
        }
        let stage = match (memory.own.get(), device) {
            (None, Some(device)) if least >= State::ON_DEVICE => Stage::Allocate { device },
            (Some(_), _) if least >= State::ALLOCATED => Stage::Open,
            _ => return,
        };
        let names: Vec<_> = notices.all.iter().map(|notice| notice.buffer).collect();
        memory.counters.bytes.store(BUFFER_BYTES as u64, Relaxed);
        self.thread = background::spawn("allhands-setup", move || stage.run(&memory, &names)).ok();
    }

    /// Has the kernels of the device of this `ordinal` loaded, if the group will do without device memory.
    pub fn load_kernels(&mut self, ordinal: usize) {
        if self.memory.is_refused() && !self.is_busy() && !mem::replace(&mut self.has_loaded_kernels, true) {
            let load = move || _ = Device::get(ordinal).and_then(Kernels::get);
            self.thread = background::spawn("allhands-setup", load).ok();
        }
    }

    fn is_busy(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Stage {
    fn run(self, memory: &ExchangeMemory, names: &[BufferName]) {
        let outcome = match self {
            Self::Allocate { device } => allocate(memory, device, names),
            Self::Open => open(memory, names),
        };
        if let Err(reason) = outcome {
            memory.is_refused.store(true, SeqCst);
            memory.counters.bytes.store(memory.own.get().map_or(0, |_| BUFFER_BYTES as u64), Relaxed);
            tracing::info!(%reason, "the group's device buffers will go through pinned memory");
        }
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        match self.thread.take() {
            thread if self.memory.is_inherited() => mem::forget(thread),
            // The memory is then freed by the time that the group has closed.
            Some(thread) if self.memory.may_wait_for_device() => _ = thread.join(),
            _ => {}
        }
    }
}

/// Makes this rank's buffer on the device of this `ordinal`, if that can reach the devices of all `names`.
fn allocate(memory: &ExchangeMemory, ordinal: usize, names: &[BufferName]) -> Result<()> {
    let (device, uuids) = (Device::get(ordinal)?, &Library::get()?.uuids);
    let is_reachable = |name: &BufferName| {
        uuids.iter().position(|&uuid| uuid == name.device).is_some_and(|owner| device.can_reach(owner))
    };
    if let Some(rank) = names.iter().position(|name| !is_reachable(name)) {
        return Err(device_error(format!("CUDA device {ordinal} has no peer access to that of rank {rank}")));
    }
    let buffer = ExchangeBuffer::allocate(device, names[memory.rank].device)?;
    let lists = Lists::new(&buffer, &memory.options)?;
    let mut stream = CopyStream::new(device, false)?;
    // SAFETY: no call uses the lists yet, the word is aligned, and the buffer has room for the workspace and its token.
    unsafe {
        stream.in_batch().clear(buffer.address + WORKSPACE_OFFSET, WORKSPACE_BYTES)?;
        lists.word(0).run().data.cast::<u64>().write(buffer.name.token);
        copy_words(&lists, stream, [(buffer.address + TOKEN_OFFSET, lists.word(0).address())])?;
    }
    let _ = memory.own.set(Own { lists, buffer });
    Ok(())
}

/// Opens the buffers of all `names`, and reads their tokens as a call would read their data. Some systems claim peer
/// access that loses data. Every rank does this, so data has gone both ways between any two before they rely on it.
fn open(memory: &ExchangeMemory, names: &[BufferName]) -> Result<()> {
    let Some(Own { lists, buffer }) = memory.own.get() else { return Ok(()) };
    let buffers = names.iter().map(|name| OpenBuffer::new(name, buffer.device)).collect::<Result<Vec<_>>>()?;
    let tokens =
        (0..).zip(&buffers).map(|(rank, buffer)| (lists.word(rank).address(), buffer.address() + TOKEN_OFFSET));
    // SAFETY: no call uses the lists yet, and each buffer is open and holds a token.
    unsafe { copy_words(lists, CopyStream::new(lists.device, false)?, tokens) }?;
    // SAFETY: the word is aligned, and the kernel has ended.
    let token = |rank| unsafe { lists.word(rank).run().data.cast::<u64>().read_volatile() };
    if let Some(rank) = (0..names.len()).find(|&rank| token(rank) != names[rank].token) {
        return Err(device_error(format!("what was read from the device of rank {rank} is not what it wrote")));
    }
    let is_here = |name: &BufferName| name.device == buffer.name.device;
    let takes_turns =
        names.iter().zip(&buffers).any(|(name, it)| is_here(name) && matches!(it, OpenBuffer::Imported(..)));
    let _ = memory.opened.set(Opened { buffers, is_one_device: names.iter().all(is_here), takes_turns });
    Ok(())
}

/// Has the kernel copy a word to the first address of each pair from the second, and waits for it.
///
/// # Safety
/// Nothing else uses `lists`, `stream` is of their device, and that can reach the words.
unsafe fn copy_words(
    lists: &Lists,
    mut stream: CopyStream,
    pairs: impl IntoIterator<Item = (DeviceAddress, DeviceAddress)>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let [mut list, _] = lists.rewrite();
        pairs.into_iter().for_each(|(to, from)| list.add(Address::At(to), &[Address::At(from)], size_of::<u64>()));
        lists.launch(stream.in_batch(), None)?;
    }
    stream.drain()
}
