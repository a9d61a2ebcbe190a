// SPDX-License-Identifier: GPL-2.0

//! Probes that fail.

use mana_selftests::ktap::Test;
use mana_selftests::{ensure, system, tests, Context, Result};
use mana_verbs::uverbs::Errno;

use crate::inject::Reach;
use crate::rig::{Network, Rig};
use crate::subjects::{probe_ethernet, probe_roce, Kind, VERBS};
use crate::sweeps;

pub fn tests() -> Vec<Test> {
    tests![
        a05_failed_probe_gives_an_error_and_leaves_nothing,
        a12_probe_gives_enomem_for_each_failed_allocation => 1800,
    ]
}

fn a05_failed_probe_gives_an_error_and_leaves_nothing() -> Result<()> {
    let roce = ["get_adapter_cap", "create_adapter", "config_mac_addr"];
    let cases = [
        (probe_roce as fn() -> _, &roce[..]),
        (probe_ethernet, &["query_max_resources"]),
    ];
    Rig::run(Network::Down, |rig| {
        for (set_up, commands) in cases {
            let mut binding = set_up()?;
            let (level, devices) = (rig.level()?, system::mana_devices());
            for &command in commands {
                rig.model.fault(&format!("command={command} action=fail"))?;
                let result = binding.apply(None);
                ensure!(result == Err(Errno::EPROTO), "{command}: {result:?}");
                ensure!(system::mana_devices() == devices, "{command}: registered");
                rig.expect_level(&level).context(command)?;
            }
        }
        Ok(())
    })
}

fn a12_probe_gives_enomem_for_each_failed_allocation() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let mut probes = VERBS.iter().filter(|verb| verb.kind == Kind::Probe);
        probes.try_for_each(|verb| sweeps::allocations(rig, verb, Reach::Driver).context(verb.name))
    })
}
