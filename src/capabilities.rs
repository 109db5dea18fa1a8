//! What this build can do on this machine.

/// The version of this library.
pub const fn version() -> &'static str {
    env!("CARGO_PKG_VERSION")
}

/// What this build can do on this machine. See [`capabilities`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The instruction set that reductions use here.
    pub instruction_set: &'static str,
    /// Whether ranks of this host can share memory.
    pub shared_memory: bool,
    /// How many CUDA devices can be used: none without the `cuda` feature or a driver.
    pub cuda_devices: usize,
    /// Whether the `tls` feature is built in.
    pub tls: bool,
    /// Whether the `redis` feature is built in.
    pub redis: bool,
}

/// Finds out what this build can do on this machine. With the `cuda` feature, it loads the driver if there is one.
pub fn capabilities() -> Capabilities {
    Capabilities {
        instruction_set: crate::reduce::instruction_set(),
        shared_memory: allhands_transport::can_share_memory(),
        cuda_devices: crate::device::device_count().unwrap_or(0),
        tls: cfg!(feature = "tls"),
        redis: cfg!(feature = "redis"),
    }
}
