//! The calls themselves.

mod host;
mod memory;
mod process;
mod socket;

pub use self::host::*;
pub use self::memory::*;
pub use self::process::*;
pub use self::socket::*;
