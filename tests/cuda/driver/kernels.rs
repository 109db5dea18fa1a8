//! The library's kernels, which run here as `kernels.cpp` compiles them for the host.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::machine::{Machine, Outcome, Status, Work};
use crate::require;

/// Few, since threads run one after another.
pub const MULTIPROCESSORS: i32 = 2;
pub const MOST_THREADS: u32 = 96;
const NAMES: [&str; 4] = ["run_step", "fold_into", "relay", "linger"];

/// Each is a count of words, and room for those.
type Lists = [[u64; 4096]; 2];

unsafe extern "C" {
    fn run_moves_on_host(moves: *const u64, words: u32, reduction: u32, threads: u32);
    fn relay_on_host(buffer: u64, window: u64, bytes: u32, is_upload: bool, threads: u32);
}

pub struct Module {
    device: usize,
    /// The handles of the functions in [`NAMES`].
    functions: [usize; NAMES.len()],
}

/// A launch of `run_step`, but for its signal. The addresses in its lists are a device's, and are checked when it runs.
#[derive(Clone, Copy)]
pub struct RunStep {
    pub lists: usize,
    pub gate: usize,
    open_value: u32,
    workspace: usize,
    reduction: u32,
    device: usize,
    threads: u32,
}

/// A launch of `fold_into`.
#[derive(Clone, Copy)]
pub struct FoldInto {
    pub destination: usize,
    pub source: usize,
    bytes: usize,
    reduction: u32,
    threads: u32,
}

/// One of the two copies of `relay`.
#[derive(Clone, Copy)]
pub struct RelayCopy {
    pub buffer: usize,
    pub window: usize,
    bytes: u32,
    is_upload: bool,
    threads: u32,
}

impl Machine {
    /// Takes only PTX that has the library's kernels.
    pub fn load_module(&mut self, ptx: &str, device: usize) -> Outcome<usize> {
        require(NAMES.iter().all(|name| ptx.contains(&format!(".entry {name}("))), Status::InvalidPtx)?;
        let (handle, functions) = (self.new_handle(), NAMES.map(|_| self.new_handle()));
        self.modules.insert(handle, Module { device, functions });
        Ok(handle)
    }

    pub fn function(&self, module: usize, name: &str) -> Outcome<usize> {
        let index = NAMES.iter().position(|&known| known == name).ok_or(Status::NotFound)?;
        Ok(self.modules.get(&module).ok_or(Status::InvalidHandle)?.functions[index])
    }

    /// Queues `function` for a grid of `blocks`, each of `threads`.
    ///
    /// # Safety
    /// `parameters` points to pointers to the function's parameters.
    pub unsafe fn launch_kernel(
        &mut self,
        function: usize,
        [blocks, threads]: [u32; 2],
        parameters: *const *const c_void,
        stream: usize,
        device: usize,
    ) -> Outcome {
        let mut own = self.modules.values().filter(|module| module.device == device);
        let index = own.find_map(|module| module.functions.iter().position(|&handle| handle == function));
        require(blocks > 0 && (1..=MOST_THREADS).contains(&threads), Status::InvalidValue)?;
        // SAFETY: each is used only for a parameter of its size.
        let (wide, narrow) = unsafe {
            (|index| *(*parameters.add(index)).cast::<usize>(), |index| *(*parameters.add(index)).cast::<u32>())
        };
        let name = NAMES[index.ok_or(Status::InvalidHandle)?];
        if name == "linger" {
            // It only takes time.
            self.in_kernel(wide(0), 4, device);
            return Ok(());
        }
        if name == "run_step" {
            require(threads >= 64 && threads.is_multiple_of(32), Status::InvalidValue)?;
            let (lists, gate, open_value, workspace, reduction) = (wide(0), wide(1), narrow(2), wide(3), narrow(4));
            let launch = RunStep { lists, gate, open_value, workspace, reduction, device, threads: blocks * threads };
            let signal = (wide(5) != 0)
                .then(|| Work::WriteValue { address: self.in_kernel(wide(5), 4, device), value: narrow(6) });
            return self.queue_all(stream, device, [Work::RunStep(launch)].into_iter().chain(signal));
        }
        if name == "fold_into" {
            let ([destination, source, bytes], threads) = ([0, 1, 2].map(wide), blocks * threads);
            require(threads.is_multiple_of(32) && destination.abs_diff(source) >= bytes, Status::InvalidValue)?;
            let [destination, source] = [destination, source].map(|address| self.in_kernel(address, bytes, device));
            let launch = FoldInto { destination, source, bytes, reduction: narrow(3), threads };
            return self.queue_all(stream, device, [Work::FoldInto(launch)]);
        }
        require(blocks == 1, Status::InvalidValue)?;
        let copy = |buffer, window, bytes: u32, is_upload| {
            let [buffer, window] = [buffer, window].map(|address| self.in_kernel(address, bytes as usize, device));
            (bytes > 0).then_some(Work::RelayCopy(RelayCopy { buffer, window, bytes, is_upload, threads }))
        };
        let (download, upload) = (copy(wide(0), wide(1), narrow(2), false), copy(wide(4), wide(3), narrow(5), true));
        let flags = self.in_kernel(wide(6), 12, device);
        self.queue_all(stream, device, relay(flags, narrow(7), download, upload))
    }

    /// Where the processor finds the `bytes` that a kernel uses at `address`.
    fn in_kernel(&self, address: usize, bytes: usize, device: usize) -> usize {
        self.reachable(address, bytes, device).unwrap_or_else(|| {
            abort(&format!(
                "a kernel on device {device} uses {bytes} bytes at {address:#x}, which are neither live device memory \
                 that it may reach nor pinned and mapped host memory"
            ))
        })
    }
}

impl RunStep {
    pub fn run(self, machine: &Machine) {
        let find = |address: usize, bytes: usize| machine.in_kernel(address, bytes, self.device);
        // SAFETY: `find` checks each range, and the host leaves the lists alone while the gate is open.
        let lists = unsafe {
            if *(find(self.workspace, 8 + size_of::<Lists>()) as *const u64) != 0 {
                abort("a step's workspace has not been cleared");
            }
            if (*(find(self.gate, 4) as *const AtomicU32)).load(Ordering::SeqCst) != self.open_value {
                return;
            }
            &*(find(self.lists, size_of::<Lists>()) as *const Lists)
        };
        for [count, words @ ..] in lists {
            let words = words.get(..*count as usize).unwrap_or_else(|| abort(&format!("a list has {count} words")));
            self.run_list(machine, words.into());
        }
    }

    fn run_list(self, machine: &Machine, mut words: Vec<u64>) {
        let find = |address: usize, bytes: usize| machine.in_kernel(address, bytes, self.device);
        let mut rest = &mut words[..];
        while !rest.is_empty() {
            let (destination, bytes, count, after) = match rest {
                [to, bytes, count @ 1..=16, after @ ..] if *count as usize <= after.len() => {
                    (to, *bytes, *count, after)
                }
                _ => abort("a list has a move that is cut short, or has not from 1 to 16 sources"),
            };
            let sources;
            (sources, rest) = after.split_at_mut(count as usize);
            if sources.iter().any(|source| (1..bytes).contains(&source.abs_diff(*destination))) {
                abort("a move's destination partly overlaps one of its sources");
            }
            let is_lost = machine.modes.contains("peer access loses data")
                && sources.iter().any(|&source| machine.is_on_peer(source as usize, self.device));
            for address in sources.iter_mut().chain([&mut *destination]) {
                *address = find(*address as usize, bytes as usize) as u64;
            }
            if is_lost {
                sources.fill(*destination);
            }
        }
        // SAFETY: the list is well formed, and all its memory is live.
        unsafe { run_moves_on_host(words.as_ptr(), words.len() as u32, self.reduction, self.threads) };
    }
}

impl FoldInto {
    /// # Safety
    /// Its memory is still live.
    pub unsafe fn run(self) {
        let words = [self.destination, self.bytes, 2, self.destination, self.source].map(|word| word as u64);
        // SAFETY: the caller's promise.
        unsafe { run_moves_on_host(words.as_ptr(), words.len() as u32, self.reduction, self.threads) };
    }
}

impl RelayCopy {
    /// # Safety
    /// Its memory is still live.
    pub unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe { relay_on_host(self.buffer as u64, self.window as u64, self.bytes, self.is_upload, self.threads) }
    }
}

/// The steps of `relay`, whose own waits would hold up the whole machine. These have no deadline.
fn relay(flags: usize, stages: u32, download: Option<Work>, upload: Option<Work>) -> Vec<Work> {
    let [host, stream, is_ready] = [0, 4, 8].map(|offset| flags + offset);
    let [awaits_replay, awaits_begin, downloads, uploads] = [1, 2, 4, 8].map(|stage| stages & stage != 0);
    let wait = |address, value| Some(Work::AwaitValue { address, value });
    let write = |value| Some(Work::WriteValue { address: stream, value });
    let steps = [
        (awaits_replay, wait(is_ready, 1)),
        (awaits_replay, write(1)),
        (awaits_begin, wait(host, 1)),
        (downloads, download),
        (downloads, write(2)),
        (downloads && uploads, wait(host, 2)),
        (uploads, upload),
        (uploads, write(3)),
    ];
    steps.into_iter().filter_map(|(is_run, work)| work.filter(|_| is_run)).collect()
}

/// A panic on the thread that runs streams would end only that thread.
fn abort(message: &str) -> ! {
    eprintln!("the stand-in driver: {message}");
    std::process::abort()
}
