//! `allhands._native`: groups, their calls and the memory that they take, for the Python package beside this crate.
//!
//! No thread of the library ever takes the interpreter's lock, and every wait releases it. `_native.pyi` has the types.

mod calls;
mod completions;
mod devices;
mod dlpack;
mod element;
mod errors;
mod group;
mod joining;
mod memory;
mod signals;
mod stats;
mod work;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        calls::Calls,
        completions::Completions,
        devices::Devices,
        element::Element,
        group::{Group, close_all},
        joining::connect,
        memory::Memory,
        run_program,
        signals::watch_ctrl_c,
        stats::{CallStats, Stats},
        version,
        work::{Received, Work},
    };
}

/// The version of the library.
#[pyfunction]
fn version() -> &'static str {
    allhands::version()
}

/// Runs the `allhands` command, and returns its exit status. `relaunch` is the command that starts it again.
#[pyfunction]
fn run_program(py: Python<'_>, arguments: Vec<OsString>, relaunch: Vec<OsString>) -> u8 {
    py.detach(|| allhands_cli::main(arguments, relaunch))
}
