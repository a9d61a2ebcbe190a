// SPDX-License-Identifier: GPL-2.0

//! The guest's half of `make bench`: swaps the drivers and prints one line of JSON a reading.

mod heap;

use std::time::Duration;

use mana_selftests::workloads::{self, Reading, Workload};
use mana_selftests::{bail, json, kernel, system, Context, Device, Result};
use rustix::thread::{sched_getaffinity, sched_setaffinity, CpuSet};

const USAGE: &str = "usage: mana_bench ROUNDS DRIVER,DRIVER... [TEXT]";
/// How long a quick case is repeated in each round.
const BUDGET: Duration = Duration::from_millis(250);

fn load(driver: &str) -> Result<()> {
    kernel::load_driver(driver)?;
    // GIDs are added in the background, and their commands must not be counted.
    for adapter in [0, 1] {
        for ipv4 in [true, false] {
            Device::roce(adapter)?.gid(ipv4)?;
        }
    }
    Ok(())
}

/// The groups of workloads, with only those that have a case whose name contains `text`.
fn select(text: &str) -> Result<Vec<Vec<Workload>>> {
    let mut groups = Vec::from(workloads::groups());
    for group in &mut groups {
        group.retain(|workload| workload.cases.iter().any(|case| case.name.contains(text)));
    }
    groups.retain(|group| !group.is_empty());
    if groups.is_empty() {
        let cases = workloads::all().into_iter().flat_map(|all| all.cases);
        let names = Vec::from_iter(cases.map(|case| case.name)).join(", ");
        bail!("no case's name contains \"{text}\"; the cases are {names}");
    }
    Ok(groups)
}

/// The CPU that takes the first adapter's command interrupt.
fn command_cpu() -> Result<usize> {
    let interrupts = system::read("/proc/interrupts")?;
    let line = interrupts.lines().find(|line| line.contains("mana_hwc@"));
    let line = line.and_then(|line| line.trim_start().split_once(':'));
    let (irq, _) = line.context("no command channel has an interrupt")?;
    let cpu = system::read(format!("/proc/irq/{irq}/effective_affinity_list"))?;
    cpu.trim().parse().context("the interrupt's CPU")
}

/// Runs our own cases on one CPU. A command is a tenth slower on the CPU that does not take its
/// interrupt, and the scheduler would choose anew after each load.
fn run(workload: &Workload) -> Result<Vec<Reading>> {
    // A client and its server need a CPU each.
    if workload.is_stock_client {
        return workload.run(BUDGET);
    }
    let (every_cpu, mut one_cpu) = (sched_getaffinity(None)?, CpuSet::new());
    one_cpu.set(command_cpu()?);
    sched_setaffinity(None, &one_cpu)?;
    let readings = workload.run(BUDGET);
    sched_setaffinity(None, &every_cpu)?;
    readings
}

fn print_times(side: usize, workload: &Workload, text: &str) -> Result<()> {
    let readings = workload.cases.iter().zip(run(workload)?);
    for (case, reading) in readings.filter(|(case, _)| case.name.contains(text)) {
        let time = json!({
            "side": side,
            "case": case.name,
            "target": case.target,
            "nanoseconds": reading.median().as_nanos() as u64,
            "commands": reading.counts.commands,
            "doorbells": reading.counts.doorbells,
        });
        println!("{}", json!({ "time": time }));
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (rounds, drivers, text) = match &arguments[..] {
        [rounds, drivers] => (rounds, drivers, ""),
        [rounds, drivers, text] => (rounds, drivers, text.as_str()),
        _ => bail!(USAGE),
    };
    let rounds: usize = rounds.parse()?;
    let groups = select(text)?;
    let sides = Vec::from_iter(drivers.split(',').enumerate());

    let mut order = sides.clone();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        // A machine's speed drifts within seconds, so the drivers swap after each group.
        for group in &groups {
            for &(side, driver) in &order {
                load(driver)?;
                for workload in group {
                    print_times(side, workload, text)?;
                }
            }
        }
        // No driver always goes first, so the remaining drift favours none.
        order.rotate_left(1);
    }
    if text.is_empty() {
        for &(side, driver) in sides.iter().take(2) {
            load(driver)?;
            for (name, bytes) in heap::survey()? {
                let memory = json!({ "side": side, "name": name, "bytes": bytes });
                println!("{}", json!({ "memory": memory }));
            }
        }
    }
    Ok(())
}
