//! Hosts on a private switch, each a network namespace that lasts as long as its descriptor and its ranks.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::job::Job;
use crate::skip;

pub struct Network {
    switch: Host,
    hosts: Vec<Host>,
}

pub struct Host(File);

impl Network {
    /// Host `n` is `10.9.0.{n + 1}`. It says why if the system does not allow this.
    pub fn new(hosts: usize) -> Option<Self> {
        if !skip::is_installed("ip") {
            return None;
        }
        let Some(switch) = Host::new().filter(|switch| switch.run("ip", "link add switch up type bridge")) else {
            skip::because("making a network needs root");
            return None;
        };
        let plug_in = |index| {
            let host = Host::new().unwrap();
            let path = format!("/proc/{}/fd/{}", std::process::id(), host.0.as_raw_fd());
            assert!(
                switch.run("ip", &format!("link add port{index} up master switch type veth peer eth0 netns {path}"))
            );
            let address = format!("address add {}/24 dev eth0", address(index));
            assert!([&address, "link set lo up", "link set eth0 up"].iter().all(|command| host.run("ip", command)));
            host
        };
        let hosts = (0..hosts).map(plug_in).collect();
        Some(Self { switch, hosts })
    }

    /// A job whose rank `r` is on host `placement[r]`. Host `n` is named `node{n}`.
    pub fn job(&self, placement: &[usize]) -> Job {
        self.spawn(placement, |_| {}).connected()
    }

    /// As [`job`](Self::job), with the same variables for all.
    pub fn job_with(&self, placement: &[usize], variables: &[(&str, &str)]) -> Job {
        self.spawn(placement, |command| _ = command.envs(variables.iter().copied())).connected()
    }

    /// As [`job`](Self::job), for ranks that have not yet joined.
    pub fn spawn(&self, placement: &[usize], prepare: impl Fn(&mut Command)) -> Job {
        Job::spawn(placement.len(), "auto", |rank, command| {
            self.hosts[placement[rank]].confine(command);
            name_host(command, format!("node{}", placement[rank]));
            prepare(command.env("MASTER_ADDR", address(placement[0])));
        })
    }

    pub fn host(&self, index: usize) -> &Host {
        &self.hosts[index]
    }

    pub fn pull_cable(&self, host: usize) {
        assert!(self.hosts[host].run("ip", "link set eth0 down"));
    }

    /// Undoes [`pull_cable`](Self::pull_cable).
    pub fn plug_cable(&self, host: usize) {
        assert!(self.hosts[host].run("ip", "link set eth0 up"));
    }

    /// Has the switch drop all packets to and from `host`, whose link stays up.
    pub fn isolate(&self, host: usize) {
        assert!(self.switch.run("ip", &format!("link set port{host} nomaster")));
    }

    /// Undoes [`isolate`](Self::isolate).
    pub fn reconnect(&self, host: usize) {
        assert!(self.switch.run("ip", &format!("link set port{host} master switch")));
    }

    /// Loses all packets from one host to another, by sending them to a hardware address that nobody has.
    pub fn drop_packets(&self, from: usize, to: usize) {
        let command = format!("neighbour replace {} lladdr 02:00:00:00:00:01 dev eth0 nud permanent", address(to));
        assert!(self.hosts[from].run("ip", &command));
    }

    /// Undoes [`drop_packets`](Self::drop_packets).
    pub fn pass_packets(&self, from: usize, to: usize) {
        assert!(self.hosts[from].run("ip", &format!("neighbour delete {} dev eth0", address(to))));
    }

    /// Has a firewall on `to` drop the packets from `from` that are over 1,000 bytes, as a wrong MTU on the way would.
    pub fn drop_large_packets(&self, from: usize, to: usize) -> bool {
        self.filter(to, &format!("ip saddr {} meta length > 1000 drop", address(from)))
    }

    /// Has a firewall on `host` drop this share of the packets that arrive, at random.
    pub fn lose_packets(&self, host: usize, percent: usize) -> bool {
        self.filter(host, &format!("iifname eth0 numgen random mod 100 < {percent} drop"))
    }

    pub fn clear_firewall(&self, host: usize) {
        assert!(self.hosts[host].run("nft", "flush ruleset"));
    }

    /// Has a firewall on `to` answer all TCP from `from` with a reset.
    pub fn reject_packets(&self, from: usize, to: usize) -> bool {
        self.filter(to, &format!("ip saddr {} tcp flags & rst == 0 reject with tcp reset", address(from)))
    }

    /// Adds a rule for the packets that arrive at `host`. It says why if it cannot.
    fn filter(&self, host: usize, rule: &str) -> bool {
        if !skip::is_installed("nft") {
            return false;
        }
        let table = format!("table ip test {{ chain in {{ type filter hook input priority 0 ; {rule} ; }} ; }}");
        let works = self.hosts[host].run("nft", &table);
        if !works {
            skip::because("this kernel has no nftables");
        }
        works
    }
}

impl Host {
    /// Runs `task` on a thread that is on this host.
    pub fn within<T: Send>(&self, task: impl FnOnce() -> T + Send) -> T {
        let visit = || enter(self.0.as_raw_fd()).map(|()| task()).unwrap();
        std::thread::scope(|scope| scope.spawn(visit).join().unwrap())
    }

    fn new() -> Option<Self> {
        let create = || {
            // SAFETY: it moves only this thread, which then ends.
            let is_made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            is_made.then(|| Self(File::open("/proc/thread-self/ns/net").unwrap()))
        };
        std::thread::spawn(create).join().unwrap()
    }

    fn confine(&self, command: &mut Command) {
        let namespace = self.0.as_raw_fd();
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || enter(namespace)) };
    }

    fn run(&self, program: &str, arguments: &str) -> bool {
        let mut command = Command::new(program);
        self.confine(command.args(arguments.split(' ')));
        command.status().is_ok_and(|status| status.success())
    }
}

/// Gives the process of `command` a host name of its own, which needs root.
pub fn name_host(command: &mut Command, name: String) {
    // SAFETY: the closure makes two system calls, the second only once the first has given it a name of its own.
    unsafe {
        command.pre_exec(move || {
            check(libc::unshare(libc::CLONE_NEWUTS))?;
            check(libc::sethostname(name.as_ptr().cast(), name.len()))
        })
    };
}

fn address(host: usize) -> String {
    format!("10.9.0.{}", host + 1)
}

fn enter(namespace: RawFd) -> io::Result<()> {
    // SAFETY: it affects no memory and no open descriptor.
    check(unsafe { libc::setns(namespace, libc::CLONE_NEWNET) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
