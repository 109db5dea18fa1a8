//! The state behind the stand-in's functions.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, Once};
use std::thread;
use std::time::Duration;

use crate::graphs::{Branch, Graphs};
use crate::kernels::{FoldInto, Module, RelayCopy, RunStep};
use crate::memory::Allocation;
use crate::require;

pub const DEVICES: usize = 4;
/// The handle of each thread's own default stream.
const PER_THREAD: usize = 2;
/// Other handles below this all mean the current device's default stream.
const FIRST_HANDLE: usize = 16;
/// A call that would give more work than this to a stream that runs by itself blocks until there is room.
const MOST_QUEUED: usize = 128;

/// The driver's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InvalidValue = 1,
    OutOfMemory = 2,
    Deinitialized = 4,
    StubLibrary = 34,
    InvalidDevice = 101,
    InvalidContext = 201,
    PeerAccessUnsupported = 217,
    InvalidPtx = 218,
    InvalidHandle = 400,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    PeerAccessAlreadyEnabled = 704,
    PeerAccessNotEnabled = 705,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    /// Never returned: the call must wait for a stream that cannot move yet.
    Blocked,
}

pub type Outcome<T = ()> = Result<T, Status>;

#[derive(Default)]
pub struct Machine {
    /// The default streams are numbered as their devices.
    pub streams: HashMap<usize, Stream>,
    pub graphs: Graphs,
    pub modules: HashMap<usize, Module>,
    /// Each event's device, and where it was last recorded.
    pub events: HashMap<usize, (usize, Point)>,
    handles: usize,
    /// By the address that programs see.
    pub allocations: BTreeMap<usize, Allocation>,
    /// The size of each pinned range, by its address.
    pub pinned: BTreeMap<usize, usize>,
    /// The addresses of those that devices can reach by address.
    pub mapped: HashSet<usize>,
    pub peers: HashSet<[usize; 2]>,
    pub calls: HashMap<&'static str, usize>,
    pub fault: Option<Fault>,
    /// What every call fails with, if anything.
    pub refusal: Option<Status>,
    /// The device whose context has met an error, after which it runs nothing and fails every call.
    pub dead_device: Option<usize>,
    /// The devices on which a load or an unpin is waiting. No stream or event can be made there meanwhile.
    pub locked_devices: HashSet<usize>,
    /// The streams for which a copy with pageable memory is waiting. Nothing can be pinned meanwhile.
    pub pageable_copies: HashSet<usize>,
    /// The names of the [modes](crate::stand_in_set_mode) that are on.
    pub modes: HashSet<String>,
}

#[derive(Default)]
pub struct Stream {
    pub device: usize,
    pub priority: i32,
    /// Each with a number that rises in the order in which all streams were given their work.
    pub queue: VecDeque<(usize, Work)>,
    /// Whether its work runs unasked, as it must if the host follows it by flags.
    runs_by_itself: bool,
    done: usize,
    /// Whether the last query ran nothing, so that the next one will.
    is_rested: bool,
    pub capture: Option<Branch>,
    pub is_destroyed: bool,
}

/// The first `count` pieces of a stream's work.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: usize,
    pub count: usize,
}

/// Its addresses are ones that the processor can use.
#[derive(Clone, Copy)]
pub enum Work {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, value: u8, bytes: usize },
    Follow(Point),
    AwaitValue { address: usize, value: u32 },
    WriteValue { address: usize, value: u32 },
    RunStep(RunStep),
    FoldInto(FoldInto),
    RelayCopy(RelayCopy),
    EndLaunch(usize),
}

pub struct Fault {
    pub function: String,
    pub device: usize,
    pub grace: usize,
    pub times: usize,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
        let streams = (0..DEVICES).map(|device| (device, Stream { device, ..Stream::default() })).collect();
        Mutex::new(Machine { streams, handles: FIRST_HANDLE, ..Machine::default() })
    });
    MACHINE.lock().unwrap()
}

impl Machine {
    /// Counts a call, and fails it if it is to fail.
    pub fn admit(&mut self, function: &'static str, device: Option<usize>) -> Outcome {
        self.refusal.map_or(Ok(()), Err)?;
        require(!self.modes.contains("calls block"), Status::Blocked)?;
        let is_locked = device.is_some_and(|device| self.locked_devices.contains(&device));
        require(!(is_locked && function.contains("Create")), Status::Blocked)?;
        let is_of_thread = function.starts_with("cuCtx") || function.starts_with("cuThread");
        require(is_of_thread || device.is_none() || device != self.dead_device, Status::IllegalAddress)?;
        *self.calls.entry(function).or_default() += 1;
        match self.fault.as_mut().filter(|fault| fault.function == function && Some(fault.device) == device) {
            Some(Fault { grace: grace @ 1.., .. }) => *grace -= 1,
            Some(Fault { times: times @ 1.., .. }) => {
                *times -= 1;
                let takes_memory = matches!(function, "cuMemHostRegister_v2" | "cuMemAlloc_v2");
                return Err(if takes_memory { Status::OutOfMemory } else { Status::IllegalAddress });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn can_be_peers(&self, one: usize, other: usize) -> bool {
        one ^ other == 1 || (one != other && self.modes.contains("all devices are peers"))
    }

    pub fn count(&self, what: &str) -> usize {
        match what {
            "queued copies" => {
                self.queued().filter(|work| matches!(work, Work::Copy { .. } | Work::RelayCopy(_))).count()
            }
            "captured nodes" => self.graphs.nodes().count(),
            "allocations" => self.allocations.values().filter(|allocation| !allocation.is_imported).count(),
            "opened allocations" => self.allocations.values().filter(|allocation| allocation.is_imported).count(),
            "pinned bytes" => self.pinned.values().sum(),
            "pinned ranges that a child inherits" => self.inherited_ranges(),
            _ => self.calls.get(what).copied().unwrap_or(0),
        }
    }

    /// Forks, and has the child count the pinned ranges that it has mapped.
    fn inherited_ranges(&self) -> usize {
        let mut status = 0;
        // SAFETY: the child allocates nothing and makes only system calls. `msync` fails where nothing is mapped.
        unsafe {
            let is_mapped = |&(&start, &bytes): &(&usize, &usize)| libc::msync(start as _, bytes, libc::MS_ASYNC) == 0;
            match libc::fork() {
                0 => libc::_exit(self.pinned.iter().filter(is_mapped).count() as i32),
                child => assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child),
            }
        }
        libc::WEXITSTATUS(status) as usize
    }

    pub fn queued(&self) -> impl Iterator<Item = &Work> {
        self.streams.values().flat_map(|stream| &stream.queue).map(|(_, work)| work)
    }
}

/// Streams and events.
impl Machine {
    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    pub fn add_stream(&mut self, device: usize, priority: i32) -> usize {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream { device, priority, ..Stream::default() });
        handle
    }

    pub fn add_event(&mut self, device: usize) -> usize {
        let handle = self.new_handle();
        self.events.insert(handle, (device, Point { stream: device, count: 0 }));
        handle
    }

    pub fn stream(&mut self, handle: usize, device: usize) -> Outcome<&mut Stream> {
        if handle == PER_THREAD {
            self.streams.entry(key(handle, device)).or_insert_with(|| Stream { device, ..Stream::default() });
        }
        let stream = self.streams.get_mut(&key(handle, device));
        stream.filter(|stream| stream.device == device && !stream.is_destroyed).ok_or(Status::InvalidHandle)
    }

    pub fn event(&self, handle: usize) -> Outcome<(usize, Point)> {
        self.events.get(&handle).copied().ok_or(Status::InvalidHandle)
    }

    /// The point behind all of a stream's work. Asking for it spoils a capture.
    pub fn end(&mut self, handle: usize, device: usize) -> Outcome<Point> {
        let stream = self.stream(handle, device)?;
        if let Some(Branch { graph, .. }) = stream.capture {
            return Err(self.graphs.invalidate(graph));
        }
        Ok(Point { stream: key(handle, device), count: stream.done + stream.queue.len() })
    }

    /// Gives `work` to a stream, or to the graph that it is capturing.
    pub fn queue(&mut self, handle: usize, device: usize, work: Work) -> Outcome {
        self.queue_all(handle, device, [work])
    }

    /// As [`queue`](Self::queue), for the steps of one call. If that is blocked, it has queued none of them.
    pub fn queue_all(&mut self, handle: usize, device: usize, steps: impl IntoIterator<Item = Work>) -> Outcome {
        let stream = self.stream(handle, device)?;
        require(!stream.runs_by_itself || stream.queue.len() < MOST_QUEUED, Status::Blocked)?;
        steps.into_iter().try_for_each(|work| self.push_or_capture(handle, device, work))
    }

    fn push_or_capture(&mut self, handle: usize, device: usize, work: Work) -> Outcome {
        match (&mut self.streams.get_mut(&key(handle, device)).unwrap().capture, work) {
            (None, _) => self.push(handle, device, work),
            // A graph cannot wait for what is outside it.
            (Some(branch), Work::Follow(_)) => Err(self.graphs.invalidate(branch.graph)),
            (Some(branch), _) => self.graphs.add_node(branch, work),
        }
    }

    pub fn push(&mut self, handle: usize, device: usize, work: Work) -> Outcome {
        static RUNNER: Once = Once::new();
        let (number, stream) = (self.new_handle(), self.stream(handle, device)?);
        stream.queue.push_back((number, work));
        if let Work::WriteValue { .. } | Work::RunStep(_) = work {
            stream.runs_by_itself = true;
            RUNNER.call_once(|| _ = thread::Builder::new().name("streams".into()).spawn(run_streams).unwrap());
        }
        Ok(())
    }

    /// Whether `point` has been reached. Every other query moves its stream one step.
    pub fn query(&mut self, point: Point) -> Outcome {
        if self.has_reached(point) {
            return Ok(());
        }
        let stream = self.streams.get_mut(&point.stream).unwrap();
        stream.is_rested = !stream.is_rested;
        if !stream.is_rested {
            self.step(point.stream);
        }
        Err(Status::NotReady)
    }

    pub fn finish(&mut self, point: Point) -> Outcome {
        while !self.has_reached(point) {
            require(self.step(point.stream), Status::Blocked)?;
        }
        Ok(())
    }

    pub fn finish_device(&mut self, device: usize) -> Outcome {
        let own = self.streams.iter().filter(|(_, stream)| stream.device == device);
        let ends = own.map(|(&key, stream)| Point { stream: key, count: stream.done + stream.queue.len() });
        ends.collect::<Vec<_>>().into_iter().try_for_each(|end| self.finish(end))
    }

    fn has_reached(&self, point: Point) -> bool {
        self.streams[&point.stream].done >= point.count
    }

    /// Runs a stream's next piece of work, or some that it waits for, and says whether there was any.
    fn step(&mut self, key: usize) -> bool {
        let key = if self.modes.contains("one hardware queue") { self.first_in_hardware_queue(key) } else { key };
        // SAFETY: the memory was checked when the work was queued, and cannot have been freed since.
        unsafe {
            match self.streams[&key].queue[0].1 {
                Work::Copy { to, from, bytes } => (to as *mut u8).copy_from(from as *const u8, bytes),
                Work::Fill { to, value, bytes } => (to as *mut u8).write_bytes(value, bytes),
                Work::Follow(point) if !self.has_reached(point) => return self.step(point.stream),
                Work::AwaitValue { address, value }
                    if ((*(address as *const AtomicU32)).load(Ordering::SeqCst).wrapping_sub(value) as i32) < 0 =>
                {
                    return false;
                }
                Work::WriteValue { address, value } => (*(address as *const AtomicU32)).store(value, Ordering::SeqCst),
                Work::RunStep(launch) => launch.run(self),
                Work::FoldInto(launch) => launch.run(),
                Work::RelayCopy(copy) => copy.run(),
                Work::EndLaunch(graph) => self.graphs.release(graph).unwrap(),
                Work::Follow(_) | Work::AwaitValue { .. } => {}
            }
        }
        let stream = self.streams.get_mut(&key).unwrap();
        stream.queue.pop_front();
        stream.done += 1;
        stream.runs_by_itself &= !stream.queue.is_empty();
        true
    }

    /// Of the streams on the same device as this one, which has work, the one with the oldest.
    fn first_in_hardware_queue(&self, key: usize) -> usize {
        let siblings = self.streams.iter().filter(|(_, stream)| stream.device == self.streams[&key].device);
        siblings.filter_map(|(&key, stream)| Some((stream.queue.front()?.0, key))).min().unwrap().1
    }

    /// Drops the work of `device`, as an error in a kernel does.
    pub fn kill(&mut self, device: usize) {
        self.dead_device = Some(device);
        for stream in self.streams.values_mut().filter(|stream| stream.device == device) {
            (stream.done, stream.runs_by_itself) = (stream.done + stream.queue.drain(..).count(), false);
        }
    }
}

fn run_streams() {
    loop {
        let (mut machine, mut moved) = (machine(), false);
        let running = machine.streams.iter().filter(|(_, stream)| stream.runs_by_itself);
        for key in Vec::from_iter(running.map(|(&key, _)| key)) {
            moved |= !machine.streams[&key].queue.is_empty() && machine.step(key);
        }
        drop(machine);
        if moved { thread::yield_now() } else { thread::sleep(Duration::from_micros(100)) }
    }
}

fn key(handle: usize, device: usize) -> usize {
    match handle {
        // SAFETY: it has no preconditions.
        PER_THREAD => usize::MAX - DEVICES * unsafe { libc::gettid() } as usize - device,
        ..FIRST_HANDLE => device,
        _ => handle,
    }
}
