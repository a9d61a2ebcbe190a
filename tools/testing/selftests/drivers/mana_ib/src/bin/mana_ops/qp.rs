// SPDX-License-Identifier: GPL-2.0

//! RC and UC queue pairs, and the verbs that the driver does not offer.

use mana_selftests::ktap::Test;
use mana_selftests::session::{Cq, Object, Pd, Plan, Qp};
use mana_selftests::uverbs::{qp_attr::*, qp_state::*, *};
use mana_selftests::{plan, tests, Device, Result, Session};
use zerocopy::Immutable;

use crate::rig::{self, hex, model, refused, traced, Rig};

const CREATE_BLOCK_MULTICAST_LOOPBACK: u32 = 1 << 1;
const ROCE_PORT: u64 = 4791;

pub fn tests() -> Vec<Test> {
    tests![
        rc_qp_is_created_and_destroyed,
        uc_qp_is_created_and_destroyed,
        qp_fatal_event_names_its_qp,
        qp_path_reaches_the_device,
        a17_qp_traffic_class_becomes_dscp,
        a19_every_attribute_reaches_the_device,
        b15_qp_type_must_suit_the_device,
        b17_qp_limits_are_true,
        b17_inline_size_is_zero,
        b17_qp_flags_are_refused,
        b20_query_qp_returns_what_was_set,
        b20_missing_verbs_say_so,
        b21_illegal_transitions_are_refused,
        b21_attributes_out_of_range_are_refused,
        b21_any_state_may_go_to_reset_or_error,
        b21_change_that_the_device_refuses_alters_nothing,
        users_cannot_reach_the_kernels_data_path,
    ]
}

fn connect<O>(rig: &Rig, qp: &Qp<O>, qp_type: u8) -> Result<[ModifyQp; 3]> {
    Ok(plan::connect(qp, qp_type, rig.device.gid(true)?))
}

fn apply(rig: &Rig, changes: &[ModifyQp]) -> Result<(), Errno> {
    changes.iter().try_for_each(|c| rig.send(c).map(drop))
}

/// Creates and destroys a QP. `slots` are the places of its rings in the device's command, and
/// `ids` picks the queue ids from the driver's output.
fn check_life<I: IntoBytes + Immutable, O: IntoBytes + FromBytes>(
    command: &str,
    slots: &[usize],
    make: impl Fn(&Pd, &Cq) -> Plan<CreateQp, I, O>,
    ids: impl Fn(&O) -> Vec<u32>,
) -> Result<()> {
    let device = Device::roce(0)?;
    let (session, opened) = traced(|| Session::open(&device))?;
    let (pd, made_pd) = traced(|| session.create(plan::pd()))?;
    let (send_cq, made_send_cq) = traced(|| session.create(plan::cq(64)))?;
    let (recv_cq, made_recv_cq) = traced(|| session.create(plan::cq(64)))?;
    let before = rig::snapshot()?;
    let plan = make(&pd, &send_cq).with(|p| {
        p.request.recv_cq_handle = recv_cq.handle();
        (p.request.max_send_wr, p.request.max_recv_wr) = (11, 12);
        (p.request.max_send_sge, p.request.max_recv_sge) = (2, 3);
    });
    let (qp, trace) = traced(|| session.create(plan))?;

    assert_eq!(trace.0.len(), slots.len() + 1, "{:?}", trace.names());
    let create = trace.only(command);
    for (field, value) in [
        ("doorbell", opened.0[0].reply("doorbell")),
        ("pd_handle", made_pd.0[0].reply("pd_handle")),
        ("send_cq", made_send_cq.0[1].reply("cq_handle")),
        ("recv_cq", made_recv_cq.0[1].reply("cq_handle")),
        ("max_send_wr", 11),
        ("max_recv_wr", 12),
        ("max_send_sge", 2),
        ("max_recv_sge", 3),
    ] {
        assert_eq!(create.request(field), value, "{field}");
    }
    for (ring, slot) in slots.iter().enumerate() {
        let region = &trace.0[ring];
        let id = ids(&qp.driver)[ring];
        assert_eq!(region.request("length"), qp.rings[ring].len() as u64);
        assert_eq!(
            create.request(&format!("region{slot}")),
            region.reply("region")
        );
        assert_eq!(create.reply(&format!("queue_id{slot}")), u64::from(id));
    }
    assert_eq!(rig::live("qps", "qpn", qp.core.qpn)?["state"], "reset");

    let ((), trace) = traced(|| session.destroy(&qp))?;
    assert_eq!(trace.names(), ["destroy_qp"]);
    assert_eq!(trace.0[0].request("qp_handle"), create.reply("qp_handle"));
    before.expect_again(&model()?)
}

fn rc_qp_is_created_and_destroyed() -> Result<()> {
    let ids = |output: &mana::CreateRcQpResp| output.queue_id.to_vec();
    check_life("create_rc_qp", &[0, 1, 3, 4], plan::rc_qp, ids)
}

fn uc_qp_is_created_and_destroyed() -> Result<()> {
    let ids = |output: &mana::CreateUcQpResp| output.queue_id.to_vec();
    check_life("create_uc_qp", &[0, 1, 2], plan::uc_qp, ids)
}

fn qp_fatal_event_names_its_qp() -> Result<()> {
    let (model, rig) = (model()?, Rig::roce()?);
    let rc = rig.create(plan::rc_qp(&rig.pd, &rig.cq).with(|p| p.request.user_handle = 1))?;
    let uc = rig.create(plan::uc_qp(&rig.pd, &rig.cq).with(|p| p.request.user_handle = 2))?;
    for (qp, tag) in [(uc.core, 2), (rc.core, 1)] {
        model.ask(&format!("qp-fatal qpn={}", qp.qpn))?;
        assert_eq!(rig.wait_for_event(&[event::QP_FATAL])?.element, tag);
        assert_eq!(rig.send(&qp.destroyer())?.events_reported, 1);
    }
    Ok(())
}

fn qp_path_reaches_the_device() -> Result<()> {
    let rig = Rig::roce()?;
    let mac = hex(rig::mac_of(&rig.device.netdev(1)?)?.into_iter().rev());
    for (ipv4, address_type) in [(true, 1), (false, 2)] {
        let qp = rig.rc_qp()?;
        let [init, rtr, _] = plan::connect(&qp, qp_type::RC, rig.device.gid(ipv4)?);
        let ((), trace) = traced(|| apply(&rig, &[init, rtr]))?;
        let (command, gid) = (&trace.0[1], hex(rtr.dest.dgid.into_iter().rev()));
        for (field, value) in [
            ("src_ip", &gid),
            ("dest_ip", &gid),
            ("src_mac", &mac),
            ("dest_mac", &mac),
        ] {
            assert_eq!(command.0["request"][field], **value, "{field}");
        }
        assert_eq!(command.request("src_addr_type"), address_type);
        assert_eq!(command.request("dest_addr_type"), address_type);
        assert_eq!(command.request("dest_port"), ROCE_PORT);
        assert!(command.request("src_port") >= 0xc000);
    }
    Ok(())
}

fn a17_qp_traffic_class_becomes_dscp() -> Result<()> {
    let rig = Rig::roce()?;
    for (class, dscp) in [(3, 0), (0xb8, 46), (0xff, 63)] {
        let qp = rig.rc_qp()?;
        let [init, mut rtr, _] = connect(&rig, &qp, qp_type::RC)?;
        rtr.dest.traffic_class = class;
        let ((), trace) = traced(|| apply(&rig, &[init, rtr]))?;
        assert_eq!(trace.0[1].request("traffic_class"), dscp);
    }
    Ok(())
}

/// The way to RTS with a different value in every attribute.
fn distinct_attributes<O>(rig: &Rig, qp: &Qp<O>) -> Result<[ModifyQp; 3]> {
    let [mut init, mut rtr, mut rts] = connect(rig, qp, qp_type::RC)?;
    init.qp_access_flags = access::REMOTE_READ;
    (rtr.rq_psn, rtr.dest_qp_num, rtr.path_mtu) = (0xab_cdef, 0x4440, mtu::MTU_512);
    (rtr.max_dest_rd_atomic, rtr.min_rnr_timer) = (8, 13);
    (rtr.dest.flow_label, rtr.dest.traffic_class) = (0x5_4321, 0x20);
    (rts.sq_psn, rts.timeout, rts.max_rd_atomic) = (0x12_3456, 17, 4);
    (rts.retry_cnt, rts.rnr_retry, rts.rate_limit) = (5, 6, 25_000);
    rts.attr_mask |= RATE_LIMIT;
    Ok([init, rtr, rts])
}

fn a19_every_attribute_reaches_the_device() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.rc_qp()?;
    let changes = distinct_attributes(&rig, &qp)?;
    let ((), trace) = traced(|| apply(&rig, &changes))?;
    assert_eq!(trace.names(), ["set_qp_state"; 3]);
    for (command, change) in trace.0.iter().zip(&changes) {
        assert_eq!(command.request("attr_mask"), u64::from(change.attr_mask));
        assert_eq!(command.request("state"), u64::from(change.qp_state));
    }
    for (step, field, value) in [
        (0, "access", u64::from(access::REMOTE_READ)),
        (1, "rq_psn", 0xab_cdef),
        (1, "dest_qpn", 0x4440),
        (1, "path_mtu", u64::from(mtu::MTU_512)),
        (1, "max_dest_rd_atomic", 8),
        (1, "min_rnr_timer", 13),
        (1, "flow_label", 0x5_4321),
        (1, "src_port", 0xc000 | (0x0321 ^ 0x15)),
        (2, "sq_psn", 0x12_3456),
        (2, "ack_timeout", 17),
        (2, "max_rd_atomic", 4),
        (2, "retry_cnt", 5),
        (2, "rnr_retry", 6),
        (2, "rate_limit", 25_000),
    ] {
        assert_eq!(trace.0[step].request(field), value, "{field}");
    }
    assert_eq!(rig::live("qps", "qpn", qp.core.qpn)?["state"], "rts");
    Ok(())
}

fn b15_qp_type_must_suit_the_device() -> Result<()> {
    let (roce, ethernet) = (Rig::roce()?, Rig::ethernet()?);
    refused(Errno::EOPNOTSUPP, || ethernet.rc_qp())?;
    let uc = plan::uc_qp(&ethernet.pd, &ethernet.cq);
    refused(Errno::EOPNOTSUPP, || ethernet.create(uc))?;
    refused(Errno::EOPNOTSUPP, || roce.raw_qp())?;
    for rig in [roce, ethernet] {
        for kind in [qp_type::UD, qp_type::XRC_INI, qp_type::DRIVER] {
            let other = plan::rc_qp(&rig.pd, &rig.cq).with(|p| p.request.qp_type = kind);
            refused(Errno::EOPNOTSUPP, || rig.create(other))?;
        }
    }
    Ok(())
}

fn check_limits<I: IntoBytes + Immutable, O: IntoBytes + FromBytes>(
    rig: &Rig,
    sized: impl Fn(u32, u32) -> Plan<CreateQp, I, O>,
) -> Result<()> {
    let limits = rig.query_device()?;
    // User space is told only the smaller of the two directions' SGE limits.
    for (depth, sges) in [(limits.max_qp_wr, 1), (1, limits.max_sge)] {
        let qp = rig.create(sized(depth, sges))?;
        assert!(qp.core.max_send_wr >= depth && qp.core.max_recv_wr >= depth);
        assert!(qp.core.max_send_sge >= sges && qp.core.max_recv_sge >= sges);
        rig.destroy(&qp)?;
    }
    let excesses: [&dyn Fn(&mut CreateQp); 5] = [
        &|qp| qp.max_send_wr = limits.max_qp_wr + 1,
        &|qp| qp.max_recv_wr = limits.max_qp_wr + 1,
        &|qp| qp.max_recv_sge = limits.max_sge + 1,
        &|qp| qp.max_send_sge = 31,
        &|qp| qp.max_send_sge = u32::MAX,
    ];
    for excess in excesses {
        let oversized = sized(1, 1).with(|p| excess(&mut p.request));
        refused(Errno::EINVAL, || rig.create(oversized))?;
    }
    Ok(())
}

fn b17_qp_limits_are_true() -> Result<()> {
    let rig = Rig::roce()?;
    check_limits(&rig, |n, sges| plan::rc_qp_sized(&rig.pd, &rig.cq, n, sges))?;
    check_limits(&rig, |n, sges| plan::uc_qp_sized(&rig.pd, &rig.cq, n, sges))
}

fn b17_inline_size_is_zero() -> Result<()> {
    let rig = Rig::roce()?;
    let rc = plan::rc_qp(&rig.pd, &rig.cq).with(|p| p.request.max_inline_data = 64);
    assert_eq!(rig.create(rc)?.core.max_inline_data, 0);
    let uc = plan::uc_qp(&rig.pd, &rig.cq).with(|p| p.request.max_inline_data = 64);
    assert_eq!(rig.create(uc)?.core.max_inline_data, 0);
    Ok(())
}

fn b17_qp_flags_are_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let flagged = plan::rc_qp(&rig.pd, &rig.cq)
        .with(|p| p.request.create_flags = CREATE_BLOCK_MULTICAST_LOOPBACK);
    refused(Errno::EOPNOTSUPP, || rig.create(flagged))
}

fn b20_query_qp_returns_what_was_set() -> Result<()> {
    let rig = Rig::roce()?;
    let qp =
        rig.create(plan::rc_qp_sized(&rig.pd, &rig.cq, 32, 2).with(|p| p.request.sq_sig_all = 1))?;
    assert_eq!(rig.query_qp(&qp)?.qp_state, RESET);
    let [init, rtr, rts] = distinct_attributes(&rig, &qp)?;
    apply(&rig, &[init, rtr, rts])?;

    let got = rig.query_qp(&qp)?;
    let expected = QueryQpResp {
        qp_state: RTS,
        cur_qp_state: RTS,
        max_send_wr: qp.core.max_send_wr,
        max_recv_wr: qp.core.max_recv_wr,
        max_send_sge: qp.core.max_send_sge,
        max_recv_sge: qp.core.max_recv_sge,
        sq_sig_all: 1,
        port_num: 1,
        qp_access_flags: init.qp_access_flags,
        // The core takes the hop limit from the route.
        dest: QpDest {
            hop_limit: got.dest.hop_limit,
            ..rtr.dest
        },
        rq_psn: rtr.rq_psn,
        dest_qp_num: rtr.dest_qp_num,
        path_mtu: rtr.path_mtu,
        max_dest_rd_atomic: rtr.max_dest_rd_atomic,
        min_rnr_timer: rtr.min_rnr_timer,
        sq_psn: rts.sq_psn,
        timeout: rts.timeout,
        max_rd_atomic: rts.max_rd_atomic,
        retry_cnt: rts.retry_cnt,
        rnr_retry: rts.rnr_retry,
        ..Default::default()
    };
    assert_eq!(got, expected);
    Ok(())
}

fn b20_missing_verbs_say_so() -> Result<()> {
    let rig = Rig::roce()?;
    let (pd_handle, cq_handle) = (rig.pd.handle(), rig.cq.handle());
    let qp = rig.rc_qp()?;
    let qp_handle = qp.handle();
    let mr_handle = rig.create(plan::mr(&rig.pd, plan::buffer(1)))?.handle();
    let dest = connect(&rig, &qp, qp_type::RC)?[1].dest;
    let (dgid, sgid_index) = (dest.dgid, dest.sgid_index);
    macro_rules! unsupported {
        ($request:ident { $($field:ident $(: $value:expr)?),* }) => {
            let request = $request { $($field $(: $value)?,)* ..Default::default() };
            refused(Errno::EOPNOTSUPP, || rig.send(&request))?;
        };
    }
    unsupported! { ResizeCq { cq_handle, cqe: 128 } }
    unsupported! { ModifyCq { cq_handle, attr_mask: 1 } }
    unsupported! { ReregMr { mr_handle, flags: 1 << 2 } }
    unsupported! { CreateSrq { pd_handle, max_wr: 1, max_sge: 1 } }
    unsupported! { AttachMcast { qp_handle } }
    unsupported! { CreateFlow { qp_handle, port: 1 } }
    unsupported! { OpenXrcd { oflags: libc::O_CREAT as u32 } }
    unsupported! { CreateAh { pd_handle, dgid, sgid_index, is_global: 1, port_num: 1 } }

    let rig = Rig::ethernet()?;
    let wq_handle = rig.create(plan::wq(&rig.pd, &rig.cq))?.handle();
    let ready = ModifyWq {
        wq_handle,
        attr_mask: 1,
        wq_state: 1,
        ..Default::default()
    };
    refused(Errno::EOPNOTSUPP, || rig.send(&ready))
}

fn b21_illegal_transitions_are_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.rc_qp()?;
    let [init, rtr, rts] = connect(&rig, &qp, qp_type::RC)?;
    let masked = |change: ModifyQp, attr_mask| ModifyQp {
        attr_mask,
        ..change
    };
    for (legal, state, illegal) in [
        (None, RESET, vec![rts, masked(init, init.attr_mask & !PORT)]),
        (None, RESET, vec![masked(init, init.attr_mask | SQ_PSN)]),
        (
            Some(init),
            INIT,
            vec![rts, masked(rtr, rtr.attr_mask & !AV)],
        ),
        (Some(rtr), RTR, vec![init, rtr, masked(rts, STATE)]),
        (Some(rts), RTS, vec![init, rtr, masked(rts, SQ_PSN)]),
        (Some(plan::to_state(&qp, ERR)), ERR, vec![init, rtr, rts]),
    ] {
        apply(&rig, legal.as_slice())?;
        for change in illegal {
            refused(Errno::EINVAL, || rig.send(&change))?;
        }
        assert_eq!(rig.query_qp(&qp)?.qp_state, state);
    }
    Ok(())
}

fn b21_attributes_out_of_range_are_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.rc_qp()?;
    let changes = connect(&rig, &qp, qp_type::RC)?;
    let spoilers: [&[fn(&mut ModifyQp)]; 3] = [
        &[|c| c.pkey_index = 1],
        &[
            |c| c.path_mtu = 0,
            |c| c.path_mtu = mtu::MTU_4096 + 1,
            |c| c.dest_qp_num = 1 << 24,
            |c| c.min_rnr_timer = 32,
            |c| c.max_dest_rd_atomic = u8::MAX,
        ],
        &[
            |c| c.timeout = 32,
            |c| c.retry_cnt = 8,
            |c| c.rnr_retry = 8,
            |c| c.max_rd_atomic = u8::MAX,
        ],
    ];
    for (change, spoilers) in changes.into_iter().zip(spoilers) {
        for spoil in spoilers {
            let mut spoiled = change;
            spoil(&mut spoiled);
            refused(Errno::EINVAL, || rig.send(&spoiled))?;
        }
        rig.send(&change)?;
    }
    Ok(())
}

fn b21_any_state_may_go_to_reset_or_error() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.create(plan::uc_qp(&rig.pd, &rig.cq))?;
    let changes = connect(&rig, &qp, qp_type::UC)?;
    for steps in 0..=changes.len() {
        // rdma-core's provider repeats the move to ERR.
        for path in [&[RESET][..], &[ERR, ERR, RESET]] {
            apply(&rig, &changes[..steps])?;
            for &state in path {
                let (_, trace) = traced(|| rig.send(&plan::to_state(&qp, state)))?;
                assert_eq!(
                    trace.only("set_qp_state").request("state"),
                    u64::from(state)
                );
                assert_eq!(rig.query_qp(&qp)?.qp_state, state);
            }
        }
    }
    Ok(())
}

fn b21_change_that_the_device_refuses_alters_nothing() -> Result<()> {
    let (model, rig) = (model()?, Rig::roce()?);
    let qp = rig.rc_qp()?;
    let [init, rtr, rts] = connect(&rig, &qp, qp_type::RC)?;
    rig.send(&init)?;
    let before = rig.query_qp(&qp)?;
    model.fault("command=set_qp_state action=fail")?;
    assert_eq!(rig.send(&rtr).err(), Some(Errno::EPROTO));
    assert_eq!(rig.query_qp(&qp)?, before);
    Ok(apply(&rig, &[rtr, rts])?)
}

fn users_cannot_reach_the_kernels_data_path() -> Result<()> {
    let rig = Rig::roce()?;
    let (qp_handle, cq_handle) = (rig.rc_qp()?.handle(), rig.cq.handle());
    let send = PostSend {
        qp_handle,
        ..Default::default()
    };
    refused(Errno::EOPNOTSUPP, || rig.send(&send))?;
    let receive = PostRecv {
        qp_handle,
        ..Default::default()
    };
    refused(Errno::EOPNOTSUPP, || rig.send(&receive))?;
    let poll = PollCq {
        cq_handle,
        ne: 1,
        ..Default::default()
    };
    refused(Errno::EOPNOTSUPP, || rig.send(&poll))?;
    let arm = ReqNotifyCq {
        cq_handle,
        solicited_only: 0,
    };
    refused(Errno::EOPNOTSUPP, || rig.send(&arm))
}
