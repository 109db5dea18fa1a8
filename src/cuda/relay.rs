//! Takes messages between devices and links through a few pinned slots.
//!
//! No message owns a slot, so none can starve another while its peer is slow. A part that has lost its slot before its
//! link took all of it is simply fetched again. The waits here are each for one slot's copy, which takes about as long
//! as the processor's copy of a host message's part.

use allhands_transport::Run;

use super::copier::{Copiers, Ticket};
use super::pinned::{Pinned, Span};
use crate::Result;
use crate::buffer::View;
use crate::device::Options;

const SLOTS: usize = 4;

/// A group's staging of sends and receives.
pub(crate) struct Relay {
    /// Dropped first, which ends their copies.
    copiers: Copiers,
    memory: Pinned,
    slots: [Slot; SLOTS],
    slot_bytes: usize,
    next: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The device and ticket of the copy that last used it.
    copy: Option<(usize, Ticket)>,
    holds: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Part {
    message: u64,
    offset: usize,
    bytes: usize,
}

impl Relay {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            copiers: Copiers::new(options.high_priority),
            memory: Pinned::private(options.message_bytes(), options.meter.clone())?,
            slots: Default::default(),
            slot_bytes: options.message_bytes() / SLOTS,
            next: 0,
        })
    }

    /// The most that one [`read`](Self::read) can give. An eager message always fits.
    pub fn part_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The `bytes` at `offset` in `buffer`, valid until the next use of the relay. It starts on the bytes after them.
    ///
    /// # Safety
    /// `buffer` is on `device`, and stays valid and unchanged until [`drain`](Self::drain). No other buffer has had the
    /// number `message`.
    pub unsafe fn read(
        &mut self,
        message: u64,
        buffer: &View,
        device: usize,
        offset: usize,
        bytes: usize,
    ) -> Result<Run> {
        let following = Part { message, offset: offset + bytes, bytes: bytes.min(buffer.bytes() - offset - bytes) };
        // SAFETY: the caller's promise.
        let index = unsafe { self.fetch(Part { message, offset, bytes }, buffer, device, None) }?;
        if following.bytes > 0 {
            // SAFETY: as above.
            unsafe { self.fetch(following, buffer, device, Some(index)) }?;
        }
        Ok(self.settle(index, device)?.part(0, bytes).run())
    }

    /// Starts copying `source` to `offset` in `buffer`. It has finished with `source` when it returns.
    ///
    /// # Safety
    /// `source` is readable. `buffer` is on `device`, and stays writable until [`drain`](Self::drain).
    pub unsafe fn write(&mut self, source: Run, buffer: &View, device: usize, offset: usize) -> Result<()> {
        for start in (0..source.bytes).step_by(self.slot_bytes) {
            let (index, slot) = self.take_slot(device, None)?;
            let (part, copier) = (slot.part(0, slot.bytes.min(source.bytes - start)), self.copiers.on(device)?);
            // SAFETY: the caller's promise, and no copy is using the slot.
            unsafe {
                Run::scatter(source.data.add(start), &[part.run()]);
                copier.store(part, buffer, offset + start)?;
            }
            self.slots[index].copy = Some((device, copier.ticket()?));
        }
        Ok(())
    }

    /// Waits for every copy. Even after an error none is running.
    pub fn drain(&mut self) -> Result<()> {
        self.copiers.drain()
    }

    /// The slot that has `part` or is getting it. It is never taken from `kept`.
    unsafe fn fetch(&mut self, part: Part, buffer: &View, device: usize, kept: Option<usize>) -> Result<usize> {
        if let Some(index) = self.slots.iter().position(|slot| slot.holds == Some(part)) {
            return Ok(index);
        }
        let (index, slot) = self.take_slot(device, kept)?;
        let copier = self.copiers.on(device)?;
        // SAFETY: the caller's promise, and no copy is using the slot.
        unsafe { copier.fetch(buffer, part.offset, slot.part(0, part.bytes)) }?;
        self.slots[index] = Slot { copy: Some((device, copier.ticket()?)), holds: Some(part) };
        Ok(index)
    }

    /// Empties the next slot in turn, other than `kept`.
    fn take_slot(&mut self, device: usize, kept: Option<usize>) -> Result<(usize, Span)> {
        let index = (self.next + usize::from(kept == Some(self.next))) % SLOTS;
        (self.next, self.slots[index].holds) = ((index + 1) % SLOTS, None);
        Ok((index, self.settle(index, device)?))
    }

    /// A slot's memory, once no copy is using it.
    fn settle(&mut self, index: usize, device: usize) -> Result<Span> {
        if let Some((device, ticket)) = self.slots[index].copy {
            self.copiers.on(device)?.wait(ticket)?;
        }
        self.memory.pin(index * self.slot_bytes..(index + 1) * self.slot_bytes, device)
    }
}
