// SPDX-License-Identifier: GPL-2.0

//! The steps that only the RoCE device takes.

use mana_selftests::plan::{self, RcPlan};
use mana_selftests::session::{Cq, Pd, Qp};
use mana_selftests::system::{self, run as command};
use mana_selftests::uverbs::*;
use mana_selftests::{memory, Result, Session};

use crate::record::Recorder;

type Change = fn(&mut RcPlan);

pub fn run(recorder: &Recorder, session: &Session) -> Result<()> {
    let pd = recorder.create("pd for qps", session, plan::pd())?;
    let cq = recorder.create("send cq", session, plan::cq(64))?;
    let receive_cq = recorder.create("receive cq", session, plan::cq(64))?;
    let distinct = |request: &mut CreateQp| {
        request.recv_cq_handle = receive_cq.handle();
        (request.max_send_wr, request.max_recv_wr) = (11, 12);
        (request.max_send_sge, request.max_recv_sge) = (2, 3);
    };

    for (family, ipv4) in [("ipv4", true), ("ipv6", false)] {
        let (rc, uc) = (format!("{family} rc qp"), format!("{family} uc qp"));
        let plan = rc_qp(&pd, &cq)?.with(|p| distinct(&mut p.request));
        let qp = recorder.create(&rc, session, plan)?;
        walk_states(recorder, session, &rc, &qp, qp_type::RC, ipv4)?;
        let plan = plan::uc_qp(&pd, &cq).with(|p| distinct(&mut p.request));
        let qp = recorder.create(&uc, session, plan)?;
        walk_states(recorder, session, &uc, &qp, qp_type::UC, ipv4)?;
    }
    addresses(recorder, session)?;

    let qp = recorder.create("spare qp", session, rc_qp(&pd, &cq)?)?;
    missing_verbs(recorder, session, &pd, &cq, &qp)?;
    recorder.step("destroy busy pd", || session.destroy(&pd))?;
    recorder.step("destroy busy cq", || session.destroy(&cq))?;
    recorder.step("skip to rts", || {
        session.send(&plan::to_state(&qp, qp_state::RTS))
    })?;

    let changes: [(&str, Change); 7] = [
        ("qp with inline data", |p| p.request.max_inline_data = 64),
        ("qp with no receives", |p| p.request.max_recv_wr = 0),
        ("qp with an unmapped ring", |p| p.input.queue_buf[0] = 0),
        ("ud qp", |p| p.request.qp_type = qp_type::UD),
        ("driver qp", |p| p.request.qp_type = qp_type::DRIVER),
        ("qp with too many sges", |p| p.request.max_send_sge = 31),
        ("qp with a faulty response", |p| {
            p.fault = Some(Fault::DriverOutput)
        }),
    ];
    for (name, change) in changes {
        recorder.life(name, session, rc_qp(&pd, &cq)?.with(change))?;
    }
    Ok(())
}

/// An RC QP whose send ring, the only one of several pages, is scattered.
fn rc_qp(pd: &Pd, cq: &Cq) -> Result<RcPlan> {
    let ring = memory::scattered(2)?;
    Ok(plan::rc_qp(pd, cq).with(|p| {
        p.input.queue_buf[0] = ring.addr();
        p.rings[0] = ring;
    }))
}

fn walk_states<O>(
    recorder: &Recorder,
    session: &Session,
    name: &str,
    qp: &Qp<O>,
    kind: u8,
    ipv4: bool,
) -> Result<()> {
    let [init, mut rtr, mut rts] = plan::connect(qp, kind, session.device.gid(ipv4)?);
    // With no flow label, the source port is a hash of the QP numbers.
    rtr.dest.flow_label = if ipv4 { 0 } else { 0x5_4321 };
    (rtr.dest.traffic_class, rtr.max_dest_rd_atomic) = (0xb8, 8);
    (rts.sq_psn, rts.retry_cnt, rts.rnr_retry, rts.max_rd_atomic) = (0xab_cdef, 5, 6, 4);
    if kind == qp_type::RC {
        rts.attr_mask |= qp_attr::RATE_LIMIT;
        rts.rate_limit = 25_000;
    }
    let rights = ModifyQp {
        attr_mask: qp_attr::ACCESS_FLAGS,
        qp_access_flags: access::REMOTE_WRITE,
        ..plan::to_state(qp, qp_state::RESET)
    };
    let [error, reset] = [qp_state::ERR, qp_state::RESET].map(|state| plan::to_state(qp, state));
    for (step, change) in [
        ("to init", init),
        ("to rtr", rtr),
        ("to rts", rts),
        ("to other rights", rights),
        ("to err", error),
        ("to err again", error),
        ("to reset", reset),
    ] {
        recorder.step(&format!("modify {name} {step}"), || session.send(&change))?;
    }
    recorder.step(&format!("destroy {name}"), || session.destroy(qp))
}

fn addresses(recorder: &Recorder, session: &Session) -> Result<()> {
    let (model, netdev) = (session.device.model()?, session.device.netdev(1)?);
    for (address, options) in [("198.51.100.7", ""), ("2001:db8:7::7", "nodad")] {
        for (verb, present, change) in [
            ("add", true, format!("add {address} dev {netdev} {options}")),
            ("remove", false, format!("flush to {address} dev {netdev}")),
        ] {
            recorder.with_gids(&format!("{verb} gid {address}"), || {
                command(&format!("ip address {change}"))?;
                system::wait_for("the GID", || {
                    Ok(model.objects("gids")?.contains(&address.into()) == present)
                })
            })?;
        }
    }
    Ok(())
}

fn missing_verbs<O>(
    recorder: &Recorder,
    session: &Session,
    pd: &Pd,
    cq: &Cq,
    qp: &Qp<O>,
) -> Result<()> {
    let (pd_handle, cq_handle, qp_handle) = (pd.handle(), cq.handle(), qp.handle());
    let dest = plan::connect(qp, qp_type::RC, session.device.gid(true)?)[1].dest;
    let (dgid, sgid_index) = (dest.dgid, dest.sgid_index);
    macro_rules! attempt {
        ($($name:literal: $request:ident { $($field:ident $(: $value:expr)?),* },)*) => {$(
            let request = $request { $($field $(: $value)?,)* ..Default::default() };
            recorder.step($name, || session.send(&request).map(drop))?;
        )*};
    }
    attempt! {
        "query qp": QueryQp { qp_handle },
        "create ah": CreateAh { pd_handle, dgid, sgid_index, is_global: 1, port_num: 1 },
        "create srq": CreateSrq { pd_handle, max_wr: 1, max_sge: 1 },
        "open xrcd": OpenXrcd {},
        "resize cq": ResizeCq { cq_handle, cqe: 128 },
        "moderate cq": ModifyCq { cq_handle, attr_mask: 1 },
        "poll cq": PollCq { cq_handle, ne: 1 },
        "arm cq": ReqNotifyCq { cq_handle },
        "post send": PostSend { qp_handle },
        "post recv": PostRecv { qp_handle },
        "attach multicast": AttachMcast { qp_handle },
        "create flow": CreateFlow { qp_handle, port: 1 },
        "reregister mr": ReregMr { flags: 4 },
    }
    Ok(())
}
