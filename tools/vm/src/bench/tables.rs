// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report as tables of reStructuredText, which also read well on a terminal.

use super::report::{Case, Memory, Report, Verdict};

/// Cases of two sizes, and how much more time the larger may take.
const TIME_GROWTH: [(&str, &str, &str); 6] = [
    ("create-1000", "create-100", "11"),
    ("exit-1000", "exit-100", "11"),
    ("mr-1g-small", "mr-102m-small", "11"),
    ("poll-empty-64", "poll-empty-1", "flat"),
    ("poll-full-1-of-64", "poll-full-1", "flat"),
    ("poll-full-64", "poll-full-1", "flat"),
];
/// The same for memory.
const MEMORY_GROWTH: [(&str, &str, &str); 2] = [
    ("cq-and-qp-x100", "cq-and-qp-x10", "11"),
    ("mr-1g-small-peak", "mr-102m-small-peak", "flat"),
];

pub fn all(report: &Report) -> String {
    let Report {
        rounds, setting, ..
    } = report;
    let heading = format!("Rounds on the device model: {rounds}.\n{setting}.\n");
    let parts = [heading, times(report), growth(report), memory(report)];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return String::new();
    }
    let header = header.map(String::from);
    let width = |column: usize| {
        let cells = rows.iter().chain([&header]).map(|row| &row[column]);
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", Vec::from_iter(cells).join("  ").trim_end())
    };
    let rule = line(&widths.map(|width| "=".repeat(width)));
    let body = String::from_iter(rows.iter().map(line));
    format!("{rule}{}{rule}{body}{rule}", line(&header))
}

/// Three significant digits.
fn duration(nanoseconds: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let fitting = units.into_iter().find(|(scale, _)| nanoseconds >= *scale);
    let (scale, unit) = fitting.unwrap_or((1.0, "ns"));
    let value = nanoseconds / scale;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

fn times(report: &Report) -> String {
    let row = |case: &Case| {
        let Case { c, rust, ratio, .. } = case;
        let outcome = case.verdict().zip(case.target).map(|(verdict, target)| {
            let verdict = match verdict {
                Verdict::Met => "met",
                Verdict::WithinNoise => "in noise",
                Verdict::Missed => "MISSED",
            };
            format!("{target:.2} {verdict}")
        });
        let noise = case.noise_margin().map(|margin| format!("±{margin:.2}"));
        [
            case.name.clone(),
            duration(c.nanoseconds),
            duration(rust.nanoseconds),
            format!("{:.2} ({:.2}-{:.2})", ratio.median, ratio.low, ratio.high),
            noise.unwrap_or_default(),
            outcome.unwrap_or_default(),
            format!("{}, {}", c.commands, rust.commands),
            format!("{}, {}", c.doorbells, rust.doorbells),
        ]
    };
    let header = [
        "Case",
        "C",
        "Rust",
        "Rust/C (quartiles)",
        "Noise",
        "Target",
        "Commands",
        "Doorbells",
    ];
    table(header, report.cases.iter().map(row))
}

fn growth(report: &Report) -> String {
    let time = |name: &str| {
        let case = report.cases.iter().find(|case| case.name == name)?;
        Some([case.c.nanoseconds, case.rust.nanoseconds])
    };
    let bytes = |name: &str| {
        let memory = report.memory.iter().find(|memory| memory.name == name)?;
        Some([memory.c as f64, memory.rust as f64])
    };
    let row = |(large, small, limit): (&str, &str, &str)| {
        let (over, under) = time(large)
            .zip(time(small))
            .or(bytes(large).zip(bytes(small)))?;
        let [c, rust] = [0, 1].map(|side| format!("{:.1}", over[side] / under[side]));
        Some([format!("{large} over {small}"), c, rust, limit.into()])
    };
    let pairs = TIME_GROWTH.into_iter().chain(MEMORY_GROWTH);
    table(["Growth", "C", "Rust", "Target"], pairs.filter_map(row))
}

fn memory(report: &Report) -> String {
    let row = |Memory { name, c, rust }: &Memory| [name.clone(), c.to_string(), rust.to_string()];
    table(
        ["Kernel memory, bytes", "C", "Rust"],
        report.memory.iter().map(row),
    )
}
