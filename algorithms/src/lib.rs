//! Collective algorithms as data. No I/O, no clock and no `unsafe`.
//!
//! A [`CostModel`] turns a [`Request`] and a [`Topology`] into a [`Plan`], the same on every rank. The plan gives
//! each rank its [`Schedule`], and [`check`] proves that together they do what was asked.
//!
//! ```
//! use allhands_algorithms::{Algorithm, Collective, CostModel, Request, Topology};
//!
//! let two_hosts = Topology::new(&[0, 0, 1, 1], true, false);
//! let plan = CostModel::default().choose(&Request::new(Collective::AllReduce, 16 << 20), &two_hosts);
//! assert_eq!(plan.algorithm(), Algorithm::Hierarchical);
//! assert_eq!(plan.schedule(0, &two_hosts).rounds.len(), plan.rounds());
//! assert_eq!(plan.check(&two_hosts), Ok(()));
//! ```
#![forbid(unsafe_code)]

mod check;
mod cost;
mod forms;
mod hierarchical;
mod load;
mod names;
mod plan;
mod recipe;
mod request;
mod schedule;
mod segments;
mod team;
#[cfg(test)]
mod tests;
mod topology;

pub use check::{CheckError, Fault, check};
pub use cost::{CostModel, LinkCost};
pub use names::{Algorithm, Collective, UnknownName, find_by_name};
pub use plan::Plan;
pub use request::{Order, Request, Sizes};
pub use schedule::{Blocks, Buffer, Operand, Round, Schedule, Send, Source, Step};
pub use topology::Topology;
