// SPDX-License-Identifier: GPL-2.0

//! What an operator sees: `rdma res` and the kernel log.

use mana_selftests::kernel::Log;
use mana_selftests::ktap::Test;
use mana_selftests::system::{self, Undo};
use mana_selftests::uverbs::*;
use mana_selftests::{plan, skip, tests, Context, Result, Value};

use crate::rig::{self, free_ports, model, Rig};

const DYNAMIC_DEBUG: &str = "/proc/dynamic_debug/control";
/// What the kernel's rate limit lets through, with its own remark.
const BURST: usize = 11;

pub fn tests() -> Vec<Test> {
    tests![
        resources_show_queue_ids_and_doorbells,
        resources_show_raw_queue_ids,
        bad_requests_log_nothing,
        refused_commands_cannot_flood_the_log,
        dynamic_debug_explains_bad_requests,
    ]
}

/// The objects of `kind` that this process holds, as `rdma res show -dd` lists them.
fn own_resources(kind: &str) -> Result<Vec<Value>> {
    let pid = std::process::id();
    let list = system::run(&format!("rdma -j -dd resource show {kind} pid {pid}"))?;
    serde_json::from_str(&list).context(list)
}

fn resources_show_queue_ids_and_doorbells() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.rc_qp()?;
    rig.send(&plan::connect(&qp, qp_type::RC, rig.device.gid(true)?)[0])?;
    let doorbell = rig::live("qps", "qpn", qp.core.qpn)?["doorbell"].as_u64();
    let doorbell = doorbell.context("the QP's doorbell")?;

    let qps = own_resources("qp")?;
    assert_eq!(qps.len(), 1);
    assert_eq!(qps[0]["lqpn"], qp.core.qpn);
    assert_eq!(qps[0]["state"], "INIT");
    assert_eq!(qps[0]["drv_doorbell"], doorbell, "{}", qps[0]);
    assert_eq!(qps[0]["drv_sq_id"], qp.driver.queue_id[0]);
    assert_eq!(qps[0]["drv_rq_id"], qp.driver.queue_id[3]);

    let cqs = own_resources("cq")?;
    assert_eq!(cqs[0]["cqe"], rig::RING_ENTRIES);
    assert_eq!(cqs[0]["drv_doorbell"], doorbell, "{}", cqs[0]);
    assert_eq!(cqs[0]["drv_cq_id"], rig.cq.driver.cqid);
    Ok(())
}

fn resources_show_raw_queue_ids() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    let qp = rig.raw_qp()?;
    assert_eq!(own_resources("qp")?[0]["drv_sq_id"], qp.driver.sqid);
    assert_eq!(own_resources("cq")?[0]["drv_cq_id"], qp.driver.cqid);
    Ok(())
}

fn send_bad_requests(roce: &Rig, ethernet: &Rig) -> Result<()> {
    let (pd, cq) = (&roce.pd, &roce.cq);
    let qp = roce.rc_qp()?;
    let errors = [
        roce.create(plan::rc_qp(pd, cq).with(|p| p.rings.clear()))
            .err(),
        roce.create(plan::rc_qp(pd, cq).with(|p| p.request.max_send_wr = u32::MAX))
            .err(),
        roce.create(plan::uc_qp(pd, cq).with(|p| p.input.queue_size[0] = 0))
            .err(),
        roce.create(plan::cq(64).with(|p| p.request.cqe = u32::MAX))
            .err(),
        roce.create(plan::mr(pd, plan::buffer(1)).with(|p| p.rings.clear()))
            .err(),
        roce.send(&plan::to_state(&qp, qp_state::RTS)).err(),
        roce.mmap(page_size(), page_size() as i64).err(),
        ethernet.rc_qp().err(),
        ethernet
            .create(plan::raw_qp(&ethernet.pd, &ethernet.cq).with(|p| p.input.port = 0))
            .err(),
    ];
    assert!(errors.iter().all(Option::is_some), "{errors:?}");
    Ok(roce.destroy(&qp)?)
}

/// The messages of the RDMA devices and of the Ethernet driver.
fn adapter_messages(log: &mut Log) -> Result<Vec<String>> {
    let mut messages = log.take()?;
    messages.retain(|message| message.contains("mana"));
    Ok(messages)
}

fn bad_requests_log_nothing() -> Result<()> {
    let (roce, ethernet) = (Rig::roce()?, Rig::ethernet()?);
    let mut log = Log::watch()?;
    send_bad_requests(&roce, &ethernet)?;
    assert_eq!(adapter_messages(&mut log)?, [""; 0]);
    Ok(())
}

/// A user can make the device refuse, for example by reaching one of its limits.
fn refused_commands_cannot_flood_the_log() -> Result<()> {
    let rig = Rig::roce()?;
    model()?.fault("command=create_cq,create_rc_qp,create_pd,create_mr action=fail count=all")?;
    let mut log = Log::watch()?;
    let started = std::time::Instant::now();
    for _ in 0..BURST {
        assert!(rig.new_cq().is_err() && rig.rc_qp().is_err());
        assert!(rig.create(plan::pd()).is_err());
        assert!(rig.create(plan::mw(&rig.pd, 1)).is_err());
    }
    let mut messages = adapter_messages(&mut log)?;
    // The Ethernet driver reports every refusal, which no RDMA driver can prevent.
    messages.retain(|message| !message.contains("failed with status"));
    let intervals = 1 + started.elapsed().as_secs() as usize / 5;
    assert!(messages.len() <= BURST * intervals, "{messages:#?}");
    Ok(())
}

fn dynamic_debug_explains_bad_requests() -> Result<()> {
    if !std::path::Path::new(DYNAMIC_DEBUG).exists() {
        skip!("the kernel has no dynamic debug");
    }
    let (roce, ethernet) = (Rig::roce()?, Rig::ethernet()?);
    system::write(DYNAMIC_DEBUG, "module mana_ib +p")?;
    let _quiet = Undo(|| drop(system::write(DYNAMIC_DEBUG, "module mana_ib -p")));
    let mut log = Log::watch()?;
    send_bad_requests(&roce, &ethernet)?;
    let messages = log.take()?;
    for name in [&roce.device.name, &ethernet.device.name] {
        assert!(messages.iter().any(|m| m.contains(name)), "{messages:#?}");
    }
    Ok(())
}
