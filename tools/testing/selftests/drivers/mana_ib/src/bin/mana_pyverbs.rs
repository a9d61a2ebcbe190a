// SPDX-License-Identifier: GPL-2.0

//! rdma-core's own test suite, on the C driver and then on ours.
//!
//! Most of its tests need verbs that MANA or its provider lack, and many of those fail rather
//! than skip. So the C driver's result for each test is the reference.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use mana_selftests::stock::{Family, Host};
use mana_selftests::system::{self, Undo};
use mana_selftests::{device, ensure, kernel, ktap, note, skip, tests, Context, Result};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// Files of tests for other vendors' hardware. They can only skip, and take long to.
const OTHER_HARDWARE: [&str; 3] = ["test_mlx5_", "test_efa", "test_cuda_"];
/// Fewer passes than this on the C driver mean that the comparison proves nothing.
const LEAST_PASSES: usize = 30;
/// A module that the suite loads with its tests, to give both drivers the same requests.
///
/// The tests draw their arguments at random, and some draws decide the outcome: the provider
/// refuses `ibv_create_qp_ex` whenever the mask names creation flags.
const SEED_EACH_TEST: &str = "\
import random, unittest
run = unittest.TestCase.run
unittest.TestCase.run = lambda test, result: random.seed(test.id()) or run(test, result)
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Passed,
    Skipped,
    Failed,
}

/// The outcome of each test, and what it printed.
type Results = BTreeMap<String, (Outcome, String)>;

/// The id in a line that opens a test in unittest's verbose output: `name (module.Class.name)`.
fn test_id(line: &str) -> Option<&str> {
    let (name, rest) = line.split_once(" (")?;
    let (id, _) = rest.split_once(')')?;
    (name.starts_with("test") && id.ends_with(&format!(".{name}"))).then_some(id)
}

/// Reads unittest's verbose output. A test that never reports has failed.
fn parse(output: &str) -> Results {
    let is_summary = |line: &&str| line.starts_with("======") || line.starts_with("------");
    let mut results = Results::new();
    let mut current = None;
    for line in output.lines().take_while(|line| !is_summary(line)) {
        current = test_id(line).or(current);
        let Some(id) = current else { continue };
        let entry = results.entry(id.to_owned());
        let (outcome, text) = entry.or_insert((Outcome::Failed, String::new()));
        *text += &format!("{line}\n");
        match line.rsplit(" ... ").next().unwrap_or(line) {
            "ok" => *outcome = Outcome::Passed,
            verdict if verdict.starts_with("skipped ") => *outcome = Outcome::Skipped,
            _ => {}
        }
    }
    results
}

fn run_suite(directory: &str, driver: &str) -> Result<(Results, String)> {
    kernel::load_driver(driver)?;
    let host = Host::new(0, Family::Ipv4)?;
    let (device, gid) = (&host.device.name, host.gid_index);
    let mut suite = host.start(&format!(
        "python3 {directory}/run_tests.py --dev {device} --gid {gid} -v"
    ))?;
    suite.wait()?;

    let output = suite.output();
    let results = parse(&output);
    let finished = output.contains(&format!("\nRan {} tests", results.len()));
    ensure!(finished, "the suite did not finish:\n{output}");
    let count = |wanted| results.values().filter(|(o, _)| *o == wanted).count();
    let [passed, skipped, failed] = [Outcome::Passed, Outcome::Skipped, Outcome::Failed].map(count);
    note!("{driver}: {passed} passed, {skipped} skipped, {failed} failed");
    ensure!(passed >= LEAST_PASSES, "too few tests passed:\n{output}");
    Ok((results, output))
}

fn whatever_passes_on_the_c_driver_passes() -> Result<()> {
    let _network = device::borrow_network()?;
    if !Path::new(SUITE).exists() {
        skip!("rdma-core's tests are not installed");
    }
    // A copy, because Debian compresses the larger files.
    let directory = format!("/tmp/pyverbs-{}", std::process::id());
    system::run(&format!("cp -r {SUITE} {directory}"))?;
    let driver = kernel::driver_name();
    let _restore = Undo(|| {
        for command in [format!("rm -r {directory}"), format!("mana-load {driver}")] {
            system::run(&command).map_or_else(|error| note!("{error:#}"), drop);
        }
    });
    for name in system::list(&directory) {
        if OTHER_HARDWARE.iter().any(|start| name.starts_with(start)) {
            std::fs::remove_file(Path::new(&directory).join(name))?;
        }
    }
    system::run(&format!("gunzip -r {directory}"))?;
    std::fs::write(format!("{directory}/test_seeds.py"), SEED_EACH_TEST)?;

    let (reference, _) = run_suite(&directory, "c")?;
    let (ours, output) = run_suite(&directory, "rust")?;
    let mut regressions = 0;
    for (id, (expected, _)) in &reference {
        let (found, text) = ours.get(id).with_context(|| format!("{id} did not run"))?;
        if found != expected {
            note!("{id}: {expected:?} on C, {found:?} on Rust");
        }
        if *expected == Outcome::Passed && *found != Outcome::Passed {
            let mut reports = output.split("\n======").skip(1);
            let report = reports.find(|report| report.contains(&format!("({id})")));
            note!("{}", report.unwrap_or(text));
            regressions += 1;
        }
    }
    ensure!(regressions == 0, "{regressions} tests pass only on C");
    Ok(())
}

fn main() -> ExitCode {
    ktap::run(tests![whatever_passes_on_the_c_driver_passes => 1200])
}

#[cfg(test)]
mod tests {
    use super::{parse, Outcome};

    #[test]
    fn reads_each_form_of_verdict() {
        let results = parse(
            "test_a (t.T.test_a) ... ok\n\
             test_b (t.T.test_b)\nIts docstring ... skipped 'no ODP'\n\
             test_c (t.T.test_c) ... a provider's warning\nok\n\
             test_d (t.T.test_d) ... ERROR\n\
             test_e (t.T.test_e) ... \n\
             ======\nERROR: test_d (t.T.test_d)\nok\n",
        );
        let outcomes: Vec<Outcome> = results.values().map(|&(outcome, _)| outcome).collect();
        use Outcome::*;
        assert_eq!(outcomes, [Passed, Skipped, Passed, Failed, Failed]);
    }
}
