//! Warns of variables that look like ours and are not.

use super::environment::Environment;
use super::table::TABLE;

const PREFIX: &str = "ALLHANDS_";

/// The variables that belong to a process and not to a group's settings, less the prefix.
const OTHERS: [&str; 5] = ["ADDR", "JOIN", "LOG", "LOG_FILE", "REPLACE_GLOO"];

/// Every variable that is read anywhere, less the prefix.
pub(super) fn known() -> Vec<String> {
    OTHERS.into_iter().chain(TABLE.iter().map(|setting| setting.name)).map(str::to_ascii_uppercase).collect()
}

/// One line for each unknown name. Values are left out: a misspelt token is still a secret.
pub(super) fn warnings(environment: &Environment) -> impl Iterator<Item = String> {
    let known = known();
    environment.names().filter_map(move |name| {
        let upper = name.to_ascii_uppercase();
        let suffix = upper.strip_prefix(PREFIX)?;
        if suffix.starts_with("TEST_") || (name == upper && known.iter().any(|known| known == suffix)) {
            return None;
        }
        // An abbreviation or an added word is many edits away, and still the likeliest meaning.
        let is_related = |known: &str| known.contains(suffix) || suffix.contains(known);
        let nearest = known.iter().min_by_key(|known| {
            let edits = strsim::osa_distance(suffix, known);
            (if is_related(known) { edits.min(1) } else { edits }, edits)
        })?;
        Some(format!("{} is not a setting and is ignored; did you mean {PREFIX}{nearest}?", name.escape_debug()))
    })
}
