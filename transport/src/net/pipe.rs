//! What a link needs of a byte stream.

use std::io::{Read, Write};

use super::connection::Connection;

/// A non-blocking byte stream: a socket, or a pipe in memory under simulation.
pub trait Pipe: Read + Write + Send {
    /// Whether everything written has reached the other host, so that closing loses nothing.
    fn is_delivered(&self) -> bool {
        true
    }
}

impl Pipe for Connection {
    fn is_delivered(&self) -> bool {
        self.is_local() || !self.unacknowledged_bytes().is_ok_and(|bytes| bytes > 0)
    }
}
