//! What a group can be told, by its builder or by `ALLHANDS_*` variables, and what launchers tell it.
//!
//! Everything is a function of an [`Environment`], so tests need no real one. `docs/configuration.md` is the manual.

mod environment;
mod field;
mod launch;
pub mod parse;
mod spelling;
mod table;
#[cfg(test)]
mod tests;
mod transport;

use std::fmt;
use std::io::Write;
use std::sync::Once;

pub(crate) use self::environment::Environment;
pub use self::field::Field;
pub(crate) use self::launch::Launch;
pub(crate) use self::parse::parse_address;
pub(crate) use self::table::Settings;
use self::table::{Scope, TABLE};
pub use self::transport::Transport;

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
        check_tls_is_whole(environment)?;
        let mut settings = Self::default();
        for setting in TABLE {
            (setting.field)(&mut settings).read(environment, &setting.variable())?;
        }
        Ok(settings)
    }

    /// The value of the setting of this name, to be changed.
    pub fn field(&mut self, name: &str) -> Option<Field<'_>> {
        TABLE.iter().find(|setting| setting.name == name).map(|setting| (setting.field)(self))
    }

    /// Refuses a value that is out of range. Only a builder's method can have set one.
    pub fn check(&self) -> Result<(), String> {
        let mut settings = self.clone();
        TABLE.iter().try_for_each(|setting| (setting.field)(&mut settings).check(setting.name))
    }

    /// The variable and the value of each setting that must be the same on all ranks.
    pub fn agreed(&self) -> Vec<(String, String)> {
        let mut settings = self.clone();
        let agreed = TABLE.iter().filter(|setting| setting.scope == Scope::AllRanks);
        agreed.map(|setting| (setting.variable(), (setting.field)(&mut settings).summary())).collect()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut fields, mut settings) = (formatter.debug_struct("Settings"), self.clone());
        for setting in TABLE {
            fields.field(setting.name, &(setting.field)(&mut settings));
        }
        fields.finish()
    }
}

/// All three files or none: half a configuration must not fall back to plain text.
fn check_tls_is_whole(environment: &Environment) -> Result<(), String> {
    let names = ["ALLHANDS_TLS_CERTIFICATE", "ALLHANDS_TLS_KEY", "ALLHANDS_TLS_AUTHORITY"];
    let (set, unset): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| environment.has(name));
    if set.is_empty() || unset.is_empty() {
        Ok(())
    } else {
        Err(format!("TLS needs {} as well as {}", unset.join(" and "), set.join(" and ")))
    }
}
