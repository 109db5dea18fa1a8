//! Devices' memory, and pinned memory.

use std::fs::File;
use std::ops::Range;
use std::ptr::null_mut;

use crate::kernels::{FoldInto, RelayCopy, RunStep};
use crate::machine::{Machine, Outcome, Point, Status, Stream, Work};
use crate::require;

pub struct Allocation {
    pub device: usize,
    pub bytes: usize,
    /// Where the contents really are.
    pub contents: usize,
    /// What holds them, once other processes may open it.
    pub file: Option<File>,
    /// Whether it is another process's, which `device` has opened.
    pub is_imported: bool,
}

impl Machine {
    pub fn allocate(&mut self, device: usize, bytes: usize) -> Outcome<usize> {
        let map = |protection| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: it is a new mapping.
            let address = unsafe { libc::mmap(null_mut(), bytes.max(1), protection, flags, -1, 0) };
            require(address != libc::MAP_FAILED, Status::OutOfMemory).map(|()| address as usize)
        };
        let (address, contents) = (map(libc::PROT_NONE)?, map(libc::PROT_READ | libc::PROT_WRITE)?);
        // New memory holds anything. Only its end is filled, since the rest may be large and never used.
        let filled = bytes.min(128 << 10);
        // SAFETY: that is within the mapping.
        unsafe { (contents as *mut u8).add(bytes - filled).write_bytes(0xa5, filled) };
        self.allocations.insert(address, Allocation { device, bytes, contents, file: None, is_imported: false });
        Ok(address)
    }

    /// Frees an allocation of this process, or closes one that `is_imported`.
    pub fn free(&mut self, address: usize, is_imported: bool) -> Outcome {
        let is_of_kind = self.allocations.get(&address).is_some_and(|found| found.is_imported == is_imported);
        require(is_of_kind, Status::InvalidValue)?;
        let Allocation { bytes, contents, .. } = self.allocations.remove(&address).unwrap();
        assert_unused(self.queued(), contents..contents + bytes);
        // SAFETY: both were mapped with this size, and no work uses them.
        [address, contents].into_iter().for_each(|mapping| _ = unsafe { libc::munmap(mapping as _, bytes.max(1)) });
        Ok(())
    }

    pub fn pin(&mut self, address: usize, bytes: usize, is_mapped: bool) -> Outcome {
        require(self.pageable_copies.is_empty(), Status::Blocked)?;
        let below = self.pinned.range(..address + bytes).next_back();
        require(below.is_none_or(|(start, size)| start + size <= address), Status::AlreadyRegistered)?;
        self.pinned.insert(address, bytes);
        self.mapped.extend(is_mapped.then_some(address));
        Ok(())
    }

    /// Like the real driver, it waits for the whole device.
    pub fn unpin(&mut self, address: usize, device: usize) -> Outcome {
        let memory = address..address + self.pinned.get(&address).ok_or(Status::NotRegistered)?;
        assert_unused(self.queued().chain(self.graphs.nodes()), memory);
        self.await_held_streams(device)?;
        self.pinned.remove(&address);
        self.mapped.remove(&address);
        Ok(())
    }

    /// Waits for the whole device if any of its streams waits for the host, and [locks](Self::locked_devices) it
    /// meanwhile.
    pub fn await_held_streams(&mut self, device: usize) -> Outcome {
        let is_held = |stream: &Stream| {
            stream.device == device && stream.queue.iter().any(|(_, work)| matches!(work, Work::AwaitValue { .. }))
        };
        if self.streams.values().any(is_held) {
            self.locked_devices.insert(device);
            self.finish_device(device)?;
        }
        self.locked_devices.remove(&device);
        Ok(())
    }

    /// Returns `address`, if it is of a word that devices can reach.
    pub fn flag(&self, address: usize) -> Outcome<usize> {
        let (start, bytes) = self.pinned.range(..=address).next_back().ok_or(Status::InvalidValue)?;
        let is_reachable = self.mapped.contains(start) && address + 4 <= start + bytes && address.is_multiple_of(4);
        require(is_reachable, Status::InvalidValue).map(|()| address)
    }

    /// Where the processor finds the `bytes` at a device's `address`.
    pub fn on_device(&self, address: usize, bytes: usize, device: usize) -> Outcome<usize> {
        self.translate(address, bytes, |owner| owner == device).ok_or(Status::InvalidValue)
    }

    /// As [`on_device`](Self::on_device), for a kernel, which also reaches its device's peers and mapped host memory.
    pub fn reachable(&self, address: usize, bytes: usize, device: usize) -> Option<usize> {
        // The bytes may go on from one pinned range into the next.
        let mut mapped_end = address;
        while mapped_end < address + bytes {
            match self.pinned.range(..=mapped_end).next_back() {
                Some((start, size)) if self.mapped.contains(start) && mapped_end < start + size => {
                    mapped_end = start + size
                }
                _ => {
                    return self
                        .translate(address, bytes, |owner| owner == device || self.peers.contains(&[device, owner]));
                }
            }
        }
        Some(address)
    }

    /// Whether `address` is in the memory of another device than this one.
    pub fn is_on_peer(&self, address: usize, device: usize) -> bool {
        self.translate(address, 1, |owner| owner != device).is_some()
    }

    fn translate(&self, address: usize, bytes: usize, may_reach: impl Fn(usize) -> bool) -> Option<usize> {
        let below = self.allocations.range(..=address).next_back();
        match below.filter(|&(start, allocation)| address < start + allocation.bytes.max(1)) {
            Some((start, allocation)) => (may_reach(allocation.device) && address + bytes <= start + allocation.bytes)
                .then(|| allocation.contents + address - start),
            None => (bytes == 0 || self.modes.contains("the host's memory is the devices'")).then_some(address),
        }
    }

    /// Queues a `copy` that has the `bytes` at `host` as one end. It is done at once unless they are pinned.
    pub fn copy_with_host(&mut self, handle: usize, device: usize, copy: Work, host: usize, bytes: usize) -> Outcome {
        if let Some((start, size)) = self.pinned.range(..=host).next_back().filter(|&(start, size)| host < start + size)
        {
            require(host + bytes <= start + size, Status::InvalidValue)?;
            return self.queue(handle, device, copy);
        }
        let end = self.end(handle, device)?;
        let outcome = self.finish(end);
        self.pageable_copies.remove(&end.stream);
        self.pageable_copies.extend((outcome == Err(Status::Blocked)).then_some(end.stream));
        outcome?;
        *self.calls.entry("unpinned copies").or_default() += 1;
        self.queue(handle, device, copy)?;
        self.finish(Point { count: end.count + 1, ..end })
    }
}

fn assert_unused<'a>(mut work: impl Iterator<Item = &'a Work>, memory: Range<usize>) {
    let is_used = work.any(|work| match work {
        Work::Copy { to: one, from: other, .. }
        | Work::RunStep(RunStep { lists: one, gate: other, .. })
        | Work::FoldInto(FoldInto { destination: one, source: other, .. })
        | Work::RelayCopy(RelayCopy { buffer: one, window: other, .. }) => {
            memory.contains(one) || memory.contains(other)
        }
        Work::Fill { to: address, .. } | Work::AwaitValue { address, .. } | Work::WriteValue { address, .. } => {
            memory.contains(address)
        }
        Work::Follow(_) | Work::EndLaunch(_) => false,
    });
    assert!(!is_used, "memory was freed while a stream or a graph had work that uses it");
}
