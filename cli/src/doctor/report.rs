//! What rank 0 prints.

use std::io::{self, Write};

use serde::Serialize;

use super::findings::{Finding, Severity};
use super::host::Host;
use super::links::Link;
use crate::units;

/// The table shows this many links at most: the slowest.
const LISTED_LINKS: usize = 64;

#[derive(Serialize)]
pub struct Report {
    pub hosts: Vec<Host>,
    pub links: Vec<Link>,
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn print(&self, json: bool) -> io::Result<()> {
        let output = &mut io::stdout().lock();
        if json {
            return writeln!(output, "{}", serde_json::to_string(self)?);
        }
        let heading = ["host", "ranks", "cores", "kernels", "CUDA devices", "open files", "addresses"];
        table(output, heading, self.hosts.iter().map(host_row))?;

        let mut links: Vec<_> = self.links.iter().collect();
        links.sort_by_key(|link| link.bytes_per_second.map(|rate| rate as u64));
        links.truncate(LISTED_LINKS);
        links.sort_by_key(|link| link.ranks);
        if !links.is_empty() {
            let heading = ["ranks", "hosts", "transport", "latency", "each way", "addresses"];
            table(output, heading, links.iter().map(|link| self.link_row(link)))?;
        }
        if links.len() < self.links.len() {
            writeln!(output, "These are the slowest of {} links; --json lists all.\n", self.links.len())?;
        }

        for Finding { severity, message, .. } in &self.findings {
            writeln!(output, "{}: {message}", if *severity == Severity::Error { "error" } else { "warning" })?;
        }
        if self.findings.is_empty() {
            writeln!(output, "No problems found.")?;
        }
        Ok(())
    }

    fn link_row(&self, link: &Link) -> [String; 6] {
        [
            link.ranks.map(|rank| rank.to_string()).join(", "),
            link.hosts.map(|host| self.hosts[host].name.as_str()).join(", "),
            link.transport.clone().unwrap_or("none".into()),
            link.latency_us.map_or("-".into(), |latency_us| units::seconds(latency_us / 1e6)),
            link.bytes_per_second.map_or("failed".into(), units::rate),
            link.addresses.as_ref().map_or("-".into(), |addresses| addresses.join(", ")),
        ]
    }
}

fn host_row(host: &Host) -> [String; 7] {
    let run = |ranks: &[usize]| match ranks {
        [first, .., last] => format!("{first}-{last}"),
        _ => ranks[0].to_string(),
    };
    [
        host.name.clone(),
        host.ranks.chunk_by(|rank, next| rank + 1 == *next).map(run).collect::<Vec<_>>().join(","),
        host.cores.to_string(),
        host.instruction_set.clone(),
        host.cuda_devices.to_string(),
        host.descriptor_limit.map_or("unlimited".into(), |limit| limit.to_string()),
        host.addresses.join(", "),
    ]
}

fn table<const COLUMNS: usize>(
    output: &mut impl Write,
    heading: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max));
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(output, "{}", cells.join("  ").trim_end())?;
    }
    writeln!(output)
}
