// SPDX-License-Identifier: MIT OR Apache-2.0

//! `make compare`: runs one workload on the C driver and on ours, and fails on any difference
//! that the manual does not list.

mod allowed;
mod steps;

use crate::guest::{Driver, Guest};
use crate::workspace::{MANUAL, Workspace};
use crate::{files, process};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::fmt;
use steps::Step;

const PAGE: &str = "features.rst";
const ABSENT: &str = "none";

/// One value on which the drivers disagree.
#[derive(Debug, PartialEq)]
struct Difference {
    step: String,
    field: String,
    c: String,
    rust: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} | {} | {} | {}",
            self.step, self.field, self.c, self.rust
        )
    }
}

/// Compares the drivers, and fails unless they differ just as the manual says.
pub fn run(workspace: &Workspace) -> Result<()> {
    let rules = allowed::parse(&files::read(&workspace.path(MANUAL).join(PAGE))?)?;
    let c = record(workspace, Driver::C)?;
    let rust = record(workspace, Driver::Rust)?;
    let differences = differences(&c, &rust);

    let mut complaints = Vec::new();
    for difference in &differences {
        if !rules.iter().any(|rule| rule.allows(difference)) {
            complaints.push(format!("not listed: {difference}"));
        }
    }
    for rule in &rules {
        if !differences.iter().any(|difference| rule.allows(difference)) {
            complaints.push(format!("listed, but not seen: {}", rule.text));
        }
    }
    ensure!(
        complaints.is_empty(),
        "the drivers do not differ as {MANUAL}/{PAGE} says (step | field | C | Rust):\n{}",
        complaints.join("\n")
    );
    let commands: usize = c.iter().map(|step| step.commands.len()).sum();
    let fields: usize = c.iter().map(|step| step.fields.len()).sum();
    println!(
        "== compare: {} steps, {commands} commands and {fields} values compared; {} differ, all as listed",
        c.len(),
        differences.len()
    );
    Ok(())
}

fn record(workspace: &Workspace, driver: Driver) -> Result<Vec<Step>> {
    let guest = Guest {
        name: format!("compare-{}", driver.name()),
        driver,
        adapters: vec!["ports=2".into()],
        commands: vec!["mana_compare_workload > /tmp/steps && cat /tmp/steps".into()],
        ..Guest::default()
    };
    let run = guest.run(workspace)?;
    let output = &run.commands[0].output;
    run.check().with_context(|| {
        format!(
            "the workload failed on the {} driver:\n{}",
            driver.name(),
            process::tail(output, 5)
        )
    })?;
    steps::parse(output)
}

fn differences(c: &[Step], rust: &[Step]) -> Vec<Difference> {
    let find = |steps: &'_ [Step], name: &str| steps.iter().position(|step| step.name == name);
    let mut differences = Vec::new();
    for step in c {
        match find(rust, &step.name) {
            Some(index) => differences.extend(differences_in(step, &rust[index])),
            None => differences.extend(missing(step, rust, true)),
        }
    }
    for step in rust.iter().filter(|step| find(c, &step.name).is_none()) {
        differences.extend(missing(step, c, false));
    }
    differences
}

/// Reports a step that only one driver took, unless it destroys what the other refused to create.
fn missing(step: &Step, others: &[Step], on_c: bool) -> Option<Difference> {
    let creation = step.name.replacen(": destroy ", ": create ", 1);
    if others
        .iter()
        .any(|other| other.name == creation && other.outcome != "ok")
    {
        return None;
    }
    let mut sides = [step.outcome.clone(), ABSENT.into()];
    sides.rotate_left(usize::from(!on_c));
    let [c, rust] = sides;
    Some(Difference {
        step: step.name.clone(),
        field: "outcome".into(),
        c,
        rust,
    })
}

fn differences_in(c: &Step, rust: &Step) -> Vec<Difference> {
    let mut differences = Vec::new();
    let mut compare = |field: &str, on_c: &str, on_rust: &str| {
        if on_c != on_rust {
            let (step, field) = (c.name.clone(), field.into());
            differences.push(Difference {
                step,
                field,
                c: on_c.into(),
                rust: on_rust.into(),
            });
        }
    };
    compare("outcome", &c.outcome, &rust.outcome);
    // Another outcome with no command is one difference, not one for each consequence.
    if c.outcome != rust.outcome && rust.commands.is_empty() {
        return differences;
    }
    let sequence = |step: &Step| match step.commands.is_empty() {
        true => ABSENT.into(),
        false => step.commands.join(" "),
    };
    compare("commands", &sequence(c), &sequence(rust));

    let both_sent = |field: &str| match field.split_once('.') {
        Some((command, _)) if command.contains('#') => c.has(command) && rust.has(command),
        _ => true,
    };
    let fields: BTreeSet<&String> = c.fields.keys().chain(rust.fields.keys()).collect();
    for field in fields.into_iter().filter(|field| both_sent(field)) {
        let [on_c, on_rust] =
            [c, rust].map(|step| step.fields.get(field).map_or(ABSENT, String::as_str));
        compare(field, on_c, on_rust);
    }
    differences
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// Creates two PDs, whose handles are `first` and the next number, and destroys `victim`.
    fn workload(first: u64, flags: u64, victim: u64) -> Vec<Step> {
        let create = |name: &str, handle: u64| {
            json!({"step": name, "outcome": "ok", "result": format!("AllocPdResp {{\n    pdn: {handle},\n}}"),
                "commands": [{"name": "create_pd", "status": 0, "request": {"flags": flags}, "kinds": {},
                    "reply": {"pd_handle": handle, "pd_id": handle},
                    "reply_kinds": {"pd_handle": "pd", "pd_id": "pd_id"}}]})
        };
        let destroy = json!({"step": "d: destroy a", "outcome": "ok", "result": "()",
            "commands": [{"name": "destroy_pd", "status": 0, "request": {"pd_handle": victim},
                "kinds": {"pd_handle": "pd"}, "reply": {}, "reply_kinds": {}}]});
        let (a, b) = (
            create("d: create a", first),
            create("d: create b", first + 1),
        );
        steps::parse(&format!("{a}\n{b}\n{destroy}\n")).unwrap()
    }

    fn fields(c: &[Step], rust: &[Step]) -> Vec<String> {
        differences(c, rust).into_iter().map(|d| d.field).collect()
    }

    #[test]
    fn other_handles_for_the_same_objects_are_no_difference() {
        assert_eq!(fields(&workload(10, 0, 10), &workload(70, 0, 70)), [""; 0]);
    }

    #[test]
    fn a_changed_field_or_the_wrong_object_is_a_difference() {
        let c = workload(10, 0, 10);
        assert_eq!(fields(&c, &workload(10, 4, 10)), ["create_pd#1.flags"; 2]);
        assert_eq!(fields(&c, &workload(10, 0, 11)), ["destroy_pd#1.pd_handle"]);
    }

    #[test]
    fn a_missing_step_or_command_is_a_difference() {
        let (c, mut rust) = (workload(10, 0, 10), workload(10, 0, 10));
        rust[2].commands.clear();
        assert_eq!(fields(&c, &rust), ["commands"]);
        rust.pop();
        assert_eq!(fields(&c, &rust), ["outcome"]);
        assert_eq!(fields(&rust, &c), ["outcome"]);
    }
}
