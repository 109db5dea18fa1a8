//! Proves that a set of schedules does what its collective promises.
//!
//! Three passes each rely on the one before: `rules` reads one round at a time, `progress` plays frames through the
//! smallest link buffers, and `replay` runs the rounds on symbolic values.

mod contract;
mod error;
mod progress;
mod replay;
mod rules;
mod values;

use contract::Contract;
pub use error::{CheckError, Fault};
use replay::Placement;

use crate::{Request, Schedule};

/// A wave of more segments only repeats what one of this many does.
const MOST_IN_FLIGHT: usize = 16;

/// Proves that `schedules`, one for each rank, carry out `request` with `in_flight` segments at a time.
///
/// Success means that, whether or not the input and the output are the same memory:
///
/// - every round keeps the rules of [`Round`](crate::Round), names only blocks that its rank has, and sends no more
///   than one slice;
/// - no rank waits for ever, even if it can only buffer the frames of one round of one segment;
/// - nothing is read before it is written, and every operand's weight is true;
/// - every output block holds what the collective promises, with each input counted once;
/// - all ranks of an allreduce compute the same expression, and with [`Order::Serial`](crate::Order::Serial) every
///   result is one step over the inputs in rank order;
/// - no rank finishes an allreduce, allgather, reduce-scatter, all-to-all or barrier before all have started it.
///
/// Time and memory grow with the square of the number of ranks.
pub fn check(request: &Request, schedules: &[Schedule], in_flight: usize) -> Result<(), CheckError> {
    let Some(first) = schedules.first() else { return Ok(()) };
    let contract = Contract::new(request, schedules.len(), first.blocks);
    for (rank, schedule) in schedules.iter().enumerate() {
        rules::check(&contract, rank, schedule)?;
    }
    progress::check(schedules, in_flight.clamp(1, MOST_IN_FLIGHT))?;
    replay::check(&contract, schedules, Placement::Apart)?;
    if contract.may_alias() {
        replay::check(&contract, schedules, Placement::InPlace)?;
    }
    Ok(())
}
