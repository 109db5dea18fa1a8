//! The driver under test, and what tests do with it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use allhands::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr, sys};
use allhands::testing::Harness;
use allhands::{Builder, DType, Place, RawBuffer, Transport, cuda};

/// Long enough for a call that ignores a held stream to have finished.
pub const MOMENT: Duration = Duration::from_millis(300);

/// Set for a test that runs as the child of itself, to something that the two agree on.
pub const CHILD: &str = "CUDA_TEST_CHILD";

/// A command that runs `test` alone, with [`CHILD`] set to `value`.
pub fn child(test: &str, value: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env(CHILD, value);
    command
}

/// Runs `test` in a child, unless this is that child.
pub fn has_run_as_child(test: &str) -> bool {
    let is_parent = std::env::var_os(CHILD).is_none();
    if is_parent {
        let output = child(test, "1").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    is_parent
}

/// Loads the driver. Tests hold what this returns, so that they have the devices and their counts to themselves.
pub fn begin() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(driver) = stand_in() {
        driver.fail(c"", 0, 0, 0);
        driver.kill(usize::MAX);
        let modes = [c"calls block", c"one hardware queue", c"all devices are peers", c"peer access loses data"];
        modes.into_iter().for_each(|mode| driver.set_mode(mode, false));
    }
    // Groups that queue calls free memory in the background. That would upset the next test's counts, and on a real
    // device it would wait for that test's streams and hold up its other threads.
    eventually(|| !has_thread("allhands-unpin") && !has_thread("allhands-setup"));
    turn
}

/// The stand-in's controls.
#[derive(Clone, Copy)]
pub struct StandIn(usize);

/// The stand-in, unless the tests are on a real GPU.
pub fn stand_in() -> Option<StandIn> {
    static LIBRARY: OnceLock<Option<StandIn>> = OnceLock::new();
    *LIBRARY.get_or_init(|| {
        if std::env::var_os("REAL_GPU").is_some_and(|value| !value.is_empty() && value != "0") {
            return None;
        }
        let library = open(stand_in_path());
        // `build.rs` says what this is for.
        open(concat!(env!("OUT_DIR"), "/alias.so").into());
        Some(StandIn(library as usize))
    })
}

pub fn stand_in_path() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so")
}

fn open(path: PathBuf) -> *mut c_void {
    let path = CString::new(path.into_os_string().into_vec()).unwrap();
    // SAFETY: the library is this package's.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot load {path:?}");
    library
}

/// The stand-in, for a test that `needs` something of it and is skipped on a real GPU.
pub fn stand_in_for(needs: &str) -> Option<StandIn> {
    stand_in().or_else(|| {
        println!("skipped: it needs the stand-in driver for {needs}");
        None
    })
}

impl StandIn {
    /// Makes `function` fail on `device` after `grace` more calls, the next `times` times.
    pub fn fail(self, function: &CStr, device: usize, grace: usize, times: usize) {
        self.control::<extern "C" fn(*const c_char, usize, usize, usize)>(c"stand_in_fail")(
            function.as_ptr(),
            device,
            grace,
            times,
        );
    }

    pub fn count(self, what: &CStr) -> usize {
        self.control::<extern "C" fn(*const c_char) -> usize>(c"stand_in_count")(what.as_ptr())
    }

    pub fn set_mode(self, mode: &CStr, is_on: bool) {
        self.control::<extern "C" fn(*const c_char, bool)>(c"stand_in_set_mode")(mode.as_ptr(), is_on);
    }

    pub fn kill(self, device: usize) {
        self.control::<extern "C" fn(usize)>(c"stand_in_kill")(device);
    }

    pub fn unload(self) {
        self.control::<extern "C" fn()>(c"stand_in_unload")();
    }

    pub fn become_stub(self) {
        self.control::<extern "C" fn()>(c"stand_in_become_stub")();
    }

    fn control<F>(self, name: &CStr) -> F {
        // SAFETY: the library stays loaded, and callers give the function's type.
        unsafe { std::mem::transmute_copy::<*mut c_void, F>(&libc::dlsym(self.0 as _, name.as_ptr())) }
    }
}

/// A new stream on the device for `rank`. Ranks share devices where there are too few.
pub fn stream(rank: usize) -> Arc<CudaStream> {
    let context = CudaContext::new(rank % cuda::device_count().unwrap()).unwrap();
    // cudarc synchronises the device when a context that tracks events makes its first stream.
    // SAFETY: the context has no buffers yet.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    // SAFETY: as above.
    unsafe { context.enable_event_tracking() };
    // The stand-in needs none of it, and would count its calls.
    if stand_in().is_none() {
        allhands::testing::prepare_stream(&stream).unwrap();
    }
    stream
}

pub fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> CudaSlice<T> {
    let buffer = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    buffer
}

pub fn download<T: DeviceRepr>(buffer: &CudaSlice<T>) -> Vec<T> {
    // The copy would wait too, but keep peers from pinning memory meanwhile.
    buffer.stream().synchronize().unwrap();
    let values = buffer.stream().clone_dtoh(buffer).unwrap();
    buffer.stream().synchronize().unwrap();
    values
}

/// The elements of `buffer` in these `parts`, as a tensor would be passed. It must outlive what this returns.
pub fn raw(buffer: &CudaSlice<i32>, parts: &[(usize, usize)]) -> RawBuffer {
    let (stream, address) = (buffer.stream(), address(buffer));
    let regions: Vec<_> = parts.iter().map(|&(start, count)| ((address + 4 * start) as *mut u8, count)).collect();
    let place = Place::cuda(buffer.ordinal(), stream.cu_stream() as usize);
    // SAFETY: the tests keep the buffer and leave it alone during calls.
    unsafe { RawBuffer::new(&regions, DType::I32, place, ()) }.unwrap()
}

pub fn address<T>(buffer: &CudaSlice<T>) -> usize {
    buffer.device_ptr(buffer.stream()).0 as usize
}

/// Values that differ by rank and by position.
pub fn values(rank: usize, count: usize) -> Vec<i32> {
    (0..count).map(|index| ((index * 31 + rank * 7919) % 65_521) as i32).collect()
}

/// The sum of [`values`] over the first `ranks` ranks.
pub fn sums(ranks: usize, count: usize) -> Vec<i32> {
    let add = |sums: Vec<i32>, rank| sums.iter().zip(values(rank, count)).map(|(sum, value)| sum + value).collect();
    (0..ranks).fold(vec![0; count], add)
}

/// Jobs of `ranks` over shared memory and over TCP.
pub fn transports(ranks: usize, configure: fn(Builder) -> Builder) -> [Harness; 2] {
    [Transport::Auto, Transport::Tcp]
        .map(|transport| Harness::new(ranks).configure(move |builder| configure(builder.transport(transport))))
}

/// The least pinned memory, with which a short message has many segments.
pub fn cramped(builder: Builder) -> Builder {
    builder.pinned_memory(1 << 20)
}

/// As [`cramped`], with started calls in stream order.
pub fn ordered(builder: Builder) -> Builder {
    cramped(builder).stream_ordered(true)
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition has not come true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn has_thread(name: &str) -> bool {
    let mut threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|found| found.trim() == name))
}

/// Keeps a stream from running what is queued after this was made, until it is dropped.
pub struct Hold(&'static AtomicU32);

impl Hold {
    pub fn new(stream: &CudaStream) -> Self {
        Self::pinned(stream).put(stream)
    }

    /// One that is on no stream yet. Pinning may wait for a stream that is held.
    pub fn pinned(stream: &CudaStream) -> Self {
        #[repr(align(4096))]
        struct Page(AtomicU32);
        // It is never freed, since unpinning waits for the device.
        let flag = &Box::leak(Box::new(Page(0.into()))).0;
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the page lives for ever, and with unified addressing a device sees it at the same address.
        unsafe {
            sys::cuMemHostRegister_v2(flag.as_ptr().cast(), 4096, sys::CU_MEMHOSTREGISTER_DEVICEMAP).result().unwrap();
        }
        Self(flag)
    }

    pub fn put(self, stream: &CudaStream) -> Self {
        // SAFETY: the flag is pinned, and lives for ever.
        unsafe { sys::cuStreamWaitValue32_v2(stream.cu_stream(), self.0.as_ptr() as u64, 1, 0) }.result().unwrap();
        self
    }

    /// Lets go after a [`MOMENT`], from another thread.
    pub fn release_soon(self) {
        self.release_after(MOMENT);
    }

    pub fn release_after(self, delay: Duration) {
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            drop(self);
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

#[track_caller]
pub fn assert_says(error: &allhands::Error, kind: allhands::ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "expected {kind:?} with {words:?}: {error:?}");
}
