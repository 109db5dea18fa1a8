//! Makes sure that the process may open enough file descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::error::JoinError;

/// Listeners, pollers and shared memory, with room to spare.
const FIXED_DESCRIPTORS: u64 = 16;

/// Raises the soft limit to the hard one if a group of `size` might run into it, and fails if it surely would.
pub(crate) fn reserve(size: usize, serves_store: bool) -> Result<(), JoinError> {
    let size = size as u64;
    let Rlimit { current: Some(soft), maximum: hard } = getrlimit(Resource::Nofile) else { return Ok(()) };
    let open = crate::os::open_descriptors().len() as u64;
    // The watch and the logarithmic algorithms each link a rank to those at ±2^k.
    let neighbours = (2 * u64::from(size.next_power_of_two().ilog2())).min(size - 1);
    let needed = open + FIXED_DESCRIPTORS + 2 * neighbours + if serves_store { size } else { 0 };
    // Direct algorithms and point-to-point calls link every pair, and ranks that are threads share one table.
    let ample = needed + 4 * size * size;
    let raised = soft < ample && setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).is_ok();
    let limit = if raised { hard.unwrap_or(u64::MAX) } else { soft };
    if limit < needed {
        return Err(JoinError::Setting(format!(
            "a group of {size} needs at least {needed} file descriptors in this process, but the limit is {limit}; \
             raise it with `ulimit -n`"
        )));
    }
    Ok(())
}
