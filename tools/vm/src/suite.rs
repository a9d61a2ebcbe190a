// SPDX-License-Identifier: MIT OR Apache-2.0

//! Suites: files in `tools/vm/suites` that each describe a boot and the tests to run in it.

use crate::guest::{Driver, Echo, Guest, Run};
use crate::kernel::Kernel;
use crate::ktap::Tally;
use crate::root::Root;
use crate::workspace::Workspace;
use crate::{files, process};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// The make target that runs a suite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    #[default]
    Test,
    Stress,
}

/// A suite's file. The manual's testing page describes the keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Suite {
    #[serde(default)]
    target: Target,
    kernel: Option<Kernel>,
    drivers: Option<Vec<Driver>>,
    #[serde(default)]
    root: Root,
    adapters: Option<Vec<String>>,
    #[serde(default)]
    model: Vec<String>,
    #[serde(default)]
    append: Vec<String>,
    memory: Option<u32>,
    timeout: Option<u64>,
    commands: Vec<String>,
}

impl Suite {
    fn parse(text: &str) -> Result<Self> {
        let suite: Self = toml::from_str(text)?;
        ensure!(!suite.commands.is_empty(), "`commands` is empty");
        ensure!(suite.drivers != Some(Vec::new()), "`drivers` is empty");
        Ok(suite)
    }

    /// One guest for each driver.
    fn guests(&self, name: &str) -> Vec<Guest> {
        let default = Guest::default();
        let guest = |&driver: &Driver| {
            let adapters = self.adapters.as_ref().unwrap_or(&default.adapters).clone();
            let mut commands = self.commands.clone();
            if !adapters.is_empty() {
                // Without a device every selftest would skip, and the suite would pass.
                let is_bound = format!(
                    "mana-check driver_is_bound mana-driver-is {}",
                    driver.name()
                );
                commands.insert(0, is_bound.clone());
                if driver == Driver::Rust {
                    commands.extend([is_bound, "mana-check-unload".into()]);
                }
            }
            Guest {
                name: format!("{name}-{}", driver.name()),
                kernel: self.kernel.unwrap_or(Kernel::Debug),
                driver,
                root: self.root,
                adapters,
                model_arguments: self.model.clone(),
                kernel_arguments: self.append.clone(),
                memory_mib: self.memory.unwrap_or(default.memory_mib),
                timeout: self.timeout.map_or(default.timeout, Duration::from_secs),
                commands,
                // A long run's trace would take gigabytes.
                trace: self.target == Target::Test,
                ..default.clone()
            }
        };
        let drivers = self.drivers.as_deref().unwrap_or(&[Driver::Rust]);
        drivers.iter().map(guest).collect()
    }
}

/// Which suites to run, and how.
#[derive(clap::Args)]
pub struct Selection {
    /// Only these suites, with commas between them.
    #[arg(long, value_delimiter = ',')]
    pub suite: Vec<String>,
    /// Only the boots with this driver.
    #[arg(long, value_enum)]
    driver: Option<Driver>,
    /// This kernel in place of the suites' own.
    #[arg(long, value_enum)]
    kernel: Option<Kernel>,
}

impl Selection {
    /// The guests of the named suites, or else of all those of `target`.
    pub fn guests(&self, workspace: &Workspace, target: Target) -> Result<Vec<Guest>> {
        let mut guests = Vec::new();
        let mut names = Vec::new();
        for path in files::with_suffix(&workspace.path("tools/vm/suites"), ".toml")? {
            let name = files::name(&path.with_extension(""));
            let suite = Suite::parse(&files::read(&path)?);
            let suite = suite.with_context(|| path.display().to_string())?;
            if self.suite.contains(&name) || (self.suite.is_empty() && suite.target == target) {
                guests.extend(suite.guests(&name));
            }
            names.push(name);
        }
        for name in &self.suite {
            let known = names.join(", ");
            ensure!(names.contains(name), "no suite `{name}` among {known}");
        }
        guests.retain(|guest| self.driver.is_none_or(|driver| driver == guest.driver));
        ensure!(!guests.is_empty(), "no suite matches");
        for guest in &mut guests {
            guest.kernel = self.kernel.unwrap_or(guest.kernel);
        }
        Ok(guests)
    }
}

/// Boots `guests`, several at a time, or one by one with their output shown if `watched`.
pub fn run(workspace: &Workspace, mut guests: Vec<Guest>, watched: bool) -> Tally {
    // Most tests keep only one of a guest's two CPUs busy.
    let at_once = if watched { 1 } else { process::jobs().min(4) };
    // Taken from the end, so that the longest start first.
    guests.reverse();
    guests.sort_by_key(|guest| guest.timeout);
    let queue = Mutex::new(guests);
    let next = || queue.lock().ok()?.pop();
    let work = || {
        let mut tally = Tally::default();
        while let Some(mut guest) = next() {
            guest.echo = if watched { Echo::Stdout } else { Echo::Nowhere };
            tally.absorb(&format!("{}: ", guest.name), boot(workspace, &guest));
        }
        tally
    };
    let mut total = Tally::default();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        for worker in workers {
            total.absorb("", worker.join().expect("a worker does not panic"));
        }
    });
    total
}

/// Boots `guest`, whose commands print KTAP, and prints a summary.
pub fn boot(workspace: &Workspace, guest: &Guest) -> Tally {
    eprintln!("Booting {}", guest.name);
    let start = Instant::now();
    let (tally, details) = match guest.run(workspace) {
        Ok(run) => judge(&run, guest.echo == Echo::Nowhere),
        Err(error) => {
            let failed = Tally {
                failed: vec!["did not boot".into()],
                ..Tally::default()
            };
            (failed, format!("{error:#}\n"))
        }
    };
    let seconds = start.elapsed().as_secs();
    print!("== {} ({seconds} s): {tally}\n{details}", guest.name);
    tally
}

/// Counts a run's results, and describes them. A boot free of problems counts as one test.
fn judge(run: &Run, show_failures: bool) -> (Tally, String) {
    let mut tally = Tally::default();
    let mut details = String::new();
    for outcome in &run.commands {
        let command = outcome.command.lines().next().unwrap_or_default();
        let results = Tally::of_command(&outcome.output, outcome.status);
        details += &format!("   {command}: {results}\n");
        if show_failures && !results.failed.is_empty() {
            let lines = outcome.output.lines();
            let notable: Vec<_> = lines.filter(|line| !line.starts_with("ok ")).collect();
            details += &(process::tail(&notable.join("\n"), 200) + "\n");
        }
        tally.absorb(&format!("{command}: "), results);
    }
    for problem in &run.problems {
        details += &format!("{problem}\n");
        let headline = problem.lines().next().unwrap_or_default();
        tally.failed.push(headline.into());
    }
    tally.passed += usize::from(run.problems.is_empty());
    if !tally.failed.is_empty() {
        details += &format!("The logs are in {}\n", run.directory.display());
    }
    (tally, details)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suite_gives_a_guest_for_each_driver_and_ours_must_unload_cleanly() {
        let suite = Suite::parse("drivers = ['rust', 'c']\ncommands = ['t']").unwrap();
        let [rust, c] = &suite.guests("s")[..] else {
            panic!("not two guests");
        };
        let bound = "mana-check driver_is_bound mana-driver-is rust";
        assert_eq!(rust.commands, [bound, "t", bound, "mana-check-unload"]);
        assert_eq!((&*c.name, c.kernel), ("s-c", Kernel::Debug));
        assert_eq!(c.commands, [&bound.replace("rust", "c"), "t"]);
    }

    #[test]
    fn a_suite_that_would_not_run_what_it_says_is_refused() {
        for text in [
            "commands = []",
            "drivers = []\ncommands = ['t']",
            "driver = ['c']\ncommands = ['t']",
        ] {
            assert!(Suite::parse(text).is_err(), "{text}");
        }
    }
}
