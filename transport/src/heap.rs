//! The memory of users' shared buffers, which the other ranks of a host can read where it lies.
//!
//! A process has one **heap**: a sparse file in memory, of which each [`Allocation`] is a part. Peers get the file when
//! a link is made, so an allocation takes no descriptor and no message, and freeing it takes its pages from the peers'
//! mappings too. They map the file read-only, so the owner's references to it are as exclusive as to any memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, PoisonError, RwLock, RwLockWriteGuard, Weak};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::frame::Run;
use crate::os;

/// The size of every heap's file. Only what has been touched takes memory.
pub(crate) const HEAP_BYTES: usize = 1 << if usize::BITS > 32 { 42 } else { 30 };
/// A multiple of every page size in use.
const PAGE_BYTES: usize = 64 << 10;

/// Zeroed memory that begins at a page: in the heap if the system allows that, and otherwise private.
pub struct Allocation {
    mapping: MmapRaw,
    /// The heap's file, and the part of it that is mapped.
    source: Option<(Arc<OwnedFd>, Range<usize>)>,
}

impl Allocation {
    /// Allocates `bytes`.
    pub fn new(bytes: usize) -> io::Result<Self> {
        // The kernel refuses a private mapping that it could never fill, but not a part of a sparse file.
        let private = MmapMut::map_anon(bytes.max(1))?;
        Ok(Self::in_heap(private.len()).unwrap_or_else(|error| {
            tracing::debug!(%error, bytes, "cannot allocate shared memory; the buffer will be private");
            Self { mapping: private.into(), source: None }
        }))
    }

    /// The first byte.
    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// Whether it is in this process's heap.
    pub fn is_shared(&self) -> bool {
        offset_of(Run { data: self.data(), bytes: 1 }).is_some()
    }

    fn in_heap(bytes: usize) -> io::Result<Self> {
        let file = file()?;
        free_dropped_parts(lock());
        IS_USED.store(true, Relaxed);
        let mut heap = lock();
        let part = heap.lowest_gap(bytes.next_multiple_of(PAGE_BYTES)).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = MmapOptions::new().offset(part.start as u64).len(bytes).map_raw(&*file)?;
        heap.taken.insert(part.start, part.end);
        heap.mapped.insert(mapping.as_ptr().addr(), part.start..part.start + bytes);
        Ok(Self { mapping, source: Some((file, part)) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some((_, part)) = &self.source else { return };
        let mut heap = lock();
        // One that a forked child has inherited is not listed, and its part is the parent's to free.
        if heap.mapped.remove(&self.data().addr()).is_some() {
            heap.dropped.push(part.clone());
            free_dropped_parts(heap);
        }
    }
}

/// The heap's file. It is made if nothing holds one.
pub(crate) fn file() -> io::Result<Arc<OwnedFd>> {
    handle_forks();
    let mut heap = lock();
    if let Some(file) = heap.file.upgrade() {
        return Ok(file);
    }
    let file = Arc::new(os::create_sealed_memory(HEAP_BYTES as u64)?);
    *heap = Heap { file: Arc::downgrade(&file), ..Heap::EMPTY };
    Ok(file)
}

/// Where `run` is in the heap's file, if all of it lies in one allocation.
pub(crate) fn offset_of(run: Run) -> Option<usize> {
    if !IS_USED.load(Relaxed) {
        return None;
    }
    let heap = HEAP.read().unwrap_or_else(PoisonError::into_inner);
    let (address, part) = heap.mapped.range(..=run.data.addr()).next_back()?;
    let skipped = run.data.addr() - address;
    (skipped.saturating_add(run.bytes) <= part.len()).then(|| part.start + skipped)
}

static HEAP: RwLock<Heap> = RwLock::new(Heap::EMPTY);
/// Whether anything was ever allocated. Until then sends are spared the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

struct Heap {
    /// Allocations and meshes hold it.
    file: Weak<OwnedFd>,
    /// The end of each part that is in use, by its start. The rest of the file is zeros.
    taken: BTreeMap<usize, usize>,
    /// The part of the file that is mapped at each address.
    mapped: BTreeMap<usize, Range<usize>>,
    /// The parts that are taken but that this process no longer uses.
    dropped: Vec<Range<usize>>,
    children: Vec<Child>,
}

/// A forked child, which may still read the parts that it inherited.
struct Child {
    /// It hangs up once the child and its own children have ended or called `exec`. Without one, they never do.
    pipe: Option<PipeReader>,
    inherited: Vec<usize>,
}

impl Child {
    fn has_ended(&self) -> bool {
        let Some(pipe) = &self.pipe else { return false };
        let mut polled = [PollFd::new(pipe, PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
    }
}

impl Heap {
    const EMPTY: Self = Self {
        file: Weak::new(),
        taken: BTreeMap::new(),
        mapped: BTreeMap::new(),
        dropped: Vec::new(),
        children: Vec::new(),
    };

    /// Peers map the file from its start, so low parts spare their address space.
    fn lowest_gap(&self, bytes: usize) -> Option<Range<usize>> {
        let starts = [0].into_iter().chain(self.taken.values().copied());
        let ends = self.taken.keys().copied().chain([HEAP_BYTES]);
        starts.zip(ends).find(|(start, end)| end - start >= bytes).map(|(start, _)| start..start + bytes)
    }
}

type Guard = RwLockWriteGuard<'static, Heap>;

fn lock() -> Guard {
    HEAP.write().unwrap_or_else(PoisonError::into_inner)
}

/// Gives back those that no child has. That is slow for a large part, so sends are not kept from the lock meanwhile.
fn free_dropped_parts(mut heap: Guard) {
    let Heap { file, dropped, children, .. } = &mut *heap;
    children.retain(|child| !child.has_ended());
    let Some(file) = file.upgrade() else { return };
    let is_unused = |part: &mut Range<usize>| !children.iter().any(|child| child.inherited.contains(&part.start));
    let unused: Vec<_> = dropped.extract_if(.., is_unused).collect();
    drop(heap);
    for part in unused {
        if os::discard_pages(&file, part.clone()).is_ok() {
            lock().taken.remove(&part.start);
        }
    }
}

/// What a thread holds while it forks: the lock, so that the child finds the heap whole, and the child's end of its pipe.
type Held = ManuallyDrop<(Guard, Option<PipeWriter>)>;

thread_local! {
    static HELD: Cell<Option<Held>> = const { Cell::new(None) };
}

/// Makes sure that a forked child can use the allocations that it inherits, and cannot change its parent's. They become
/// copy-on-write and are not freed while it lives, and the child starts a heap of its own.
fn handle_forks() {
    extern "C" fn before_fork() {
        let (mut heap, mut childs_end) = (lock(), None);
        let inherited: Vec<_> = heap.mapped.values().map(|part| part.start).collect();
        if !inherited.is_empty() {
            let pipe;
            (pipe, childs_end) = io::pipe().ok().unzip();
            heap.children.push(Child { pipe, inherited });
        }
        HELD.set(Some(ManuallyDrop::new((heap, childs_end))));
    }

    extern "C" fn in_parent() {
        if let Some((heap, _childs_end)) = HELD.take().map(ManuallyDrop::into_inner) {
            free_dropped_parts(heap);
        }
    }

    extern "C" fn in_child() {
        let Some((mut guard, own_end)) = HELD.take().map(ManuallyDrop::into_inner) else { return };
        mem::forget(own_end);
        // Freeing memory is not async-signal-safe, so nothing is dropped. Nor, therefore, is the file closed twice.
        let heap = ManuallyDrop::new(mem::replace(&mut *guard, Heap::EMPTY));
        let Some(file) = heap.file.upgrade().map(ManuallyDrop::new) else { return };
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | os::NO_RESERVE;
        for (&address, part) in &heap.mapped {
            let (address, offset) = (ptr::without_provenance_mut(address), part.start as libc::off_t);
            // SAFETY: it replaces an allocation's mapping by one with the same contents, and no other thread runs.
            let map = |access| unsafe { libc::mmap(address, part.len(), access, flags, file.as_raw_fd(), offset) };
            // Limits on private memory count only what is writable. A fault is better than a write into the parent.
            if map(libc::PROT_READ | libc::PROT_WRITE) == libc::MAP_FAILED {
                map(libc::PROT_READ);
            }
        }
        // SAFETY: only allocations that are no longer listed and groups that are no longer usable hold the file.
        unsafe { libc::close(file.as_raw_fd()) };
    }

    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions that never unwind, and the child's makes only system calls.
        let status = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        if status != 0 {
            tracing::warn!(status, "cannot install the fork handler; a forked child will share this rank's buffers");
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_gap_that_fits_is_taken() {
        let heap = Heap { taken: [(2, 4), (7, 8), (12, HEAP_BYTES - 5)].into(), ..Heap::EMPTY };
        let starts = [2, 3, 4, 5, 6].map(|bytes| heap.lowest_gap(bytes).map(|gap| gap.start));
        assert_eq!(starts, [Some(0), Some(4), Some(8), Some(HEAP_BYTES - 5), None]);
    }
}
