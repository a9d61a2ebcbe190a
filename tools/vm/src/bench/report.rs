// SPDX-License-Identifier: MIT OR Apache-2.0

//! From the guest's readings to medians, ratios and verdicts.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The sides of the comparison, as the guest numbers them.
const C: usize = 0;
const RUST: usize = 1;
const C_AGAIN: usize = 2;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reading {
    Time(Time),
    Memory {
        side: usize,
        name: String,
        bytes: u64,
    },
}

/// One case on one side in one round.
#[derive(Deserialize)]
struct Time {
    side: usize,
    case: String,
    target: Option<f64>,
    nanoseconds: f64,
    commands: u64,
    doorbells: u64,
}

/// The quartiles of a ratio over the rounds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| {
            let rank = share * (values.len() - 1) as f64;
            let (below, above) = (values[rank as usize], values[rank.ceil() as usize]);
            ((below + (above - below) * rank.fract()) * 1000.0).round() / 1000.0
        });
        Self { low, median, high }
    }

    /// Pairs the two sides round by round, which cancels slow changes in the machine's speed.
    fn of_ratio(over: &[&Time], under: &[&Time]) -> Self {
        let pairs = over.iter().zip(under);
        Self::of(pairs.map(|(over, under)| over.nanoseconds / under.nanoseconds))
    }
}

/// One driver's medians in one case.
#[derive(Serialize, Deserialize)]
pub struct Side {
    pub nanoseconds: f64,
    pub commands: u64,
    pub doorbells: u64,
}

impl Side {
    fn of(rounds: &[&Time]) -> Self {
        let median = |field: fn(&Time) -> f64| Spread::of(rounds.iter().map(|t| field(t))).median;
        Self {
            nanoseconds: median(|time| time.nanoseconds),
            commands: median(|time| time.commands as f64) as u64,
            doorbells: median(|time| time.doorbells as f64) as u64,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub target: Option<f64>,
    pub c: Side,
    pub rust: Side,
    /// Rust over C.
    pub ratio: Spread,
    /// C over C.
    pub noise: Option<Spread>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Met,
    WithinNoise,
    Missed,
}

impl Case {
    /// How far from 1 the C driver's quartiles against itself lie.
    pub fn noise_margin(&self) -> Option<f64> {
        let noise = self.noise?;
        Some((noise.high - 1.0).max(1.0 - noise.low))
    }

    /// Without a run of C against C, the ratio's own lower quartile stands in for the noise.
    pub fn verdict(&self) -> Option<Verdict> {
        let target = self.target?;
        let is_near = match self.noise_margin() {
            Some(margin) => self.ratio.median <= target * (1.0 + margin),
            None => self.ratio.low <= target,
        };
        Some(match self.ratio.median <= target {
            _ if self.rust.commands > self.c.commands => Verdict::Missed,
            true => Verdict::Met,
            false if is_near => Verdict::WithinNoise,
            false => Verdict::Missed,
        })
    }
}

/// Bytes of kernel memory.
#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub name: String,
    pub c: u64,
    pub rust: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub license: String,
    /// The kernel and the machine.
    pub setting: String,
    pub rounds: u32,
    pub cases: Vec<Case>,
    pub memory: Vec<Memory>,
}

impl Report {
    /// Summarises the lines that `mana_bench` printed.
    pub fn from_readings(lines: &str, setting: String, rounds: u32) -> Result<Self> {
        let (mut times, mut sizes) = (Vec::new(), [Vec::new(), Vec::new()]);
        for line in lines.lines() {
            match serde_json::from_str(line).with_context(|| format!("reading {line}"))? {
                Reading::Time(time) => times.push(time),
                Reading::Memory { side, name, bytes } => sizes[side].push((name, bytes)),
            }
        }

        let mut cases: Vec<Case> = Vec::new();
        for first in &times {
            if cases.iter().any(|case| case.name == first.case) {
                continue;
            }
            let [c, rust, c_again] = [C, RUST, C_AGAIN].map(|side| {
                Vec::from_iter(
                    times
                        .iter()
                        .filter(|t| t.case == first.case && t.side == side),
                )
            });
            let is_whole = [c.len(), rust.len()] == [rounds as usize; 2];
            ensure!(is_whole, "{}: a round is missing", first.case);
            cases.push(Case {
                name: first.case.clone(),
                target: first.target,
                c: Side::of(&c),
                rust: Side::of(&rust),
                ratio: Spread::of_ratio(&rust, &c),
                noise: (!c_again.is_empty()).then(|| Spread::of_ratio(&c_again, &c)),
            });
        }

        let [c, rust] = sizes;
        let pair = |((name, c), (_, rust))| Memory { name, c, rust };
        Ok(Self {
            license: "SPDX-License-Identifier: GPL-2.0".into(),
            setting,
            rounds,
            cases,
            memory: c.into_iter().zip(rust).map(pair).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// One case with a target of 1, from each round's times. Rust needs `commands`, and C two.
    fn case(rounds: &[&[u32]], commands: u32) -> Result<Case> {
        let mut lines = String::new();
        for (side, nanoseconds) in rounds.iter().flat_map(|round| round.iter().enumerate()) {
            let commands = if side == RUST { commands } else { 2 };
            let time = json!({
                "side": side, "case": "pd", "target": 1.0, "nanoseconds": nanoseconds,
                "commands": commands, "doorbells": 0,
            });
            lines += &format!("{}\n", json!({ "time": time }));
        }
        let report = Report::from_readings(&lines, String::new(), rounds.len() as u32)?;
        report.cases.into_iter().next().context("no case")
    }

    #[test]
    fn ratios_are_paired_by_round_and_an_outlier_moves_no_median() {
        let rounds: [&[u32]; 5] = [&[10, 5], &[100, 60], &[1000, 700], &[20, 16], &[30, 900]];
        let case = case(&rounds, 2).unwrap();
        let (low, median, high) = (0.6, 0.7, 0.8);
        assert_eq!(case.ratio, Spread { low, median, high });
        assert_eq!((case.c.nanoseconds, case.rust.nanoseconds), (30.0, 60.0));
        assert_eq!(case.noise, None);
    }

    #[test]
    fn a_verdict_allows_for_noise_but_not_for_another_command() {
        let verdict = |round: &[u32], commands| case(&[round], commands).unwrap().verdict();
        assert_eq!(verdict(&[100, 100, 100], 2), Some(Verdict::Met));
        assert_eq!(verdict(&[100, 104, 95], 2), Some(Verdict::WithinNoise));
        assert_eq!(verdict(&[100, 106, 95], 2), Some(Verdict::Missed));
        assert_eq!(verdict(&[100, 50, 100], 3), Some(Verdict::Missed));
    }

    #[test]
    fn a_missing_round_is_an_error() {
        assert!(case(&[&[1, 1], &[1]], 2).is_err());
    }
}
