// SPDX-License-Identifier: GPL-2.0

//! The stock programs of rdma-core and perftest, between two adapters.

use std::process::ExitCode;

use mana_selftests::ktap::{self, Test};
use mana_selftests::stock::clients::{self, Run};
use mana_selftests::stock::{Family, Host};
use mana_selftests::{Result, Snapshot};

type Pair = fn(&Host, &Host) -> Result<Run>;

const ON_BOTH_FAMILIES: [(&str, Pair); 8] = [
    ("rc_pingpong", |c, s| {
        clients::pingpong("ibv_rc_pingpong", c, s)
    }),
    ("rc_pingpong_events", |c, s| {
        clients::pingpong("ibv_rc_pingpong -e", c, s)
    }),
    ("uc_pingpong", |c, s| {
        clients::pingpong("ibv_uc_pingpong", c, s)
    }),
    ("rping", clients::rping),
    ("ucmatose", clients::ucmatose),
    ("send_bw", |c, s| clients::perftest("ib_send_bw", c, s)),
    ("write_bw", |c, s| clients::perftest("ib_write_bw", c, s)),
    ("read_bw", |c, s| clients::perftest("ib_read_bw", c, s)),
];

const ON_IPV4: [(&str, Pair); 4] = [
    ("write_lat", |c, s| clients::perftest("ib_write_lat", c, s)),
    ("read_lat", |c, s| clients::perftest("ib_read_lat", c, s)),
    ("send_lat", |c, s| clients::perftest("ib_send_lat", c, s)),
    ("write_bw_rdma_cm", |c, s| {
        clients::perftest("ib_write_bw -R", c, s)
    }),
];

/// Runs a pair, which must leave no object in either adapter and no page pinned.
fn run_pair(pair: Pair, family: Family) -> Result<()> {
    let mut hosts = Host::pair(family)?;
    // Each adapter gets to play both roles.
    if family == Family::Ipv6 {
        hosts.reverse();
    }
    let models = [hosts[0].device.model()?, hosts[1].device.model()?];
    Snapshot::around(&models, || pair(&hosts[0], &hosts[1]).map(drop))
}

fn main() -> ExitCode {
    let mut tests = Vec::new();
    for (family, suffix, extra) in [
        (Family::Ipv4, "ipv4", &ON_IPV4[..]),
        (Family::Ipv6, "ipv6", &[]),
    ] {
        tests.push(Test::new(format!("devinfo_{suffix}"), move || {
            clients::devinfo(&Host::new(0, family)?).map(drop)
        }));
        for &(name, pair) in ON_BOTH_FAMILIES.iter().chain(extra) {
            let name = format!("{name}_{suffix}");
            tests.push(Test::new(name, move || run_pair(pair, family)));
        }
    }
    ktap::run(tests)
}
