//! Every call that only some systems have, which mostly means only Linux. The rest of the workspace keeps to POSIX.
//!
//! On other systems these fail with `Unsupported`, find nothing or do nothing, and their callers fall back: all links
//! are TCP, and no rank is bound to cores. `--cfg allhands_portable` chooses that path on Linux too, to try it there.

mod send_queue;
#[cfg_attr(all(target_os = "linux", not(allhands_portable)), path = "linux/mod.rs")]
#[cfg_attr(not(all(target_os = "linux", not(allhands_portable))), path = "portable.rs")]
mod system;

pub(crate) use send_queue::unacknowledged_bytes;
pub(crate) use system::{
    NO_RESERVE, RECEIVE_CLOSE_ON_EXEC, abstract_address, boot_id, cap_back_off, create_sealed_memory, discard_pages,
    is_sealed, keep_from_core_dumps, limit_unsent_bytes, network_namespace, peer_process, read_process_memory,
    rename_unless_present, resize_mapping, send_state, set_user_timeout, silent_for, tcp_retries, use_reno,
};
pub use system::{
    adopt_orphans, allowed_cpus, available_memory_bytes, bind_to_cpus, children, end_with_parent, first_sibling,
    is_main_thread, keep_from_children, open_descriptors, prefer_huge_pages, tcp_buffer_limit_bytes,
};

/// What a TCP connection is sending.
#[derive(Clone, Copy, Debug)]
pub struct SendState {
    /// How much the peer's host has acknowledged in all.
    pub acknowledged_bytes: u64,
    /// How many repeats of data, or probes of a closed window, have had no answer since the last that had one.
    pub unanswered_tries: u8,
    /// Whether some data has been sent and not acknowledged.
    pub has_data_in_flight: bool,
    /// Whether some has been written and not sent.
    pub has_unsent_data: bool,
    /// Whether the peer's host last said that it has room. Kernels before 5.4 never tell.
    pub is_window_open: bool,
}

/// Whether this process can read its own memory as it would a peer's. If not, as under qemu, it reports a skipped test.
#[cfg(all(test, target_os = "linux", not(allhands_portable)))]
pub(crate) fn can_read_process_memory() -> bool {
    let (source, mut copy) = (1u8, 0u8);
    let parts = [((&raw const source).expose_provenance(), crate::frame::Run { data: &raw mut copy, bytes: 1 })];
    // SAFETY: the run is a local.
    let outcome = unsafe { read_process_memory(rustix::process::getpid(), parts) };
    outcome.inspect_err(|error| crate::skip::because(&format!("process_vm_readv fails: {error}"))).is_ok()
}
