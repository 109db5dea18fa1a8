//! The kernels of `kernels.cu`, and their launches.
//!
//! The driver compiles them for each device from `kernels.ptx`, which the script `generate` writes. So building the
//! library needs no CUDA toolkit.

mod moves;

use std::ffi::{CStr, c_void};
use std::ptr::{from_ref, null};
use std::sync::OnceLock;

pub(super) use self::moves::MoveList;
use super::api::{self, DeviceAddress, KernelApi, Library, RawFunction, RawModule};
use super::context::Device;
use super::copies::DeviceStream;
use crate::{DType, Error, Op, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

const WARP_THREADS: usize = 32;
/// What a thread moves in one access.
const VECTOR_BYTES: usize = 16;
/// What the blocks of a step share: two counts, and a copy of its lists.
pub(super) const WORKSPACE_BYTES: usize = 2 * size_of::<u32>() + 2 * MoveList::BYTES;

/// For each device, the outcome of loading its kernels.
static LOADED: OnceLock<Vec<OnceLock<Result<Kernels>>>> = OnceLock::new();

/// The kernels, loaded on one device for the life of the process.
pub(super) struct Kernels {
    device: Device,
    api: &'static KernelApi,
    run_step: Function,
    fold_into: Function,
    relay: Function,
    linger: Function,
    multiprocessors: usize,
    /// Whether they find pinned memory at the address that it has on the host.
    pub share_host_addresses: bool,
}

/// The arguments of [`Kernels::run_step`]. The gate and the signal are each a word of pinned memory and a value.
pub(super) struct Step {
    pub lists: DeviceAddress,
    pub workspace: DeviceAddress,
    pub gate: (DeviceAddress, u32),
    pub signal: Option<(DeviceAddress, u32)>,
    /// What moves of several sources do with them.
    pub fold: Option<(DType, Op)>,
}

/// The arguments of [`Kernels::relay`]. The windows and the flags are pinned memory, as the device addresses it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Relay {
    pub input: DeviceAddress,
    pub input_window: DeviceAddress,
    pub input_bytes: u32,
    pub output_window: DeviceAddress,
    pub output: DeviceAddress,
    pub output_bytes: u32,
    /// The call's [`Flags`](super::flags::Flags).
    pub flags: DeviceAddress,
    /// A union of the constants below.
    pub stages: u32,
    /// How long each wait may last. If a stage follows, the kernel then traps, which ends all work of the device's
    /// context.
    pub limit_ns: u64,
}

impl Relay {
    pub const AWAITS_REPLAY: u32 = 1;
    pub const AWAITS_BEGIN: u32 = 2;
    /// It includes the wait for the result.
    pub const DOWNLOADS: u32 = 4;
    pub const UPLOADS: u32 = 8;
}

#[derive(Clone, Copy, Default)]
struct Function {
    handle: RawFunction,
    /// In a block.
    most_threads: usize,
}

impl Kernels {
    /// The kernels of `device`. The first call loads them, which waits for the device's streams, and takes about a
    /// second unless the driver has them in its cache. If that fails, it is not tried again.
    pub fn get(device: Device) -> Result<&'static Self> {
        let count = api::device_count()?;
        let loaded = &LOADED.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect())[device.ordinal];
        let load = || Self::load(device).inspect_err(|error| tracing::warn!(%error, "calls will do without kernels"));
        loaded.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Those of the device of this `ordinal`, if they have been loaded.
    pub fn if_loaded(ordinal: usize) -> Option<&'static Self> {
        LOADED.get()?.get(ordinal)?.get()?.as_ref().ok()
    }

    /// Queues a kernel that runs the two [`MoveList`]s at `lists`, one after the other, if the word at the gate has its
    /// value by then. In either case it then writes the signal's value to its word.
    ///
    /// # Safety
    /// `stream` is of this device, which until the kernel has ended can reach the lists and those words, and has
    /// [`WORKSPACE_BYTES`] at `workspace`. That began as zeros, and only these kernels use it, one at a time. If the
    /// gate is open when the kernel starts, then until it ends the lists are left alone, and the device can reach their
    /// moves' memory, of which nothing else writes any or reads the destinations. If a move has several sources, `fold`
    /// is a type and an op that suits it, and the move holds whole elements.
    pub unsafe fn run_step(&self, stream: DeviceStream, arguments: &Step) -> Result<()> {
        let Step { lists, workspace, gate: (gate, open_value), signal, fold } = arguments;
        let (reduction, (flag, value)) = (fold.map_or(0, reduction_code), signal.unwrap_or_default());
        let parameters = [
            pointer(lists),
            pointer(gate),
            pointer(open_value),
            pointer(workspace),
            pointer(&reduction),
            pointer(&flag),
            pointer(&value),
        ];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.launch(stream, self.run_step, self.multiprocessors, self.run_step.most_threads, &parameters) }
    }

    /// Queues a kernel that folds the `bytes` at `source` into those at `destination`.
    ///
    /// # Safety
    /// `stream` is of this device. Both lie apart in its memory, are left alone until the kernel has ended, and hold
    /// whole elements of a type that suits the op.
    pub unsafe fn fold_into(
        &self,
        stream: DeviceStream,
        [destination, source]: [DeviceAddress; 2],
        bytes: usize,
        fold: (DType, Op),
    ) -> Result<()> {
        let (bytes, reduction) = (bytes as u64, reduction_code(fold));
        let parameters = [pointer(&destination), pointer(&source), pointer(&bytes), pointer(&reduction)];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.launch(stream, self.fold_into, self.multiprocessors, self.fold_into.most_threads, &parameters) }
    }

    /// Queues a kernel that runs stages of the stream's side of a [`QueuedCall`](super::QueuedCall) of one segment.
    ///
    /// # Safety
    /// `stream` is of this device, which can reach the buffers, the windows and the flags until the kernel has ended.
    /// The host uses the windows only as the flags allow.
    pub unsafe fn relay(&self, stream: DeviceStream, arguments: &Relay) -> Result<()> {
        let Relay { input, input_window, input_bytes, output_window, output, output_bytes, flags, .. } = arguments;
        // One more, since a window need not begin at a vector.
        let vectors = *input_bytes.max(output_bytes) as usize / VECTOR_BYTES + 1;
        let threads = vectors.next_multiple_of(WARP_THREADS).min(self.relay.most_threads);
        let parameters = [
            pointer(input),
            pointer(input_window),
            pointer(input_bytes),
            pointer(output_window),
            pointer(output),
            pointer(output_bytes),
            pointer(flags),
            pointer(&arguments.stages),
            pointer(&arguments.limit_ns),
        ];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.launch(stream, self.relay, 1, threads, &parameters) }
    }

    /// Queues a kernel that ends when `flag` is at least `value`, or after `limit_ns`.
    ///
    /// # Safety
    /// `stream` is of this device, which can reach `flag` until the kernel has ended.
    pub unsafe fn linger(&self, stream: DeviceStream, flag: DeviceAddress, value: u32, limit_ns: u64) -> Result<()> {
        // SAFETY: these are the kernel's parameters, and the caller vouches for the flag.
        unsafe { self.launch(stream, self.linger, 1, 1, &[pointer(&flag), pointer(&value), pointer(&limit_ns)]) }
    }

    fn load(device: Device) -> Result<Self> {
        // A driver that has these is also new enough for the PTX, and the error says which is needed.
        Library::ordering()?;
        let (api, mut module, mut multiprocessors, mut is_shared) = (Library::kernels()?, RawModule::default(), 0, 0);
        // SAFETY: the PTX ends in a null, and the results are written to locals.
        device.call("loading kernels", |_| unsafe {
            api.cuDeviceGetAttribute(&mut multiprocessors, api::ATTRIBUTE_MULTIPROCESSOR_COUNT, device.handle)
                .and_then(|| {
                    api.cuDeviceGetAttribute(&mut is_shared, api::ATTRIBUTE_USES_HOST_ADDRESSES, device.handle)
                })
                .and_then(|| api.cuModuleLoadData(&mut module, PTX.as_ptr().cast()))
        })?;
        let find = |name: &CStr| {
            let (mut handle, mut threads) = (RawFunction::default(), 0);
            // Asking for an attribute makes the driver load the function now. Left to its first launch, that could
            // wait for a stream that waits for the host.
            // SAFETY: the module is never unloaded, and the results are written to locals.
            let found = device.call("loading kernels", |_| unsafe {
                api.cuModuleGetFunction(&mut handle, module, name.as_ptr())
                    .and_then(|| api.cuFuncGetAttribute(&mut threads, api::FUNCTION_MOST_THREADS, handle))
            });
            found.map(|()| Function { handle, most_threads: threads as usize / WARP_THREADS * WARP_THREADS })
        };
        Ok(Self {
            device,
            api,
            run_step: find(c"run_step")?,
            fold_into: find(c"fold_into")?,
            relay: find(c"relay")?,
            linger: find(c"linger")?,
            multiprocessors: multiprocessors.max(1) as usize,
            share_host_addresses: is_shared != 0,
        })
    }

    /// # Safety
    /// `parameters` point to those of `function`, which is safe to run with them on `stream`.
    unsafe fn launch(
        &self,
        stream: DeviceStream,
        function: Function,
        blocks: usize,
        threads: usize,
        parameters: &[*const c_void],
    ) -> Result<()> {
        debug_assert_eq!(stream.device.ordinal, self.device.ordinal);
        let (blocks, threads, parameters) = (blocks as u32, threads as u32, parameters.as_ptr());
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        self.device.call("launching a kernel", |_| unsafe {
            self.api.cuLaunchKernel(
                function.handle,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.handle(),
                parameters,
                null(),
            )
        })
    }
}

fn reduction_code((dtype, op): (DType, Op)) -> u32 {
    (dtype as u32) << 8 | op as u32
}

fn pointer<T>(parameter: &T) -> *const c_void {
    from_ref(parameter).cast()
}

// `kernels.cu` numbers types and ops as their lists do, and the tests of the kernels check that.
const _: () = {
    let mut index = 0;
    while index < DType::ALL.len() {
        assert!(DType::ALL[index] as usize == index);
        assert!(index >= Op::ALL.len() || Op::ALL[index] as usize == index);
        index += 1;
    }
};
