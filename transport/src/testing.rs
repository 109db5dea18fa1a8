//! What the unit tests of several modules share.

use std::process::Command;
use std::{env, thread};

/// Runs the body of the calling test in a process of its own. That is for a test that disturbs its whole process, or
/// that closes a socket and needs it gone: a child that another test starts holds every descriptor for a moment.
pub fn alone(test: impl FnOnce()) {
    const MARK: &str = "ALLHANDS_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{}\n{printed}", output.status);
}
