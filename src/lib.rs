//! Collective communication over TCP and shared memory, for host and CUDA buffers.

mod dtype;
#[cfg(feature = "log")]
mod log;
mod names;
#[allow(dead_code)]
mod reduce;
#[allow(dead_code, unused_imports)]
mod settings;

pub use half::{bf16, f16};

pub use crate::dtype::DType;
#[cfg(feature = "log")]
pub use crate::log::log_from_env;
pub use crate::names::UnknownName;
pub use crate::reduce::{Op, Reduction};
pub use crate::settings::Transport;
#[doc(hidden)]
pub use crate::settings::parse;
