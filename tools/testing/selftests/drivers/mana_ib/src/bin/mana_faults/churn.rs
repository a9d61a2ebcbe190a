// SPDX-License-Identifier: GPL-2.0

//! Takes the driver, the device or the programs away, again and again, under RC and DPDK traffic.

use mana_selftests::ktap::Test;
use mana_selftests::{system, tests, Context, Device, Result};

use crate::rig::{Network, Rig};
use crate::setting;
use crate::subjects::{Binding, Subject};
use crate::traffic::{DpdkTraffic, RcTraffic};

const HOURS: u64 = 3 * 3600;

pub fn tests() -> Vec<Test> {
    tests![
        churn_kill => HOURS,
        churn_suspend => HOURS,
        churn_rebind => HOURS,
        churn_reload => HOURS,
        churn_reset => HOURS,
    ]
}

fn rounds() -> Result<u64> {
    setting("MANA_ROUNDS", 2)
}

/// Runs `round` on fresh traffic, `count` times. After each, no object or pinned page may remain.
fn under_traffic(
    count: u64,
    round: impl Fn(&mut Rig, RcTraffic, &mut DpdkTraffic) -> Result<()>,
) -> Result<()> {
    Rig::run(Network::Up, |rig| {
        DpdkTraffic::introduce()?;
        let once = |rig: &mut Rig| {
            let (mut dpdk, mut rc) = DpdkTraffic::start(RcTraffic::start)?;
            rc.expect_flowing()?;
            round(rig, rc, &mut dpdk)?;
            dpdk.finish()?;
            rig.expect_level(&rig.start)?;
            rig.expect_empty_quarantine()?;
            rig.expect_no_report()
        };
        (1..=count).try_for_each(|number| once(rig).context(format!("round {number}")))?;
        // The last round's device works as well.
        RcTraffic::start().map(drop)
    })
}

/// On removal the RDMA core destroys a program's queues before it revokes the doorbell mapping, so
/// a program that is still running may ring for a queue that has gone.
fn excuse_late_doorbells(rig: &Rig) -> Result<()> {
    rig.take_findings(&["bad_doorbell"])?;
    Ok(())
}

fn churn_kill() -> Result<()> {
    under_traffic(rounds()?, |_, rc, dpdk| {
        dpdk.kill();
        drop(rc);
        Ok(())
    })
}

/// The host takes only the RoCE device away, so one DPDK process must run through all the rounds.
fn churn_suspend() -> Result<()> {
    Rig::run(Network::Up, |rig| {
        DpdkTraffic::introduce()?;
        let (dpdk, ()) = DpdkTraffic::start(|| Ok(()))?;
        let with_dpdk = rig.level()?;
        let once = || {
            let rc = RcTraffic::start()?;
            rig.model.ask("suspend")?;
            rc.expect_device_fatal()?;
            dpdk.await_echo()?;
            rig.model.ask("resume")?;
            rig.expect_level(&with_dpdk)?;
            excuse_late_doorbells(rig)?;
            system::wait_for("the device", || Ok(Device::roce(0).is_ok()))?;
            rig.expect_empty_quarantine()
        };
        (1..=rounds()?).try_for_each(|number| once().context(format!("round {number}")))?;
        RcTraffic::start()?;
        dpdk.finish()
    })
}

fn churn_rebind() -> Result<()> {
    under_traffic(rounds()?, |rig, rc, dpdk| {
        let mut bindings = [
            Binding::new(0, "mana.rdma.")?,
            Binding::new(0, "mana.eth.")?,
        ];
        bindings.iter_mut().try_for_each(Subject::undo)?;
        dpdk.kill();
        rc.expect_device_fatal()?;
        excuse_late_doorbells(rig)?;
        Ok(bindings.iter_mut().try_for_each(|each| each.apply(None))?)
    })
}

fn churn_reload() -> Result<()> {
    under_traffic(rounds()?, |rig, rc, dpdk| {
        system::run("rmmod mana_ib")?;
        dpdk.kill();
        rc.expect_device_fatal()?;
        excuse_late_doorbells(rig)?;
        system::run("modprobe mana_ib").map(drop)
    })
}

fn churn_reset() -> Result<()> {
    under_traffic(setting("MANA_RESETS", 1)?, |rig, rc, dpdk| {
        rig.reset_while(|| {
            rc.expect_device_fatal()?;
            // It would come back by itself, 15 s after the event, in the middle of our counting.
            dpdk.kill();
            Ok(())
        })
    })
}
