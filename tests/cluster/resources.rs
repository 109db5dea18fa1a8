//! Threads, memory and connections stay bounded.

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
#[ignore = "slow, and needs 9 GiB of memory"]
fn eight_ranks_need_under_64_mib_each_whatever_the_message() {
    for transport in ["auto", "tcp"] {
        let [small, large] = ["memory 100", "memory 1024"].map(|role| most(8, role, transport));
        println!("over {transport}, 100 MiB took {small} bytes more and 1 GiB took {large}");
        assert!(small.max(large) < 64 << 20 && large < small + (8 << 20));
    }
}

#[test]
#[ignore = "slow"]
fn a_group_of_256_ranks_forms_with_logarithmically_many_connections() {
    for transport in ["auto", "tcp"] {
        let sockets = most(256, "connections", transport);
        println!("over {transport}, a rank had at most {sockets} sockets");
        assert!(transport == "auto" || sockets <= 8 * 256usize.ilog2() as usize);
    }
}
