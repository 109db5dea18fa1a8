//! Logging for programs that have no tracing subscriber of their own.

use std::fs::File;
use std::{fmt, io};

use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::settings::Environment;
use crate::settings::parse::parse_switch;

/// Turns on logging if `ALLHANDS_LOG` or `ALLHANDS_LOG_FILE` asks for it.
///
/// `ALLHANDS_LOG` is a level from `error` to `trace`, or a list such as `warn,allhands_transport=debug`. Lines go to
/// standard error, or are appended to `ALLHANDS_LOG_FILE`, which ranks may share. If the process already has a global
/// subscriber, that one stays.
///
/// # Errors
///
/// If the level is not understood or the file cannot be opened.
pub fn log_from_env() -> Result<(), io::Error> {
    if let Some(subscriber) = subscriber(&Environment::of_process())? {
        // This fails only if there is a subscriber already, which then gets our events.
        let _ = tracing::subscriber::set_global_default(subscriber);
    }
    Ok(())
}

fn subscriber(environment: &Environment) -> io::Result<Option<impl Subscriber + Send + Sync + use<>>> {
    let path = environment.path("ALLHANDS_LOG_FILE");
    let filter = match environment.parse("ALLHANDS_LOG", parse_filter) {
        Ok(Some(filter)) => filter,
        Ok(None) if path.is_some() => Targets::new().with_target(OUR_TARGETS, LevelFilter::INFO),
        Ok(None) => return Ok(None),
        Err(message) => return Err(io::Error::new(io::ErrorKind::InvalidInput, message)),
    };
    if filter.iter().all(|(_, level)| level == LevelFilter::OFF) {
        return Ok(None);
    }
    // The layer hands over each line in one write, and an appending write lands whole at the end of the file.
    let writer = match path {
        Some(path) => BoxMakeWriter::new(File::options().create(true).append(true).open(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("ALLHANDS_LOG_FILE: cannot append to {path:?}: {error}"))
        })?),
        None => BoxMakeWriter::new(io::stderr),
    };
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(writer).with_timer(TimeAndProcess);
    Ok(Some(tracing_subscriber::registry().with(lines).with(filter)))
}

/// Targets match by prefix, so this covers all our crates.
const OUR_TARGETS: &str = "allhands";

/// Stricter than `Targets`' own parser, which takes a misspelt level for a target and then logs nothing.
fn parse_filter(text: &str) -> Result<Targets, String> {
    let mut directives = text.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    let filter = directives.try_fold(Targets::new(), |filter, directive| {
        let (target, level) = directive.split_once('=').unwrap_or((OUR_TARGETS, directive));
        Some(filter.with_target(target.trim(), parse_level(level.trim())?))
    });
    filter.ok_or_else(|| {
        format!("{text:?} is not a log level; expected off, error, warn, info, debug, trace or target=level")
    })
}

fn parse_level(text: &str) -> Option<LevelFilter> {
    match parse_switch(text) {
        Ok(true) => Some(LevelFilter::INFO),
        Ok(false) => Some(LevelFilter::OFF),
        Err(_) if text.eq_ignore_ascii_case("warning") => Some(LevelFilter::WARN),
        Err(_) => text.parse().ok(),
    }
}

/// Starts each line with the process as well as the time, to tell apart ranks that share a file.
struct TimeAndProcess;

impl FormatTime for TimeAndProcess {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        SystemTime.format_time(writer)?;
        write!(writer, " pid {}", std::process::id())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tracing::Level;

    use super::*;

    fn environment(level: &str, file: &Path) -> Environment {
        Environment::new([("ALLHANDS_LOG", level.as_ref()), ("ALLHANDS_LOG_FILE", file.as_os_str())])
    }

    #[test]
    fn silent_unless_asked() {
        for level in ["", "off", "0"] {
            assert!(subscriber(&environment(level, Path::new(""))).unwrap().is_none());
        }
    }

    #[test]
    fn a_bare_level_covers_our_crates_only() {
        let filter = parse_filter("WARNING, allhands_transport = debug").unwrap();
        assert!(filter.would_enable("allhands::group", &Level::WARN));
        assert!(!filter.would_enable("allhands::group", &Level::INFO));
        assert!(filter.would_enable("allhands_transport::watch", &Level::DEBUG));
        assert!(!filter.would_enable("rustls", &Level::ERROR));
    }

    #[test]
    fn errors_name_the_variable() {
        let directory = tempfile::tempdir().unwrap();
        let error = |level| subscriber(&environment(level, directory.path())).err().unwrap().to_string();
        assert!(error("debgu").starts_with("ALLHANDS_LOG: \"debgu\""));
        assert!(error("debug").starts_with("ALLHANDS_LOG_FILE: cannot append"));
    }

    #[test]
    fn ranks_append_whole_lines_to_one_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "earlier\n").unwrap();
        let subscribers: Vec<_> = (0..4).map(|_| subscriber(&environment("", file.path())).unwrap().unwrap()).collect();
        std::thread::scope(|scope| {
            for subscriber in subscribers {
                scope.spawn(|| {
                    let _guard = tracing::subscriber::set_default(subscriber);
                    tracing::debug!("too fine");
                    (0..100).for_each(|_| tracing::info!("hello"));
                });
            }
        });
        let text = std::fs::read_to_string(&file).unwrap();
        let lines: Vec<_> = text.strip_prefix("earlier\n").unwrap().lines().collect();
        let ending = format!("Z pid {}  INFO allhands::log::tests: hello", std::process::id());
        assert_eq!(lines.len(), 400);
        assert!(lines.iter().all(|line| line.ends_with(&ending) && line.matches("pid").count() == 1), "{text}");
    }
}
