//! Carries the news that a call has ended from the library's threads, which never run Python, to threads that do.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};
use pyo3::prelude::*;

use crate::signals;

/// A signal handler may not use the channel, so Ctrl-C is polled for.
const CTRL_C_INTERVAL: Duration = Duration::from_millis(100);

/// A queue of tokens, which `Work._notify` fills.
#[pyclass(frozen, module = "allhands._native")]
pub struct Completions {
    sender: Sender<u64>,
    receiver: Receiver<u64>,
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = unbounded();
        Self { sender, receiver }
    }

    fn put(&self, token: u64) {
        self.sender.send(token).expect("the receiver is a field of self");
    }

    /// Waits for a token. None stands for Ctrl-C.
    fn next(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| {
            while !signals::take_ctrl_c() {
                if let Ok(token) = self.receiver.recv_timeout(CTRL_C_INTERVAL) {
                    return Some(token);
                }
            }
            None
        })
    }
}

impl Completions {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Notice { sender: self.sender.clone(), token }).into()
    }
}

struct Notice {
    sender: Sender<u64>,
    token: u64,
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        // If the queue is gone, nobody wants the news.
        let _ = self.sender.send(self.token);
    }
}
