//! Joining a job from the environment, with ranks as processes. This program starts itself again as each rank.

mod failed_starts;
mod job;
mod lab;
mod launchers;
mod networks;
mod rank;
mod resources;
#[path = "../common/skip.rs"]
mod skip;
