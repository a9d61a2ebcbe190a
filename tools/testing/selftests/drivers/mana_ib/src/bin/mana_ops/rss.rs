// SPDX-License-Identifier: GPL-2.0

//! Work queues, indirection tables and RSS QPs.

use std::os::fd::AsRawFd;

use mana_selftests::ktap::Test;
use mana_selftests::model::wq_type;
use mana_selftests::system::{self, PATIENCE};
use mana_selftests::uverbs::*;
use mana_selftests::{kernel, plan, stock, tests, Device, Result, Trace, Value};

use crate::rig::{self, free_ports, hex, model, refused, traced, Rig};

const TABLE_ENTRIES: usize = 64;

pub fn tests() -> Vec<Test> {
    tests![
        wq_and_table_hold_only_a_ring,
        rss_qp_steers_to_its_queues,
        rss_qp_receives_a_frame_and_an_event,
        rss_requests_that_cannot_work_are_refused,
        a23_long_hash_key_is_refused,
        a24_two_wqs_cannot_share_a_cq,
        b13_wq_may_fill_several_slots,
        b14_hash_key_is_whole_or_absent,
        b14_port_with_a_larger_table_steers_too,
        b18_wq_limits_are_true,
    ]
}

/// Checks that the steering table in `trace` repeats `slots`, which index the queues it made.
#[track_caller]
fn expect_steering(trace: &Trace, slots: &[usize]) {
    let queues = trace.named("create_wq_obj");
    let handle = |slot: &usize| queues[*slot].reply("wq_handle");
    let steer = trace.only("config_vport_rx");
    let table: Vec<u64> = slots
        .iter()
        .map(handle)
        .cycle()
        .take(TABLE_ENTRIES)
        .collect();
    assert_eq!(steer.0["request"]["table"], Value::from(table));
    assert_eq!(steer.request("default_wq"), handle(slots.last().unwrap()));
    assert_eq!(steer.request("rss_enable"), u64::from(slots.len() > 1));
    assert_eq!(steer.request("rx_enable"), 1);
}

fn wq_and_table_hold_only_a_ring() -> Result<()> {
    let rig = Rig::ethernet()?;
    let pinned = kernel::own_pinned_kib()?;
    let (wq, made) = traced(|| rig.create(plan::wq(&rig.pd, &rig.cq)))?;
    assert_eq!(made.names(), ["create_dma_region"]);
    assert_eq!(made.0[0].request("length"), wq.rings[0].len() as u64);

    let (table, trace) = traced(|| rig.create(plan::table([&wq])))?;
    assert!(trace.0.is_empty());
    refused(Errno::EBUSY, || rig.destroy(&wq))?;
    let ((), trace) = traced(|| rig.destroy(&table).and_then(|()| rig.destroy(&wq)))?;
    assert_eq!(trace.names(), ["destroy_dma_region"]);
    assert_eq!(trace.0[0].request("region"), made.0[0].reply("region"));
    assert_eq!(kernel::own_pinned_kib()?, pinned);
    Ok(())
}

fn rss_qp_steers_to_its_queues() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    for count in [1, 4, TABLE_ENTRIES] {
        let receivers = rig.receivers(count)?;
        let plan = plan::rss_qp(&rig.pd, &receivers.table);
        let key = hex(plan.input.rx_hash_key);
        let (qp, trace) = traced(|| rig.create(plan))?;
        assert_eq!(trace.0.len(), count + 1);
        assert_eq!(qp.driver.num_entries, count as u64);
        for (entry, create) in qp.driver.entries.iter().zip(trace.named("create_wq_obj")) {
            assert_eq!(create.request("wq_type"), wq_type::RECEIVE);
            assert_eq!(create.reply("wq_id"), u64::from(entry.wqid));
            assert_eq!(create.reply("cq_id"), u64::from(entry.cqid));
        }
        expect_steering(&trace, &Vec::from_iter(0..count));
        assert_eq!(trace.only("config_vport_rx").0["request"]["hash_key"], key);

        let ((), trace) = traced(|| rig.destroy(&qp))?;
        assert_eq!(trace.0[0].request("rx_enable"), 0);
        assert_eq!(trace.names()[1..], vec!["destroy_wq_obj"; count]);
    }
    Ok(())
}

fn rss_qp_receives_a_frame_and_an_event() -> Result<()> {
    const ONE_SGE_AND_SMALL_OOB: u64 = (1 | 2 << 8) << 32;
    const WQE_BYTES: u64 = 32;

    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    let channel = rig.create_comp_channel()?;
    let cq = rig.create(plan::cq(rig::RING_ENTRIES).with(|p| {
        p.request.comp_channel = channel.as_raw_fd();
        p.request.user_handle = 0x5eed;
    }))?;
    let mut wq = rig.create(plan::wq(&rig.pd, &cq))?;
    let table = rig.create(plan::table([&wq]))?;
    let ids = rig.create(plan::rss_qp(&rig.pd, &table))?.driver.entries[0];
    let mr = rig.create(plan::mr(&rig.pd, plan::buffer(plan::PAGE)))?;

    let key_and_length = u64::from(mr.core.lkey) | (plan::PAGE as u64) << 32;
    let wqe = [ONE_SGE_AND_SMALL_OOB, 0, mr.rings[0].addr(), key_and_length];
    wq.rings[0].write(0, wqe.as_bytes());
    let doorbell = rig.map_doorbell()?;
    doorbell.write(rig::CQ_DOORBELL, rig::arm(ids.cqid));
    doorbell.write(rig::RQ_DOORBELL, WQE_BYTES << 32 | u64::from(ids.wqid));

    let peer = stock::beside(1);
    // Nothing answers, so only the arrival of the peer's frame counts.
    let _ = system::run(&format!("{peer} ping -c 1 -W 0.1 -b 192.0.2.255"));
    assert_eq!(channel.next(PATIENCE)?.map(|e| e.cq_handle), Some(0x5eed));
    let peer_mac = Device::ethernet(1)?.model()?.objects("ports")?[0]["mac"].take();
    let source = hex(mr.rings[0].to_vec()[6..12].iter().copied());
    assert_eq!(
        peer_mac.as_str().map(|mac| mac.replace(':', "")),
        Some(source)
    );
    Ok(())
}

fn rss_requests_that_cannot_work_are_refused() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    let receivers = rig.receivers(1)?;
    let rss = || plan::rss_qp(&rig.pd, &receivers.table);
    refused(Errno::EINVAL, || rig.create(rss()))?;
    rig.raw_qp()?;

    for function in [0, mana::RX_HASH_FUNC_TOEPLITZ << 1] {
        let unknown_hash = rss().with(|p| p.input.rx_hash_function = function);
        refused(Errno::EINVAL, || rig.create(unknown_hash))?;
    }
    let oversized = plan::table([&receivers.wqs[0]; 2 * TABLE_ENTRIES]);
    refused(Errno::EINVAL, || {
        rig.create(plan::rss_qp(&rig.pd, &rig.create(oversized)?))
    })?;

    rig.create(rss())?;
    let second = plan::rss_qp(&rig.pd, &rig.receivers(1)?.table);
    refused(Errno::EBUSY, || rig.create(second))
}

fn a23_long_hash_key_is_refused() -> Result<()> {
    let _ports = free_ports()?;
    let model = model()?;
    let before = rig::snapshot()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    for length in [41, 4096, u32::MAX] {
        let rss = plan::rss_qp(&rig.pd, &rig.receivers(2)?.table);
        let (error, trace) = traced(|| {
            Ok(rig
                .create(rss.with(|p| p.input.rx_hash_key_len = length))
                .err())
        })?;
        assert_eq!(error, Some(Errno::EINVAL));
        assert!(trace.named("config_vport_rx").is_empty());
        assert_eq!(model.object_counts()?["wq"], 1);
    }
    drop(rig);
    before.expect_again(&model)
}

fn a24_two_wqs_cannot_share_a_cq() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    let before = rig::snapshot()?;
    let cq = rig.new_cq()?;
    let new_wq = || rig.create(plan::wq(&rig.pd, &cq));
    let wqs = [new_wq()?, new_wq()?];
    let table = rig.create(plan::table(&wqs))?;
    let mut log = kernel::Log::watch()?;
    refused(Errno::EINVAL, || rig.create(plan::rss_qp(&rig.pd, &table)))?;
    assert_eq!(log.take()?, [""; 0]);

    rig.destroy(&table)?;
    wqs.iter().try_for_each(|wq| rig.destroy(wq))?;
    rig.destroy(&cq)?;
    before.expect_again(&model()?)
}

fn b13_wq_may_fill_several_slots() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    let wqs = rig.receivers(4)?.wqs;
    let slots = [0, 1, 2, 0, 1, 2, 0, 1];
    let table = rig.create(plan::table(slots.map(|slot| &wqs[slot])))?;
    let (qp, trace) = traced(|| rig.create(plan::rss_qp(&rig.pd, &table)))?;

    let queues = trace.named("create_wq_obj");
    assert_eq!(queues.len(), 3);
    expect_steering(&trace, &slots);
    assert_eq!(qp.driver.num_entries, slots.len() as u64);
    for (entry, slot) in qp.driver.entries.iter().zip(slots) {
        assert_eq!(queues[slot].reply("wq_id"), u64::from(entry.wqid));
        assert_eq!(queues[slot].reply("cq_id"), u64::from(entry.cqid));
    }
    let ((), trace) = traced(|| rig.destroy(&qp))?;
    assert_eq!(trace.named("destroy_wq_obj").len(), 3);
    Ok(())
}

fn b14_hash_key_is_whole_or_absent() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    rig.raw_qp()?;
    let receivers = rig.receivers(2)?;
    let with_key = |length| {
        rig.create(plan::rss_qp(&rig.pd, &receivers.table).with(|p| {
            p.input.rx_hash_key_len = length;
            // DPDK sets a field mask, which the device has no use for.
            p.input.rx_hash_fields_mask = 0xff;
        }))
    };
    refused(Errno::EINVAL, || with_key(1))?;
    refused(Errno::EINVAL, || with_key(39))?;

    let (_, trace) = traced(|| with_key(0))?;
    let key = trace.only("config_vport_rx").0["request"]["hash_key"].clone();
    let kernels = system::read("/proc/sys/net/core/netdev_rss_key")?.replace(':', "");
    assert_eq!(key, kernels[..80]);
    Ok(())
}

fn b14_port_with_a_larger_table_steers_too() -> Result<()> {
    rig::with_setting("rss_entries", 256, || {
        let rig = Rig::ethernet()?;
        rig.raw_qp()?;
        let receivers = rig.receivers(4)?;
        let (qp, trace) = traced(|| rig.create(plan::rss_qp(&rig.pd, &receivers.table)))?;
        expect_steering(&trace, &[0, 1, 2, 3]);
        Ok(rig.destroy(&qp)?)
    })
}

fn b18_wq_limits_are_true() -> Result<()> {
    let rig = Rig::ethernet()?;
    let limits = rig.query_device()?;
    let create = |change: &dyn Fn(&mut CreateWq)| {
        rig.create(plan::wq(&rig.pd, &rig.cq).with(|p| change(&mut p.request)))
    };
    create(&|wq| (wq.max_wr, wq.max_sge) = (limits.max_qp_wr, limits.max_sge))?;
    refused(Errno::EINVAL, || {
        create(&|wq| wq.max_wr = limits.max_qp_wr + 1)
    })?;
    refused(Errno::EINVAL, || {
        create(&|wq| wq.max_sge = limits.max_sge + 1)
    })?;
    refused(Errno::EOPNOTSUPP, || create(&|wq| wq.wq_type = 1))?;
    refused(Errno::EOPNOTSUPP, || create(&|wq| wq.create_flags = 1))
}
