//! Threads and memory stay bounded.

use crate::job::*;
use crate::rank::ROLE;

/// The largest of the numbers that `size` ranks report in `role`.
fn most(size: usize, role: &str, transport: &str) -> usize {
    let port = free_port();
    let ranks = start_all((0..size).map(|number| {
        let mut command = rank(&plain(number, size, port));
        command.env(ROLE, role).env("ALLHANDS_TRANSPORT", transport);
        command
    }));
    finish(ranks).iter().map(|detail| detail.parse().unwrap()).max().unwrap()
}

#[test]
fn a_hundred_subgroups_add_no_thread() {
    assert_eq!(most(3, "subgroups", "auto"), 0);
}

#[test]
fn eight_ranks_reduce_100_mib_with_under_64_mib_more_each() {
    for transport in ["auto", "tcp"] {
        let bytes = most(8, "memory 100", transport);
        assert!(bytes < 64 << 20, "{bytes} bytes over {transport}");
    }
}
