// SPDX-License-Identifier: MIT OR Apache-2.0

//! The ratios as an SVG bar chart.

use super::report::{Case, Report, Verdict};

const WIDTH: f64 = 720.0;
/// The plot's edges. Names go to its left and figures to its right.
const LEFT: f64 = 130.0;
const RIGHT: f64 = 660.0;
const TOP: f64 = 56.0;
const ROW: f64 = 22.0;
/// Longer bars are cut off here.
const LARGEST_RATIO: f64 = 1.5;

fn x(ratio: f64) -> f64 {
    (LEFT + (RIGHT - LEFT) * ratio.min(LARGEST_RATIO) / LARGEST_RATIO).round()
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}

fn stroke(path: &str, colour: &str, width: u8) -> String {
    format!(r#"<path d="{path}" stroke="{colour}" stroke-width="{width}"/>"#)
}

fn bar(case: &Case, target: f64, y: f64) -> String {
    let ratio = case.ratio;
    let colour = match case.verdict() {
        Some(Verdict::Missed) => "#e69f00",
        _ => "#56b4e9",
    };
    let parts = [
        text(LEFT - 8.0, y + 4.0, "end", &case.name),
        stroke(&format!("M{LEFT} {y}H{}", x(ratio.median)), colour, 14),
        stroke(
            &format!("M{} {y}H{}", x(ratio.low), x(ratio.high)),
            "black",
            1,
        ),
        stroke(&format!("M{} {}v18", x(target), y - 9.0), "#d55e00", 2),
        text(
            RIGHT + 8.0,
            y + 4.0,
            "start",
            &format!("{:.2}", ratio.median),
        ),
    ];
    parts.concat()
}

pub fn draw(report: &Report) -> String {
    let rows = Vec::from_iter(
        report
            .cases
            .iter()
            .filter_map(|case| Some((case, case.target?))),
    );
    let bottom = TOP + ROW * rows.len() as f64;
    let height = bottom + 28.0;
    let size = format!(r#"width="{WIDTH}" height="{height}""#);
    let style = r#"font-family="sans-serif" font-size="12""#;
    let mut lines = vec![
        format!("<!-- {} -->", report.license),
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>"#),
        format!(r#"<rect {size} fill="white"/>"#),
        text(
            LEFT,
            20.0,
            "start",
            "Time of the Rust driver over the C driver's, on the device model. Shorter is faster.",
        ),
        text(
            LEFT,
            38.0,
            "start",
            "Bar: median. Black line: quartiles. Red mark: target. Orange bar: target missed.",
        ),
    ];
    for ratio in (0..=6).map(|step| f64::from(step) / 4.0) {
        let colour = if ratio == 1.0 { "#777" } else { "#ddd" };
        lines.push(stroke(&format!("M{} {TOP}V{bottom}", x(ratio)), colour, 1));
        lines.push(text(
            x(ratio),
            bottom + 16.0,
            "middle",
            &format!("{ratio:.2}"),
        ));
    }
    for (index, (case, target)) in (0..).zip(rows) {
        lines.push(bar(case, target, TOP + ROW * (f64::from(index) + 0.5)));
    }
    lines.join("\n") + "\n</svg>\n"
}
