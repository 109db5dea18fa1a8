//! Collective communication over TCP and shared memory, for host and CUDA buffers.

mod dtype;
mod names;
#[allow(dead_code)]
mod reduce;

pub use half::{bf16, f16};

pub use crate::dtype::DType;
pub use crate::names::UnknownName;
pub use crate::reduce::{Op, Reduction};
