// SPDX-License-Identifier: GPL-2.0

//! Device faults, host servicing, bad requests and limits: the driver must lose nothing.
//!
//! | Variable          | Default | Sets                                              |
//! |-------------------|---------|---------------------------------------------------|
//! | `MANA_SEED`       | 1       | The generator's seed                              |
//! | `MANA_OPERATIONS` | 20000   | How many operations the generator runs            |
//! | `MANA_ROUNDS`     | 2       | Reloads, rebinds, suspends and kills, of each     |
//! | `MANA_RESETS`     | 1       | Resets under traffic                              |

mod churn;
mod generator;
mod inject;
mod rig;
mod rows;
mod scale;
mod subjects;
mod sweeps;
mod traffic;

use std::process::ExitCode;

use mana_selftests::{ensure, kernel, ktap, note, system, tests, Context, Device, Result};

/// A number from the environment.
fn setting(name: &str, default: u64) -> Result<u64> {
    match std::env::var(name) {
        Ok(text) => text.parse().with_context(|| format!("{name}={text}")),
        Err(_) => Ok(default),
    }
}

/// The adapter holds only what the kernel's own clients need, and the kernel is unharmed.
fn adapter_ends_as_it_booted() -> Result<()> {
    // A bad page and an oops.
    const HARM: u64 = 1 << 5 | 1 << 7;
    let objects = Device::roce(0)?.model()?.object_counts()?;
    let counts = ["pd", "mr", "cq", "qp", "doorbell", "region"].map(|kind| objects[kind]);
    ensure!(counts == [1, 1, 1, 1, 0, 0], "objects: {objects:?}");
    ensure!(kernel::pinned_pages()? == 0, "pages are still pinned");
    let taint: u64 = system::read("/proc/sys/kernel/tainted")?.parse()?;
    ensure!(taint & HARM == 0, "the kernel's taint is {taint:#x}");
    traffic::expect_ping()
}

fn main() -> ExitCode {
    if std::env::args().nth(1).as_deref() == Some(traffic::RC_PEER_ARGUMENT) {
        return traffic::be_the_rc_peers();
    }
    let groups = [
        rows::tests(),
        generator::tests(),
        scale::tests(),
        churn::tests(),
        sweeps::tests(),
        tests![adapter_ends_as_it_booted],
    ];
    let status = ktap::run(groups.into_iter().flatten().collect());
    if let Err(error) = rig::restore_network() {
        note!("{error:#}");
        return ExitCode::FAILURE;
    }
    status
}
