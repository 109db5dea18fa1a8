//! Collective communication over TCP and shared memory, for host and CUDA buffers.
