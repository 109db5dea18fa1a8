//! The public API, with ranks as threads over real links.

mod collectives;
mod reference;
