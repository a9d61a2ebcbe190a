// SPDX-License-Identifier: MIT OR Apache-2.0

//! `make test` and `make stress`.

use crate::kernel::Kernel;
use crate::ktap::Tally;
use crate::suite::{self, Selection, Target};
use crate::workspace::Workspace;
use crate::{builds, compare, lint, process, programs};
use anyhow::Result;
use regex::Regex;
use std::process::{Command, ExitStatus};
use std::thread;

pub fn run(workspace: &Workspace, selection: &Selection, target: Target) -> Result<Tally> {
    let guests = selection.guests(workspace, target)?;
    let is_named = !selection.suite.is_empty();
    if is_named || target == Target::Stress {
        programs::build(workspace)?;
        return Ok(suite::run(workspace, guests, is_named));
    }

    let mut tally = thread::scope(|scope| -> Result<Tally> {
        // The longest step starts first, and fills the CPUs that the others leave idle.
        let debug_kernel = scope.spawn(|| Kernel::Debug.tree(workspace));
        for guest in &guests {
            guest.root.directory(workspace)?;
        }
        programs::build(workspace)?;
        let mut tally = lint::run(workspace);
        tally.absorb("host: ", host_tests()?);
        tally.absorb("", builds::external(workspace)?);
        debug_kernel.join().expect("the build does not panic")?;
        Ok(tally)
    })?;
    let kunit_clippy = lint::kernel_clippy(workspace, Kernel::Debug);
    tally.record("kernel clippy, with KUnit", kunit_clippy);
    tally.absorb("", suite::run(workspace, guests, false));
    tally.record("comparison with the C driver", compare::run(workspace));
    Ok(tally)
}

fn host_tests() -> Result<Tally> {
    let mut cargo = Command::new("cargo");
    cargo.args(["test", "--workspace", "--no-fail-fast", "--color=never"]);
    let (status, output) = process::capture("Running the host's tests", &mut cargo)?;
    let tally = count_cargo_tests(&output, status)?;
    if !tally.failed.is_empty() {
        let notable: Vec<_> = output.lines().filter(|l| !l.ends_with("... ok")).collect();
        println!("{}", process::tail(&notable.join("\n"), 300));
    }
    println!("== host: {tally}");
    Ok(tally)
}

fn count_cargo_tests(output: &str, status: ExitStatus) -> Result<Tally> {
    let mut tally = Tally::default();
    let totals = Regex::new(r"(?m)^test result: \w+\. (\d+) passed")?;
    for line in totals.captures_iter(output) {
        tally.passed += line[1].parse::<usize>()?;
    }
    let others = Regex::new(r"(?m)^test (.+) \.\.\. (FAILED|ignored.*)$")?;
    for (_, [name, result]) in others.captures_iter(output).map(|line| line.extract()) {
        match result {
            "FAILED" => tally.failed.push(name.into()),
            reason => tally.skipped.push(format!("{name} # {reason}")),
        }
    }
    if !status.success() && tally.failed.is_empty() {
        tally.failed.push(format!("cargo test ({status})"));
    }
    Ok(tally)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn cargos_results_are_counted_and_a_broken_build_fails() {
        let failure = ExitStatus::from_raw(101 << 8);
        let output = "test a ... ok\ntest b ... FAILED\ntest c ... ignored, slow\n\
                      test result: FAILED. 1 passed; 1 failed; 1 ignored\n\
                      test result: ok. 20 passed; 0 failed; 0 ignored\n";
        let tally = count_cargo_tests(output, failure).unwrap();
        assert_eq!(tally.to_string(), "21 passed, 1 failed, 1 skipped");
        let broken = count_cargo_tests("error: no", failure).unwrap();
        assert_eq!(broken.failed.len(), 1);
    }
}
