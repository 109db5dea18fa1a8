//! What this program does when it is started as a rank.

use std::io::Write;
use std::process::{self, Command};
use std::{env, fs};

use allhands::{Group, LinkKind, Op, Result};

/// Holds the name of a role, and makes the program a rank.
pub const ROLE: &str = "ALLHANDS_TEST_ROLE";

/// Runs before the test harness's `main`, so a rank needs no arguments and prints only its own lines.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = enter;

extern "C" fn enter() {
    let Ok(role) = env::var(ROLE) else { return };
    // SAFETY: this only does what Rust's runtime would have done before `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let (line, status) =
        play(&role).map_or_else(|error| (format!("{error:?} {:?}", error.ranks()), 1), |line| (line, 0));
    // One write keeps the line whole where a launcher merges the ranks' output.
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
    process::exit(status);
}

/// Joins, checks that data flows, and returns a line to print.
fn play(role: &str) -> Result<String> {
    let group = Group::from_env()?;
    exchange(&group)?;
    let detail = match role.split_once(' ').unwrap_or((role, "")) {
        ("join", _) => String::new(),
        ("settings", _) => format!("{:?} {:?} {:?}", group.name(), group.timeout(), group.link(1 - group.rank())),
        ("links", _) => format!("{:?}", Vec::from_iter((0..group.size()).filter_map(|peer| group.link(peer)))),
        ("sockets", _) => sockets(&group)?,
        ("subgroups", _) => threads_added_by_subgroups(&group)?.to_string(),
        ("memory", mebibytes) => overhead_bytes(&group, mebibytes.parse::<usize>().unwrap() << 20)?.to_string(),
        _ => panic!("there is no role {role:?}"),
    };
    let line = format!("rank {} of {}: {detail}", group.rank(), group.size());
    group.close().map(|()| line)
}

fn exchange(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let mut values: Vec<_> = (0..1000).map(|at| (at * size + rank) as u64).collect();
    group.all_reduce(&mut values, Op::Sum)?;
    assert!(values.into_iter().eq((0..1000).map(|at| (at * size * size + size * (size - 1) / 2) as u64)));
    if size > 1 {
        let mut previous = [size];
        group.send_recv(&[rank], (rank + 1) % size, &mut previous, None, 0)?;
        assert_eq!((previous[0] + 1) % size, rank);
        let is_tcp = group.link(previous[0]) == Some(LinkKind::Tcp);
        assert!(is_tcp || group.host_name(previous[0]) == group.host_name(rank));
    }
    Ok(())
}

/// The TCP connections of this network namespace, as `ours>theirs`.
fn sockets(group: &Group) -> Result<String> {
    group.barrier()?;
    let listing = Command::new("ss").args(["-Htn", "state", "established"]).output().unwrap().stdout;
    group.barrier()?;
    let ends = |line: &str| line.split_whitespace().skip(2).collect::<Vec<_>>().join(">");
    Ok(String::from_utf8(listing).unwrap().lines().map(ends).collect::<Vec<_>>().join(" "))
}

fn threads_added_by_subgroups(world: &Group) -> Result<usize> {
    let before = status("Threads:");
    let groups = (0..100).map(|_| world.split(0, 0)).collect::<Result<Vec<_>>>()?;
    for group in &groups {
        exchange(group)?;
        group.start_barrier()?.wait()?;
    }
    Ok(status("Threads:").saturating_sub(before))
}

/// The most memory that this process has held beyond a buffer of `bytes`, once that has been reduced. It counts the
/// program itself, and all that it maps of its peers' shared memory.
fn overhead_bytes(group: &Group, bytes: usize) -> Result<usize> {
    let mut buffer = [1u64].repeat(bytes / 8);
    group.all_reduce(&mut buffer, Op::Sum)?;
    assert!(buffer.iter().step_by(4099).all(|&sum| sum == group.size() as u64));
    Ok((status("VmHWM:") << 10) - bytes)
}

fn status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}
