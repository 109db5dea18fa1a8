//! How a test says that it cannot run here. Every test binary that may skip includes this file by its path.
#![allow(dead_code, reason = "no test binary uses all of it")]

use std::env;
use std::io::{self, Write};

/// Reports a skip for want of something that CI cannot install, such as a privilege or hardware.
pub fn because(reason: &str) {
    // The test harness captures `eprintln!`, and would hide the line when the test passes.
    let _ = writeln!(io::stderr(), "skipped: {reason}");
}

/// Reports a skip for want of `what`, which CI installs. Under `CI=true` it fails the test instead.
#[track_caller]
pub fn missing(what: &str) {
    assert!(!env::var("CI").is_ok_and(|value| value == "true"), "{what} is not installed, and CI=true forbids a skip");
    because(&format!("{what} is not installed"));
}

/// Whether `program` is in `PATH`. If not, it is reported as [`missing`].
#[track_caller]
pub fn is_installed(program: &str) -> bool {
    let found = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file());
    if !found {
        missing(program);
    }
    found
}
