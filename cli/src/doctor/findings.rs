//! Turns measurements into what is wrong and what to change.

use serde::Serialize;

use super::host::Host;
use super::links::Link;
use crate::units;

/// A link is slow if the good ones carry this many times as much,
const SLOW_FACTOR: f64 = 3.0;
/// and laggy if it takes this many times as long as they do, and this long besides.
const LAG_FACTOR: f64 = 10.0;
const LAG_US: f64 = 1000.0;
/// Linux's default is four times this.
const SMALL_TCP_BUFFER_BYTES: u64 = 1 << 20;
/// A link for collectives, one for messages and, on rank 0, a client of the store.
const DESCRIPTORS_PER_PEER: u64 = 3;
const OTHER_DESCRIPTORS: u64 = 64;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub kind: Kind,
    /// The ranks concerned.
    pub ranks: Vec<usize>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A job would fail.
    Error,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Unreachable,
    SlowHost,
    SlowLink,
    FewCores,
    FewDescriptors,
    FewCudaDevices,
    NoSharedMemory,
    SmallTcpBuffers,
}

/// Errors come first.
pub fn of(hosts: &[Host], links: &[Link]) -> Vec<Finding> {
    let broken = links.iter().filter_map(|link| unreachable(hosts, link));
    broken.chain(slow(hosts, links)).chain(hosts.iter().flat_map(|host| limits(host, hosts))).collect()
}

fn unreachable(hosts: &[Host], link: &Link) -> Option<Finding> {
    let advice = match link.transport {
        None => {
            "Let TCP through between them (ALLHANDS_PORTS fixes the ports), or pick a network with ALLHANDS_INTERFACE"
        }
        Some(_) if link.latency_us.is_some() => "Small messages pass, so check that the MTU is the same all the way",
        Some(_) => "It connected and then failed, so check for a firewall that drops open connections",
    };
    let message = format!("the link between {} does not work: {}. {advice}.", ends(hosts, link), link.error.as_ref()?);
    Some(Finding { severity: Severity::Error, kind: Kind::Unreachable, ranks: link.ranks.into(), message })
}

/// Compares the links between hosts with each other. A host is blamed if all of its links are slow.
fn slow(hosts: &[Host], links: &[Link]) -> Vec<Finding> {
    let measured = links.iter().filter(|link| link.hosts[0] != link.hosts[1]);
    let measured: Vec<_> = measured.filter_map(|link| Some((link, link.bytes_per_second?, link.latency_us?))).collect();
    // With three hosts, a slow one has two links of the three, so the median will not do.
    let best_quartile = |mut values: Vec<f64>| {
        values.sort_by(|a, b| b.total_cmp(a));
        values.get(values.len() / 4).copied().unwrap_or_default()
    };
    let good_rate = best_quartile(measured.iter().map(|&(_, rate, _)| rate).collect());
    let good_us = -best_quartile(measured.iter().map(|&(.., latency_us)| -latency_us).collect());
    let symptom = |&(_, rate, latency_us): &(&Link, f64, f64)| {
        if rate * SLOW_FACTOR < good_rate {
            Some(format!("{} where good links carry {}", units::rate(rate), units::rate(good_rate)))
        } else if latency_us > good_us * LAG_FACTOR + LAG_US {
            let [found, good] = [latency_us, good_us].map(|microseconds| units::seconds(microseconds / 1e6));
            Some(format!("a latency of {found} where good links have {good}"))
        } else {
            None
        }
    };

    let (mut findings, mut blamed) = (Vec::new(), Vec::new());
    for (index, host) in hosts.iter().enumerate() {
        let own = measured.iter().filter(|(link, ..)| link.hosts.contains(&index));
        if let Some([symptom, _, ..]) = own.map(symptom).collect::<Option<Vec<_>>>().as_deref() {
            let advice = "Check its link's speed (ethtool), traffic shaping (tc qdisc) and other load, pick a faster \
                          network with ALLHANDS_INTERFACE, or leave it out";
            let message = format!("{} is slow on all its links: {symptom}. {advice}.", host.name);
            findings.push(warning(Kind::SlowHost, &host.ranks, message));
            blamed.push(index);
        }
    }
    for entry @ (link, ..) in &measured {
        if let Some(symptom) = symptom(entry).filter(|_| !link.hosts.iter().any(|host| blamed.contains(host))) {
            let advice = "Check the switches and the route between them";
            let message = format!("the link between {} is slow: {symptom}. {advice}.", ends(hosts, link));
            findings.push(warning(Kind::SlowLink, &link.ranks, message));
        }
    }
    findings
}

fn limits(host: &Host, hosts: &[Host]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut warn = |kind, text: &str| findings.push(warning(kind, &host.ranks, format!("{} {text}.", host.name)));
    let &Host { cores, ranks_on_cores, cuda_devices, .. } = host;
    if ranks_on_cores > cores {
        let advice = "Start fewer ranks, or raise the CPU limit";
        warn(Kind::FewCores, &format!("has {ranks_on_cores} ranks taking turns on {cores} cores. {advice}"));
    }
    let needed =
        OTHER_DESCRIPTORS + DESCRIPTORS_PER_PEER * hosts.iter().map(|host| host.ranks.len() as u64).sum::<u64>();
    if let Some(limit) = host.descriptor_limit.filter(|&limit| limit < needed) {
        let text = format!("allows {limit} open files, and a rank that talks to all others may need {needed}");
        warn(Kind::FewDescriptors, &format!("{text}. Raise the hard limit (ulimit -Hn)"));
    }
    let most_devices = hosts.iter().map(|host| host.cuda_devices).max().unwrap_or(0);
    if cuda_devices < most_devices {
        let advice = "Check its driver (nvidia-smi) and CUDA_VISIBLE_DEVICES";
        warn(
            Kind::FewCudaDevices,
            &format!("has {cuda_devices} CUDA devices, and others have {most_devices}. {advice}"),
        );
    }
    if !host.shared_memory && host.ranks.len() > 1 {
        warn(
            Kind::NoSharedMemory,
            "does not let its ranks share memory, so they use sockets. On Linux, allow memfd_create",
        );
    }
    if let Some(bytes) = host.tcp_buffer_bytes.filter(|&bytes| bytes < SMALL_TCP_BUFFER_BYTES && hosts.len() > 1) {
        let advice = "Raise the last numbers of net.ipv4.tcp_rmem and net.ipv4.tcp_wmem to 4194304 or more";
        warn(Kind::SmallTcpBuffers, &format!("limits TCP buffers to {}. {advice}", units::bytes(bytes)));
    }
    findings
}

fn warning(kind: Kind, ranks: &[usize], message: String) -> Finding {
    Finding { severity: Severity::Warning, kind, ranks: ranks.into(), message }
}

fn ends(hosts: &[Host], link: &Link) -> String {
    [0, 1].map(|end| format!("rank {} ({})", link.ranks[end], hosts[link.hosts[end]].name)).join(" and ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy_hosts(count: usize) -> Vec<Host> {
        let host = |rank| Host {
            name: format!("node{rank}"),
            ranks: vec![rank],
            addresses: Vec::new(),
            cores: 8,
            ranks_on_cores: 1,
            instruction_set: "avx2".into(),
            shared_memory: true,
            cuda_devices: 2,
            descriptor_limit: Some(1024),
            tcp_buffer_bytes: Some(4 << 20),
        };
        (0..count).map(host).collect()
    }

    /// What is found if each link has the bandwidth and latency that `measure` gives.
    fn diagnose(hosts: &[Host], measure: impl Fn([usize; 2]) -> (f64, f64)) -> Vec<(Kind, Vec<usize>)> {
        let link = |ranks| {
            let (bytes_per_second, latency_us) = Some(measure(ranks)).unzip();
            Link { ranks, hosts: ranks, bytes_per_second, latency_us, ..Link::default() }
        };
        let links: Vec<_> = (0..hosts.len()).flat_map(|high| (0..high).map(move |low| [low, high])).map(link).collect();
        of(hosts, &links).into_iter().map(|finding| (finding.kind, finding.ranks)).collect()
    }

    const GOOD: (f64, f64) = (1e9, 30.0);

    #[test]
    fn a_slow_host_is_told_from_a_slow_link() {
        for hosts in [3, 4, 9].map(healthy_hosts) {
            assert_eq!(diagnose(&hosts, |_| GOOD), []);
            for bad in [(1e8, 30.0), (1e9, 20_000.0)] {
                let found = diagnose(&hosts, |ranks| if ranks.contains(&1) { bad } else { GOOD });
                assert_eq!(found, [(Kind::SlowHost, vec![1])]);
                let found = diagnose(&hosts, |ranks| if ranks == [0, 2] { bad } else { GOOD });
                assert_eq!(found, [(Kind::SlowLink, vec![0, 2])]);
            }
        }
    }

    #[test]
    fn each_limit_is_pinned_on_its_host() {
        let mut hosts = healthy_hosts(5);
        hosts[0].ranks_on_cores = 9;
        hosts[1].descriptor_limit = Some(64);
        hosts[2].cuda_devices = 0;
        hosts[3].tcp_buffer_bytes = Some(65536);
        (hosts[4].shared_memory, hosts[4].ranks) = (false, vec![4, 5]);
        let expected = [
            (Kind::FewCores, vec![0]),
            (Kind::FewDescriptors, vec![1]),
            (Kind::FewCudaDevices, vec![2]),
            (Kind::SmallTcpBuffers, vec![3]),
            (Kind::NoSharedMemory, vec![4, 5]),
        ];
        assert_eq!(diagnose(&hosts, |_| GOOD), expected);
    }
}
