//! The atomics of `queue.rs` and `signals.rs`. `transport/tests/loom.rs` compiles those two files with loom's instead,
//! which is why they use nothing else of this crate.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
