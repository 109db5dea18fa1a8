//! The C interface. `c/header` generates `include/allhands.h` from this crate, so its public items have C's names
//! and their comments are written for C.
//!
//! Every function has the same safety contract: a pointer is null or what the header says it is, and a handle has not
//! been freed. Single values arrive as `Option<&T>`, which is a nullable pointer in C.

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated once, above")]

mod arguments;
pub mod buffer;
pub mod collectives;
pub mod error;
pub mod group;
pub mod messages;
pub mod op;
pub mod work;
