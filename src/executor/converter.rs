//! Applies a codec to a call's frames.
//!
//! Each block of a frame is encoded by itself. So its encoding depends neither on which blocks travel with it, nor on
//! how a rank's memory is cut into runs, and both of those differ from rank to rank.

use std::slice;

use allhands_algorithms::Blocks;
use allhands_transport::Run;

use super::codec::Codec;
use super::memory::Job;
use super::round::Step;
use crate::reduce::Term;

/// What an encoded frame holds: one segment of some blocks.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub job: Job<'a>,
    pub blocks: &'a Blocks,
    pub segment: usize,
}

/// The memory for encoded frames and decoded operands. It is bounded by one slot's traffic.
#[derive(Default)]
pub(super) struct Converter {
    /// For each send of the slot.
    outgoing: Vec<Vec<u8>>,
    /// For each operand of the step.
    incoming: Vec<Vec<u8>>,
    /// The encoding of a result that is being rounded.
    rounded: Vec<u8>,
    /// A contiguous copy of data that lies in several runs.
    gathered: Vec<u8>,
}

impl Converter {
    /// The encoding of `frame`, which lies in `runs`, for the slot's send of this `index`. A send that `is_repeated`
    /// finds it ready, since a slot's first attempt tries all of its sends.
    ///
    /// # Safety
    /// `runs` are readable, and nothing writes them meanwhile.
    #[inline(never)]
    pub unsafe fn encode(&mut self, frame: Frame, runs: &[Run], index: usize, is_repeated: bool) -> Run {
        let encoded = sized(nth(&mut self.outgoing, index), frame.encoded_bytes());
        if !is_repeated {
            // SAFETY: the caller's promise.
            frame.encode(unsafe { contiguous(runs, &mut self.gathered) }, encoded);
        }
        Run { data: encoded.as_mut_ptr(), bytes: encoded.len() }
    }

    /// Points those of the `terms` of `step` that came encoded at their decoded form. A step that only receives has it
    /// decoded straight into its `destination`, if that is one run.
    ///
    /// # Safety
    /// Those terms are readable for the encoded size of `frame`, and `destination` is writable. Nothing else uses them.
    #[inline(never)]
    pub unsafe fn decode(&mut self, frame: Frame, step: &Step, terms: &mut [Term], destination: &[Run]) {
        for (index, (operand, term)) in step.operands.iter().zip(terms).enumerate() {
            if operand.peer().is_some_and(|peer| step.is_encoded(peer)) {
                let plain = match (destination, step.operands.len()) {
                    // SAFETY: the caller's promise.
                    (&[run], 1) if run.bytes > 0 => unsafe { slice::from_raw_parts_mut(run.data, run.bytes) },
                    _ => sized(nth(&mut self.incoming, index), Run::total(destination)),
                };
                // SAFETY: the caller's promise.
                frame.decode(unsafe { bytes_at(term.data, frame.encoded_bytes()) }, plain);
                term.data = plain.as_ptr();
            }
        }
    }

    /// Replaces `frame`, which lies in `runs`, by what a peer would decode from it.
    ///
    /// # Safety
    /// `runs` are writable, and nothing else uses them.
    #[inline(never)]
    pub unsafe fn round(&mut self, frame: Frame, runs: &[Run]) {
        let encoded = sized(&mut self.rounded, frame.encoded_bytes());
        // SAFETY: the caller's promise, and `plain` is as long as the runs.
        unsafe {
            frame.encode(contiguous(runs, &mut self.gathered), encoded);
            match *runs {
                [run] if run.bytes > 0 => frame.decode(encoded, slice::from_raw_parts_mut(run.data, run.bytes)),
                _ => {
                    let plain = sized(&mut self.gathered, Run::total(runs));
                    frame.decode(encoded, plain);
                    Run::scatter(plain.as_ptr(), runs);
                }
            }
        }
    }
}

impl Frame<'_> {
    /// Its size on the wire.
    #[inline(never)]
    pub fn encoded_bytes(self) -> usize {
        self.block_bytes().map(|bytes| self.codec().encoded_bytes(bytes)).sum()
    }

    fn encode(self, mut plain: &[u8], mut encoded: &mut [u8]) {
        for bytes in self.block_bytes() {
            let (source, destination);
            (source, plain) = plain.split_at(bytes);
            (destination, encoded) = encoded.split_at_mut(self.codec().encoded_bytes(bytes));
            self.codec().encode(source, destination);
        }
    }

    fn decode(self, mut encoded: &[u8], mut plain: &mut [u8]) {
        for bytes in self.block_bytes() {
            let (source, destination);
            (source, encoded) = encoded.split_at(self.codec().encoded_bytes(bytes));
            (destination, plain) = plain.split_at_mut(bytes);
            self.codec().decode(source, destination);
        }
    }

    fn block_bytes(self) -> impl Iterator<Item = usize> {
        self.job.program.geometry.block_bytes(self.job.data, self.blocks, self.segment)
    }

    fn codec(self) -> &'static dyn Codec {
        self.job.program.codec.expect("only a program with a codec has encoded frames")
    }
}

/// The bytes of `runs`: where they lie if that is in one piece, and else copied to `spare`.
///
/// # Safety
/// `runs` are readable, and nothing writes them while the result lives.
unsafe fn contiguous<'a>(runs: &'a [Run], spare: &'a mut Vec<u8>) -> &'a [u8] {
    // SAFETY: the caller's promise.
    let bytes_of = |run: &Run| unsafe { bytes_at(run.data, run.bytes) };
    if let [run] = runs {
        return bytes_of(run);
    }
    spare.clear();
    runs.iter().for_each(|run| spare.extend_from_slice(bytes_of(run)));
    spare
}

/// As [`slice::from_raw_parts`], except that `data` may be null if there are no `bytes`.
unsafe fn bytes_at<'a>(data: *const u8, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(data, bytes) } }
}

fn nth(buffers: &mut Vec<Vec<u8>>, index: usize) -> &mut Vec<u8> {
    buffers.resize_with(buffers.len().max(index + 1), Vec::new);
    &mut buffers[index]
}

/// The first `bytes` of `buffer`. It never shrinks, so that it is not filled with zeros again for each large frame.
fn sized(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(bytes), 0);
    &mut buffer[..bytes]
}
