//! A snapshot of environment variables, and errors that name them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

/// Variables by name. Space around a value does not count, and an empty variable is as good as unset.
pub(crate) struct Environment(BTreeMap<String, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self::new(std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value)))
    }

    pub fn new(variables: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>) -> Self {
        let trim = |value: OsString| value.into_string().map_or_else(|bytes| bytes, |text| text.trim().into());
        let trimmed = variables.into_iter().map(|(name, value)| (name.into(), trim(value.into())));
        Self(trimmed.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(name).map(PathBuf::from)
    }

    /// The error leaves the value out, since it may be a secret.
    pub fn text(&self, name: &str) -> Result<Option<&str>, String> {
        self.0.get(name).map(|value| value.to_str().ok_or_else(|| format!("{name}: expected UTF-8 text"))).transpose()
    }

    /// Errors of `parse` must quote the text and say what is accepted; this adds the variable's name.
    pub fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        self.text(name)?.map(|text| parse(text).map_err(|error| format!("{name}: {error}"))).transpose()
    }
}
