//! Moves bytes between ranks, and finds out who has failed. It knows no collective and no element type.

pub mod fork;
pub mod net;
pub mod rendezvous;
pub mod roster;
pub mod store;
