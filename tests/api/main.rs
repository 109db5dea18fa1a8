//! The public API, with ranks as threads over real links.

mod collectives;
mod messages;
mod reference;
mod subgroups;
mod support;
