//! A link over one or more byte streams.
//!
//! A large frame is cut into **stripes** that travel side by side, each with the frame's header, on streams of their
//! own. That gets past a cap on single flows, uses several interfaces, and lets several cores make the system calls.
//! The first stream carries every frame's first stripe, so it alone decides their order.

use std::ops::Range;

use super::error::LinkErrorKind;
use super::link::{Context, Link};
use super::receive_buffer::ReceiveBuffer;
use super::stream::Stream;
use crate::copy::CachePolicy;
use crate::frame::{Header, Run};
use crate::net::{Connection, MAX_STREAMS, Pipe};
use crate::pool::part;

/// A smaller stripe is not worth its system calls.
const MIN_STRIPE_BYTES: usize = 32 << 10;

pub(super) struct StreamLink {
    stripes: Vec<Stripe>,
    /// Takes an incoming payload that is peeked at.
    buffer: ReceiveBuffer,
    /// Whether the outgoing frame is all written, and the incoming one all read.
    is_sent: bool,
    is_received: bool,
}

/// The stream for one stripe of each frame, and the result of the last attempt on it, which a thread of the pool may
/// have made.
struct Stripe {
    /// All but the first are dialled when a frame first needs them.
    stream: Option<Stream>,
    moved: bool,
    outcome: Result<bool, LinkErrorKind>,
}

impl StreamLink {
    /// Both ends must give the same number of `streams`.
    pub fn new(first: Box<dyn Pipe>, streams: usize) -> Self {
        let mut first = Some(Stream::new(first));
        let stripe = |_| Stripe { stream: first.take(), moved: false, outcome: Ok(false) };
        let stripes = (0..streams.clamp(1, MAX_STREAMS)).map(stripe).collect();
        Self { stripes, buffer: ReceiveBuffer::EMPTY, is_sent: false, is_received: false }
    }

    /// Into how many stripes a frame of `bytes` is cut.
    #[inline]
    fn stripe_count(&self, bytes: usize) -> usize {
        self.stripes.len().min(bytes / MIN_STRIPE_BYTES).max(1)
    }

    fn streams(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.stripes.iter_mut().filter_map(|stripe| stripe.stream.as_mut())
    }

    /// Attempts each stripe of a frame of `bytes`, and says whether all are done. Of several errors it gives
    /// the first stream's, which knows the order of frames.
    #[inline]
    fn on_stripes(
        &mut self,
        bytes: usize,
        context: &mut Context,
        attempt: impl Fn(&mut Stream, Range<usize>, &mut bool) -> Result<bool, LinkErrorKind> + Sync,
    ) -> Result<bool, LinkErrorKind> {
        let count = self.stripe_count(bytes);
        if let [Stripe { stream: Some(stream), .. }] = &mut self.stripes[..count] {
            return attempt(stream, 0..bytes, &mut context.moved);
        }
        context.pool.each(&mut self.stripes[..count], |index, Stripe { stream, moved, outcome }| {
            *outcome = stream.as_mut().map_or(Ok(false), |stream| attempt(stream, part(bytes, count, index), moved));
        });
        self.stripes[..count].iter_mut().try_fold(true, |all, stripe| {
            context.moved |= std::mem::take(&mut stripe.moved);
            Ok(stripe.outcome.clone()? && all)
        })
    }
}

impl Link for StreamLink {
    unsafe fn send(&mut self, header: Header, runs: &[Run], context: &mut Context) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise.
        let send = |stream: &mut Stream, stripe, moved: &mut _| unsafe { stream.send(header, runs, stripe, moved) };
        self.on_stripes(header.bytes, context, send).inspect(|&is_whole| self.is_sent = is_whole)
    }

    fn end_send(&mut self) {
        self.is_sent = false;
        self.streams().for_each(Stream::end_send);
    }

    fn is_send_blocked(&self) -> bool {
        !self.is_sent
    }

    fn header(&mut self, context: &mut Context) -> Result<Option<Header>, LinkErrorKind> {
        self.streams().next().map_or(Ok(None), |stream| stream.header(&mut context.moved))
    }

    /// If another frame than `expected` comes, some of it may have been written to `runs`.
    unsafe fn receive(
        &mut self,
        expected: Header,
        runs: &[Run],
        _: CachePolicy,
        context: &mut Context,
    ) -> Result<bool, LinkErrorKind> {
        // SAFETY: the caller's promise, and stripes do not overlap.
        let receive =
            |stream: &mut Stream, stripe, moved: &mut _| unsafe { stream.receive(expected, runs, stripe, moved) };
        self.on_stripes(expected.bytes, context, receive).inspect(|&is_whole| self.is_received = is_whole)
    }

    fn peek(&mut self, expected: Header, context: &mut Context) -> Result<Option<*const u8>, LinkErrorKind> {
        let payload = Run { data: self.buffer.reserve(expected.bytes)?, bytes: expected.bytes };
        // SAFETY: the buffer is at least that long.
        let is_whole = unsafe { self.receive(expected, &[payload], CachePolicy::Keep, context) }?;
        Ok(is_whole.then_some(payload.data.cast_const()))
    }

    fn has_received(&self) -> bool {
        self.is_received
    }

    fn release(&mut self, _: &mut Context) {
        self.is_received = false;
        self.streams().for_each(Stream::release);
    }

    fn drain(&mut self) -> bool {
        self.streams().map(Stream::drain).filter(|is_delivered| !is_delivered).count() == 0
    }

    fn trim(&mut self) -> bool {
        let is_unused = !self.streams().any(|stream| stream.is_reading());
        if is_unused {
            self.buffer = ReceiveBuffer::EMPTY;
        }
        is_unused
    }

    fn lacks_connections(&self, bytes: usize) -> bool {
        self.stripes[1..self.stripe_count(bytes)].iter().any(|stripe| stripe.stream.is_none())
    }

    fn add_connection(&mut self, stripe: usize, connection: Connection) {
        if let Some(stripe) = self.stripes.get_mut(stripe) {
            stripe.stream.get_or_insert_with(|| Stream::new(Box::new(connection)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::frame::Stamp;
    use crate::pool::ThreadPool;

    #[test]
    fn trimming_keeps_a_frame_that_has_partly_come() {
        let (mut peer, ours) = Connection::local_pair().unwrap();
        let mut link = StreamLink::new(Box::new(ours), 1);
        let context = &mut Context { pool: Arc::new(ThreadPool::new(1)), moved: false, to_wake: Vec::new() };
        let (header, half) = (Header { stamp: Stamp::default(), bytes: 20_000 }, [7; 10_000]);
        peer.write_all(&[&header.encode()[..], &half].concat()).unwrap();
        assert!(link.peek(header, context).unwrap().is_none() && !link.trim());

        peer.write_all(&half).unwrap();
        let payload = link.peek(header, context).unwrap().unwrap();
        // SAFETY: the frame is not yet released.
        assert!(!link.trim() && unsafe { std::slice::from_raw_parts(payload, header.bytes) } == [7; 20_000]);
        link.release(context);
        assert!(link.trim() && matches!(&link.buffer, ReceiveBuffer::Heap(memory) if memory.is_empty()));
    }
}
