// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the kernel's reports in a console log.
//!
//! A test that provokes a report from code other than ours first logs `mana_test: expect REGEX`.
//! Until `mana_test: end`, a report whose text matches is not a failure.

use regex::Regex;
use std::sync::LazyLock;

/// The first line of each kind of report.
const HEADLINES: [&str; 20] = [
    r"^WARNING: ",
    r"^BUG[: ]",
    r"^kernel BUG at",
    r"^Oops",
    r"general protection fault",
    r"^Kernel panic",
    r"^UBSAN: ",
    r"^INFO: ",
    r"^rcu: INFO: ",
    r"^watchdog: BUG",
    r"^rust_kernel: panicked",
    r"^kmemleak: \d+ new suspected",
    r"^kmemleak: Kernel memory leak detector disabled",
    r"^pagealloc: (memory corruption|single bit error)",
    r"^(list_add|list_del) corruption",
    r"^unregister_netdevice: waiting",
    r"^DMAR: .*fault",
    r"^DMA-API: debugging out of memory",
    r"^irq \d+: nobody cared",
    r"^\[(Left |Right )?(Redzone|Poison|Padding) overwritten\]",
];

/// How far a report that has no closing line is taken to reach.
const LONGEST_REPORT: usize = 120;

static HEADLINE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&HEADLINES.join("|")).expect("the patterns are valid"));

/// An unexpected report.
#[derive(Debug, PartialEq)]
pub struct Report {
    pub headline: String,
    /// The test that was running, if any.
    pub test: Option<String>,
    pub text: String,
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.test {
            Some(test) => write!(f, "kernel report in {test}: {}", self.headline)?,
            None => write!(f, "kernel report: {}", self.headline)?,
        }
        write!(f, "\n{}", self.text)
    }
}

/// The reports in `console` that no test expected.
pub fn unexpected_reports(console: &str) -> Vec<Report> {
    let lines: Vec<_> = console.lines().map(without_time).collect();
    let mut reports = Vec::new();
    let mut expected: Vec<Regex> = Vec::new();
    let mut test = None;
    for (index, &line) in lines.iter().enumerate() {
        let mut report = |text| {
            reports.push(Report {
                headline: line.into(),
                test: test.clone(),
                text,
            });
        };
        if let Some(pattern) = line.strip_prefix("mana_test: expect ") {
            match Regex::new(pattern) {
                Ok(regex) => expected.push(regex),
                Err(error) => report(error.to_string()),
            }
        } else if let Some(name) = line.strip_prefix("mana_test: begin ") {
            test = Some(name.to_owned());
        } else if line.starts_with("mana_test: end") {
            test = None;
            expected.clear();
        } else if HEADLINE.is_match(line) {
            let text = report_at(&lines, index);
            if !expected.iter().any(|regex| regex.is_match(&text)) {
                report(text);
            }
        }
    }
    reports
}

fn without_time(line: &str) -> &str {
    let is_time = |text: &str| text.trim().parse::<f64>().is_ok();
    match line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
    {
        Some((time, message)) if is_time(time) => message.trim_end(),
        _ => line.trim_end(),
    }
}

/// The text of the report whose headline is `lines[index]`.
fn report_at(lines: &[&str], index: usize) -> String {
    // A warning's own message comes between "cut here" and the headline.
    let is_cut = |line: &str| line.contains("[ cut here ]");
    let has_message = index >= 2 && is_cut(lines[index - 2]);
    let start = index - usize::from(has_message);

    let mut text = lines[start..=index].to_vec();
    let mut traced = false;
    for &line in lines[index + 1..].iter().take(LONGEST_REPORT) {
        // A fault's first lines are several headlines in a row, which share one trace.
        let is_next = traced && HEADLINE.is_match(line);
        let is_end = line.starts_with("---[ end") || (traced && line.starts_with("====="));
        if is_next || is_end || is_cut(line) || line.starts_with("mana_test: ") {
            break;
        }
        traced |= line.contains("Call Trace:");
        // Every report lists every module, so an expectation must not match that.
        if !line.starts_with("Modules linked in:") {
            text.push(line);
        }
    }
    text.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warning(function: &str) -> String {
        format!(
            "[    3.100000] ------------[ cut here ]------------\r\n\
             [    3.100001] stale id\r\n\
             [    3.100002] WARNING: main.c:10 at {function}+0x10/0x20, CPU#0: test/1\r\n\
             [    3.100003] Modules linked in: mana_ib bonding\r\n\
             [    3.100004] Call Trace:\r\n\
             [    3.100005]  caller+0x1/0x2\r\n\
             [    3.100006] ---[ end trace 0000000000000000 ]---\r\n"
        )
    }

    fn count(console: &str) -> usize {
        unexpected_reports(console).len()
    }

    #[test]
    fn every_kind_of_report_is_found() {
        for line in [
            "BUG: KASAN: slab-use-after-free in f+0x1/0x2",
            "BUG: sleeping function called from invalid context at mutex.c:1",
            "BUG kmalloc-64 (Not tainted): Object corrupt",
            "WARNING: possible circular locking dependency detected",
            "Oops: general protection fault, probably for non-canonical address",
            "kernel BUG at rust/helpers/bug.c:7!",
            "rust_kernel: panicked at qp.rs:1:1:",
            "Kernel panic - not syncing: Attempted to kill init!",
            "INFO: task rmmod:90 blocked for more than 300 seconds.",
            "rcu: INFO: rcu_preempt self-detected stall on CPU",
            "kmemleak: 2 new suspected memory leaks (see /sys/kernel/debug/kmemleak)",
            "pagealloc: memory corruption",
            "unregister_netdevice: waiting for eth0 to become free. Usage count = 2",
        ] {
            let reports = unexpected_reports(&format!("[   12.000001] {line}\r\n"));
            assert_eq!(reports.len(), 1, "{line}");
            assert_eq!(reports[0].headline, line);
        }
    }

    #[test]
    fn ordinary_messages_and_injected_faults_are_not_reports() {
        let console = "[ 0.1] DMA-API: debugging enabled by kernel config\n\
                       [ 0.2] FAULT_INJECTION: forcing a failure.\n\
                       [ 0.3] Call Trace:\n\
                       [ 0.4] mana 0000:00:10.0: HWC: Request timed out\n";
        assert_eq!(count(console), 0);
    }

    #[test]
    fn an_expectation_covers_only_matching_reports() {
        let expect = "[ 1.0] mana_test: begin t\n[ 1.1] mana_test: expect theirs\n";
        let console = [expect, &warning("ours"), &warning("theirs")].concat();
        let reports = unexpected_reports(&console);
        assert_eq!(reports.len(), 1);
        assert!(reports[0].headline.contains("ours"));
        assert_eq!(reports[0].test.as_deref(), Some("t"));
    }

    #[test]
    fn an_expectation_sees_the_message_and_trace_but_not_the_module_list() {
        let with = |pattern| count(&format!("mana_test: expect {pattern}\n{}", warning("f")));
        assert_eq!(
            [with("stale id"), with("caller"), with("mana_ib")],
            [0, 0, 1]
        );
    }

    #[test]
    fn an_expectation_holds_only_until_the_test_ends() {
        let (expect, report) = ("mana_test: expect WARNING\n", warning("f"));
        assert_eq!(count(&[expect, "mana_test: end\n", &report].concat()), 1);
        assert_eq!(count(&[&report, expect].concat()), 1);
    }

    #[test]
    fn a_bad_pattern_is_a_failure() {
        assert_eq!(count("mana_test: expect (\n"), 1);
    }
}
