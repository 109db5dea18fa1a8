//! Python's options, as the settings of a `Builder`.

use std::path::PathBuf;
use std::time::Duration;

use allhands::{Builder, Field, parse};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::signals;

/// Gives `builder` the `settings`, and the interpreter's signals.
pub fn configure(builder: Builder, settings: &Bound<'_, PyDict>) -> PyResult<Builder> {
    allhands::log_from_env()?;
    let mut builder = builder.reentrant_interrupt(signals::is_interrupted);
    for (name, value) in settings {
        let name: String = name.extract()?;
        apply(&mut builder, &name, &value).map_err(|error| {
            PyValueError::new_err(format!("the option {name} is no good: {}", error.value(settings.py())))
        })?;
    }
    Ok(builder)
}

fn apply(builder: &mut Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
    if name == "tls" {
        let [certificate, key, authority]: [PathBuf; 3] = value.extract()?;
        *builder = builder.clone().tls(certificate, key, authority);
        return Ok(());
    }
    if name == "run" {
        // This is no field of `Options`. Torch's `reconfigure` gives it, to tell apart its meetings at one address.
        *builder = builder.clone().run(value.extract()?);
        return Ok(());
    }
    let text = || value.extract::<&str>().map(str::trim);
    match builder.field(name).ok_or_else(|| bad_value("there is no such setting"))? {
        Field::Text(field) | Field::Secret(field) => *field = Some(value.extract()?),
        Field::File(field) | Field::Directory(field) => {
            *field = Some(value.extract::<PathBuf>()?).filter(|path| !path.as_os_str().is_empty())
        }
        Field::Switch(field) => *field = value.extract()?,
        Field::Timeout(field, _) => *field = timeout(value)?,
        Field::Count(field, _) => *field = value.extract()?,
        Field::Bytes(field, _) => *field = parse::parse_bytes(value.str()?.to_str()?).map_err(bad_value)?,
        Field::Parallelism(field) => *field = Some(value.extract()?),
        Field::Ports(field) => *field = Some(value.extract().map(|[first, last]: [u16; 2]| first..=last)?),
        Field::Transport(field) => *field = text()?.parse().map_err(bad_value)?,
        Field::Algorithm(field) => *field = parse::parse_algorithm(text()?).map_err(bad_value)?,
    }
    Ok(())
}

/// The seconds of a timeout, in any form that an option or a variable may have.
#[pyfunction]
pub fn parse_timeout(value: &Bound<'_, PyAny>) -> PyResult<f64> {
    timeout(value).map(|timeout| timeout.as_secs_f64())
}

/// Seconds, a `timedelta`, or text such as "90s".
fn timeout(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let timeout = match value.extract::<&str>() {
        Ok(text) => parse::parse_duration(text).map_err(bad_value)?,
        Err(_) if value.hasattr("total_seconds")? => duration(value.call_method0("total_seconds")?.extract()?)?,
        Err(_) => duration(value.extract()?)?,
    };
    if timeout.is_zero() { Err(bad_value("zero leaves no time")) } else { Ok(timeout) }
}

/// A timeout of `seconds`, where infinity means never.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(PyValueError::new_err(format!("a timeout cannot be {seconds} seconds")))
    }
}

fn bad_value(reason: impl ToString) -> PyErr {
    PyValueError::new_err(reason.to_string())
}
