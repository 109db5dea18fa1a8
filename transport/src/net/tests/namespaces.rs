//! Two hosts, as network namespaces joined by a virtual cable. These tests need root and `ip`, and skip without them.

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::*;
use crate::skip;

/// A network namespace, which lasts as long as this value and its sockets.
pub struct Host(File);

impl Host {
    /// Moves this thread, and the programs it runs, to the host.
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    fn new() -> Option<Self> {
        // SAFETY: a new network namespace affects no memory or open descriptor.
        let entered = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
        entered.then(|| Self(File::open("/proc/thread-self/ns/net").unwrap()))
    }

    /// Runs `ip` on each of the commands, which are separated by semicolons.
    fn ip(&self, commands: &str) -> bool {
        self.enter();
        let run = |command: &str| Command::new("ip").args(command.split_whitespace()).status();
        commands.split(';').all(|command| run(command).is_ok_and(|status| status.success()))
    }
}

/// Runs `test` on two ranks whose hosts are joined at `eth0`, and set up further by `ip` commands in which `N` stands
/// for 1 on the first host and 2 on the second.
fn on_two_hosts(setup: [&str; 2], options: NetOptions, test: impl FnOnce(Job) + Send) {
    if !skip::is_installed("ip") {
        return;
    }
    let body = || {
        let cabled = Host::new().zip(Host::new()).filter(|(one, other)| {
            let other = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
            one.ip(&format!("link add eth0 type veth peer name eth0 netns {other}"))
        });
        let Some(hosts) = cabled.map(<[Host; 2]>::from) else {
            return skip::because("making network namespaces needs root");
        };
        let listeners = [0, 1].map(|rank| {
            let setup = setup[rank].replace('N', &(rank + 1).to_string());
            assert!(hosts[rank].ip(&format!("link set lo up; link set eth0 up; {setup}")));
            Listeners::bind(&options, None, false).unwrap()
        });
        let roster = Arc::new(Roster { job: 1, members: listeners.iter().map(Listeners::member).collect() });
        let mut job = Job { roster, ranks: Vec::new(), poll: Poll::new().unwrap() };
        for (listeners, host) in listeners.into_iter().zip(hosts) {
            job.start(listeners, credentials(""));
            job.ranks.last_mut().unwrap().host = Some(host);
        }
        test(job);
    };
    std::thread::scope(|scope| scope.spawn(body).join().unwrap());
}

const IPV4: &str = "addr add 10.9.0.N/24 dev eth0";
const IPV6: &str = "addr add fd09::N/64 dev eth0 nodad";
/// An interface that has the same address on every host, and a name that does not give it away.
const BRIDGE: &str = "link add net0 type veth peer name net1; addr add 172.17.0.1/16 dev net0; link set net0 up";

#[test]
#[cfg_attr(allhands_portable, ignore = "needs namespaces to be told apart")]
fn ranks_meet_with_no_settings_on_any_network() {
    let (bridged, mixed) = (format!("{BRIDGE}; {IPV6}"), format!("{IPV4}; {IPV6}"));
    for setup in [[IPV4; 2], [IPV6; 2], [bridged.as_str(); 2], [&mixed, IPV6], [IPV6, &mixed]] {
        on_two_hosts(setup, NetOptions::default(), |mut job| {
            let [one, other] = &job.roster.members[..] else { panic!() };
            assert!(one.host_key != other.host_key && one.machine_key == other.machine_key);
            assert!(!one.addresses.iter().any(|address| address.ip().is_loopback()));
            job.dial(0, 1);
            job.ends(0, 1);
        });
    }
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs TCP's user timeout")]
fn a_host_that_goes_silent_during_the_handshake_is_given_up() {
    let setup = format!("{BRIDGE}; {IPV4}");
    on_two_hosts([&setup; 2], NetOptions::default(), |mut job| {
        job.ranks[1].stopped = true;
        job.ranks[0].connector.dial(to(1), false, Duration::from_secs(2));
        job.run_until(Job::is_idle);
        assert!(job.has_no_outcome() && job.ranks[1].host.as_ref().unwrap().ip("link set eth0 down"));
        // This host's own bridge refuses, which must not be taken for the peer's answer.
        let error = job.failure(0);
        assert!(error.kind == DialFailure::Silent && error.to_string().contains("one of: eth0, net0"), "{error}");
    });
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs namespaces to be told apart")]
fn an_address_that_stood_in_during_an_outage_is_not_kept() {
    let setup = format!("{IPV4}; {IPV6}");
    on_two_hosts([&setup; 2], NetOptions::default(), |mut job| {
        let reached = |job: &mut Job| {
            job.dial(0, 1);
            let address = job.ends(0, 1)[0].socket().peer_addr().unwrap().as_socket().unwrap();
            job.ranks.iter_mut().for_each(|rank| rank.connector.forget_group(to(0).group));
            address
        };
        let first = reached(&mut job);
        assert!(job.ranks[0].host.as_ref().unwrap().ip(&format!("route add unreachable {}", first.ip())));
        assert_ne!(reached(&mut job), first);
        assert!(job.ranks[0].host.as_ref().unwrap().ip(&format!("route del unreachable {}", first.ip())));
        assert_eq!(reached(&mut job), first);
    });
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs namespaces to be told apart")]
fn only_the_named_interface_is_offered_and_served() {
    let setup = format!("{BRIDGE}; {IPV4}");
    on_two_hosts([&setup; 2], NetOptions { interface: Some("eth0".into()), ..NetOptions::default() }, |mut job| {
        assert_eq!(job.roster.members[1].addresses.len(), 1);
        job.ranks[1].host.as_ref().unwrap().enter();
        let mut elsewhere = TcpStream::connect(("172.17.0.1", job.address(1).port())).unwrap();
        job.dial(0, 1);
        job.ends(0, 1);
        elsewhere.set_read_timeout(Some(GENEROUS)).unwrap();
        assert_eq!(elsewhere.read(&mut [0]).unwrap(), 0);
    });
}
