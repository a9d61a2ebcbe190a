// SPDX-License-Identifier: MIT OR Apache-2.0

//! `make bench`: both drivers in one guest, and the manual's figures.

mod chart;
mod report;
mod tables;

use crate::guest::{Driver, Echo, Guest};
use crate::process::quote;
use crate::workspace::{MANUAL, Workspace};
use crate::{files, machine};
use anyhow::{Context, Result};
use report::Report;
use serde_json::json;
use std::path::Path;
use std::time::Duration;

const ROUNDS: u32 = 7;
/// With fewer, a median on a shared machine strays as far as the noise that it is judged by.
const DOCS_ROUNDS: u32 = 15;
const RESULTS: &str = "performance.json";

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Runs only the cases whose names contain this.
    #[arg(long, default_value = "")]
    case: String,
    #[arg(long, default_value_t = ROUNDS, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Whether the C driver also runs against itself.
    #[arg(long, default_value = "no", action = clap::ArgAction::Set)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    noise: bool,
}

#[derive(clap::Args)]
pub struct DocsOptions {
    #[arg(long, default_value_t = DOCS_ROUNDS, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Whether to measure anew, or only to redraw the stored results.
    #[arg(long, default_value = "yes", action = clap::ArgAction::Set)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    measure: bool,
}

/// Prints the comparison. No time, however bad, makes it fail.
pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let report = measure(workspace, options.rounds, options.noise, &options.case)?;
    match options.format {
        Format::Table => print!("{}", tables::all(&report)),
        Format::Json => {
            let summary = |case: &report::Case| {
                json!({
                    "case": case.name,
                    "time_ratio": case.ratio.median,
                    "c_commands": case.c.commands,
                    "rust_commands": case.rust.commands,
                })
            };
            println!(
                "{:#}",
                serde_json::Value::from_iter(report.cases.iter().map(summary))
            );
        }
    }
    Ok(())
}

/// Rewrites the results, tables and chart of the manual's page on performance.
pub fn update_manual(workspace: &Workspace, options: &DocsOptions) -> Result<()> {
    let manual = workspace.path(MANUAL);
    if options.measure {
        let report = measure(workspace, options.rounds, true, "")?;
        let json = serde_json::to_string_pretty(&report)?;
        files::write(&manual.join(RESULTS), json + "\n")?;
    }
    let report = stored_report(&manual)?;
    print!("{}", tables::all(&report));
    let write = |(name, text)| files::write(&manual.join(name), text);
    figures(&report).into_iter().try_for_each(write)
}

fn stored_report(manual: &Path) -> Result<Report> {
    serde_json::from_str(&files::read(&manual.join(RESULTS))?).context(RESULTS)
}

fn figures(report: &Report) -> [(&'static str, String); 2] {
    let tables = format!(
        ".. {}\n.. Written by \"make bench-docs\" from {RESULTS}.\n\n{}",
        report.license,
        tables::all(report)
    );
    [
        ("performance-tables.txt", tables),
        ("performance.svg", chart::draw(report)),
    ]
}

fn measure(workspace: &Workspace, rounds: u32, noise: bool, case: &str) -> Result<Report> {
    let sides = if noise { "c,rust,c" } else { "c,rust" };
    let readings = workspace.output("bench-readings");
    files::empty(&readings)?;
    let benchmark = format!(
        "mana_bench {rounds} {sides} {} > /mnt/readings",
        quote(case)
    );
    let guest = Guest {
        name: "bench".into(),
        driver: Driver::C,
        // Two regions of 1 GiB stay allocated.
        memory_mib: 4096,
        timeout: Duration::from_secs(600) * rounds,
        commands: vec![benchmark, "uname -r > /mnt/kernel".into()],
        share: Some(readings.clone()),
        // Writing the trace would add the same time to every command.
        trace: false,
        echo: Echo::Stderr,
        ..Guest::default()
    };
    guest.run(workspace)?.check()?;

    let read = |name| files::read(&readings.join(name));
    let setting = format!("Linux {} under {}", read("kernel")?.trim(), host()?);
    Report::from_readings(&read("readings")?, setting, rounds)
}

fn host() -> Result<String> {
    let accelerator = if machine::kvm_works() {
        "KVM"
    } else {
        "software emulation"
    };
    let cpuinfo = files::read(Path::new("/proc/cpuinfo"))?;
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name\t: "));
    let cores = std::thread::available_parallelism()?;
    let model = model.unwrap_or("unnamed");
    // The guest alone keeps this near 2, so more shows that other work spoiled the times.
    let loads = files::read(Path::new("/proc/loadavg"))?;
    let load = loads.split(' ').nth(1).context("no load average")?;
    Ok(format!(
        "QEMU with {accelerator}, on {cores} cores ({model}) at a load average of {load}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_figures_are_those_of_its_results() {
        let manual = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../..")
            .join(MANUAL);
        for (name, text) in figures(&stored_report(&manual).unwrap()) {
            let is_current = files::read(&manual.join(name)).unwrap() == text;
            assert!(
                is_current,
                "{name} is stale: run make bench-docs MEASURE=no"
            );
        }
    }
}
