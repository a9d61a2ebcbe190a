// SPDX-License-Identifier: GPL-2.0

//! Creating and destroying the objects of user programs.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{ensure, Context, Result};
use mana_verbs::uverbs::qp_type;

use super::{baseline, case, Meter, Workload};
use crate::session::Plan;
use crate::{plan, Device, Session};

const RSS_QUEUES: usize = 16;

pub(super) fn one_at_a_time() -> Vec<Workload> {
    vec![
        Workload::new(&[case("open-close", 1.0)], open_close),
        Workload::new(&[case("pd", 1.0)], pd),
        Workload::new(&[case("cq", 1.0)], cq),
        Workload::new(&[case("rc-qp", 1.0)], rc_qp),
        Workload::new(&[case("rss-16", 1.0)], rss),
    ]
}

pub(super) fn many_at_once() -> Vec<Workload> {
    let few = [baseline("create-100"), baseline("exit-100")];
    let many = [case("create-1000", 1.0), case("exit-1000", 1.0)];
    vec![
        Workload::new(&few, |meter| hold_and_exit(meter, 100)).slow(),
        Workload::new(&many, |meter| hold_and_exit(meter, 1000)).slow(),
    ]
}

fn open_close(meter: &mut Meter) -> Result<()> {
    let device = Device::roce(0)?;
    while meter.wants_more() {
        meter.time(0, || {
            Ok(Session::open(&device)?.map_doorbell().map(drop)?)
        })?;
    }
    Ok(())
}

fn pd(meter: &mut Meter) -> Result<()> {
    let session = Session::roce()?;
    while meter.wants_more() {
        meter.time(0, || Ok(session.destroy(&session.create(plan::pd())?)?))?;
    }
    Ok(())
}

fn cq(meter: &mut Meter) -> Result<()> {
    let session = Session::roce()?;
    let mut plan = plan::cq(64);
    let _ring = std::mem::take(&mut plan.rings);
    while meter.wants_more() {
        let again = Plan {
            rings: vec![],
            ..plan
        };
        meter.time(0, || Ok(session.destroy(&session.create(again)?)?))?;
    }
    Ok(())
}

fn rc_qp(meter: &mut Meter) -> Result<()> {
    let session = Session::roce()?;
    let gid = session.device.gid(true)?;
    let (pd, cq) = (session.create(plan::pd())?, session.create(plan::cq(64))?);
    let mut plan = plan::rc_qp(&pd, &cq);
    let _rings = std::mem::take(&mut plan.rings);
    while meter.wants_more() {
        let again = Plan {
            rings: vec![],
            ..plan
        };
        meter.time(0, || {
            let qp = session.create(again)?;
            for step in plan::connect(&qp, qp_type::RC, gid) {
                session.send(&step)?;
            }
            Ok(session.destroy(&qp)?)
        })?;
    }
    Ok(())
}

/// The raw QP that claims the port stays, since that work is the Ethernet driver's.
fn rss(meter: &mut Meter) -> Result<()> {
    let device = Device::ethernet(0)?;
    let _network = device.take_netdevs_down()?;
    let session = Session::open(&device)?;
    let (pd, cq) = (session.create(plan::pd())?, session.create(plan::cq(64))?);
    let _raw_qp = session.create(plan::raw_qp(&pd, &cq))?;

    while meter.wants_more() {
        meter.time(0, || {
            let mut queues = Vec::new();
            for _ in 0..RSS_QUEUES {
                let cq = session.create(plan::cq(64))?;
                queues.push((session.create(plan::wq(&pd, &cq))?, cq));
            }
            let table = session.create(plan::table(queues.iter().map(|(wq, _)| wq)))?;
            session.destroy(&session.create(plan::rss_qp(&pd, &table))?)?;
            session.destroy(&table)?;
            for (wq, cq) in &queues {
                session.destroy(wq)?;
                session.destroy(cq)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn hold_and_exit(meter: &mut Meter, count: u32) -> Result<()> {
    let program = std::env::current_exe()?.with_file_name("hold_qps_helper");
    while meter.wants_more() {
        let mut command = Command::new(&program);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().context("starting hold_qps_helper")?;
        let mut requests = child.stdin.take().context("no stdin")?;
        let mut replies = BufReader::new(child.stdout.take().context("no stdout")?).lines();
        let mut create = |count: u32| {
            writeln!(requests, "{count}")?;
            replies.next().context("hold_qps_helper failed")??;
            Ok(())
        };
        // Creating none waits out the program's start.
        create(0)?;
        meter.time(0, || create(count))?;
        meter.time(1, || {
            drop(requests);
            ensure!(child.wait()?.success(), "hold_qps_helper failed");
            Ok(())
        })?;
    }
    Ok(())
}
