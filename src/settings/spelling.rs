//! Warns of variables that look like ours and are not.

use super::Environment;

const PREFIX: &str = "ALLHANDS_";

/// Every variable that is read anywhere, less the prefix.
pub(super) const KNOWN: &[&str] = &[
    "ADDR",
    "ADVERTISE",
    "ALGORITHM",
    "BF16_BETWEEN_HOSTS",
    "CACHE_ENTRIES",
    "CONNECT_TIMEOUT",
    "FLIGHT_RECORDER",
    "HIGH_PRIORITY_STREAMS",
    "INTERFACE",
    "LOG",
    "LOG_FILE",
    "NAME",
    "PINNED_MEMORY",
    "PORTS",
    "REPRODUCIBLE",
    "STORE",
    "STREAMS",
    "THREADS",
    "TIMELINE",
    "TIMEOUT",
    "TIMING",
    "TLS_AUTHORITY",
    "TLS_CERTIFICATE",
    "TLS_KEY",
    "TOKEN",
    "TRANSPORT",
    "TUNING",
];

/// One line for each unknown name. Values are left out: a misspelt token is still a secret.
pub(super) fn warnings(environment: &Environment) -> impl Iterator<Item = String> {
    environment.names().filter_map(|name| {
        let upper = name.to_ascii_uppercase();
        let suffix = upper.strip_prefix(PREFIX)?;
        if suffix.starts_with("TEST_") || (name == upper && KNOWN.contains(&suffix)) {
            return None;
        }
        // An abbreviation or an added word is many edits away, and still the likeliest meaning.
        let is_related = |known: &str| known.contains(suffix) || suffix.contains(known);
        let nearest = KNOWN.iter().min_by_key(|known| {
            let edits = strsim::osa_distance(suffix, known);
            (if is_related(known) { edits.min(1) } else { edits }, edits)
        })?;
        Some(format!("{} is not a setting and is ignored; did you mean {PREFIX}{nearest}?", name.escape_debug()))
    })
}
