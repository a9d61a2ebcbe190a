// SPDX-License-Identifier: GPL-2.0

//! Fails the commands that add and remove a GID. The core sends them in the background, so they
//! have no caller to return an error to.

use mana_selftests::ktap::Test;
use mana_selftests::{ensure, system, tests, Device, Result, Session};

use crate::rig::{Network, Overtaken, Rig};

const COMMAND: &str = "config_ip_addr";
const ADDRESS: &str = "198.51.100.7";

pub fn tests() -> Vec<Test> {
    tests![sweep_refusals_of_gid, sweep_timeouts_of_gid => 3600]
}

fn change(present: bool) -> Result<()> {
    let netdev = Device::roce(0)?.netdev(1)?;
    let verb = if present { "replace" } else { "flush to" };
    system::run(&format!("ip address {verb} {ADDRESS} dev {netdev}")).map(drop)
}

fn settle(present: bool) -> Result<()> {
    change(present)?;
    Device::roce(0)?.wait_for_gid(ADDRESS, present)
}

/// Adds the address, and then removes it, each through `spoil`. Afterwards both must work.
fn sweep(spoil: impl Fn(&mut Rig, bool) -> Result<()>) -> Result<()> {
    Rig::run(Network::Up, |rig| {
        // The core takes addresses in order, so after this no other is left to meet the fault.
        settle(true)?;
        for present in [true, false] {
            settle(!present)?;
            spoil(rig, present)?;
            change(false)?;
            settle(true)?;
            settle(false)?;
        }
        Ok(())
    })
}

fn sweep_refusals_of_gid() -> Result<()> {
    sweep(|rig, present| {
        rig.model.fault(&format!("command={COMMAND} action=fail"))?;
        change(present)?;
        rig.model.wait_for_fault()?;
        rig.model.clear()?;
        // Either way, no user may be offered the address.
        let device = Device::roce(0)?;
        system::wait_for("the GID to go", || Ok(!device.lists_gid(ADDRESS)))?;
        match present {
            true => Ok(()),
            // The device keeps the address as long as the adapter object.
            false => rig.reestablish(),
        }
    })
}

fn sweep_timeouts_of_gid() -> Result<()> {
    sweep(|rig, present| {
        let device = Device::roce(0)?;
        let model = device.model()?;
        let outcome = rig.with_silence((COMMAND, 1), || {
            change(present)?;
            model.wait_for_fault()?;
            // This verb waits its turn behind the command.
            ensure!(Session::open(&device).is_err(), "the channel is trusted");
            Ok(())
        });
        match outcome {
            // That was the reset with which the case ends.
            Err(error) if error.is::<Overtaken>() => Ok(()),
            outcome => outcome?.and_then(|()| rig.reset()),
        }
    })
}
