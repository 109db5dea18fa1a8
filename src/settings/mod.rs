//! What a group can be told, by its builder or by `ALLHANDS_*` variables, and what launchers tell it.
//!
//! Everything is a function of an [`Environment`], so tests need no real one. `docs/configuration.md` is the manual.

mod environment;
mod launch;
pub mod parse;
mod spelling;
#[cfg(test)]
mod tests;
mod transport;

use std::fmt;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use allhands_algorithms::Algorithm;
use allhands_transport::MAX_STREAMS;

pub(crate) use self::environment::Environment;
pub(crate) use self::launch::Launch;
pub(crate) use self::parse::parse_address;
use self::parse::{parse_bytes, parse_count, parse_duration, parse_ports, parse_switch};
pub use self::transport::Transport;

/// The least pinned memory that staging can work with.
pub(crate) const MIN_PINNED_BYTES: usize = 1 << 20;

/// A group's settings.
#[derive(Clone)]
pub(crate) struct Settings {
    pub name: Option<String>,
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub transport: Transport,
    /// `None` leaves the choice to the cost model.
    pub algorithm: Option<Algorithm>,
    pub reproducible: bool,
    pub cache_entries: usize,
    pub pinned_bytes: usize,
    pub high_priority_streams: bool,
    /// `None` goes by the cores that are spare.
    pub threads: Option<usize>,
    /// `None` goes by where the peer is.
    pub streams: Option<usize>,
    pub bf16_between_hosts: bool,
    pub interface: Option<String>,
    pub advertise: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub token: Option<String>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_authority: Option<PathBuf>,
    pub tuning: Option<PathBuf>,
    pub store: Option<String>,
    pub timing: bool,
    pub flight_recorder: Option<PathBuf>,
    pub timeline: Option<PathBuf>,
    /// Marks the group that carries the timeline, which users never see.
    pub is_internal: bool,
}

impl Settings {
    /// The settings in this process's environment. The first call also warns of misspelt variables.
    pub fn from_env() -> Result<Self, String> {
        static WARNED: Once = Once::new();
        let environment = Environment::of_process();
        WARNED.call_once(|| {
            for warning in spelling::warnings(&environment) {
                // One write keeps the line whole among other ranks', and a closed stderr is no reason to fail.
                let _ = std::io::stderr().write_all(format!("allhands: warning: {warning}\n").as_bytes());
            }
        });
        Self::read(&environment)
    }

    fn read(environment: &Environment) -> Result<Self, String> {
        let default = Self::default();
        let text = |name| environment.text(name).map(|text| text.map(str::to_owned));
        let switch = |name| environment.parse(name, parse_switch);
        let timeout = |name| environment.parse(name, parse_timeout);
        let [tls_certificate, tls_key, tls_authority] = tls_paths(environment)?;
        Ok(Self {
            name: text("ALLHANDS_NAME")?,
            timeout: timeout("ALLHANDS_TIMEOUT")?.unwrap_or(default.timeout),
            connect_timeout: timeout("ALLHANDS_CONNECT_TIMEOUT")?.unwrap_or(default.connect_timeout),
            transport: environment.parse("ALLHANDS_TRANSPORT", str::parse)?.unwrap_or(default.transport),
            algorithm: environment.parse("ALLHANDS_ALGORITHM", parse_algorithm)?.flatten(),
            reproducible: switch("ALLHANDS_REPRODUCIBLE")?.unwrap_or(default.reproducible),
            cache_entries: environment
                .parse("ALLHANDS_CACHE_ENTRIES", |text| parse_count(text, 1))?
                .unwrap_or(default.cache_entries),
            pinned_bytes: environment.parse("ALLHANDS_PINNED_MEMORY", parse_pinned)?.unwrap_or(default.pinned_bytes),
            high_priority_streams: switch("ALLHANDS_HIGH_PRIORITY_STREAMS")?.unwrap_or(default.high_priority_streams),
            threads: environment.parse("ALLHANDS_THREADS", parse_width)?.flatten(),
            streams: environment.parse("ALLHANDS_STREAMS", parse_width)?.flatten(),
            bf16_between_hosts: switch("ALLHANDS_BF16_BETWEEN_HOSTS")?.unwrap_or(default.bf16_between_hosts),
            interface: text("ALLHANDS_INTERFACE")?,
            advertise: text("ALLHANDS_ADVERTISE")?,
            ports: environment.parse("ALLHANDS_PORTS", parse_ports)?,
            token: text("ALLHANDS_TOKEN")?,
            tls_certificate,
            tls_key,
            tls_authority,
            tuning: environment.path("ALLHANDS_TUNING"),
            store: text("ALLHANDS_STORE")?,
            timing: switch("ALLHANDS_TIMING")?.unwrap_or(default.timing),
            flight_recorder: directory(environment, "ALLHANDS_FLIGHT_RECORDER")?,
            timeline: directory(environment, "ALLHANDS_TIMELINE")?,
            is_internal: false,
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            timeout: Duration::from_secs(30 * 60),
            connect_timeout: Duration::from_secs(5 * 60),
            transport: Transport::Auto,
            algorithm: None,
            reproducible: false,
            cache_entries: 256,
            pinned_bytes: 64 << 20,
            high_priority_streams: false,
            threads: None,
            streams: None,
            bf16_between_hosts: false,
            interface: None,
            advertise: None,
            ports: None,
            token: None,
            tls_certificate: None,
            tls_key: None,
            tls_authority: None,
            tuning: None,
            store: None,
            timing: false,
            flight_recorder: None,
            timeline: None,
            is_internal: false,
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Settings")
            .field("name", &self.name)
            .field("timeout", &self.timeout)
            .field("connect_timeout", &self.connect_timeout)
            .field("transport", &self.transport)
            .field("algorithm", &self.algorithm)
            .field("reproducible", &self.reproducible)
            .field("cache_entries", &self.cache_entries)
            .field("pinned_bytes", &self.pinned_bytes)
            .field("high_priority_streams", &self.high_priority_streams)
            .field("threads", &self.threads)
            .field("streams", &self.streams)
            .field("bf16_between_hosts", &self.bf16_between_hosts)
            .field("interface", &self.interface)
            .field("advertise", &self.advertise)
            .field("ports", &self.ports)
            .field("token", &self.token.as_ref().map(|_| "<hidden>"))
            .field("tls_certificate", &self.tls_certificate)
            .field("tls_key", &self.tls_key)
            .field("tls_authority", &self.tls_authority)
            .field("tuning", &self.tuning)
            .field("timing", &self.timing)
            .field("flight_recorder", &self.flight_recorder)
            .field("timeline", &self.timeline)
            .finish()
    }
}

/// Zero is refused because it means "at once" to some people and "never" to others.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err(format!("{text:?} leaves no time; expected a duration such as 90s, or never")),
        timeout => Ok(timeout),
    }
}

fn parse_algorithm(text: &str) -> Result<Option<Algorithm>, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| {
        let names: Vec<_> = Algorithm::ALL.iter().map(Algorithm::to_string).collect();
        format!("unknown algorithm {text:?}; expected one of: auto, {}", names.join(", "))
    })
}

/// A number of threads or streams, or "auto".
fn parse_width(text: &str) -> Result<Option<usize>, String> {
    match parse_count(text, 1) {
        _ if text.trim().eq_ignore_ascii_case("auto") => Ok(None),
        Ok(count @ ..=MAX_STREAMS) => Ok(Some(count)),
        _ => Err(format!("{text:?} is neither auto nor a number from 1 to {MAX_STREAMS}")),
    }
}

fn parse_pinned(text: &str) -> Result<usize, String> {
    match parse_bytes(text)? {
        bytes @ MIN_PINNED_BYTES.. => Ok(bytes),
        _ => Err(format!("{text:?} is too little; expected at least {}MiB", MIN_PINNED_BYTES >> 20)),
    }
}

/// A directory to write in. People also try a switch or a file's name there, and must not get a directory of that name.
fn directory(environment: &Environment, name: &str) -> Result<Option<PathBuf>, String> {
    let Some(path) = environment.path(name) else { return Ok(None) };
    match path.to_str().map(parse_switch) {
        Some(Ok(false)) => Ok(None),
        Some(Ok(true)) => Err(format!("{name}: {path:?} does not say where to write; expected a directory, such as .")),
        _ if path.extension().is_some_and(|extension| extension == "json") => {
            Err(format!("{name}: {path:?} looks like a file; expected a directory, such as ."))
        }
        _ => Ok(Some(path)),
    }
}

/// All three or none: half a configuration must not fall back to plain text.
fn tls_paths(environment: &Environment) -> Result<[Option<PathBuf>; 3], String> {
    let names = ["ALLHANDS_TLS_CERTIFICATE", "ALLHANDS_TLS_KEY", "ALLHANDS_TLS_AUTHORITY"];
    let (set, unset): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| environment.has(name));
    if set.is_empty() || unset.is_empty() {
        Ok(names.map(|name| environment.path(name)))
    } else {
        Err(format!("TLS needs {} as well as {}", unset.join(" and "), set.join(" and ")))
    }
}
