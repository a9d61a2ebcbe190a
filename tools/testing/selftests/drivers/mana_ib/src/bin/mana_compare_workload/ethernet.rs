// SPDX-License-Identifier: GPL-2.0

//! The steps that only the Ethernet device takes.

use mana_selftests::session::{Pd, Table, Wq};
use mana_selftests::uverbs::*;
use mana_selftests::{plan, Result, Session};

use crate::record::Recorder;

pub fn run(recorder: &Recorder, session: &Session) -> Result<()> {
    let pd = recorder.create("pd for qps", session, plan::pd())?;
    let cq = recorder.create("busy cq", session, plan::cq(64))?;
    recorder.life("raw qp on a busy port", session, plan::raw_qp(&pd, &cq))?;
    let no_port = plan::raw_qp(&pd, &cq).with(|p| p.input.port = 0);
    recorder.life("raw qp on port 0", session, no_port)?;
    let _ports = session.device.take_netdevs_down()?;

    for (port, count) in [(1, 1), (1, 4), (2, 2)] {
        let name = |object: &str| format!("{object} of {count} queues");
        let mut raw_qps = Vec::new();
        for vector in 0..session.info.num_comp_vectors {
            let plan = plan::cq(64).with(|p| p.request.comp_vector = vector);
            let cq = recorder.create(&name(&format!("send cq {vector}")), session, plan)?;
            let plan = plan::raw_qp(&pd, &cq).with(|p| p.input.port = port);
            let qp = recorder.create(&name(&format!("raw qp {vector}")), session, plan)?;
            raw_qps.push((qp, cq));
        }
        let (wqs, table) = receivers(recorder, session, &pd, count, &name(""))?;
        let rss = || plan::rss_qp(&pd, &table).with(|p| p.input.port = port);
        let unknown_hash = rss().with(|p| p.input.rx_hash_function = 0);
        recorder.life(&name("rss qp with no hash"), session, unknown_hash)?;
        let qp = recorder.create(&name("rss qp"), session, rss())?;
        recorder.life(&name("second rss qp"), session, rss())?;

        let ready = ModifyWq {
            wq_handle: wqs[0].handle(),
            attr_mask: 1,
            wq_state: 1,
            ..Default::default()
        };
        recorder.step(&name("modify wq"), || session.send(&ready))?;
        let init = plan::to_state(&raw_qps[0].0, qp_state::INIT);
        recorder.step(&name("modify raw qp"), || session.send(&init))?;

        recorder.step(&name("destroy rss qp"), || session.destroy(&qp))?;
        recorder.step(&name("destroy the table and wqs"), || {
            session.destroy(&table)?;
            wqs.iter().try_for_each(|wq| session.destroy(wq))
        })?;
        for (index, (qp, cq)) in raw_qps.iter().enumerate() {
            let step = name(&format!("destroy raw qp {index} and its cq"));
            recorder.step(&step, || {
                session.destroy(qp).and_then(|()| session.destroy(cq))
            })?;
        }
    }

    recorder.life("unused wq", session, plan::wq(&pd, &cq))?;
    let many_sges = plan::wq(&pd, &cq).with(|p| p.request.max_sge = 16);
    recorder.life("wq with too many sges", session, many_sges)
}

fn receivers(
    recorder: &Recorder,
    session: &Session,
    pd: &Pd,
    count: u32,
    suffix: &str,
) -> Result<(Vec<Wq>, Table)> {
    let mut wqs = Vec::new();
    for index in 0..count {
        let vector = index % session.info.num_comp_vectors;
        let plan = plan::cq(64).with(|p| p.request.comp_vector = vector);
        let cq = recorder.create(&format!("receive cq {index}{suffix}"), session, plan)?;
        wqs.push(recorder.create(&format!("wq {index}{suffix}"), session, plan::wq(pd, &cq))?);
    }
    let table = recorder.create(&format!("table{suffix}"), session, plan::table(&wqs))?;
    Ok((wqs, table))
}
