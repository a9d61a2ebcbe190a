// SPDX-License-Identifier: GPL-2.0

//! The guest's half of `make bench`: swaps the drivers and prints one line of JSON a reading.

mod heap;

use std::time::Duration;

use mana_selftests::workloads::{self, Workload};
use mana_selftests::{bail, json, kernel, Device, Result};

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

fn select(text: &str) -> Result<Vec<Workload>> {
    let (wanted, others): (Vec<_>, Vec<_>) = workloads::all()
        .into_iter()
        .partition(|workload| workload.cases.iter().any(|case| case.name.contains(text)));
    if wanted.is_empty() {
        let cases = others.iter().flat_map(|workload| &workload.cases);
        let names = Vec::from_iter(cases.map(|case| case.name)).join(", ");
        bail!("no case's name contains \"{text}\"; the cases are {names}");
    }
    Ok(wanted)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (rounds, drivers, text) = match &arguments[..] {
        [rounds, drivers] => (rounds, drivers, ""),
        [rounds, drivers, text] => (rounds, drivers, text.as_str()),
        _ => bail!(USAGE),
    };
    let rounds: usize = rounds.parse()?;
    let workloads = select(text)?;
    let mut sides = Vec::from_iter(drivers.split(',').enumerate());

    for round in 1..=rounds {
        for &(side, driver) in &sides {
            eprintln!("round {round} of {rounds}: {driver}");
            load(driver)?;
            for workload in &workloads {
                let readings = workload.cases.iter().zip(workload.run(BUDGET)?);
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
            }
            if round == rounds && text.is_empty() && side < 2 {
                for (name, bytes) in heap::survey()? {
                    let memory = json!({ "side": side, "name": name, "bytes": bytes });
                    println!("{}", json!({ "memory": memory }));
                }
            }
        }
        // No driver always goes first, so a drift in the machine's speed favours none.
        sides.rotate_left(1);
    }
    Ok(())
}
