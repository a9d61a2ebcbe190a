// SPDX-License-Identifier: GPL-2.0

//! The commands and doorbells that each case of the benchmark costs. No time is checked.

use std::process::ExitCode;
use std::time::Duration;

use mana_selftests::ktap::{self, Test};
use mana_selftests::kverbs::{ib, Endpoint, Shape};
use mana_selftests::system::Undo;
use mana_selftests::workloads::{self, Counts, Workload};
use mana_selftests::{device, kernel, note, tests, Context, Device, Result};

/// The commands of each case, which are the same for both drivers.
///
/// A list of up to 504 pages takes one command, and each further 505 pages another.
const COMMANDS: [(&str, u64); 23] = [
    ("open-close", 2),
    ("pd", 2),
    ("cq", 3),
    ("rc-qp", 9),
    ("rss-16", 66),
    ("create-100", 700),
    ("exit-100", 202),
    ("create-1000", 7000),
    ("exit-1000", 2002),
    ("mr-4k-small", 3),
    ("mr-2m-small", 4),
    ("mr-102m-small", 54),
    ("mr-1g-small", 522),
    ("mr-4k-huge", 3),
    ("mr-2m-huge", 3),
    ("mr-1g-huge", 4),
    ("post-send-16", 0),
    ("post-recv-16", 0),
    ("poll-empty-1", 0),
    ("poll-full-1", 0),
    ("poll-empty-64", 0),
    ("poll-full-64", 0),
    ("poll-full-1-of-64", 0),
];

/// The doorbells for a list of `requests`.
fn doorbells_for(requests: u64) -> u64 {
    match kernel::is_rust_driver() {
        true => 1,
        false => requests,
    }
}

fn counts_are_exact(workload: &Workload) -> Result<()> {
    let readings = workload.run(Duration::ZERO)?;
    for (case, reading) in workload.cases.iter().zip(readings) {
        let row = COMMANDS.iter().find(|(name, _)| *name == case.name);
        let wanted = Counts {
            commands: row.context("the table lacks the case")?.1,
            doorbells: match case.name.starts_with("post-") {
                true => doorbells_for(16),
                false => 0,
            },
        };
        assert_eq!(reading.counts, wanted, "{}", case.name);
    }
    Ok(())
}

fn list_that_stops_early_is_rung_once() -> Result<()> {
    let end = Endpoint::new(0, Shape::of(16))?;
    let model = end.device.model()?;
    let rung = || model.doorbells("sq");
    let mut list = end.sends(0..8, 48, &end.reach(&end, true)?)?;
    list[5].opcode = ib::WR_RDMA_WRITE;
    for (first, doorbells) in [(0, doorbells_for(5)), (5, 0)] {
        let before = rung()?;
        assert!(end.qp.post_send(&list[first..]).is_err());
        assert_eq!(rung()? - before, doorbells);
    }
    Ok(())
}

/// What these programs ask for depends on their versions, so the C driver sets the limit.
fn stock_clients_need_no_more_commands() -> Result<()> {
    let _network = device::borrow_network()?;
    let loaded = kernel::driver_name();
    let _reload = Undo(|| drop(kernel::load_driver(loaded)));

    let mut clients = workloads::all();
    clients.retain(|workload| workload.is_stock_client);
    let count = |driver| {
        kernel::load_driver(driver)?;
        // GIDs are added in the background, and their commands must not be counted.
        Device::roce(0)?.gid(false)?;
        Device::roce(1)?.gid(false)?;
        let commands = |client: &Workload| Ok(client.run(Duration::ZERO)?[0].counts.commands);
        clients.iter().map(commands).collect::<Result<Vec<_>>>()
    };
    let (c, rust) = (count("c")?, count("rust")?);
    note!("C: {c:?}, Rust: {rust:?}");
    assert!(rust.iter().zip(&c).all(|(rust, c)| (1..=*c).contains(rust)));
    Ok(())
}

fn main() -> ExitCode {
    let own = workloads::all().into_iter().filter(|w| !w.is_stock_client);
    let test = |workload: Workload| {
        let name = format!("counts_of_{}", workload.cases[0].name.replace('-', "_"));
        Test::new(name, move || counts_are_exact(&workload))
    };
    let mut tests = Vec::from_iter(own.map(test));
    tests.extend(tests![
        list_that_stops_early_is_rung_once,
        stock_clients_need_no_more_commands,
    ]);
    ktap::run(tests)
}
