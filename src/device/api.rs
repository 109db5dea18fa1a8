//! The functions of NVIDIA's driver that are used here, and the loading of its library.
//!
//! cudarc declares them too, but it always opens `libcuda.so` first. Where the toolkit's stubs are on the library path,
//! that is a stub whose every function fails.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use crate::{Error, ErrorKind, Result};

/// The driver's own name, and then the name that programs are linked against, for a system that has only that.
const LIBRARIES: [&CStr; 2] = [c"libcuda.so.1", c"libcuda.so"];
const OLDEST_VERSION: c_int = 11_040;

pub(super) const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_uint = 16;
pub(super) const ATTRIBUTE_USES_HOST_ADDRESSES: c_uint = 91;
pub(super) const CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const CAPTURE_STATUS_ACTIVE: c_uint = 1;
pub(super) const CAPTURE_STATUS_NONE: c_uint = 0;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const FUNCTION_MOST_THREADS: c_uint = 0;
pub(super) const HOST_REGISTER_DEVICE_MAP: c_uint = 2;
pub(super) const HOST_REGISTER_PORTABLE: c_uint = 1;
pub(super) const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub(super) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(super) const MEMORY_TYPE_HOST: c_uint = 1;
pub(super) const NO_DESTRUCTOR_SYNC: c_uint = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const WAIT_UNTIL_AT_LEAST: c_uint = 0;
pub(super) const WRITE_AFTER_BARRIER: c_uint = 0;

/// Set when the driver is first asked for.
static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

/// The driver, loaded and started.
pub(super) struct Library {
    pub api: Api,
    /// Or the name of one that the driver lacks.
    ordering: Result<OrderingApi, &'static str>,
    /// Likewise.
    kernels: Result<KernelApi, &'static str>,
    /// At least one.
    pub device_count: usize,
    /// What each device is called in every process, whichever devices that sees. Empty without the [`KernelApi`].
    pub uuids: Vec<Uuid>,
}

/// A `CUresult`. It is no enum, since a newer driver may have more of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub c_uint);

/// A `CUcontext`. Any thread may use this handle and those below, so they are kept as numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct RawContext(pub usize);

/// A `CUstream`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(crate) struct Stream(pub usize);

/// A `CUevent`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct RawEvent(usize);

/// A `CUgraph`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct RawGraph(usize);

/// A `CUuserObject`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct RawUserObject(usize);

/// A `CUmodule`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct RawModule(usize);

/// A `CUfunction`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(super) struct RawFunction(usize);

/// A `CUipcMemHandle`, by which another process can open an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct IpcHandle(pub [u8; 64]);

/// A `CUuuid`.
pub(super) type Uuid = [u8; 16];

/// A `CUdeviceptr`.
pub(super) type DeviceAddress = u64;

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct Copy2D {
    pub source: Rows,
    pub destination: Rows,
    pub row_bytes: usize,
    pub rows: usize,
}

/// One end of a [`Copy2D`].
#[derive(Default)]
#[repr(C)]
pub(super) struct Rows {
    pub origin: [usize; 2],
    pub memory_type: c_uint,
    pub host: usize,
    pub device: DeviceAddress,
    pub array: usize,
    pub pitch: usize,
}

/// Defines a table of functions, with a method for each. They have NVIDIA's names, arguments and contracts.
macro_rules! functions {
    ($(#[$doc:meta])* struct $table:ident; $(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// Looks every function up, or names one that is missing.
            ///
            /// # Safety
            /// `library` is an open CUDA driver, and is never closed.
            unsafe fn find(library: *mut c_void) -> Result<Self, &'static str> {
                // SAFETY: the names end in a null, and the functions have these types. A null address is `None`.
                Ok(Self {$($name: unsafe {
                    let address = libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast());
                    std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> Status>>(address)
                }.ok_or(stringify!($name))?,)*})
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Status {
                // SAFETY: the caller keeps the function's contract.
                unsafe { (self.$name)($($argument),*) }
            })*
        }
    };
}

functions! {
    /// The functions that every driver must have.
    struct Api;

    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorName(status: Status, name: *mut *const c_char);
    fn cuGetErrorString(status: Status, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
    fn cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut RawContext, device: c_int);

    fn cuCtxGetCurrent(context: *mut RawContext);
    fn cuCtxSetCurrent(context: RawContext);
    fn cuCtxPushCurrent_v2(context: RawContext);
    fn cuCtxPopCurrent_v2(context: *mut RawContext);
    fn cuCtxEnablePeerAccess(peer: RawContext, flags: c_uint);
    fn cuCtxGetStreamPriorityRange(lowest: *mut c_int, highest: *mut c_int);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    fn cuStreamCreateWithPriority(stream: *mut Stream, flags: c_uint, priority: c_int);
    fn cuStreamGetPriority(stream: Stream, priority: *mut c_int);
    fn cuStreamIsCapturing(stream: Stream, status: *mut c_uint);
    fn cuStreamQuery(stream: Stream);
    fn cuStreamSynchronize(stream: Stream);
    fn cuStreamDestroy_v2(stream: Stream);

    fn cuEventCreate(event: *mut RawEvent, flags: c_uint);
    fn cuEventRecord(event: RawEvent, stream: Stream);
    fn cuEventQuery(event: RawEvent);
    fn cuEventDestroy_v2(event: RawEvent);

    fn cuMemHostRegister_v2(memory: *mut u8, bytes: usize, flags: c_uint);
    fn cuMemHostUnregister(memory: *mut u8);
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: DeviceAddress, bytes: usize, stream: Stream);
    fn cuMemcpyHtoDAsync_v2(to: DeviceAddress, from: *const u8, bytes: usize, stream: Stream);
    fn cuMemcpyDtoDAsync_v2(to: DeviceAddress, from: DeviceAddress, bytes: usize, stream: Stream);
    fn cuMemcpy2DAsync_v2(copy: *const Copy2D, stream: Stream);
    fn cuMemcpyPeerAsync(
        to: DeviceAddress, reader: RawContext, from: DeviceAddress, owner: RawContext, bytes: usize, stream: Stream
    );
}

functions! {
    /// The functions for calls in streams and graphs, which need a driver for CUDA 11.7.
    struct OrderingApi;

    fn cuMemHostGetDevicePointer_v2(address: *mut DeviceAddress, memory: *mut u8, flags: c_uint);
    fn cuStreamWaitEvent(stream: Stream, event: RawEvent, flags: c_uint);
    fn cuStreamWaitValue32_v2(stream: Stream, address: DeviceAddress, value: u32, flags: c_uint);
    fn cuStreamWriteValue32_v2(stream: Stream, address: DeviceAddress, value: u32, flags: c_uint);

    fn cuStreamGetCaptureInfo_v2(
        stream: Stream, status: *mut c_uint, id: *mut u64, graph: *mut RawGraph, nodes: *mut usize, count: *mut usize
    );
    fn cuUserObjectCreate(
        object: *mut RawUserObject, value: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), references: c_uint,
        flags: c_uint
    );
    fn cuUserObjectRelease(object: RawUserObject, references: c_uint);
    fn cuGraphRetainUserObject(graph: RawGraph, object: RawUserObject, references: c_uint, flags: c_uint);
}

functions! {
    /// The functions for kernels, and for device memory that processes share.
    struct KernelApi;

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    fn cuDeviceGetUuid_v2(uuid: *mut Uuid, device: c_int);

    fn cuModuleLoadData(module: *mut RawModule, image: *const c_char);
    fn cuModuleGetFunction(function: *mut RawFunction, module: RawModule, name: *const c_char);
    fn cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: RawFunction);
    fn cuLaunchKernel(
        function: RawFunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads_x: c_uint,
        threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint, stream: Stream, parameters: *const *const c_void,
        extra: *const *const c_void
    );

    fn cuMemAlloc_v2(address: *mut DeviceAddress, bytes: usize);
    fn cuMemFree_v2(address: DeviceAddress);
    fn cuMemsetD8Async(address: DeviceAddress, value: u8, bytes: usize, stream: Stream);
    fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: DeviceAddress);
    fn cuIpcOpenMemHandle_v2(address: *mut DeviceAddress, handle: IpcHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(address: DeviceAddress);
}

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NOT_READY: Self = Self(600);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);

    /// Makes the `next` call if this one has succeeded.
    pub fn and_then(self, next: impl FnOnce() -> Self) -> Self {
        if self == Self::SUCCESS { next() } else { self }
    }
}

impl Api {
    /// "CUDA_ERROR_OUT_OF_MEMORY (out of memory)".
    pub fn describe(&self, status: Status) -> String {
        let (mut name, mut text) = (null(), null());
        // SAFETY: the results are written to locals, and on success they are static strings.
        unsafe {
            match self.cuGetErrorName(status, &mut name).and_then(|| self.cuGetErrorString(status, &mut text)) {
                Status::SUCCESS => {
                    format!("{} ({})", CStr::from_ptr(name).to_string_lossy(), CStr::from_ptr(text).to_string_lossy())
                }
                _ => format!("error {}", status.0),
            }
        }
    }
}

impl Library {
    /// The driver, which the first call loads for the life of the process.
    pub fn get() -> Result<&'static Self> {
        let load = || Self::load().map_err(|reason| device_error(format!("CUDA is not available: {reason}")));
        LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Its functions for calls in streams and graphs.
    pub fn ordering() -> Result<&'static OrderingApi> {
        let too_old = |name| device_error(format!("the driver lacks {name}, which came with CUDA 11.7"));
        Self::get()?.ordering.as_ref().map_err(too_old)
    }

    /// Its functions for kernels and for shared device memory.
    pub fn kernels() -> Result<&'static KernelApi> {
        Self::get()?.kernels.as_ref().map_err(|name| device_error(format!("the driver lacks {name}")))
    }

    /// The driver, if it has been loaded.
    pub fn loaded() -> Option<&'static Self> {
        LIBRARY.get()?.as_ref().ok()
    }

    fn load() -> Result<Self, String> {
        if cfg!(not(feature = "cuda-unversioned")) {
            return Err("allhands was built without its `cuda` feature".into());
        }
        let library = open()?;
        // SAFETY: the library is the driver, and nothing closes it.
        let (api, ordering, kernels) =
            unsafe { (Api::find(library), OrderingApi::find(library), KernelApi::find(library)) };
        let api =
            api.map_err(|name| format!("the driver lacks {name}, and one for CUDA 11.4 is the oldest that will do"))?;
        let (mut version, mut count) = (0, 0);
        // SAFETY: the results are written to locals.
        let status = unsafe {
            api.cuInit(0)
                .and_then(|| api.cuDriverGetVersion(&mut version))
                .and_then(|| api.cuDeviceGetCount(&mut count))
        };
        match status {
            Status::SUCCESS if version < OLDEST_VERSION => Err(format!(
                "the driver is for CUDA {}.{}, and 11.4 is the oldest",
                version / 1000,
                version % 1000 / 10
            )),
            Status::SUCCESS if count < 1 => Err("the driver sees no device".into()),
            Status::SUCCESS => {
                let uuids = kernels
                    .as_ref()
                    .ok()
                    .and_then(|kernels| (0..count).map(|ordinal| uuid(&api, kernels, ordinal)).collect());
                Ok(Self { api, ordering, kernels, device_count: count as usize, uuids: uuids.unwrap_or_default() })
            }
            Status::STUB_LIBRARY => {
                let advice = "install the NVIDIA driver, or take the toolkit's `stubs` folder off LD_LIBRARY_PATH";
                Err(format!("the CUDA toolkit's stub was loaded in the driver's place; {advice}"))
            }
            status => Err(format!("the driver does not start: {}", api.describe(status))),
        }
    }
}

/// Loads the driver and counts its devices, of which there is then at least one.
pub(crate) fn device_count() -> Result<usize> {
    Library::get().map(|library| library.device_count)
}

pub(super) fn device_error(message: String) -> Error {
    Error::new(ErrorKind::Device, [], message)
}

fn uuid(api: &Api, kernels: &KernelApi, ordinal: c_int) -> Option<Uuid> {
    let (mut device, mut uuid) = (0, Uuid::default());
    // SAFETY: the driver has started, and the results are written to locals.
    let status =
        unsafe { api.cuDeviceGet(&mut device, ordinal).and_then(|| kernels.cuDeviceGetUuid_v2(&mut uuid, device)) };
    (status == Status::SUCCESS).then_some(uuid)
}

/// Opens the first of the [`LIBRARIES`] that can be, or says why the first cannot.
fn open() -> Result<*mut c_void, String> {
    let mut first_reason = None;
    for name in LIBRARIES {
        // SAFETY: the name ends in a null, and opening the driver runs nothing but its own initialisers.
        let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) };
        if !library.is_null() {
            return Ok(library);
        }
        // SAFETY: after a failure, this thread's message is a string or null.
        let reason =
            unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) };
        first_reason = first_reason.or(reason);
    }
    Err(format!("the NVIDIA driver cannot be loaded ({})", first_reason.unwrap_or_default()))
}

// The numbers and the layout above are those of cudarc's bindings, which are generated from NVIDIA's header.
#[cfg(feature = "cuda")]
const _: () = {
    use std::mem::offset_of;

    use cudarc::driver::sys::{self, CUDA_MEMCPY2D, CUresult};

    assert!(
        ATTRIBUTE_MULTIPROCESSOR_COUNT == sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as c_uint
    );
    assert!(
        ATTRIBUTE_USES_HOST_ADDRESSES
            == sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as c_uint
    );
    assert!(FUNCTION_MOST_THREADS == sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK as c_uint);
    assert!(IPC_LAZY_ENABLE_PEER_ACCESS == sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint);
    assert!(size_of::<IpcHandle>() == size_of::<sys::CUipcMemHandle>());
    assert!(CAPTURE_MODE_RELAXED == sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint);
    assert!(CAPTURE_STATUS_NONE == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint);
    assert!(CAPTURE_STATUS_ACTIVE == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint);
    assert!(HOST_REGISTER_DEVICE_MAP == sys::CU_MEMHOSTREGISTER_DEVICEMAP);
    assert!(NO_DESTRUCTOR_SYNC == sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint);
    assert!(WAIT_UNTIL_AT_LEAST == sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as c_uint);
    assert!(WRITE_AFTER_BARRIER == sys::CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as c_uint);
    assert!(EVENT_DISABLE_TIMING == sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint);
    assert!(HOST_REGISTER_PORTABLE == sys::CU_MEMHOSTREGISTER_PORTABLE);
    assert!(MEMORY_TYPE_DEVICE == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint);
    assert!(MEMORY_TYPE_HOST == sys::CUmemorytype::CU_MEMORYTYPE_HOST as c_uint);
    assert!(STREAM_NON_BLOCKING == sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint);
    assert!(Status::OUT_OF_MEMORY.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_uint);
    assert!(Status::STUB_LIBRARY.0 == CUresult::CUDA_ERROR_STUB_LIBRARY as c_uint);
    assert!(Status::NOT_READY.0 == CUresult::CUDA_ERROR_NOT_READY as c_uint);
    assert!(Status::PEER_ACCESS_ALREADY_ENABLED.0 == CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as c_uint);
    assert!(Status::STREAM_CAPTURE_IMPLICIT.0 == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as c_uint);
    assert!(size_of::<Copy2D>() == size_of::<CUDA_MEMCPY2D>());
    assert!(offset_of!(Copy2D, source.host) == offset_of!(CUDA_MEMCPY2D, srcHost));
    assert!(offset_of!(Copy2D, destination.device) == offset_of!(CUDA_MEMCPY2D, dstDevice));
    assert!(offset_of!(Copy2D, row_bytes) == offset_of!(CUDA_MEMCPY2D, WidthInBytes));
};
