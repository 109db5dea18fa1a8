//! The stream's side of a [`QueuedCall`]: what each of its forms puts there.

use std::ops::Range;

use allhands_algorithms::Buffer;

use super::api::DeviceAddress;
use super::context::Event;
use super::copies::DeviceStream;
use super::extents::Extents;
use super::flags::Flags;
use super::kernels::{Kernels, Relay, Step};
use super::own_block::OwnBlock;
use super::queued::{BEGUN, Form, QueuedCall, REACHED};
use crate::Result;
use crate::buffer::View;
use crate::executor::Job;

/// A stream that waits hands the device to another process, and getting it back takes some 150 µs. So before a wait a
/// kernel holds on to the device for as long as the host takes to answer when no peer is late.
const LINGER_NS: u64 = 20_000;

/// A call on its way to a stream. Every method needs what [`put`](Self::put) does.
pub(super) struct Enqueue<'a> {
    pub call: &'a QueuedCall,
    pub job: Job<'a>,
    pub rank: usize,
    pub stream: DeviceStream,
    /// Whether the windows may be in use until the call begins. Otherwise only earlier calls on streams use them, and
    /// have finished with them when the stream gets here.
    pub awaits_begin: bool,
    /// A second stream and an event of the same device, with which downloads run beside uploads.
    pub side: Option<(DeviceStream, &'a Event)>,
}

/// Where a device finds a call's flags.
#[derive(Clone, Copy)]
struct FlagAddresses {
    host: DeviceAddress,
    stream: DeviceAddress,
    is_ready: DeviceAddress,
    gate: DeviceAddress,
}

impl Enqueue<'_> {
    /// Puts the call's work on the stream. It may block if the stream has a lot of work, so the host's side must
    /// already be on its way.
    ///
    /// # Safety
    /// The call was made for the job, whose buffers belong to the stream. They and the call last until the stream, or
    /// the graph that it is capturing, has finished with them.
    pub unsafe fn put(&self) -> Result<()> {
        let base = self.call.flags.address(&self.call.flags.host, self.call.device)?;
        let at = |offset: usize| base + offset as DeviceAddress;
        let flags = FlagAddresses {
            host: base,
            stream: at(std::mem::offset_of!(Flags, stream)),
            is_ready: at(std::mem::offset_of!(Flags, is_ready)),
            gate: at(std::mem::offset_of!(Flags, gate)),
        };
        // SAFETY: the caller vouches for the buffers and for the call's memory. The windows are the call's own
        // after its opening, and the lists once it has begun. The host uses both only as the flags allow.
        unsafe {
            match &self.call.form {
                &Form::Copies { batch, lead, own_block } => self.put_copies(flags, batch, lead, own_block),
                &Form::Relay { kernels, deadline_ns } => self.put_relay(flags, kernels, deadline_ns),
                Form::Steps { count, rounds, fold, memory, .. } => {
                    let lists = memory.ready().expect("a call gets steps only once the memory is ready").lists;
                    (0..*count).try_for_each(|step| {
                        let (opened, ended) = (BEGUN + step as u32, REACHED + 1 + step as u32);
                        if step < rounds.steps() {
                            lists.kernels.linger(self.stream, flags.host, opened, LINGER_NS)?;
                        }
                        self.stream.wait_for_flag(flags.host, opened)?;
                        let (gate, signal) = ((flags.gate, opened), Some((flags.stream, ended)));
                        lists.kernels.run_step(self.stream, &Step { gate, signal, ..lists.arguments(*fold) })
                    })
                }
            }
        }
    }

    /// Announces a replay, and waits for the call to begin, where those apply.
    unsafe fn put_opening(&self, flags: FlagAddresses) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.call.is_captured {
                self.stream.wait_for_flag(flags.is_ready, 1)?;
                self.stream.write_flag(flags.stream, REACHED)?;
                if let Form::Relay { kernels, .. } = self.call.form {
                    kernels.linger(self.stream, flags.host, BEGUN, LINGER_NS)?;
                }
            }
            if self.awaits_begin { self.stream.wait_for_flag(flags.host, BEGUN) } else { Ok(()) }
        }
    }

    unsafe fn put_relay(&self, flags: FlagAddresses, kernels: &Kernels, deadline_ns: Option<u64>) -> Result<()> {
        // SAFETY: the caller's promise.
        let launch =
            |stages, limit_ns| unsafe { kernels.relay(self.stream, &self.relay(flags.host, stages, limit_ns)) };
        if let Some(deadline_ns) = deadline_ns {
            let replay = if self.call.is_captured { Relay::AWAITS_REPLAY } else { 0 };
            let begin = if self.awaits_begin { Relay::AWAITS_BEGIN } else { 0 };
            return launch(replay | begin | Relay::DOWNLOADS | Relay::UPLOADS, deadline_ns);
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.put_opening(flags)?;
            launch(Relay::DOWNLOADS, LINGER_NS)?;
            self.stream.wait_for_flag(flags.host, BEGUN + 1)?;
            launch(Relay::UPLOADS, 0)
        }
    }

    /// The order is one that works even if the driver runs both streams in one hardware queue.
    unsafe fn put_copies(
        &self,
        flags: FlagAddresses,
        batch: usize,
        lead: usize,
        own_block: Option<OwnBlock>,
    ) -> Result<()> {
        let (segments, depth) = (self.call.windows.segments, self.call.windows.layout.depth);
        let mut extents = Extents::new(self.rank);
        let (uploader, downloader) = (self.stream, self.side.map_or(self.stream, |(side, _)| side));
        let next_batch = |start: usize| start..segments.min(start + batch);
        let (mut downloaded, mut uploaded) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            self.put_opening(flags)?;
            while uploaded < segments {
                let has_room = |downloaded| downloaded < segments && next_batch(downloaded).end <= uploaded + depth;
                if has_room(downloaded) {
                    self.order(uploader, downloader)?;
                }
                while has_room(downloaded) {
                    if downloaded >= lead {
                        downloader.wait_for_flag(flags.gate, (downloaded + 1 - lead) as u32)?;
                    }
                    self.copy(downloader, Buffer::Input, next_batch(downloaded), own_block, &mut extents)?;
                    downloaded = next_batch(downloaded).end;
                    downloader.write_flag(flags.stream, REACHED + downloaded as u32)?;
                }
                if let Some(own_block) = own_block.filter(|block| !block.is_folded() && uploaded == 0) {
                    own_block.write_output(self.job.data, uploader)?;
                }
                uploader.wait_for_flag(flags.host, BEGUN + next_batch(uploaded).end as u32)?;
                self.copy(uploader, Buffer::Output, next_batch(uploaded), own_block, &mut extents)?;
                uploaded = next_batch(uploaded).end;
            }
            if let Some(own_block) = own_block.filter(|block| block.is_folded()) {
                own_block.write_output(self.job.data, uploader)?;
            }
            // Only a stream that has been released can get here before the downloads have ended.
            self.order(downloader, uploader)?;
            uploader.write_flag(flags.stream, REACHED + self.call.end() as u32)
        }
    }

    /// Downloads those `segments` of the input, or uploads those of the output.
    unsafe fn copy(
        &self,
        stream: DeviceStream,
        buffer: Buffer,
        segments: Range<usize>,
        own_block: Option<OwnBlock>,
        extents: &mut Extents,
    ) -> Result<()> {
        let (windows, data) = (&self.call.windows, self.job.data);
        let Some(ring) = windows.ring(buffer) else { return Ok(()) };
        let extents = extents.of_ring(
            self.job,
            buffer,
            (segments, &windows.layout),
            OwnBlock::passes_through_windows(own_block, buffer),
        );
        // SAFETY: the caller's promise.
        unsafe {
            match buffer {
                Buffer::Input => stream.download(&data.input, ring, extents),
                _ => stream.upload(ring, &data.output, extents),
            }
        }
    }

    /// Makes the `later` stream wait for the work so far of the `earlier`, if there are two.
    fn order(&self, earlier: DeviceStream, later: DeviceStream) -> Result<()> {
        let Some((_, event)) = self.side else { return Ok(()) };
        // SAFETY: the stream is live, and of the event's device.
        unsafe { event.record(earlier.handle()) }?;
        later.wait_for_event(event)
    }

    /// The kernel's arguments for a call of one segment, whose buffers are one extent each at most.
    fn relay(&self, flags: DeviceAddress, stages: u32, limit_ns: u64) -> Relay {
        let mut extents = Extents::new(self.rank);
        let mut ends =
            |buffer, view: &View| match (extents.of(self.job, buffer, 0, |_| true), self.call.windows.ring(buffer)) {
                ([extent], Some(ring)) => {
                    let window = ring.address() + extent.window_offset as DeviceAddress;
                    (view.run_at(extent.buffer_offset).data as DeviceAddress, window, extent.bytes as u32)
                }
                _ => (0, 0, 0),
            };
        let (input, input_window, input_bytes) = ends(Buffer::Input, &self.job.data.input);
        let (output, output_window, output_bytes) = ends(Buffer::Output, &self.job.data.output);
        Relay { input, input_window, input_bytes, output_window, output, output_bytes, flags, stages, limit_ns }
    }
}
