//! Failures, with ranks as real processes. This binary starts itself again for each rank; see [`job`].
//!
//! Deadlines here are generous. The ignored tests in [`measure`] print how long things really take.

mod abort;
mod elastic;
mod fork;
mod job;
mod kills;
mod leaving;
mod measure;
mod memory;
mod mismatch;
mod network;
mod outages;
mod outsiders;
mod rank;
mod recovery;
mod resources;
mod shared_buffers;
mod silence;
#[path = "../common/skip.rs"]
mod skip;
mod soak;
mod timeline;
mod timeouts;
mod workload;
