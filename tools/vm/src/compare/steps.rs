// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the workload's record into values that are equal in equivalent runs.
//!
//! A handle or id that the device gave out is replaced by the place where it did so.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};

/// The fields of results that hold a name from the device, and its kind in the model's trace.
const NAMES_IN_RESULTS: [(&str, &str); 14] = [
    (".pdn", "pd_id"),
    (".lkey", "key"),
    (".rkey", "key"),
    (".cqid", "cq_id"),
    (".sqid", "wq_id"),
    (".wqid", "wq_id"),
    (".qpn", "rq_id"),
    ("RcQpResp.queue_id.0", "sq_id"),
    ("RcQpResp.queue_id.1", "sq_id"),
    ("RcQpResp.queue_id.2", "rq_id"),
    ("RcQpResp.queue_id.3", "rq_id"),
    ("UcQpResp.queue_id.0", "sq_id"),
    ("UcQpResp.queue_id.1", "rq_id"),
    ("UcQpResp.queue_id.2", "sq_id"),
];

#[derive(Deserialize)]
struct Line {
    step: String,
    outcome: String,
    /// The result in Rust's indented debug format.
    result: String,
    commands: Vec<Command>,
}

#[derive(Deserialize)]
struct Command {
    name: String,
    status: Value,
    request: BTreeMap<String, Value>,
    kinds: HashMap<String, String>,
    reply: Option<BTreeMap<String, Value>>,
    reply_kinds: HashMap<String, String>,
}

/// One action of the workload.
pub struct Step {
    pub name: String,
    /// `ok`, or the name of an errno.
    pub outcome: String,
    /// The names of the commands sent, in order.
    pub commands: Vec<String>,
    /// The result, as `Type.field`, and the commands' fields, as `name#occurrence.field`.
    pub fields: BTreeMap<String, String>,
}

impl Step {
    /// Whether it sent `command`, given as `name#occurrence`.
    pub fn has(&self, command: &str) -> bool {
        let (name, occurrence) = command.split_once('#').unwrap_or_default();
        let count = self.commands.iter().filter(|sent| *sent == name).count();
        occurrence
            .parse()
            .is_ok_and(|occurrence: usize| occurrence <= count)
    }
}

/// Where the device last gave out each name, by kind and value.
#[derive(Default)]
struct Origins(HashMap<(String, String), String>);

impl Origins {
    /// Names from before the workload are the Ethernet driver's, and the same in every boot.
    fn describe(&self, kind: &str, value: String) -> String {
        let origin = self.0.get(&(kind.into(), value.clone()));
        origin.cloned().unwrap_or(value)
    }

    fn field(&self, kind: Option<&String>, value: &Value) -> String {
        match (kind.map(String::as_str), value) {
            (Some("volatile"), _) => "any".into(),
            // Physical addresses vary. The workload fixes the virtual ones, which come singly.
            (Some("address"), Value::Array(pages)) => format!("{} addresses", pages.len()),
            (Some(_), Value::Array(names)) => {
                let names: Vec<_> = names.iter().map(|name| self.field(kind, name)).collect();
                names.join(" ")
            }
            (Some(kind), value) => self.describe(kind, value.to_string()),
            (None, value) => value.to_string(),
        }
    }

    fn step(&mut self, line: Line) -> Step {
        let (mut commands, mut fields) = (Vec::new(), BTreeMap::new());
        for command in line.commands {
            commands.push(command.name.clone());
            let occurrence = commands
                .iter()
                .filter(|name| **name == command.name)
                .count();
            let place = format!("{}#{occurrence}", command.name);
            fields.insert(format!("{place}.status"), command.status.to_string());
            for (field, value) in &command.request {
                // The source port is a hash of QP numbers. The workload connects its QPs before
                // it asks for one that a driver may refuse, so those are the same in both runs.
                let kind = command.kinds.get(field).filter(|_| field != "src_port");
                let value = self.field(kind, value);
                fields.insert(format!("{place}.{field}"), value);
            }
            for (field, value) in command.reply.iter().flatten() {
                if let Some(kind) = command.reply_kinds.get(field).filter(|_| value != 0) {
                    let origin = format!("<{} {place}.{field}>", line.step);
                    self.0.insert((kind.clone(), value.to_string()), origin);
                }
            }
        }
        for (path, value) in flatten(&line.result) {
            let name = NAMES_IN_RESULTS.iter().find(|(end, _)| path.ends_with(end));
            let value = match name {
                Some((_, kind)) => self.describe(kind, value),
                None => value,
            };
            fields.insert(path, value);
        }
        Step {
            name: line.step,
            outcome: line.outcome,
            commands,
            fields,
        }
    }
}

/// The values in `{:#?}` output, each under its path of field names and indices.
fn flatten(text: &str) -> Vec<(String, String)> {
    let mut values = Vec::new();
    // The path to each open bracket, and how many items it has had.
    let mut open: Vec<(String, usize)> = Vec::new();
    for line in text.lines().map(|line| line.trim().trim_end_matches(',')) {
        if matches!(line, "}" | "]") {
            open.pop();
            continue;
        }
        let named = line.split_once(": ").filter(|_| !line.starts_with('"'));
        let value = named.map_or(line, |(_, value)| value);
        let path = match (open.last_mut(), named) {
            (Some((parent, _)), Some((field, _))) => format!("{parent}.{field}"),
            (Some((parent, items)), None) => {
                *items += 1;
                format!("{parent}.{}", *items - 1)
            }
            (None, _) => line.strip_suffix(" {").unwrap_or("result").into(),
        };
        if value.ends_with(['{', '[']) {
            open.push((path, 0));
        } else if value != "()" {
            values.push((path, value.into()));
        }
    }
    values
}

/// Parses the workload's output.
pub fn parse(output: &str) -> Result<Vec<Step>> {
    let mut origins = Origins::default();
    let mut steps: Vec<Step> = Vec::new();
    for text in output.lines() {
        let line: Line =
            serde_json::from_str(text).with_context(|| format!("not a step: {text}"))?;
        let is_new = steps.iter().all(|step| step.name != line.step);
        ensure!(is_new, "two steps are called {}", line.step);
        steps.push(origins.step(line));
    }
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_results_are_flattened() {
        #[derive(Debug)]
        #[expect(dead_code)]
        struct Entry {
            ids: [u8; 2],
            next: Vec<Entry>,
        }
        let inner = Entry {
            ids: [3, 4],
            next: vec![],
        };
        let text = format!(
            "{:#?}\n{:#?}",
            Entry {
                ids: [1, 2],
                next: vec![inner]
            },
            "1: CA"
        );
        let lines: Vec<_> = flatten(&text)
            .iter()
            .map(|(k, v)| format!("{k}={v}"))
            .collect();
        let expected = "Entry.ids.0=1 Entry.ids.1=2 Entry.next.0.ids.0=3 Entry.next.0.ids.1=4 \
            Entry.next.0.next=[] result=\"1: CA\"";
        assert_eq!(lines.join(" "), expected);
    }
}
