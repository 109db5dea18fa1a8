//! The state behind the stand-in's functions.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::require;

pub const DEVICES: usize = 4;
/// Handles below this all mean the current device's default stream.
const FIRST_HANDLE: usize = 16;

/// The driver's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InvalidValue = 1,
    OutOfMemory = 2,
    Deinitialized = 4,
    StubLibrary = 34,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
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
    streams: HashMap<usize, Stream>,
    /// Each event's device, and where it was last recorded.
    pub events: HashMap<usize, (usize, Point)>,
    handles: usize,
    /// By the address that programs see.
    allocations: BTreeMap<usize, Allocation>,
    /// The size of each pinned range, by its address.
    pinned: BTreeMap<usize, usize>,
    pub peers: HashSet<[usize; 2]>,
    calls: HashMap<&'static str, usize>,
    pub fault: Option<Fault>,
    /// What every call fails with, if anything.
    pub refusal: Option<Status>,
}

#[derive(Default)]
pub struct Stream {
    device: usize,
    pub priority: i32,
    queue: VecDeque<Work>,
    done: usize,
    /// Whether the last query ran nothing, so that the next one will.
    is_rested: bool,
    /// While it captures a graph: how that will end.
    pub capture: Option<Outcome>,
    pub is_destroyed: bool,
}

/// The first `count` pieces of a stream's work.
#[derive(Clone, Copy)]
pub struct Point {
    stream: usize,
    count: usize,
}

/// Its addresses are ones that the processor can use.
#[derive(Clone, Copy)]
pub enum Work {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, value: u8, bytes: usize },
    Follow(Point),
    AwaitValue { address: usize, value: u32 },
}

pub struct Fault {
    pub function: String,
    pub device: usize,
    pub grace: usize,
    pub times: usize,
}

struct Allocation {
    device: usize,
    bytes: usize,
    /// Where the contents really are.
    contents: usize,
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

    pub fn count(&self, what: &str) -> usize {
        match what {
            "queued copies" => self.queued().filter(|work| matches!(work, Work::Copy { .. })).count(),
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

    fn queued(&self) -> impl Iterator<Item = &Work> {
        self.streams.values().flat_map(|stream| &stream.queue)
    }
}

/// Streams and events.
impl Machine {
    pub fn add_stream(&mut self, device: usize, priority: i32) -> usize {
        self.handles += 1;
        self.streams.insert(self.handles, Stream { device, priority, ..Stream::default() });
        self.handles
    }

    pub fn add_event(&mut self, device: usize) -> usize {
        self.handles += 1;
        self.events.insert(self.handles, (device, Point { stream: device, count: 0 }));
        self.handles
    }

    pub fn stream(&mut self, handle: usize, device: usize) -> Outcome<&mut Stream> {
        let stream = self.streams.get_mut(&key(handle, device));
        stream.filter(|stream| stream.device == device && !stream.is_destroyed).ok_or(Status::InvalidHandle)
    }

    pub fn event(&self, handle: usize) -> Outcome<(usize, Point)> {
        self.events.get(&handle).copied().ok_or(Status::InvalidHandle)
    }

    /// The point behind all of a stream's work. Asking for it spoils a capture.
    pub fn end(&mut self, handle: usize, device: usize) -> Outcome<Point> {
        let stream = self.stream(handle, device)?;
        if let Some(capture) = &mut stream.capture {
            *capture = Err(Status::CaptureInvalidated);
            return Err(Status::CaptureUnsupported);
        }
        Ok(Point { stream: key(handle, device), count: stream.done + stream.queue.len() })
    }

    pub fn queue(&mut self, handle: usize, device: usize, work: Work) -> Outcome {
        self.end(handle, device)?;
        self.stream(handle, device).map(|stream| stream.queue.push_back(work))
    }

    /// A query spoils every capture, unless its thread `is_relaxed`.
    pub fn mind_captures(&mut self, is_relaxed: bool) -> Outcome {
        let captures = self.streams.values_mut().filter_map(|stream| stream.capture.as_mut()).filter(|_| !is_relaxed);
        captures
            .map(|capture| *capture = Err(Status::CaptureInvalidated))
            .last()
            .map_or(Ok(()), |()| Err(Status::CaptureUnsupported))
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
        // SAFETY: the memory was checked when the work was queued, and cannot have been freed since.
        unsafe {
            match self.streams[&key].queue[0] {
                Work::Copy { to, from, bytes } => (to as *mut u8).copy_from(from as *const u8, bytes),
                Work::Fill { to, value, bytes } => (to as *mut u8).write_bytes(value, bytes),
                Work::Follow(point) if !self.has_reached(point) => return self.step(point.stream),
                Work::AwaitValue { address, value }
                    if (*(address as *const AtomicU32)).load(Ordering::SeqCst) < value =>
                {
                    return false;
                }
                Work::Follow(_) | Work::AwaitValue { .. } => {}
            }
        }
        let stream = self.streams.get_mut(&key).unwrap();
        stream.queue.pop_front();
        stream.done += 1;
        true
    }
}

/// Memory.
impl Machine {
    pub fn allocate(&mut self, device: usize, bytes: usize) -> Outcome<usize> {
        let map = |protection| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: it is a new mapping.
            let address = unsafe { libc::mmap(null_mut(), bytes.max(1), protection, flags, -1, 0) };
            require(address != libc::MAP_FAILED, Status::OutOfMemory).map(|()| address as usize)
        };
        let (address, contents) = (map(libc::PROT_NONE)?, map(libc::PROT_READ | libc::PROT_WRITE)?);
        self.allocations.insert(address, Allocation { device, bytes, contents });
        Ok(address)
    }

    pub fn free(&mut self, address: usize) -> Outcome {
        let Allocation { bytes, contents, .. } = self.allocations.remove(&address).ok_or(Status::InvalidValue)?;
        self.assert_unused(contents..contents + bytes);
        // SAFETY: both were mapped with this size, and no work uses them.
        [address, contents].into_iter().for_each(|mapping| _ = unsafe { libc::munmap(mapping as _, bytes.max(1)) });
        Ok(())
    }

    pub fn pin(&mut self, address: usize, bytes: usize) -> Outcome {
        let below = self.pinned.range(..address + bytes).next_back();
        require(below.is_none_or(|(start, size)| start + size <= address), Status::AlreadyRegistered)?;
        self.pinned.insert(address, bytes);
        Ok(())
    }

    /// Like the real driver, it waits for the whole device.
    pub fn unpin(&mut self, address: usize, device: usize) -> Outcome {
        self.assert_unused(address..address + self.pinned.get(&address).ok_or(Status::NotRegistered)?);
        let is_held = |stream: &Stream| {
            stream.device == device && stream.queue.iter().any(|work| matches!(work, Work::AwaitValue { .. }))
        };
        if self.streams.values().any(is_held) {
            self.finish_device(device)?;
        }
        self.pinned.remove(&address);
        Ok(())
    }

    /// Where the processor finds the `bytes` at a device's `address`.
    pub fn on_device(&self, address: usize, bytes: usize, device: usize) -> Outcome<usize> {
        let (start, allocation) = self.allocations.range(..=address).next_back().ok_or(Status::InvalidValue)?;
        require(allocation.device == device && address + bytes <= start + allocation.bytes, Status::InvalidValue)?;
        Ok(allocation.contents + address - start)
    }

    /// Queues a `copy` that has the `bytes` at `host` as one end. It is done at once unless they are pinned.
    pub fn copy_with_host(&mut self, handle: usize, device: usize, copy: Work, host: usize, bytes: usize) -> Outcome {
        if let Some((start, size)) = self.pinned.range(..=host).next_back().filter(|&(start, size)| host < start + size)
        {
            require(host + bytes <= start + size, Status::InvalidValue)?;
            return self.queue(handle, device, copy);
        }
        let end = self.end(handle, device)?;
        self.finish(end)?;
        *self.calls.entry("unpinned copies").or_default() += 1;
        self.queue(handle, device, copy)?;
        self.finish(Point { count: end.count + 1, ..end })
    }

    fn assert_unused(&self, memory: Range<usize>) {
        let is_used = self.queued().any(|work| match work {
            Work::Copy { to, from, .. } => memory.contains(to) || memory.contains(from),
            Work::Fill { to, .. } => memory.contains(to),
            _ => false,
        });
        assert!(!is_used, "memory was freed while a copy that uses it was queued");
    }
}

fn key(handle: usize, device: usize) -> usize {
    if handle < FIRST_HANDLE { device } else { handle }
}
