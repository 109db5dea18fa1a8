//! The public API, with ranks as threads over real links.

mod arguments;
mod bf16;
mod buffers;
mod cache;
mod callbacks;
mod collectives;
mod harness;
mod huge;
mod insight;
mod int8;
mod joining;
mod message_timeouts;
mod messages;
mod numbers;
mod reference;
mod shared_buffers;
mod spreading;
mod subgroups;
mod support;
mod work;
