//! Key-value stores, through which ranks find each other.

#[cfg(test)]
mod conformance;
mod file;
mod interface;
mod memory;
mod prefix;
#[cfg(feature = "redis")]
mod redis;
pub(crate) mod remote;
mod tcp;
mod torch;
mod waiting;

pub use file::FileStore;
pub use interface::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Store};
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
#[doc(hidden)]
pub use tcp::protocol;
pub use tcp::{TcpStore, TcpStoreServer};
pub use torch::TorchStore;
pub(crate) use waiting::{deadline_after, time_until};

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
