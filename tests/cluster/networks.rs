//! Ranks on several hosts find each other with no settings, and obey the settings that they are given.

use std::thread;

use crate::job::*;
use crate::lab::{HOSTS, Lab};
use crate::rank::ROLE;

const IPV4: &str = "addr add 10.1.0.N/24 dev eth0";
const IPV6: &str = "addr add fd01::N/64 dev eth0 nodad";

/// Starts a rank on each host. In `variables`, `{N}` stands for the host's number plus one.
fn start(lab: &Lab, address: &str, variables: &str) -> Vec<Running> {
    start_all((0..HOSTS).map(|host| {
        let own = variables.replace("{N}", &(host + 1).to_string());
        lab.rank(host, &format!("RANK={host} WORLD_SIZE={HOSTS} MASTER_ADDR={address} {own}"))
    }))
}

/// Runs a job over IPv4, and checks every connection between its ranks.
fn assert_connections(lab: &Lab, variables: &str, is_right: impl Fn(&str) -> bool) {
    for listing in finish(start(lab, "10.1.0.1", &format!("{ROLE}=sockets {variables}"))) {
        let connections: Vec<_> = listing.split(' ').filter(|connection| !connection.contains(":29500")).collect();
        assert!(connections.len() >= HOSTS - 1 && connections.into_iter().all(&is_right), "{listing}");
    }
}

#[test]
fn host_names_that_do_not_resolve_or_only_later() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV4);
    let ranks = start(&lab, "node0", "");
    thread::sleep(3 * HEAD_START);
    // Rank 0 never learns its own name, and nobody learns the others'.
    (1..HOSTS).for_each(|host| lab.names(host, "10.1.0.1 node0"));
    finish(ranks);
}

#[test]
fn each_hosts_own_name_resolves_to_127_0_1_1() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV4);
    lab.names(0, "127.0.1.1 node0");
    (1..HOSTS).for_each(|host| lab.names(host, &format!("127.0.1.1 node{host}\n10.1.0.1 node0")));
    // Two ranks a host, so that one reaches the store over loopback and must still be found from elsewhere.
    let step =
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=node[0-2]";
    finish(start_all((0..6).map(|task| lab.rank(task / 2, &format!("{step} SLURM_PROCID={task}")))));
}

#[test]
fn a_bridge_has_the_same_address_on_every_host() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(&format!("link add docker0 up type bridge; addr add 172.17.0.1/16 dev docker0; {IPV4}"));
    (1..HOSTS).for_each(|host| lab.names(host, "10.1.0.1 node0"));
    finish(start(&lab, "node0", ""));
}

#[test]
fn an_interface_is_useless_though_its_name_does_not_say_so() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere("addr add 192.168.122.1/24 dev eth0; addr add 10.2.0.N/24 dev eth1");
    (1..HOSTS).for_each(|host| lab.names(host, "10.2.0.1 node0"));
    finish(start(&lab, "node0", ""));
}

#[test]
fn the_network_has_only_ipv6() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV6);
    (0..HOSTS).for_each(|host| lab.names(host, "fd01::1 node0"));
    for address in ["fd01::1", "[fd01::1]:1234", "node0"] {
        finish(start(&lab, address, ""));
    }
}

#[test]
fn the_network_is_mixed() {
    for only in [IPV4, IPV6] {
        let Some(lab) = Lab::new() else { return };
        (0..2).for_each(|host| lab.ip(host, &format!("{IPV4}; {IPV6}")));
        lab.ip(2, only);
        (0..HOSTS).for_each(|host| lab.names(host, "10.1.0.1 node0\nfd01::1 node0"));
        finish(start(&lab, "node0", ""));
    }
}

#[test]
fn machines_that_were_restored_from_one_snapshot_are_told_apart() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV4);
    let variables = |rank| format!("{ROLE}=links RANK={rank} WORLD_SIZE=4 MASTER_ADDR=10.1.0.1");
    let links = finish(start_all((0..4).map(|rank| lab.cloned_rank(rank % 2, &variables(rank)))));
    let local = if allhands::capabilities().shared_memory { "SharedMemory" } else { "Tcp" };
    assert_eq!([&links[0], &links[3]], [&format!("[Tcp, {local}, Tcp]"); 2]);
}

#[test]
fn the_interface_can_be_set() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(&format!("{IPV4}; addr add 10.2.0.N/24 dev eth1"));
    assert_connections(&lab, "", |connection| connection.matches("10.1.0.").count() == 2);
    assert_connections(&lab, "ALLHANDS_INTERFACE=eth1", |connection| connection.matches("10.2.0.").count() == 2);
}

#[test]
fn the_advertised_address_can_be_set() {
    let Some(lab) = Lab::new() else { return };
    // As behind NAT, each host is reached at an address that is on none of its interfaces.
    lab.ip_everywhere(&format!("{IPV4}; route add local 10.1.0.20N dev lo"));
    assert_connections(&lab, "ALLHANDS_ADVERTISE=10.1.0.20{N}", |connection| connection.contains("10.1.0.20"));
}

#[test]
fn the_ports_can_be_set() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV4);
    assert_connections(&lab, "ALLHANDS_PORTS=21000-21009", |connection| connection.contains(":2100"));
}

#[test]
fn a_rank_that_cannot_be_reached_is_shown_with_its_address_and_the_setting() {
    let Some(lab) = Lab::new() else { return };
    lab.ip_everywhere(IPV4);
    for rank in start(&lab, "10.1.0.1", "ALLHANDS_ADVERTISE=10.9.0.{N}") {
        rank.fails(&["cannot reach", "10.9.0.", "unreachable", "ALLHANDS_"]);
    }
}
