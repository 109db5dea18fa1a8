//! Values as people type them. Every error quotes the text and says what is accepted.
//!
//! The `allhands` program and the Python package share these parsers. They are no part of the stable API.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use allhands_algorithms::Algorithm;

/// The port of an address that names none. It is torch's default too.
pub(crate) const DEFAULT_PORT: u16 = 29500;

/// What `never` stands for: a century, which unlike `Duration::MAX` can be added to an `Instant`.
pub(crate) const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// A size such as `4096`, `64M`, `64 MiB` or `1.5GB`. Every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Result<usize, String> {
    let invalid = || format!("{text:?} is not a size; expected bytes, or a number with K, M, G or T, such as 64MiB");
    let (number, unit) = Decimal::split(text.trim()).ok_or_else(invalid)?;
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" | "byte" | "bytes" if number.is_whole() => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(invalid()),
    };
    let bytes = number.times(1 << shift).and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| format!("{text:?} is too large; expected at most {} bytes", usize::MAX))
}

/// A duration such as `30` (seconds), `500ms`, `1.5 min`, `1h30m` or `never`. It is at most a century.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let invalid = || {
        format!("{text:?} is not a duration; expected seconds, a number with ms, s, m, h or d, such as 90s, or never")
    };
    let lower = text.trim().to_lowercase();
    if matches!(lower.as_str(), "never" | "none" | "inf" | "infinite" | "infinity") {
        return Ok(NEVER);
    }
    let mut total = Duration::ZERO;
    let mut rest = lower.as_str();
    loop {
        let is_first = rest.len() == lower.len();
        let (number, after) = Decimal::split(rest).ok_or_else(invalid)?;
        let (unit, after) = split_while(after, char::is_alphabetic);
        rest = after.trim_start();
        let unit_ns = if unit.is_empty() && is_first && rest.is_empty() { Some(SECOND_NS) } else { unit_ns(unit) };
        let part = number.times(unit_ns.ok_or_else(invalid)?).map_or(NEVER, Duration::from_nanos);
        total = NEVER.min(total + part);
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

const SECOND_NS: u64 = 1_000_000_000;

fn unit_ns(unit: &str) -> Option<u64> {
    Some(match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND_NS,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND_NS,
        "h" | "hr" | "hrs" | "hour" | "hours" => 60 * 60 * SECOND_NS,
        "d" | "day" | "days" => 24 * 60 * 60 * SECOND_NS,
        _ => return None,
    })
}

/// Reads on or off, in any of the usual spellings.
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => Err(format!("{text:?} is not a switch; expected 1, true, yes or on, or 0, false, no or off")),
    }
}

/// The name of an algorithm, or `auto`, which gives `None`.
pub fn parse_algorithm(text: &str) -> Result<Option<Algorithm>, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| {
        let names: Vec<_> = Algorithm::ALL.iter().map(Algorithm::to_string).collect();
        format!("unknown algorithm {text:?}; expected one of: auto, {}", names.join(", "))
    })
}

pub(crate) fn parse_count(text: &str, least: usize) -> Result<usize, String> {
    let count = text.trim().replace('_', "").parse().ok().filter(|&count| count >= least);
    count.ok_or_else(|| format!("{text:?} is not a whole number from {least} to {}", usize::MAX))
}

pub(crate) fn parse_port(text: &str) -> Result<u16, String> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| format!("{text:?} is not a port; expected 1 to 65535"))
}

/// One port, or the first and last of a range.
pub(crate) fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let ends = ["..=", "..", "-", ":", " "].into_iter().find_map(|separator| text.trim().split_once(separator));
    let (first, last) = ends.unwrap_or((text, text));
    match (parse_port(first), parse_port(last)) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => {
            Err(format!("{text:?} is not a range of ports; expected rising ports from 1 to 65535, such as 40000-40100"))
        }
    }
}

/// `host`, `host:port`, `[v6]:port` or a bare IPv6 address, perhaps after `tcp://`. The host comes without brackets.
pub(crate) fn parse_address(text: &str) -> Result<(String, u16), String> {
    parse_host_and_port(text).map(|(host, port)| (host, port.unwrap_or(DEFAULT_PORT)))
}

/// As [`parse_address`], with no default for the port.
pub(crate) fn parse_host_and_port(text: &str) -> Result<(String, Option<u16>), String> {
    let invalid =
        || format!("{text:?} is not an address; expected host, host:port or [IPv6]:port, with a port from 1 to 65535");
    let is_name = |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let is_ipv6 = |host: &str| match host.split_once('%') {
        Some((address, zone)) => address.parse::<Ipv6Addr>().is_ok() && is_name(zone),
        None => host.parse::<Ipv6Addr>().is_ok(),
    };

    let address = text.trim();
    let address = match address.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/'),
        _ => address,
    };
    if is_ipv6(address) {
        return Ok((address.to_owned(), None));
    }
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => {
            (host.trim_end(), Some(parse_port(port).map_err(|_| invalid())?))
        }
        _ => (address, None),
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(host) if is_ipv6(host) => Ok((host.to_owned(), port)),
        None if is_name(host) => Ok((host.to_owned(), port)),
        _ => Err(invalid()),
    }
}

/// A number that is kept as its digits, so that large whole numbers stay exact, as a float's would not.
struct Decimal<'a> {
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Decimal<'a> {
    /// The number that `text` starts with, and what follows it and any space.
    fn split(text: &'a str) -> Option<(Self, &'a str)> {
        let is_digit = |c: char| c.is_ascii_digit() || c == '_';
        let (whole, rest) = split_while(text, is_digit);
        let (fraction, rest) = rest.strip_prefix('.').map_or(("", rest), |rest| split_while(rest, is_digit));
        digits(whole).chain(digits(fraction)).next().map(|_| (Self { whole, fraction }, rest.trim_start()))
    }

    fn is_whole(&self) -> bool {
        digits(self.fraction).all(|digit| digit == 0)
    }

    /// Rounds down. `None` is overflow.
    fn times(&self, unit: u64) -> Option<u64> {
        let whole = digits(self.whole).try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(digit))?;
        let fraction = digits(self.fraction).rev().fold(0, |carry, digit| (digit * unit + carry) / 10);
        whole.checked_mul(unit)?.checked_add(fraction)
    }
}

fn digits(text: &str) -> impl DoubleEndedIterator<Item = u64> {
    text.chars().filter_map(|c| c.to_digit(10)).map(u64::from)
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}
