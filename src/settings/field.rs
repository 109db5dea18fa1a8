//! The kinds of setting: how each is read from a variable, checked and shown.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use allhands_algorithms::Algorithm;
use allhands_transport::MAX_STREAMS;

use super::environment::Environment;
use super::parse::{parse_algorithm, parse_bytes, parse_count, parse_duration, parse_ports, parse_switch};
use super::transport::Transport;

/// The value of one setting, with its kind. The Python package sets its options through this. It is no part of the
/// stable API.
pub enum Field<'a> {
    /// Any text.
    Text(&'a mut Option<String>),
    /// Text that is never shown.
    Secret(&'a mut Option<String>),
    /// A file to read.
    File(&'a mut Option<PathBuf>),
    /// A directory to write in.
    Directory(&'a mut Option<PathBuf>),
    /// On or off.
    Switch(&'a mut bool),
    /// A time, and its least value. Zero is always refused: it means "at once" to some people and "never" to others.
    Timeout(&'a mut Duration, Duration),
    /// A number, and its least value.
    Count(&'a mut usize, usize),
    /// A size, and its least value.
    Bytes(&'a mut usize, usize),
    /// A number of threads or streams, or `None` for automatic.
    Parallelism(&'a mut Option<usize>),
    /// A range of ports.
    Ports(&'a mut Option<RangeInclusive<u16>>),
    /// A transport, by name.
    Transport(&'a mut Transport),
    /// An algorithm by name, or `None` for automatic.
    Algorithm(&'a mut Option<Algorithm>),
}

impl Field<'_> {
    /// Takes the value of `variable`, if that is set.
    pub(super) fn read(self, environment: &Environment, variable: &str) -> Result<(), String> {
        let Some(path) = environment.path(variable) else { return Ok(()) };
        // Only a path may be other than UTF-8.
        let text = || environment.text(variable).map(Option::unwrap_or_default);
        let outcome = match self {
            Self::Text(value) | Self::Secret(value) => store(value, Ok(Some(text()?.into()))),
            Self::File(value) => store(value, Ok(Some(path))),
            Self::Directory(value) => store(value, parse_directory(path)),
            Self::Switch(value) => store(value, parse_switch(text()?)),
            Self::Timeout(value, least) => store(value, parse_timeout(text()?, least)),
            Self::Count(value, least) => store(value, parse_count(text()?, least)),
            Self::Bytes(value, least) => store(value, parse_size(text()?, least)),
            Self::Parallelism(value) => store(value, parse_parallelism(text()?)),
            Self::Ports(value) => store(value, parse_ports(text()?).map(Some)),
            Self::Transport(value) => store(value, text()?.parse().map_err(|error| format!("{error}"))),
            Self::Algorithm(value) => store(value, parse_algorithm(text()?)),
        };
        outcome.map_err(|error| format!("{variable}: {error}"))
    }

    /// Takes `text` as it would a variable's. An error calls the setting `name`.
    pub(crate) fn parse(self, name: &str, text: &str) -> Result<(), String> {
        self.read(&Environment::new([(name, text)]), name)
    }

    /// Refuses a value that is out of range, in the words of a builder's method called `name`.
    pub(super) fn check(self, name: &str) -> Result<(), String> {
        let requirement = match self {
            Self::Timeout(value, _) if value.is_zero() => "cannot be zero; for none, give Duration::MAX".into(),
            Self::Timeout(value, least) if *value < least => format!("must be at least {least:?}, not {value:?}"),
            Self::Count(value, least) if *value < least => format!("must be at least {least}, not {value}"),
            Self::Bytes(value, least) if *value < least => format!("must be at least {least} bytes, not {value}"),
            Self::Parallelism(Some(count)) if !(1..=MAX_STREAMS).contains(count) => {
                format!("must be from 1 to {MAX_STREAMS}, not {count}")
            }
            _ => return Ok(()),
        };
        Err(format!("{name} {requirement}"))
    }

    /// The value as ranks compare it, and as the error shows it if they differ.
    pub(super) fn summary(self) -> String {
        match self {
            Self::File(path) | Self::Directory(path) => if path.is_some() { "set" } else { "unset" }.into(),
            Self::Parallelism(None) | Self::Algorithm(None) => "auto".into(),
            Self::Parallelism(Some(count)) => count.to_string(),
            Self::Algorithm(Some(algorithm)) => algorithm.to_string(),
            Self::Transport(transport) => transport.to_string(),
            other => format!("{other:?}"),
        }
    }
}

/// The bare value, unless it is a secret.
impl fmt::Debug for Field<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(value) => value.fmt(formatter),
            Self::Secret(value) => value.as_ref().map(|_| "<hidden>").fmt(formatter),
            Self::File(value) | Self::Directory(value) => value.fmt(formatter),
            Self::Switch(value) => value.fmt(formatter),
            Self::Timeout(value, _) => value.fmt(formatter),
            Self::Count(value, _) | Self::Bytes(value, _) => value.fmt(formatter),
            Self::Parallelism(value) => value.fmt(formatter),
            Self::Ports(value) => value.fmt(formatter),
            Self::Transport(value) => value.fmt(formatter),
            Self::Algorithm(value) => value.fmt(formatter),
        }
    }
}

fn store<T>(field: &mut T, parsed: Result<T, String>) -> Result<(), String> {
    parsed.map(|value| *field = value)
}

fn parse_timeout(text: &str, least: Duration) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err(format!("{text:?} leaves no time; expected a duration such as 90s, or never")),
        timeout if timeout < least => Err(format!("{text:?} is too short; expected at least {least:?}, or never")),
        timeout => Ok(timeout),
    }
}

fn parse_size(text: &str, least: usize) -> Result<usize, String> {
    match parse_bytes(text)? {
        bytes if bytes < least => Err(format!("{text:?} is too little; expected at least {}MiB", least >> 20)),
        bytes => Ok(bytes),
    }
}

fn parse_parallelism(text: &str) -> Result<Option<usize>, String> {
    match parse_count(text, 1) {
        _ if text.eq_ignore_ascii_case("auto") => Ok(None),
        Ok(count @ ..=MAX_STREAMS) => Ok(Some(count)),
        _ => Err(format!("{text:?} is neither auto nor a number from 1 to {MAX_STREAMS}")),
    }
}

/// People also try a switch or a file's name here, and must not get a directory of that name.
fn parse_directory(path: PathBuf) -> Result<Option<PathBuf>, String> {
    match path.to_str().map(parse_switch) {
        Some(Ok(false)) => Ok(None),
        Some(Ok(true)) => Err(format!("{path:?} does not say where to write; expected a directory, such as .")),
        _ if path.extension().is_some_and(|extension| extension == "json") => {
            Err(format!("{path:?} looks like a file; expected a directory, such as ."))
        }
        _ => Ok(Some(path)),
    }
}
