//! A start that fails says who is at fault and what to change.

use std::net::TcpListener;

use crate::job::*;

#[test]
fn the_missing_ranks_are_named() {
    let port = free_port();
    let ranks = [(0, "5s"), (2, "2m")];
    let ranks = ranks
        .map(|(number, patience)| rank(&format!("{} ALLHANDS_CONNECT_TIMEOUT={patience}", plain(number, 4, port))));
    start_all(ranks).into_iter().for_each(|rank| rank.fails(&["Timeout", "ranks 1, 3 have not joined", "[1, 3]"]));
}

#[test]
fn a_rank_that_is_claimed_twice_is_named() {
    let port = free_port();
    let ranks = start_all([0, 1, 1].map(|number| rank(&plain(number, 3, port))));
    ranks.into_iter().for_each(|rank| rank.fails(&["Settings", "rank 1 is claimed twice", "pid"]));
}

#[test]
fn differing_world_sizes_are_shown() {
    let port = free_port();
    let ranks = start_all([rank(&plain(0, 2, port)), rank(&plain(1, 3, port))]);
    ranks.into_iter().for_each(|rank| rank.fails(&["world size differs", "has 2", "has 3"]));
}

#[test]
fn differing_settings_are_shown() {
    let port = free_port();
    let ranks = start_all([rank(&plain(0, 2, port)), with(rank(&plain(1, 2, port)), "ALLHANDS_ALGORITHM=ring")]);
    ranks.into_iter().for_each(|rank| rank.fails(&["ALLHANDS_ALGORITHM differs", "has auto", "has ring"]));
}

#[test]
fn the_address_dialled_is_shown_with_the_systems_error_and_the_setting() {
    let port = free_port();
    let lonely = Running::start(with(rank(&plain(1, 2, port)), "ALLHANDS_CONNECT_TIMEOUT=500ms"));
    lonely.fails(&[&format!("127.0.0.1:{port}"), "Connection refused", "MASTER_ADDR"]);
}

#[test]
fn a_rank_0_that_listens_on_loopback_alone_says_so() {
    let variables = format!("MASTER_ADDR=localhost MASTER_PORT={} ALLHANDS_CONNECT_TIMEOUT=500ms", free_port());
    let first = Running::start(rank(&format!("RANK=0 WORLD_SIZE=2 {variables}")));
    first.fails(&["rank 1 has not joined", "only on loopback", "localhost", "MASTER_ADDR"]);
}

#[test]
fn a_port_that_is_taken_is_shown() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    let first = Running::start(with(rank(&plain(0, 2, port)), "ALLHANDS_CONNECT_TIMEOUT=1s"));
    first.fails(&[&format!("port {port}"), "in use", "MASTER_PORT"]);
}

#[test]
fn bad_variables_are_named() {
    let cases = [
        ("", "no launcher"),
        ("RANK=0", "WORLD_SIZE is not"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=1 ALLHANDS_TIMEOUT=soon", "ALLHANDS_TIMEOUT: \"soon\""),
        ("RANK=0 WORLD_SIZE=1 ALLHANDS_TRANSPORT=pigeon", "ALLHANDS_TRANSPORT"),
        ("RANK=0 WORLD_SIZE=2 ALLHANDS_STORE=gopher://localhost", "ALLHANDS_STORE"),
        ("RANK=0 WORLD_SIZE=2 ALLHANDS_CONNECT_TIMEOUT=1s ALLHANDS_STORE=localhost:29500", "ALLHANDS_ADDR"),
    ];
    cases.into_iter().for_each(|(variables, part)| Running::start(rank(variables)).fails(&["Settings", part]));
}

#[test]
fn too_low_a_limit_on_descriptors_gives_the_number_needed() {
    let limited = rank_under(["sh", "-c", r#"ulimit -n 40 && exec "$0""#]);
    Running::start(with(limited, &plain(0, 64, free_port()))).fails(&["needs at least 1", "limit is 40", "ulimit -n"]);
}

#[test]
#[cfg(feature = "redis")]
fn a_redis_server_that_never_starts_is_waited_for_and_named() {
    let (port, start) = (free_port(), std::time::Instant::now());
    let variables = format!("ALLHANDS_STORE=redis://:sesame@127.0.0.1:{port} ALLHANDS_CONNECT_TIMEOUT=1s");
    let first = Running::start(rank(&format!("RANK=0 WORLD_SIZE=2 {variables}")));
    first.fails(&["ALLHANDS_STORE", "after 1.0s", &format!("127.0.0.1:{port}"), "refused"]);
    assert!(start.elapsed().as_secs() >= 1);
}
