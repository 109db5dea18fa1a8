//! Collective algorithms as data. No I/O, no clock and no `unsafe`.
#![forbid(unsafe_code)]

mod schedule;

pub use schedule::{Blocks, Buffer, Operand, Round, Schedule, Send, Source, Step};
