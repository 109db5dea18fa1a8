//! Stages sends and receives through a few windows that all of a group's messages share.
//!
//! No message owns a window, so none can starve another while its peer is slow. A part that has lost its window before
//! its link took all of it is simply downloaded again. Each wait here is for one window's copy, which takes about as
//! long as the processor's copy of a part of a host message.

use allhands_transport::Run;

use super::extents::Extent;
use super::options::Options;
use super::pinned::PinnedMemory;
use super::stager::{Stager, ordinal};
use crate::Result;
use crate::buffer::View;

const WINDOWS: usize = 4;

/// A group's staging of sends and receives.
pub(crate) struct MessageWindows {
    /// Declared before the memory, so that its copies have ended when that is unpinned.
    stager: Stager,
    memory: PinnedMemory,
    /// The part of a send that each window holds or is getting.
    contents: [Option<Part>; WINDOWS],
    /// The window to use next. They are used in turn.
    next: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Part {
    message: u64,
    offset: usize,
    bytes: usize,
}

impl MessageWindows {
    pub fn new(options: &Options) -> Result<Self> {
        let mut memory = PinnedMemory::private(options.message_bytes(), options.pinned_bytes.clone())?;
        memory.unpins_in_background = options.queues_calls;
        Ok(Self { stager: Stager::new(options.high_priority), memory, contents: [None; WINDOWS], next: 0 })
    }

    /// The most that one [`read`](Self::read) can give. An eager message always fits.
    pub fn part_bytes(&self) -> usize {
        self.memory.capacity() / WINDOWS
    }

    /// The `bytes` at `offset` in `buffer`, valid until the next `read` or `write`. It also starts downloading the
    /// bytes after them.
    ///
    /// # Safety
    /// `buffer` is on a device, and stays valid and unchanged until [`drain`](Self::drain). No other buffer has had the
    /// number `message`.
    pub unsafe fn read(&mut self, message: u64, buffer: &View, offset: usize, bytes: usize) -> Result<Run> {
        let following = Part { message, offset: offset + bytes, bytes: bytes.min(buffer.bytes() - offset - bytes) };
        // SAFETY: the caller vouches for the buffer and its number.
        let window = unsafe { self.download(Part { message, offset, bytes }, buffer, None) }?;
        if following.bytes > 0 {
            // SAFETY: as for the first part.
            unsafe { self.download(following, buffer, Some(window)) }?;
        }
        Ok(self.stager.wait(window)?.part(0, bytes).run())
    }

    /// Starts copying `source` to `offset` in `buffer`. It has finished with `source` when it returns.
    ///
    /// # Safety
    /// `source` is readable. `buffer` is on a device, and stays writable until [`drain`](Self::drain).
    pub unsafe fn write(&mut self, source: Run, buffer: &View, offset: usize) -> Result<()> {
        for start in (0..source.bytes).step_by(self.part_bytes()) {
            let (window, bytes) = (self.take_window(buffer, None)?, self.part_bytes().min(source.bytes - start));
            // SAFETY: the window is idle, and the caller vouches for the source and the buffer.
            unsafe {
                Run::scatter(source.data.add(start), &[self.stager.memory(window).part(0, bytes).run()]);
                self.stager.upload(window, buffer, &[Extent::at(offset + start, bytes)])?;
            }
        }
        Ok(())
    }

    /// Waits for every copy. Even after an error none is running.
    pub fn drain(&mut self) -> Result<()> {
        self.stager.drain()
    }

    /// The window that holds `part` or is getting it. The window `kept` is not taken for it.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn download(&mut self, part: Part, buffer: &View, kept: Option<usize>) -> Result<usize> {
        if let Some(window) = self.contents.iter().position(|&content| content == Some(part)) {
            return Ok(window);
        }
        let window = self.take_window(buffer, kept)?;
        // SAFETY: the window is idle, and the caller vouches for the buffer.
        unsafe { self.stager.download(buffer, window, &[Extent::at(part.offset, part.bytes)]) }?;
        self.contents[window] = Some(part);
        Ok(window)
    }

    /// The next window other than `kept`, once it is idle. On its first use it is pinned, by the device of `buffer`.
    fn take_window(&mut self, buffer: &View, kept: Option<usize>) -> Result<usize> {
        let window = (self.next + usize::from(kept == Some(self.next))) % WINDOWS;
        if window == self.stager.window_count() {
            let range = window * self.part_bytes()..(window + 1) * self.part_bytes();
            self.stager.add_windows([self.memory.pin(range, ordinal(buffer))?]);
        }
        (self.next, self.contents[window]) = ((window + 1) % WINDOWS, None);
        self.stager.wait(window).map(|_| window)
    }
}
