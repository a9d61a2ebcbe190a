// SPDX-License-Identifier: GPL-2.0

//! The kernel's data path. The test module times the verbs alone, with interrupts off.

use anyhow::{ensure, Result};

use super::{baseline, case, Meter, Workload};
use crate::kverbs::{self, ib, Caps, Endpoint, Peer, Qp, Shape, QKEY};
use crate::Device;

const LIST: u32 = 16;
const DEPTH: u32 = 256;
const MESSAGE: u32 = 48;
/// As many entries as the core asks for in one poll.
const POLL_BATCH: u32 = 16;
const EMPTY_POLLS: u32 = 1000;

pub(super) fn workloads() -> Vec<Workload> {
    let one = [baseline("poll-empty-1"), baseline("poll-full-1")];
    let many = [
        case("poll-empty-64", 0.25),
        case("poll-full-64", 0.75),
        case("poll-full-1-of-64", 0.75),
    ];
    vec![
        Workload::new(&[case("post-send-16", 0.5)], post_send),
        Workload::new(&[case("post-recv-16", 0.5)], post_recv),
        Workload::new(&one, |meter| poll(meter, 1)),
        Workload::new(&many, |meter| poll(meter, 64)),
    ]
}

/// A QP number that the other adapter does not have, so that it drops what is sent.
fn nobody(end: &Endpoint) -> Result<Peer> {
    let route = kverbs::route(&end.device, &Device::roce(1)?, true)?;
    Ok(Peer {
        ah: end.pd.create_ah(route)?,
        qp: 0xff_fff0,
        qkey: QKEY,
    })
}

fn post_send(meter: &mut Meter) -> Result<()> {
    let end = Endpoint::new(0, Shape::of(DEPTH))?;
    let list = end.sends(0..LIST, MESSAGE, &nobody(&end)?)?;
    while meter.wants_more() {
        meter.record(0, || Ok(end.qp.post_send(&list)?))?;
        end.send_cq.expect(0..LIST, ib::WC_SUCCESS)?;
    }
    Ok(())
}

fn post_recv(meter: &mut Meter) -> Result<()> {
    while meter.wants_more() {
        let end = Endpoint::new(0, Shape::of(DEPTH))?;
        let list = end.receives(0..LIST);
        for _ in 0..DEPTH / LIST {
            meter.record(0, || Ok(end.qp.post_recv(&list)?))?;
        }
    }
    Ok(())
}

/// Polls a CQ of `count` QPs when it is empty, when they have filled it in equal parts, and when
/// the last of several has filled it alone.
fn poll(meter: &mut Meter, count: u32) -> Result<()> {
    let end = Endpoint::new(0, Shape::of(DEPTH))?;
    let cq = end.session.create_cq(2 * DEPTH, kverbs::Poller::Test)?;
    let all = end.sends(0..DEPTH, MESSAGE, &nobody(&end)?)?;
    let share = DEPTH / count;
    let create = |number| {
        let caps = Caps {
            // The C driver's ring is too small for a full queue.
            send_depth: 2 * if number == count { DEPTH } else { share },
            recv_depth: 1,
            ..end.qp.caps
        };
        let qp = end.pd.create_qp([&cq, &cq], caps, false)?;
        qp.make_ready()?;
        Ok(qp)
    };
    let qps = (1..=count).map(create).collect::<Result<Vec<Qp>>>()?;
    let drain = |meter: &mut Meter, case| {
        kverbs::wait_until_idle(&end.device)?;
        meter.record(case, || {
            let (found, time) = cq.poll_timed(DEPTH, POLL_BATCH, DEPTH / POLL_BATCH)?;
            ensure!(found.len() == DEPTH as usize, "the CQ was not full");
            Ok(time)
        })
    };

    while meter.wants_more() {
        meter.record(0, || {
            let (found, time) = cq.poll_timed(POLL_BATCH, POLL_BATCH, EMPTY_POLLS)?;
            ensure!(found.is_empty(), "the CQ was not empty");
            Ok(time / EMPTY_POLLS)
        })?;
        for qp in &qps {
            qp.post_send(&all[..share as usize])?;
        }
        drain(meter, 1)?;
        if let [_, .., last] = &qps[..] {
            last.post_send(&all)?;
            drain(meter, 2)?;
        }
    }
    Ok(())
}
