//! A small call's program as a straight line of moves, with every offset worked out beforehand.
//!
//! In shared memory a call of a few bytes spends more time finding its data and keeping its place than moving
//! anything. A shortcut does neither. It makes the sends and steps in the executor's own order, through the same calls
//! on the mesh, and stops at the first that has to wait. The executor goes on from there, and does all waiting
//! beyond the few spins that the mesh has been allowed.

use allhands_algorithms::{Blocks, Buffer, Source};
use allhands_transport::{CachePolicy, Header, Lend, Mesh, Run, Stamp};

use super::data::{Data, Division};
use super::fold::copy_or_fold;
use super::geometry::Geometry;
use super::halt::Halt;
use super::round::{Round, Send, Step};
use crate::reduce::{Kernel, Term};

/// Larger blocks take so long to move that a shortcut saves nothing.
const MOST_BYTES: usize = 16 << 10;

/// What says where a call's blocks lie.
type Cut<'a> = (&'a Data, &'a Geometry);

/// The moves of one program, for calls of one size.
#[derive(Debug)]
pub(crate) struct Shortcut {
    moves: Vec<Move>,
    /// The place of each move in the program.
    stops: Vec<Stop>,
    /// How far into the input, the output and the scratch the moves reach.
    reach: [usize; 3],
}

/// A send or a step of a program, by its round and its index there.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stop {
    Send { round: usize, index: usize },
    Step { round: usize, index: usize },
}

#[derive(Debug)]
enum Move {
    Send {
        from: Extent,
        peers: Vec<usize>,
    },
    /// Wakes whoever was sent to, and starts to fetch the frames of these peers. It never has to wait.
    Expect(Vec<usize>),
    Receive {
        to: Extent,
        peer: usize,
    },
    Combine {
        to: Extent,
        /// Each with its weight.
        operands: Vec<(Origin, usize)>,
    },
}

#[derive(Clone, Copy, Debug)]
enum Origin {
    Local(Extent),
    Peer(usize),
}

/// A contiguous part of one of the call's buffers.
#[derive(Clone, Copy, Debug)]
struct Extent {
    buffer: Buffer,
    offset: usize,
    bytes: usize,
}

impl Shortcut {
    /// A shortcut for every call with the signature of this one, if that is small and each of its frames is contiguous.
    pub fn new(data: &Data, geometry: &Geometry, rounds: &[Round]) -> Option<Self> {
        let is_small = matches!(data.division, Division::Sliced(..=MOST_BYTES) | Division::Even(..=MOST_BYTES));
        if !is_small || geometry.segments > 1 {
            return None;
        }
        let cut = (data, geometry);
        let mut shortcut = Self { moves: Vec::new(), stops: Vec::new(), reach: [0; 3] };
        for (round, work) in rounds.iter().enumerate() {
            for (index, send) in work.sends.iter().enumerate() {
                let send = shortcut.compile_send(cut, send)?;
                shortcut.push(send, Stop::Send { round, index });
            }
            // The first frame is waited for at once, and the others arrive meanwhile. Before the first move there is
            // nobody to wake.
            let peers: Vec<_> = work.steps.iter().flat_map(Step::peers).collect();
            if let [_, others @ ..] = &peers[..]
                && !(others.is_empty() && shortcut.moves.is_empty())
            {
                shortcut.push(Move::Expect(others.into()), Stop::Step { round, index: 0 });
            }
            for (index, step) in work.steps.iter().enumerate() {
                let step = shortcut.compile_step(cut, step)?;
                shortcut.push(step, Stop::Step { round, index });
            }
        }
        Some(shortcut)
    }

    /// Makes moves until one has to wait, and returns that one. `terms` lends its capacity.
    ///
    /// # Safety
    /// `buffers` are the input, the output and the scratch of a call that has not begun to move.
    #[inline(always)]
    pub(super) unsafe fn take(
        &self,
        buffers: [Run; 3],
        stamp: Stamp,
        kernel: Option<Kernel>,
        terms: &mut Vec<Term>,
        mesh: &mut Mesh,
    ) -> Result<Option<Stop>, Halt> {
        assert!(buffers.iter().zip(self.reach).all(|(buffer, reach)| reach <= buffer.bytes));
        let run = |extent: &Extent| Run {
            data: buffers[extent.buffer as usize].data.wrapping_add(extent.offset),
            bytes: extent.bytes,
        };
        for (place, next) in self.moves.iter().enumerate() {
            // SAFETY: every extent lies within its buffer, and a round's sends are done before its steps write anything.
            let is_made = unsafe {
                match next {
                    Move::Send { from, peers } => mesh.send(peers, stamp, &[run(from)], Lend::Never)?,
                    Move::Expect(peers) => {
                        mesh.flush();
                        peers.iter().for_each(|&peer| mesh.expect(peer));
                        true
                    }
                    Move::Receive { to, peer } => mesh.receive(*peer, stamp, &[run(to)], CachePolicy::Keep)?,
                    Move::Combine { to, operands } => combine(run(to), operands, run, stamp, kernel, terms, mesh)?,
                }
            };
            if !is_made {
                return Ok(Some(self.stops[place]));
            }
        }
        mesh.flush();
        Ok(None)
    }

    fn push(&mut self, next: Move, stop: Stop) {
        self.moves.push(next);
        self.stops.push(stop);
    }

    fn compile_send(&mut self, cut: Cut, send: &Send) -> Option<Move> {
        let from = self.extent(cut, &send.blocks).filter(|_| !send.is_lent && !send.is_encoded)?;
        Some(Move::Send { from, peers: send.peers.clone() })
    }

    fn compile_step(&mut self, cut: Cut, step: &Step) -> Option<Move> {
        let to =
            self.extent(cut, &step.destination).filter(|_| step.encoded_peers.is_empty() && !step.rounds_result)?;
        if let Some(peer) = step.lands_from() {
            return Some(Move::Receive { to, peer });
        }
        let operands = step.operands.iter().map(|operand| match &operand.source {
            Source::Local(blocks) => Some((Origin::Local(self.extent(cut, blocks)?), operand.weight)),
            &Source::Peer(peer) => Some((Origin::Peer(peer), operand.weight)),
        });
        Some(Move::Combine { to, operands: operands.collect::<Option<_>>()? })
    }

    /// Where `blocks` are, if that is in one piece.
    fn extent(&mut self, (data, geometry): Cut, blocks: &Blocks) -> Option<Extent> {
        let (mut extent, mut is_whole) = (Extent { buffer: blocks.buffer, offset: 0, bytes: 0 }, true);
        geometry.pieces(data, blocks, 0, |piece| {
            let offset = if blocks.buffer == Buffer::Scratch { piece.slice_offset } else { piece.offset };
            if extent.bytes == 0 && piece.bytes > 0 {
                extent.offset = offset;
            }
            is_whole &= piece.bytes == 0 || offset == extent.offset + extent.bytes;
            extent.bytes += piece.bytes;
        });
        let reach = &mut self.reach[extent.buffer as usize];
        *reach = (extent.offset + extent.bytes).max(*reach);
        is_whole.then_some(extent)
    }
}

/// Copies or folds `operands` into `destination`, unless a frame has yet to come.
///
/// # Safety
/// `destination` and the local operands are valid, equally long, and either the same memory or apart.
#[inline(always)]
unsafe fn combine(
    destination: Run,
    operands: &[(Origin, usize)],
    run: impl Fn(&Extent) -> Run,
    stamp: Stamp,
    kernel: Option<Kernel>,
    terms: &mut Vec<Term>,
    mesh: &mut Mesh,
) -> Result<bool, Halt> {
    terms.clear();
    for &(origin, weight) in operands {
        let data = match origin {
            Origin::Local(extent) => run(&extent).data.cast_const(),
            Origin::Peer(peer) => match mesh.peek(peer, Header { stamp, bytes: destination.bytes })? {
                Some(payload) => payload,
                None => return Ok(false),
            },
        };
        terms.push(Term { data, weight });
    }
    // SAFETY: the caller's promise, and the frames are not yet released.
    unsafe { copy_or_fold(destination, terms, kernel, mesh.pool(), CachePolicy::Keep) };
    for &(origin, _) in operands {
        if let Origin::Peer(peer) = origin {
            mesh.release(peer);
        }
    }
    Ok(true)
}
