// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the test of each known fault of the C driver on both drivers, and writes the results into
//! the manual's table.

use crate::guest::{Driver, Guest, Run};
use crate::kernel::Kernel;
use crate::workspace::{MANUAL, SELFTESTS, Workspace};
use crate::{console, files};
use anyhow::{Result, ensure};
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

/// Starts a line of the table: the row, what goes wrong, its tests, and the result on each driver.
const TABLE_LINE: &str = r"^   ([AB])(\d+) \|";
const TAINT_WARN: u32 = 1 << 9;
const KSELFTEST_SKIP: i32 = 4;
/// The status of a test that was left for a fresh guest.
const POSTPONED: i32 = 99;
/// The status of a command that `timeout` had to kill.
const KILLED: i32 = 137;
/// What a selftest says when it gives up on a test.
const TIMED_OUT: &str = "^# timed out after";

/// A test named after a row.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Test {
    name: String,
    program: String,
}

/// How a test ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Passes,
    Skipped,
    Fails,
    Warns,
    Hangs,
    Crashes,
}

type Verdicts = BTreeMap<String, Verdict>;

/// Finds the tests in the sources of the selftest programs.
fn find_tests(checkout: &Path) -> Result<BTreeSet<Test>> {
    let definition = Regex::new(r#"(?:fn |")([ab]\d\d_[a-z0-9_]+)[("]"#)?;
    let mut tests = BTreeSet::new();
    for (place, source) in files::collect(&checkout.join(SELFTESTS).join("src/bin"), "")? {
        let program = place.iter().take(1).collect::<std::path::PathBuf>();
        let program = files::name(&program.with_extension(""));
        for found in definition.captures_iter(&files::read(&source)?) {
            let (name, program) = (found[1].to_owned(), program.clone());
            tests.insert(Test { name, program });
        }
    }
    Ok(tests)
}

/// A command that runs `test`, unless an earlier one has left the guest unfit to judge it.
fn command(test: &Test) -> String {
    let Test { name, program } = test;
    format!(
        "[ ! -e /run/unfit ] || exit {POSTPONED}
         timeout -s KILL 900 {program} {name} > /tmp/said
         status=$?
         cat /tmp/said
         # Its tasks may be stuck for good.
         grep -q '{TIMED_OUT}' /tmp/said && : > /run/unfit && exit {KILLED}
         timeout -s KILL 120 mana_faults adapter_ends_as_it_booted > /dev/null || : > /run/unfit
         # Many warnings come only once in a boot.
         (( $(< /proc/sys/kernel/tainted) & {TAINT_WARN} )) && : > /run/unfit
         exit $status"
    )
}

/// The verdict on the test that was command number `index` of `run`, if it ran.
fn verdict(run: &Run, index: usize, test: &Test) -> Result<Option<Verdict>> {
    let reports = console::unexpected_reports(&run.console()?);
    let is_ours = |name: &String| name.starts_with(&test.name);
    let (hung_tasks, reports): (Vec<_>, Vec<_>) = reports
        .iter()
        .filter(|report| report.test.iter().any(is_ours))
        .partition(|report| report.headline.starts_with("INFO: task"));
    let is_warning = |report: &console::Report| report.headline.starts_with("WARNING");
    let has_begun = index == 0
        || run.commands[index - 1]
            .status
            .is_some_and(|s| s != POSTPONED);
    Ok(match run.commands[index].status {
        _ if !reports.iter().copied().all(is_warning) => Some(Verdict::Crashes),
        _ if !hung_tasks.is_empty() => Some(Verdict::Hangs),
        None if has_begun => Some(Verdict::Hangs),
        None | Some(POSTPONED) => None,
        Some(KILLED) => Some(Verdict::Hangs),
        _ if !reports.is_empty() => Some(Verdict::Warns),
        Some(0) => Some(Verdict::Passes),
        Some(KSELFTEST_SKIP) => Some(Verdict::Skipped),
        Some(_) => Some(Verdict::Fails),
    })
}

/// Runs every test on `driver`, in as many guests as it takes.
fn measure(
    workspace: &Workspace,
    (driver, kernel): (Driver, Kernel),
    mut tests: Vec<&Test>,
) -> Result<Verdicts> {
    let mut verdicts = Verdicts::new();
    while let Some(first) = tests.first() {
        let guest = Guest {
            name: format!("rows-{}-{}", driver.name(), first.name),
            kernel,
            driver,
            adapters: vec!["ports=2".into(), String::new()],
            timeout: Duration::from_secs(3600),
            commands: tests.iter().map(|test| command(test)).collect(),
            trace: false,
            ..Guest::default()
        };
        let run = guest.run(workspace)?;
        let has_booted = run.console()?.contains("mana_test: begin");
        ensure!(has_booted, "no test began: {}", run.problems.join("\n"));
        for (index, test) in tests.iter().enumerate() {
            if let Some(verdict) = verdict(&run, index, test)? {
                println!("{:4} {} {verdict:?}", driver.name(), test.name);
                verdicts.insert(test.name.clone(), verdict);
            }
        }
        tests.retain(|test| !verdicts.contains_key(&test.name));
    }
    Ok(verdicts)
}

/// Calls `change` with the tests and the cells of each row, and returns the page with the new cells.
fn rewrite(
    page: &str,
    tests: &BTreeSet<Test>,
    mut change: impl FnMut(&[&str], &mut [String]),
) -> Result<String> {
    let table_line = Regex::new(TABLE_LINE)?;
    let mut text = String::new();
    for line in page.lines() {
        let Some(row) = table_line.captures(line) else {
            text.extend([line, "\n"]);
            continue;
        };
        let prefix = format!("{}{:0>2}_", row[1].to_lowercase(), &row[2]);
        let names = tests.iter().map(|test| test.name.as_str());
        let names: Vec<_> = names.filter(|name| name.starts_with(&prefix)).collect();
        let mut cells: Vec<String> = line.split('|').map(|cell| cell.trim().into()).collect();
        ensure!(cells.len() == 5, "not five cells: {line}");
        change(&names, &mut cells);
        text.extend(["   ", cells.join(" | ").trim_end(), "\n"]);
    }
    Ok(text)
}

fn tests_cell(names: &[&str]) -> String {
    let literals: Vec<_> = names.iter().map(|name| format!("``{name}``")).collect();
    literals.join(", ")
}

/// Which rows to measure, and how.
#[derive(clap::Args)]
pub struct Options {
    /// A regular expression that selects tests by name.
    #[arg(long, default_value = "")]
    only: String,
    /// Only this driver's column.
    #[arg(long, value_enum)]
    driver: Option<Driver>,
    /// Results from the stock kernel, which sees less, are marked in the table.
    #[arg(long, value_enum, default_value = "debug")]
    kernel: Kernel,
}

/// Measures the rows. Fails unless the Rust driver passes them all.
pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let tests = find_tests(&workspace.checkout)?;
    let only = Regex::new(&options.only)?;
    let chosen: Vec<_> = tests.iter().filter(|t| only.is_match(&t.name)).collect();
    ensure!(!chosen.is_empty(), "no test's name matches {only}");
    let path = workspace.path(MANUAL).join("faults.rst");
    let mark = if options.kernel == Kernel::Stock {
        " (stock)"
    } else {
        ""
    };
    for (driver, column) in [(Driver::C, 3), (Driver::Rust, 4)] {
        if options.driver.is_some_and(|only| only != driver) {
            continue;
        }
        let verdicts = measure(workspace, (driver, options.kernel), chosen.clone())?;
        let page = rewrite(&files::read(&path)?, &tests, |names, cells| {
            cells[2] = tests_cell(names);
            let row: Option<Vec<_>> = names.iter().map(|name| verdicts.get(*name)).collect();
            if let Some(worst) = row.into_iter().flatten().max() {
                cells[column] = format!("{worst:?}{mark}").to_lowercase();
            }
        })?;
        files::write(&path, page)?;
        let all_pass = verdicts.values().all(|verdict| *verdict == Verdict::Passes);
        ensure!(
            all_pass || driver == Driver::C,
            "the Rust driver did not pass every test; the logs are in {}",
            workspace.output("rows-rust-*").display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_the_64_rows_has_a_test_and_the_manual_names_it() {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let tests = find_tests(&checkout).unwrap();
        let page = files::read(&checkout.join(MANUAL).join("faults.rst")).unwrap();
        let (mut rows, mut listed) = (Vec::new(), 0);
        let check = |names: &[&str], cells: &mut [String]| {
            assert!(!names.is_empty(), "row {} has no test", cells[0]);
            assert_eq!(cells[2], tests_cell(names), "run `make rows ONLY=...`");
            rows.push(cells[0].clone());
            listed += names.len();
        };
        rewrite(&page, &tests, check).unwrap();
        let a = (1..=30).map(|number| format!("A{number}"));
        let b = (1..=34).map(|number| format!("B{number}"));
        assert_eq!(rows, a.chain(b).collect::<Vec<_>>());
        assert_eq!(listed, tests.len(), "a test is named after no row");
    }
}
