// SPDX-License-Identifier: GPL-2.0

//! Raw-packet QPs, and who owns a port.

use mana_selftests::ktap::Test;
use mana_selftests::model::wq_type;
use mana_selftests::uverbs::*;
use mana_selftests::{plan, skip, system, tests, Device, Model, Result, Session};

use crate::rig::{self, free_ports, model, refused, traced, Rig, PING_PEER};

pub fn tests() -> Vec<Test> {
    tests![
        raw_qp_is_created_and_destroyed,
        first_raw_qp_takes_the_port_and_the_last_frees_it,
        port_in_use_by_its_netdev_is_busy_and_undisturbed,
        port_in_use_by_another_pd_is_busy,
        each_port_serves_its_own_pd,
        a01_raw_and_rss_ports_must_exist,
        b12_cq_serves_one_queue_at_a_time,
        b12_cq_can_serve_again,
        b17_raw_qp_limits_are_true,
    ]
}

fn raw_qp_is_created_and_destroyed() -> Result<()> {
    let _ports = free_ports()?;
    let device = Device::ethernet(0)?;
    let (session, opened) = traced(|| Session::open(&device))?;
    let pd = session.create(plan::pd())?;
    let (cq, made_cq) = traced(|| session.create(plan::cq(128)))?;
    let before = rig::snapshot()?;
    // A value other than the model's own, which is 0 for the first port.
    model()?.fault("command=config_vport_tx action=override field=tx_vport_offset value=77")?;
    let (qp, trace) = traced(|| session.create(plan::raw_qp(&pd, &cq)))?;

    let port = trace.only("config_vport_tx");
    assert_eq!(port.request("pd_id"), u64::from(pd.driver.pdn));
    assert_eq!(port.request("doorbell"), opened.0[0].reply("doorbell"));
    assert_eq!(qp.driver.tx_vp_offset, 77);
    let create = trace.only("create_wq_obj");
    assert_eq!(create.request("vport"), port.request("vport"));
    assert_eq!(create.request("wq_type"), wq_type::SEND);
    assert_eq!(create.request("wq_size"), qp.rings[0].len() as u64);
    assert_eq!(create.request("cq_size"), 128 * 64);
    assert_eq!(create.request("cq_region"), made_cq.0[0].reply("region"));
    assert_eq!(create.reply("wq_id"), u64::from(qp.driver.sqid));
    assert_eq!(create.reply("cq_id"), u64::from(qp.driver.cqid));

    refused(Errno::EOPNOTSUPP, || {
        session.send(&plan::to_state(&qp, qp_state::INIT))
    })?;
    let ((), trace) = traced(|| session.destroy(&qp))?;
    let handle = trace.only("destroy_wq_obj").request("wq_handle");
    assert_eq!(handle, create.reply("wq_handle"));
    session.destroy(&cq)?;
    session.create(plan::cq(128))?;
    before.expect_again(&model()?)
}

fn first_raw_qp_takes_the_port_and_the_last_frees_it() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    let link_up = format!("ip link set {} up", rig.device.netdev(1)?);
    let first = rig.raw_qp()?;
    let cq = rig.new_cq()?;
    let (second, trace) = traced(|| rig.create(plan::raw_qp(&rig.pd, &cq)))?;
    assert_eq!(trace.names(), ["create_dma_region", "create_wq_obj"]);
    let receivers = rig.receivers(1)?;
    let rss = rig.create(plan::rss_qp(&rig.pd, &receivers.table))?;

    for qp in [first, second] {
        let ((), trace) = traced(|| rig.destroy(&qp))?;
        assert_eq!(trace.names(), ["destroy_wq_obj"]);
        let error = system::run(&link_up).unwrap_err().to_string();
        assert!(error.contains("busy"), "{error}");
    }
    rig.destroy(&rss)?;
    system::run(&link_up)?;
    system::run(PING_PEER).map(drop)
}

fn port_in_use_by_its_netdev_is_busy_and_undisturbed() -> Result<()> {
    let rig = Rig::ethernet()?;
    let state = system::read(format!(
        "/sys/class/net/{}/operstate",
        rig.device.netdev(1)?
    ))?;
    if state == "down" && !Model::is_present() {
        skip!("the netdev is down");
    }
    refused(Errno::EBUSY, || rig.raw_qp())?;
    let receivers = rig.receivers(2)?;
    let rss = plan::rss_qp(&rig.pd, &receivers.table);
    refused(Errno::EINVAL, || rig.create(rss))?;
    if Model::is_present() {
        system::run(PING_PEER)?;
    }
    Ok(())
}

fn port_in_use_by_another_pd_is_busy() -> Result<()> {
    let _ports = free_ports()?;
    let (owner, other) = (Rig::ethernet()?, Rig::ethernet()?);
    let qp = owner.raw_qp()?;
    refused(Errno::EBUSY, || other.raw_qp())?;
    let (sibling, cq) = (owner.create(plan::pd())?, owner.new_cq()?);
    refused(Errno::EBUSY, || owner.create(plan::raw_qp(&sibling, &cq)))?;
    owner.destroy(&qp)?;
    let (_, trace) = traced(|| other.raw_qp())?;
    let pd_id = trace.only("config_vport_tx").request("pd_id");
    assert_eq!(pd_id, u64::from(other.pd.driver.pdn));
    Ok(())
}

fn each_port_serves_its_own_pd() -> Result<()> {
    rig::need_second_port(&Device::ethernet(0)?)?;
    let _ports = free_ports()?;
    let (first, second) = (Rig::ethernet()?, Rig::ethernet()?);
    let on_port_2 =
        |rig: &Rig, cq| rig.create(plan::raw_qp(&rig.pd, cq).with(|p| p.input.port = 2));
    first.raw_qp()?;
    let spare = first.new_cq()?;
    refused(Errno::EINVAL, || on_port_2(&first, &spare))?;
    on_port_2(&second, &second.cq)?;

    let receivers = second.receivers(2)?;
    let rss = || plan::rss_qp(&second.pd, &receivers.table);
    refused(Errno::EINVAL, || second.create(rss()))?;
    second.create(rss().with(|p| p.input.port = 2))?;
    let ports = model()?.objects("ports")?;
    for (index, rig) in [&first, &second].into_iter().enumerate() {
        assert_eq!(ports[index]["pd_id"], rig.pd.driver.pdn);
        assert_eq!(ports[index]["rx_enabled"], index == 1);
    }
    Ok(())
}

fn a01_raw_and_rss_ports_must_exist() -> Result<()> {
    let rig = Rig::ethernet()?;
    let receivers = rig.receivers(1)?;
    for port in [0, u32::from(rig.device.port_count()) + 1, 0x101, u32::MAX] {
        let raw = plan::raw_qp(&rig.pd, &rig.cq).with(|p| p.input.port = port);
        refused(Errno::EINVAL, || rig.create(raw))?;
        let rss = plan::rss_qp(&rig.pd, &receivers.table).with(|p| p.input.port = port);
        refused(Errno::EINVAL, || rig.create(rss))?;
    }
    Ok(())
}

fn b12_cq_serves_one_queue_at_a_time() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    refused(Errno::EBUSY, || rig.raw_qp())?;

    let wq = rig.create(plan::wq(&rig.pd, &rig.cq))?;
    let table = rig.create(plan::table([&wq]))?;
    refused(Errno::EBUSY, || rig.create(plan::rss_qp(&rig.pd, &table)))?;

    let receivers = rig.receivers(1)?;
    rig.create(plan::rss_qp(&rig.pd, &receivers.table))?;
    let raw = plan::raw_qp(&rig.pd, &receivers.cqs[0]);
    refused(Errno::EBUSY, || rig.create(raw))
}

fn b12_cq_can_serve_again() -> Result<()> {
    let _ports = free_ports()?;
    let model = model()?;
    let before = rig::snapshot()?;
    let rig = Rig::ethernet()?;
    rig.destroy(&rig.raw_qp()?)?;
    model.fault("command=create_wq_obj action=fail")?;
    assert_eq!(rig.raw_qp().err(), Some(Errno::EPROTO));
    let qp = rig.raw_qp()?;
    assert_eq!(rig::live("wqs", "type", "sq")?["cq"], qp.driver.cqid);

    let receivers = rig.receivers(2)?;
    let rss = || rig.create(plan::rss_qp(&rig.pd, &receivers.table));
    rig.destroy(&rss()?)?;
    model.fault("command=create_wq_obj action=fail nth=2")?;
    assert_eq!(rss().err(), Some(Errno::EPROTO));
    rss()?;
    drop(rig);
    before.expect_again(&model)
}

fn b17_raw_qp_limits_are_true() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    let depth = rig.query_device()?.max_qp_wr;
    let sized = |depth, sges| {
        rig.create(plan::raw_qp(&rig.pd, &rig.cq).with(|p| {
            (p.request.max_send_wr, p.request.max_send_sge) = (depth, sges);
            p.request.max_inline_data = 64;
        }))
    };
    refused(Errno::EINVAL, || sized(depth + 1, 30))?;
    refused(Errno::EINVAL, || sized(depth, 31))?;
    assert_eq!(sized(depth, 30)?.core.max_inline_data, 0);
    Ok(())
}
