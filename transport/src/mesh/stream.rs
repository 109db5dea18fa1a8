//! Frames over a byte stream.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::slice;

use super::error::LinkErrorKind;
use crate::frame::{Header, Run};
use crate::net::Pipe;

/// How many runs go into one system call. Linux takes up to 1,024.
const RUNS_PER_CALL: usize = 256;

/// Frames, or one stripe of each, over a [`Pipe`]. It never reads past the end of the current frame, so a payload
/// goes straight to its place.
pub(super) struct Stream {
    pipe: Box<dyn Pipe>,
    /// How much of the outgoing frame is written, header included.
    written: usize,
    /// How much of the incoming frame is read, header included.
    read: usize,
    header: [u8; Header::BYTES],
}

impl Stream {
    pub fn new(pipe: Box<dyn Pipe>) -> Self {
        Self { pipe, written: 0, read: 0, header: [0; Header::BYTES] }
    }

    /// Writes more of the header and of `stripe` of `runs`, and says whether all is written.
    ///
    /// # Safety
    /// `runs` are readable.
    pub unsafe fn send(
        &mut self,
        header: Header,
        runs: &[Run],
        stripe: Range<usize>,
        moved: &mut bool,
    ) -> Result<bool, LinkErrorKind> {
        let (mut encoded, frame_bytes) = (header.encode(), Header::BYTES + stripe.len());
        let head = Run { data: encoded.as_mut_ptr(), bytes: encoded.len() };
        if self.written < frame_bytes {
            // SAFETY: `head` is the array above, and the caller vouches for the rest.
            let view = |run: Run| IoSlice::new(unsafe { slice::from_raw_parts(run.data, run.bytes) });
            let result = with_rest(head, runs, stripe, self.written, view, |slices| self.pipe.write_vectored(slices));
            self.written += count(result, moved)?;
        }
        if self.written < frame_bytes {
            return Ok(false);
        }
        match self.pipe.flush() {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn end_send(&mut self) {
        self.written = 0;
    }

    /// The header of the next frame, once it has come.
    pub fn header(&mut self, moved: &mut bool) -> Result<Option<Header>, LinkErrorKind> {
        if self.read < Header::BYTES {
            self.read += count(self.pipe.read(&mut self.header[self.read..]), moved)?;
        }
        self.decoded()
    }

    /// Reads more of the frame `expected` into `stripe` of `runs`, and says whether all of that is there.
    ///
    /// # Safety
    /// `runs` are writable.
    pub unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        stripe: Range<usize>,
        moved: &mut bool,
    ) -> Result<bool, LinkErrorKind> {
        let frame_bytes = Header::BYTES + stripe.len();
        if self.read < frame_bytes {
            let head = Run { data: self.header.as_mut_ptr(), bytes: Header::BYTES };
            // SAFETY: `head` is a field that nothing else borrows meanwhile, and the caller vouches for the rest.
            let view = |run: Run| IoSliceMut::new(unsafe { slice::from_raw_parts_mut(run.data, run.bytes) });
            let result = with_rest(head, runs, stripe, self.read, view, |slices| self.pipe.read_vectored(slices));
            self.read += count(result, moved)?;
        }
        match self.decoded()? {
            Some(found) if found != expected => Err(LinkErrorKind::Unexpected(found)),
            _ => Ok(self.read == frame_bytes),
        }
    }

    /// Whether part or all of an incoming frame has been read, and not yet released.
    pub fn is_reading(&self) -> bool {
        self.read > 0
    }

    pub fn release(&mut self) {
        self.read = 0;
    }

    /// Throws away what has come, and says whether the link can now be closed without loss. A close that finds unread
    /// bytes resets the connection, which discards whatever is still on its way out.
    pub fn drain(&mut self) -> bool {
        loop {
            match self.pipe.read(&mut [0; 4096]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.pipe.is_delivered(),
                Ok(0) | Err(_) => return true,
            }
        }
    }

    fn decoded(&self) -> Result<Option<Header>, LinkErrorKind> {
        if self.read < Header::BYTES {
            return Ok(None);
        }
        Header::decode(self.header).map(Some).ok_or(LinkErrorKind::Corrupt("a frame is longer than the limit"))
    }
}

/// Calls `transfer` on views of what is left of `head` and of `stripe` of `runs` after `done` bytes.
#[inline]
fn with_rest<View, T>(
    head: Run,
    runs: &[Run],
    stripe: Range<usize>,
    done: usize,
    view: impl Fn(Run) -> View,
    transfer: impl FnOnce(&mut [View]) -> T,
) -> T {
    let payload = stripe.start + done.saturating_sub(head.bytes)..stripe.end;
    let head = [head];
    let mut rest = Run::slice(&head, done..Header::BYTES).chain(Run::slice(runs, payload)).map(&view);
    fn fill<View, const N: usize>(
        rest: &mut impl Iterator<Item = View>,
        empty: impl Fn() -> View,
    ) -> ([View; N], usize) {
        let mut used = 0;
        (std::array::from_fn(|_| rest.next().inspect(|_| used += 1).unwrap_or_else(&empty)), used)
    }
    let empty = || view(Run { data: std::ptr::dangling_mut(), bytes: 0 });
    // Nearly every frame has one or two runs, and should not pay for setting up hundreds.
    if runs.len() <= 2 {
        let (mut views, used) = fill::<_, 3>(&mut rest, empty);
        transfer(&mut views[..used])
    } else {
        let (mut views, used) = fill::<_, RUNS_PER_CALL>(&mut rest, empty);
        transfer(&mut views[..used])
    }
}

/// The bytes that a read or write of at least one byte moved.
#[inline]
fn count(result: io::Result<usize>, moved: &mut bool) -> Result<usize, LinkErrorKind> {
    match result {
        Ok(0) => Err(LinkErrorKind::Closed),
        Ok(bytes) => {
            *moved = true;
            Ok(bytes)
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::frame::{MAX_FRAME_BYTES, Stamp};
    use crate::net::Connection;

    #[test]
    fn a_frame_beyond_the_limit_is_refused_from_its_header_alone() {
        for (bytes, is_refused) in [(MAX_FRAME_BYTES, false), (MAX_FRAME_BYTES + 1, true), (usize::MAX, true)] {
            let (mut peer, ours) = Connection::local_pair().unwrap();
            peer.write_all(&Header { stamp: Stamp::default(), bytes }.encode()).unwrap();
            let header = Stream::new(Box::new(ours)).header(&mut false);
            assert_eq!(matches!(header, Err(LinkErrorKind::Corrupt(_))), is_refused, "{bytes}: {header:?}");
        }
    }
}
