//! A link over one or more byte streams.
//!
//! A large frame is cut into **stripes** that travel side by side, each with the frame's header, on streams of their
//! own. That gets past a cap on single flows, uses several interfaces, and lets several cores make the system calls.
//! The first stream carries every frame's first stripe, so it alone decides their order.

use bytes::BytesMut;

use super::LinkErrorKind;
use super::stream::{Pipe, Stream};
use crate::frame::{Header, Run};
use crate::pool::{ThreadPool, part};

/// The most streams that a link can have.
pub const MAX_STREAMS: usize = 16;
/// A smaller stripe is not worth its system calls.
const MIN_STRIPE_BYTES: usize = 32 << 10;

pub(super) struct Striped {
    /// All but the first are dialled when a frame first needs them.
    strands: Vec<Strand>,
    /// Holds an incoming payload that is to be read in place.
    staging: BytesMut,
    /// Whether this end has asked for the further streams.
    pub is_dialled: bool,
    /// Whether the outgoing frame is all written, and the incoming one all read.
    pub is_sent: bool,
    pub is_received: bool,
}

/// One stream, and what its last attempt led to, which another thread may have made.
struct Strand {
    stream: Option<Stream>,
    moved: bool,
    outcome: Result<bool, LinkErrorKind>,
}

impl Striped {
    /// Both ends must give the same number of `streams`.
    pub fn new(first: Box<dyn Pipe>, streams: usize) -> Self {
        let strands =
            (0..streams.clamp(1, MAX_STREAMS)).map(|_| Strand { stream: None, moved: false, outcome: Ok(false) });
        let mut link = Self {
            strands: strands.collect(),
            staging: BytesMut::new(),
            is_dialled: false,
            is_sent: false,
            is_received: false,
        };
        link.join(0, first);
        link
    }

    pub fn streams(&self) -> usize {
        self.strands.len()
    }

    pub fn join(&mut self, index: usize, pipe: Box<dyn Pipe>) {
        if let Some(strand) = self.strands.get_mut(index) {
            strand.stream.get_or_insert_with(|| Stream::new(pipe));
        }
    }

    /// Whether a frame of `bytes` needs a stream that has not come yet.
    #[inline]
    pub fn lacks_streams(&self, bytes: usize) -> bool {
        self.strands[1..self.stripes(bytes)].iter().any(|strand| strand.stream.is_none())
    }

    /// Writes more of a frame, and says whether all of it is written. It stays so until [`end_send`](Self::end_send).
    ///
    /// # Safety
    /// `runs` are readable.
    #[inline]
    pub unsafe fn send(
        &mut self,
        header: Header,
        runs: &[Run],
        pool: &ThreadPool,
        moved: &mut bool,
    ) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise.
        self.on_stripes(header.bytes, pool, moved, |stream, stripe, moved| unsafe {
            stream.send(header, runs, stripe, moved)
        })
        .inspect(|&whole| self.is_sent = whole)
    }

    pub fn end_send(&mut self) {
        self.is_sent = false;
        self.each_stream().for_each(Stream::end_send);
    }

    /// The header of the next frame, once it has come.
    pub fn header(&mut self, moved: &mut bool) -> Result<Option<Header>, LinkErrorKind> {
        self.each_stream().next().map_or(Ok(None), |stream| stream.header(moved))
    }

    /// Reads more of the frame `expected` into `runs`, and says whether all of it is there. It stays so until
    /// [`release`](Self::release). If another frame comes, some of it may have landed in `runs`.
    ///
    /// # Safety
    /// `runs` are writable, and overlap each other nowhere.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        pool: &ThreadPool,
        moved: &mut bool,
    ) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise; stripes do not overlap.
        self.on_stripes(expected.bytes, pool, moved, |stream, stripe, moved| unsafe {
            stream.receive(expected, runs, stripe, moved)
        })
        .inspect(|&whole| self.is_received = whole)
    }

    /// Reads more of the frame `expected` into the link's own memory, and returns the payload once it is whole.
    #[inline]
    pub fn peek(
        &mut self,
        expected: Header,
        pool: &ThreadPool,
        moved: &mut bool,
    ) -> Result<Option<*const u8>, LinkErrorKind> {
        if self.staging.len() < expected.bytes {
            self.staging = BytesMut::zeroed(expected.bytes);
        }
        let payload = Run { data: self.staging.as_mut_ptr(), bytes: expected.bytes };
        // SAFETY: the staging buffer is at least that long.
        let whole = unsafe { self.receive(expected, &[payload], pool, moved) }?;
        Ok(whole.then_some(payload.data.cast_const()))
    }

    pub fn release(&mut self) {
        self.is_received = false;
        self.each_stream().for_each(Stream::release);
    }

    /// Throws away what has come, and says whether the link can now be closed without loss.
    pub fn drain(&mut self) -> bool {
        self.each_stream().map(Stream::drain).filter(|is_delivered| !is_delivered).count() == 0
    }

    #[inline]
    fn stripes(&self, bytes: usize) -> usize {
        self.strands.len().min(bytes / MIN_STRIPE_BYTES).max(1)
    }

    fn each_stream(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.strands.iter_mut().filter_map(|strand| strand.stream.as_mut())
    }

    /// Attempts each stripe of a frame of `bytes`, and says whether all are done. Of several errors it gives
    /// the first stream's, which knows the order of frames.
    #[inline]
    fn on_stripes(
        &mut self,
        bytes: usize,
        pool: &ThreadPool,
        moved: &mut bool,
        attempt: impl Fn(&mut Stream, std::ops::Range<usize>, &mut bool) -> Result<bool, LinkErrorKind> + Sync,
    ) -> Result<bool, LinkErrorKind> {
        let stripes = self.stripes(bytes);
        if let [Strand { stream: Some(stream), .. }] = &mut self.strands[..stripes] {
            return attempt(stream, 0..bytes, moved);
        }
        pool.each(&mut self.strands[..stripes], |index, Strand { stream, moved, outcome }| {
            *outcome = stream.as_mut().map_or(Ok(false), |stream| attempt(stream, part(bytes, stripes, index), moved));
        });
        self.strands[..stripes].iter_mut().try_fold(true, |all, strand| {
            *moved |= std::mem::take(&mut strand.moved);
            Ok(strand.outcome.clone()? && all)
        })
    }
}
