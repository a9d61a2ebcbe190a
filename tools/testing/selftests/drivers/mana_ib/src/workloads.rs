// SPDX-License-Identifier: GPL-2.0

//! The work that `make bench` times, and whose commands and doorbells `make test` counts.

mod clients;
mod control;
mod kernel;
mod regions;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{ensure, Context, Result};

use crate::Model;
pub use regions::{Region, REGIONS};

/// The doorbells that a driver or a provider rings. The others are the Ethernet driver's.
const RDMA_DOORBELLS: [&str; 4] = ["sq", "rq", "psn", "cq"];

/// Enough for the median to pass over the first few, which run cold.
const LEAST_REPETITIONS: usize = 9;

/// One row of the benchmark's table.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// The most time that the Rust driver should take, as a share of the C driver's.
    pub target: Option<f64>,
}

const fn case(name: &'static str, target: f64) -> Case {
    let target = Some(target);
    Case { name, target }
}

/// A case that is only there to be compared with a larger one.
const fn baseline(name: &'static str) -> Case {
    Case { name, target: None }
}

type Body = dyn Fn(&mut Meter) -> Result<()>;

/// Code that measures one or more cases.
pub struct Workload {
    pub cases: Vec<Case>,
    /// Whether it runs programs that are not ours.
    pub is_stock_client: bool,
    least_repetitions: usize,
    body: Box<Body>,
}

impl Workload {
    fn new(cases: &[Case], body: impl Fn(&mut Meter) -> Result<()> + 'static) -> Self {
        Self {
            cases: cases.into(),
            is_stock_client: false,
            least_repetitions: LEAST_REPETITIONS,
            body: Box::new(body),
        }
    }

    /// Marks work that takes so long that one repetition will do.
    fn slow(mut self) -> Self {
        self.least_repetitions = 1;
        self
    }

    /// Returns a reading for each case. Repeats the work for `budget`, or does it once if that is 0.
    pub fn run(&self, budget: Duration) -> Result<Vec<Reading>> {
        let mut meter = Meter {
            models: [Model::adapter(0)?, Model::adapter(1)?],
            budget,
            least_repetitions: match budget {
                Duration::ZERO => 1,
                _ => self.least_repetitions,
            },
            started: None,
            readings: BTreeMap::new(),
        };
        (self.body)(&mut meter).with_context(|| self.cases[0].name)?;
        ensure!(
            meter.readings.len() == self.cases.len(),
            "a case is missing"
        );
        Ok(meter.readings.into_values().collect())
    }
}

/// Every workload, in the order of the table and in groups that take a few seconds.
pub fn groups() -> [Vec<Workload>; 5] {
    [
        control::one_at_a_time(),
        control::many_at_once(),
        regions::workloads(),
        kernel::workloads(),
        clients::workloads(),
    ]
}

/// Every workload, in the order of the table.
pub fn all() -> Vec<Workload> {
    groups().into_iter().flatten().collect()
}

/// What both adapters of the model have been asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub commands: u64,
    pub doorbells: u64,
}

/// The measurements of one case.
pub struct Reading {
    /// For one repetition.
    pub counts: Counts,
    times: Vec<Duration>,
}

impl Reading {
    /// The median time of a repetition.
    pub fn median(&self) -> Duration {
        let mut times = self.times.clone();
        times.sort();
        times[(times.len() - 1) / 2]
    }
}

struct Meter {
    models: [Model; 2],
    budget: Duration,
    least_repetitions: usize,
    started: Option<Instant>,
    /// By the case's index in its workload.
    readings: BTreeMap<usize, Reading>,
}

impl Meter {
    /// The clock starts at the first call, so that setting up takes nothing from the budget.
    fn wants_more(&mut self) -> bool {
        let started = *self.started.get_or_insert_with(Instant::now);
        let done = self.readings.get(&0).map_or(0, |first| first.times.len());
        done < self.least_repetitions || started.elapsed() < self.budget
    }

    fn counts(&self) -> Result<Counts> {
        let mut counts = Counts::default();
        for model in &self.models {
            let stats = model.stats()?;
            counts.commands += stats["command_total"].as_u64().context("command_total")?;
            for kind in RDMA_DOORBELLS {
                counts.doorbells += stats["doorbells"][kind].as_u64().context(kind)?;
            }
        }
        Ok(counts)
    }

    /// Records one repetition of work that times itself. The first is also counted.
    fn record(&mut self, case: usize, work: impl FnOnce() -> Result<Duration>) -> Result<()> {
        if let Some(reading) = self.readings.get_mut(&case) {
            reading.times.push(work()?);
            return Ok(());
        }
        let before = self.counts()?;
        let times = vec![work()?];
        let after = self.counts()?;
        let counts = Counts {
            commands: after.commands - before.commands,
            doorbells: after.doorbells - before.doorbells,
        };
        self.readings.insert(case, Reading { counts, times });
        Ok(())
    }

    /// Times and records one repetition.
    fn time(&mut self, case: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.record(case, || {
            let start = Instant::now();
            work()?;
            Ok(start.elapsed())
        })
    }
}
