//! A pretend cluster: hosts that are isolated network namespaces, each with its own name and `/etc/hosts`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{self, Command};
use std::thread;

use tempfile::TempDir;

use crate::job::{rank_under, with};
use crate::skip;

pub const HOSTS: usize = 3;

/// Hosts `node0` to `node2`. Their `eth0` share one switch and their `eth1` another. None has an address yet.
pub struct Lab {
    hosts: Vec<Namespace>,
    _switches: Namespace,
    files: TempDir,
}

impl Lab {
    /// `None`, with a message, where it cannot be built.
    pub fn new() -> Option<Self> {
        if !["ip", "nsenter", "unshare", "hostname"].into_iter().all(skip::is_installed) {
            return None;
        }
        let lab = Self::build();
        if lab.is_none() {
            skip::because("a pretend cluster needs root");
        }
        lab
    }

    /// Runs `ip` commands on `host`. They are separated by semicolons, and `N` stands for the host's number plus one.
    pub fn ip(&self, host: usize, commands: &str) {
        assert!(self.hosts[host].ip(&commands.replace('N', &(host + 1).to_string())).is_some(), "{commands}");
    }

    pub fn ip_everywhere(&self, commands: &str) {
        (0..HOSTS).for_each(|host| self.ip(host, commands));
    }

    /// Replaces the names that `host` can resolve, even for a rank that is running.
    pub fn names(&self, host: usize, lines: &str) {
        fs::write(self.hosts_file(host), format!("127.0.0.1 localhost\n{lines}\n")).unwrap();
    }

    /// This program as a rank on `host`.
    pub fn rank(&self, host: usize, variables: &str) -> Command {
        with(rank_under(self.entrance(host)), variables)
    }

    /// As [`rank`](Self::rank), but all hosts show one boot id and one number for their network namespace, as virtual
    /// machines that were restored from one snapshot do.
    pub fn cloned_rank(&self, host: usize, variables: &str) -> Command {
        let proc = self.files.path().join("proc");
        for file in ["sys/kernel/random/boot_id", "thread-self/ns/net"].map(|name| proc.join(name)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "the same everywhere").unwrap();
        }
        let mount = ["sh", "-c", r#"mount --bind "$0" /proc && exec "$@""#, proc.to_str().unwrap()].map(String::from);
        with(rank_under(self.entrance(host).into_iter().chain(mount)), variables)
    }

    fn build() -> Option<Self> {
        let switches = Namespace::new()?;
        let hosts = (0..HOSTS).map(|_| Namespace::new()).collect::<Option<Vec<_>>>()?;
        for network in 0..2 {
            switches.ip(&format!("link add switch{network} up type bridge mcast_snooping 0"))?;
            for (number, host) in hosts.iter().enumerate() {
                let (port, path) = (format!("port{network}{number}"), host.path());
                switches.ip(&format!(
                    "link add {port} up master switch{network} type veth peer name eth{network} netns {path}"
                ))?;
            }
        }
        hosts.iter().try_for_each(|host| host.ip("link set lo up; link set eth0 up; link set eth1 up"))?;
        let lab = Self { hosts, _switches: switches, files: tempfile::tempdir().unwrap() };
        (0..HOSTS).for_each(|host| lab.names(host, ""));
        let entrance = lab.entrance(0);
        Command::new(&entrance[0]).args(&entrance[1..]).arg("true").status().ok()?.success().then_some(lab)
    }

    /// The words that run a program on `host`.
    fn entrance(&self, host: usize) -> Vec<String> {
        let script = r#"hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@""#;
        let (network, name) = (format!("--net={}", self.hosts[host].path()), format!("node{host}"));
        let file = self.hosts_file(host).display().to_string();
        ["nsenter", &network, "unshare", "--uts", "--mount", "sh", "-c", script, &name, &file].map(String::from).into()
    }

    fn hosts_file(&self, host: usize) -> PathBuf {
        self.files.path().join(host.to_string())
    }
}

/// A network namespace, which lasts as long as this value and the processes in it.
struct Namespace(File);

impl Namespace {
    fn new() -> Option<Self> {
        let make = || {
            // SAFETY: it moves only this thread, which is about to end.
            let entered = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            entered.then(|| Self(File::open("/proc/thread-self/ns/net").unwrap()))
        };
        thread::spawn(make).join().unwrap()
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    fn ip(&self, commands: &str) -> Option<()> {
        commands.split(';').try_for_each(|words| {
            let mut command = Command::new("nsenter");
            command.arg(format!("--net={}", self.path())).arg("ip").args(words.split_whitespace());
            command.status().ok()?.success().then_some(())
        })
    }
}
