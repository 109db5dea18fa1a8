//! Chooses the addresses that a rank offers to its peers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, ToSocketAddrs};

/// The most addresses that a rank offers, or tries for a peer.
pub const MAX_ADDRESSES: usize = 16;

/// Interfaces with these name prefixes usually lead no further than their own host, so they are offered last.
const HOST_ONLY_PREFIXES: [&str; 8] = ["docker", "br-", "virbr", "veth", "cni", "podman", "lxc", "lo"];

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
}

/// This host's addresses, but for IPv6 link-local ones, which mean nothing without the peer's own interface number.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let all = if_addrs::get_if_addrs()
        .map_err(|error| io::Error::new(error.kind(), format!("cannot list the network interfaces: {error}")))?;
    let all = all.into_iter().map(|interface| Interface { address: interface.ip(), name: interface.name });
    Ok(all.filter(|interface| !is_link_local(interface.address)).collect())
}

/// The names of the interfaces, each once, for a message.
pub fn names<'a>(interfaces: impl IntoIterator<Item = &'a Interface>) -> String {
    distinct(interfaces.into_iter().map(|interface| interface.name.as_str())).join(", ")
}

/// The addresses of the interfaces in the comma list `wanted`, in its order, or `None` if it names none.
pub fn of_named(
    interfaces: &[Interface],
    wanted: &str,
    store_route: Option<IpAddr>,
) -> io::Result<Option<Vec<IpAddr>>> {
    let mut addresses = Vec::new();
    for name in items(wanted) {
        let start = addresses.len();
        addresses.extend(interfaces.iter().filter(|interface| interface.name == name).map(|found| found.address));
        if addresses.len() == start {
            return Err(invalid(format!(
                "this host has no interface {name:?} with an address; set ALLHANDS_INTERFACE to one of: {}",
                names(interfaces)
            )));
        }
        addresses[start..].sort_by_key(|&address| Some(address) != store_route);
    }
    Ok((!addresses.is_empty()).then_some(addresses))
}

/// Every address, best first. The one that reaches the store is known to lead somewhere.
pub fn of_all(interfaces: &[Interface], store_route: Option<IpAddr>) -> Vec<IpAddr> {
    let mut ranked: Vec<_> = interfaces.iter().collect();
    ranked.sort_by_key(|interface| {
        (HOST_ONLY_PREFIXES.iter().any(|prefix| interface.name.starts_with(prefix)), interface.address.is_ipv6())
    });
    store_route.into_iter().chain(ranked.iter().map(|interface| interface.address)).collect()
}

/// The addresses meant by the comma list `advertise`, or `None` if it is empty.
pub fn advertised(advertise: &str) -> io::Result<Option<Vec<IpAddr>>> {
    let mut addresses = Vec::new();
    for item in items(advertise) {
        let refuse = |why: &str| invalid(format!("cannot use {item:?} as ALLHANDS_ADVERTISE: {why}"));
        match item.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            Ok(address) if address.is_unspecified() || address.is_multicast() || is_link_local(address) => {
                return Err(refuse("peers cannot dial it"));
            }
            Ok(address) => addresses.push(address.to_canonical()),
            Err(_) if item.contains(':') => return Err(refuse("give no port here; ALLHANDS_PORTS chooses it")),
            Err(_) => {
                let resolved = (item, 0).to_socket_addrs().map_err(|error| refuse(&error.to_string()))?;
                let resolved: Vec<_> = resolved.map(|address| address.ip()).collect();
                if resolved.iter().all(IpAddr::is_loopback) && !item.eq_ignore_ascii_case("localhost") {
                    return Err(refuse("here it resolves only to loopback; give an IP address"));
                }
                addresses.extend(resolved);
            }
        }
    }
    Ok((!addresses.is_empty()).then_some(addresses))
}

/// Those of `addresses` that another host could dial, each once.
pub fn for_other_hosts(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let usable = |address: &IpAddr| !address.is_loopback() && !address.is_unspecified() && !is_link_local(*address);
    let mut addresses = distinct(addresses.into_iter().filter(usable));
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

/// The first of `addresses` on each interface.
pub fn one_for_each(interfaces: &[Interface], addresses: &[IpAddr]) -> Vec<IpAddr> {
    let name =
        |address: &IpAddr| interfaces.iter().find(|interface| interface.address == *address).map(|found| &found.name);
    let mut addresses: Vec<_> = addresses.iter().copied().filter(|address| name(address).is_some()).collect();
    addresses.dedup_by_key(|address| name(address));
    addresses
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '\t', '\n']).filter(|item| !item.is_empty())
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Vec<Interface> {
        [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "fd00::5"), ("eth0", "10.0.0.5"), ("ib0", "10.1.0.5")]
            .map(|(name, address)| Interface { name: name.into(), address: address.parse().unwrap() })
            .into()
    }

    fn text(addresses: Vec<IpAddr>) -> String {
        for_other_hosts(addresses).iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_route_to_the_store_comes_first_and_bridges_last() {
        assert_eq!(text(of_all(&host(), "10.1.0.5".parse().ok())), "10.1.0.5 10.0.0.5 fd00::5 172.17.0.1");
    }

    #[test]
    fn a_loopback_route_to_the_store_is_not_offered() {
        assert_eq!(text(of_all(&host(), "127.0.1.1".parse().ok())), "10.0.0.5 10.1.0.5 fd00::5 172.17.0.1");
    }

    #[test]
    fn named_interfaces_keep_their_order() {
        let chosen = of_named(&host(), " ib0 , eth0,", "10.0.0.5".parse().ok()).unwrap().unwrap();
        assert_eq!(text(chosen), "10.1.0.5 10.0.0.5 fd00::5");
        assert_eq!(of_named(&host(), " ", None).unwrap(), None);
    }

    #[test]
    fn an_unknown_interface_lists_the_real_ones() {
        let message = of_named(&host(), "eth0,eth1", None).unwrap_err().to_string();
        assert!(message.contains("\"eth1\"") && message.ends_with("lo, docker0, eth0, ib0"), "{message}");
    }

    #[test]
    fn advertised_addresses_are_read_as_typed() {
        assert_eq!(text(advertised("10.0.0.9, [fd00::9],fd00::a").unwrap().unwrap()), "10.0.0.9 fd00::9 fd00::a");
        for bad in ["0.0.0.0", "10.0.0.9:80", "[fd00::9]:80", "fe80::1"] {
            assert!(advertised(bad).unwrap_err().to_string().contains("ALLHANDS_ADVERTISE"), "{bad}");
        }
    }
}
