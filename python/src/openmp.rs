//! Lends torch's OpenMP threads to large calls on the main thread.
//!
//! They spin after each of torch's operators, on the very cores that the library's own helpers would want.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fs, mem};

use allhands_transport::{ForeignPool, os};

/// The bit of a process's flags that Linux sets at `fork` and clears at `exec`.
const PF_FORKNOEXEC: u64 = 0x40;

type Query = unsafe extern "C" fn() -> c_int;
/// `GOMP_parallel(body, argument, threads, flags)`. LLVM's and Intel's runtimes have it too.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The OpenMP runtime that torch was linked with.
struct OpenMp {
    parallel: Parallel,
    max_threads: Query,
    thread_count: Query,
    thread_index: Query,
}

/// Torch's threads, if it is loaded and they are safe to use.
pub fn of_torch() -> Option<Arc<dyn ForeignPool>> {
    // A child of `fork` has none of its parent's threads, and GNU's runtime would wait for them for ever.
    if !is_known_not_to_be_forked() {
        return None;
    }
    // SAFETY: this loads nothing. The handle is never closed, so the functions stay valid.
    let torch = unsafe { libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let torch = NonNull::new(torch)?;
    // SAFETY: the handle is valid. The search includes the libraries that torch depends on.
    let find = |name: &CStr| NonNull::new(unsafe { libc::dlsym(torch.as_ptr(), name.as_ptr()) });
    // SAFETY: OpenMP's specification and GNU's ABI give the functions of these names these types.
    unsafe {
        let query = |name| find(name).map(|found| mem::transmute::<NonNull<c_void>, Query>(found));
        Some(Arc::new(OpenMp {
            parallel: mem::transmute::<NonNull<c_void>, Parallel>(find(c"GOMP_parallel")?),
            max_threads: query(c"omp_get_max_threads")?,
            thread_count: query(c"omp_get_num_threads")?,
            thread_index: query(c"omp_get_thread_num")?,
        }))
    }
}

// SAFETY: a parallel region runs its body once on each thread of its team, and ends when all have.
unsafe impl ForeignPool for OpenMp {
    /// Each thread leads a team of its own, and one that has none would be given new threads.
    fn size(&self) -> usize {
        // SAFETY: it takes no arguments, and any thread may call it.
        if os::is_main_thread() == Some(true) { unsafe { (self.max_threads)() as usize } } else { 1 }
    }

    /// It always asks for the whole team, since GNU's runtime ends the threads that a smaller one leaves out.
    fn run(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        type Region<'a> = (&'a OpenMp, &'a (dyn Fn(usize, usize) + Sync));
        unsafe extern "C" fn body(region: *mut c_void) {
            // SAFETY: the argument is the `region` below, which outlives the parallel region.
            unsafe {
                let (runtime, work) = *region.cast::<Region>();
                work((runtime.thread_index)() as usize, (runtime.thread_count)() as usize);
            }
        }
        let mut region: Region = (self, work);
        // SAFETY: `body` takes this argument.
        unsafe { (self.parallel)(body, (&raw mut region).cast(), 0, 0) };
    }
}

/// Sandboxes that imitate Linux report no flags at all, which says nothing either way.
fn is_known_not_to_be_forked() -> bool {
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The flags are the seventh field after the program's name, which may itself hold spaces and brackets.
    let flags = status.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags != 0 && flags & PF_FORKNOEXEC == 0)
}
