//! Calls between two ranks.

use std::ffi::c_int;

use crate::arguments::natural;
use crate::buffer::allhands_buffer;
use crate::error::allhands_error;
use crate::group::{allhands_group, call};
use crate::work::{allhands_received, allhands_work, hand_over, report};

/// In place of a receive's sender, stands for whichever rank sends.
pub const ALLHANDS_ANY_RANK: c_int = -1;

/// Sends `buffer` to rank `to`. It may wait for the receive. Messages from one rank with one tag keep their order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_send(
    group: Option<&allhands_group>,
    buffer: allhands_buffer,
    to: c_int,
    tag: u64,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let (buffer, to) = (buffer.to_raw("buffer")?, natural("to", to)?);
            match work {
                None => Ok(group.send(&buffer, to, tag)?),
                Some(work) => hand_over(group.start_send(buffer, to, tag), |_| None, work),
            }
        })
    }
}

/// Receives a message with `tag` into `buffer`, which must have its dtype and at least its count. `received` may be
/// NULL. It is filled only if `work` is NULL; otherwise pass it to `allhands_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_receive(
    group: Option<&allhands_group>,
    buffer: allhands_buffer,
    from: c_int,
    tag: u64,
    received: *mut allhands_received,
    work: *mut *mut allhands_work,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        call(group, work, |group, work| {
            let mut buffer = buffer.to_raw("buffer")?;
            let from = (from != ALLHANDS_ANY_RANK).then(|| natural("from", from)).transpose()?;
            match work {
                None => report(Some(group.receive(&mut buffer, from, tag)?), received),
                Some(work) => hand_over(group.start_receive(buffer, from, tag), |(_, got)| Some(got), work)?,
            }
            Ok(())
        })
    }
}
