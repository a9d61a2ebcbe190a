// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts the results in a program's KTAP output.

use anyhow::Result;
use regex::Regex;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

/// kselftest's exit status for "everything was skipped".
const KSFT_SKIP: i32 = 4;

static LINE: LazyLock<Regex> = LazyLock::new(|| {
    let plan = r"1\.\.(?<plan>\d+)";
    let result = r"(?<not>not )?ok \d+\b(?<name>[^#]*)";
    let pattern = format!(r"^(?<indent> *)(?:{plan}|{result})\s*(?:#\s*(?<note>.*))?$");
    Regex::new(&pattern).expect("the pattern is valid")
});

/// The results of any number of tests.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub passed: usize,
    /// The name of each failure.
    pub failed: Vec<String>,
    /// The name and reason of each skip.
    pub skipped: Vec<String>,
}

/// The tests at one depth of nesting.
#[derive(Default)]
struct Level {
    planned: Option<usize>,
    seen: usize,
    has_failure: bool,
}

impl Tally {
    /// Counts the innermost results of a command's `output`. A command that does not finish,
    /// breaks its plan, reports nothing or fails with no failed test is a failure itself.
    pub fn of_command(output: &str, status: Option<i32>) -> Self {
        let mut tally = Self::of_output(output);
        let only_skipped = tally.passed == 0 && !tally.skipped.is_empty();
        match status {
            None => tally.failed.push("did not finish".into()),
            Some(_) if !tally.failed.is_empty() => {}
            Some(0) if tally == Self::default() => tally.failed.push("reported no test".into()),
            Some(0) => {}
            Some(KSFT_SKIP) if only_skipped => {}
            Some(status) => tally.failed.push(format!("exited with {status}")),
        }
        tally
    }

    fn of_output(output: &str) -> Self {
        let mut tally = Self::default();
        let mut levels: BTreeMap<usize, Level> = BTreeMap::new();
        for line in output.lines() {
            if line.trim_start().starts_with("Bail out!") {
                tally.failed.push(line.trim().into());
            }
            let Some(parts) = LINE.captures(line.trim_end()) else {
                continue;
            };
            let depth = parts["indent"].len();
            let note = parts.name("note").map_or("", |note| note.as_str());
            let is_skip = note.to_ascii_uppercase().starts_with("SKIP");
            let children = levels.split_off(&(depth + 1));
            children.values().for_each(|child| tally.check_plan(child));
            let level = levels.entry(depth).or_default();

            if let Some(plan) = parts.name("plan") {
                // A second plan starts another document.
                if level.planned.is_some() {
                    tally.check_plan(&std::mem::take(level));
                }
                level.planned = plan.as_str().parse().ok();
                if is_skip {
                    tally.skipped.push(note.into());
                }
                continue;
            }
            level.seen += 1;
            let name = parts["name"].trim();
            let child_failed = children.values().any(|child| child.has_failure);
            let failed = parts.name("not").is_some();
            level.has_failure |= failed || child_failed;
            if failed && !child_failed {
                tally.failed.push(name.into());
            } else if children.values().any(|child| child.seen > 0) {
                // It only sums up results that are already counted.
            } else if is_skip {
                tally.skipped.push(format!("{name} # {note}"));
            } else {
                tally.passed += 1;
            }
        }
        levels.values().for_each(|level| tally.check_plan(level));
        tally
    }

    fn check_plan(&mut self, level: &Level) {
        let seen = level.seen;
        match level.planned {
            Some(planned) if planned == seen => {}
            Some(planned) => self.failed.push(format!("ran {seen} of {planned} tests")),
            None => self.failed.push("printed no plan".into()),
        }
    }

    /// Counts a step that is one test, and prints its result.
    pub fn record(&mut self, name: &str, result: Result<()>) {
        match result {
            Ok(()) => {
                println!("ok: {name}");
                self.passed += 1;
            }
            Err(error) => {
                println!("FAILED: {name}: {error:#}");
                self.failed.push(name.into());
            }
        }
    }

    /// Adds `other`, with `prefix` before its names.
    pub fn absorb(&mut self, prefix: &str, other: Self) {
        let qualify = |name| format!("{prefix}{name}");
        self.passed += other.passed;
        self.failed.extend(other.failed.into_iter().map(qualify));
        self.skipped.extend(other.skipped.into_iter().map(qualify));
    }

    /// Prints the skips, the failures and the totals, and says whether all was well.
    pub fn conclude(&self) -> bool {
        println!();
        for (label, names) in [("skipped", &self.skipped), ("FAILED", &self.failed)] {
            names.iter().for_each(|name| println!("{label}: {name}"));
        }
        println!("{self}");
        self.failed.is_empty() && self.passed > 0
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (passed, failed, skipped) = (self.passed, self.failed.len(), self.skipped.len());
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failures(output: &str, status: Option<i32>) -> Vec<String> {
        Tally::of_command(output, status).failed
    }

    #[test]
    fn results_are_counted_and_diagnostics_are_not() {
        let output = "KTAP version 1\n1..3\nok 1 a\n# not ok 9 quoted\nnot ok 2 b\n\
                      okay\nok 3 c # SKIP no model\n";
        let tally = Tally::of_command(output, Some(1));
        assert_eq!(tally.to_string(), "1 passed, 1 failed, 1 skipped");
        assert_eq!(tally.failed, ["b"]);
        assert_eq!(tally.skipped, ["c # SKIP no model"]);
    }

    #[test]
    fn nested_results_count_once_across_documents() {
        let suite = |second: &str, total: &str| {
            format!("KTAP version 1\n1..1\n    1..2\n    ok 1 a\n    {second} 2 b\n{total} 1 s\n")
        };
        let output = suite("ok", "ok") + &suite("not ok", "not ok");
        let tally = Tally::of_command(&output, Some(0));
        assert_eq!((tally.passed, tally.failed), (3, vec!["b".to_owned()]));
        assert_eq!(failures(&suite("ok", "not ok"), Some(0)), ["s"]);
    }

    #[test]
    fn a_failed_test_counts_whatever_the_status_or_directive() {
        assert_eq!(failures("1..1\nnot ok 1 a\n", Some(0)), ["a"]);
        assert_eq!(failures("1..1\nnot ok 1 a # SKIP\n", Some(0)), ["a"]);
    }

    #[test]
    fn a_command_cannot_pass_by_stopping_early_or_saying_nothing() {
        let whole = "1..1\nok 1 a\n";
        assert!(failures(whole, Some(0)).is_empty());
        assert_eq!(failures("1..2\nok 1 a\n", Some(0)), ["ran 1 of 2 tests"]);
        assert_eq!(failures("ok 1 a\n", Some(0)), ["printed no plan"]);
        assert_eq!(failures("hello\n", Some(0)), ["reported no test"]);
        assert_eq!(failures("1..0\n", Some(0)), ["reported no test"]);
        assert_eq!(failures(whole, Some(139)), ["exited with 139"]);
        assert_eq!(failures(whole, Some(KSFT_SKIP)), ["exited with 4"]);
        assert_eq!(failures(whole, None), ["did not finish"]);
        assert_eq!(failures("Bail out! x\n", Some(0)), ["Bail out! x"]);
    }

    #[test]
    fn a_program_may_skip_everything() {
        for output in ["1..0 # SKIP no device\n", "1..1\nok 1 a # SKIP no device\n"] {
            let tally = Tally::of_command(output, Some(KSFT_SKIP));
            assert_eq!(tally.to_string(), "0 passed, 0 failed, 1 skipped");
        }
    }
}
