//! The tuning file: cost constants measured on one cluster, as `{"version": 1, "costs": {..}}`.
//!
//! The `allhands` program shares this module. It is no part of the stable API.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use allhands_algorithms::CostModel;
use serde_json::{Value, json};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads the constants in the file at `path`. Those that it leaves out keep their defaults.
pub fn load(path: &Path) -> Result<CostModel, String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text));
    (read.map_err(|error| error.to_string()).and_then(|_| parse(&text)))
        .map_err(|reason| format!("cannot use the tuning file {path:?} (ALLHANDS_TUNING): {reason}"))
}

/// The text of a file with those of `costs` that are not defaults. The others stay free to improve in later versions.
pub fn render(costs: &CostModel) -> String {
    let costs = changes(&json!(CostModel::default()), &json!(costs)).unwrap_or(json!({}));
    format!("{:#}\n", json!({"version": VERSION, "costs": costs}))
}

fn changes(old: &Value, new: &Value) -> Option<Value> {
    (old != new).then(|| match new {
        Value::Object(fields) => {
            fields.iter().filter_map(|(key, value)| Some((key.clone(), changes(&old[key], value)?))).collect()
        }
        _ => new.clone(),
    })
}

fn parse(text: &str) -> Result<CostModel, String> {
    let file: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| error.to_string())?;
    if file["version"] != VERSION {
        return Err(format!("its version is {}, and this build reads version {VERSION}", file["version"]));
    }
    let mut costs = serde_json::to_value(CostModel::default()).map_err(|error| error.to_string())?;
    overlay(&mut costs, &file["costs"], "costs")?;
    serde_json::from_value(costs).map_err(|error| error.to_string())
}

fn overlay(known: &mut Value, given: &Value, name: &str) -> Result<(), String> {
    match (known, given) {
        (Value::Object(known), Value::Object(given)) => given.iter().try_for_each(|(key, value)| {
            let name = format!("{name}.{}", key.escape_debug());
            overlay(known.get_mut(key).ok_or_else(|| format!("{name} is not a constant"))?, value, &name)
        }),
        (Value::Object(_), _) => Err(format!("{name} must be an object")),
        (known, _) => {
            let is_rate = name.ends_with("per_second");
            let Some(number) = given.as_f64().filter(|&number| number > 0.0 || number == 0.0 && !is_rate) else {
                return Err(format!("{name} must be a positive number, not {given}"));
            };
            // People write a count of bytes as 64e3 too, which JSON makes a float.
            *known = if known.is_u64() { json!(number as u64) } else { json!(number) };
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_overrides_only_what_it_names() {
        let costs = parse("\u{feff}{\"version\": 1, \"costs\": {\"network\": {\"bytes_per_second\": 125000000}}}\r\n");
        let mut expected = CostModel::default();
        expected.network.bytes_per_second = 125e6;
        assert_eq!(costs, Ok(expected));
    }

    #[test]
    fn a_count_of_bytes_may_have_an_exponent() {
        let costs = parse(r#"{"version": 1, "costs": {"network": {"exchange_bytes": 64e3}}}"#);
        assert_eq!(costs.map(|costs| costs.network.exchange_bytes), Ok(64_000));
    }

    #[test]
    fn a_rendered_file_holds_the_changes_and_no_more() {
        let mut costs = CostModel::default();
        assert_eq!(parse(&render(&costs)).as_ref(), Ok(&costs));
        costs.network.bytes_per_second = 125e6;
        assert!(!render(&costs).contains("latency"));
        assert_eq!(parse(&render(&costs)), Ok(costs));
    }

    #[test]
    fn faults_are_named() {
        let refusal = |text| parse(text).unwrap_err();
        assert!(refusal(r#"{"version": 2, "costs": {}}"#).contains("version is 2"));
        assert!(refusal(r#"{"version": 1, "costs": {"netwrok": {}}}"#).contains("costs.netwrok"));
        assert!(refusal(r#"{"version": 1, "costs": {"copy_bytes_per_second": 0}}"#).contains("positive"));
        assert!(refusal("[]").contains("version is null"));
    }
}
