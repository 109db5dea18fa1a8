//! Collective calls, from their arguments to their results: check, look up or plan, and run.
//!
//! Nothing here waits or reads a clock. The layer above decides which thread runs a call, and when.

mod cache;
mod call;
mod check;
mod engine;
mod planner;
mod queue;
mod runner;

pub(crate) use self::cache::Counters;
pub(crate) use self::call::Call;
pub(crate) use self::check::Caller;
pub(crate) use self::engine::{Engine, Status, Task};
pub(crate) use self::planner::Planner;
pub(crate) use self::queue::Queue;
