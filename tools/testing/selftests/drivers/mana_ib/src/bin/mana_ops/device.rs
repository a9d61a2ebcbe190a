// SPDX-License-Identifier: GPL-2.0

//! Probe, removal and the attributes of both devices.

use mana_selftests::ktap::Test;
use mana_selftests::model::mr_type;
use mana_selftests::uverbs::*;
use mana_selftests::{system, tests, Device, Result, Session, Trace};

use crate::rig::{self, model, reprobe_at_end};

const RAW_PACKET_IP_CHECKSUM: u32 = 1 << 2;
const PD_FLAG_PHYSICAL_REGIONS: u64 = 1 << 0;
const GSI_QKEY: u64 = 0x8001_0000;

pub fn tests() -> Vec<Test> {
    tests![
        dpdk_can_tell_the_devices_apart,
        b19_both_devices_have_guids,
        b19_windows_and_rss_are_advertised,
        b19_limits_do_not_turn_negative,
        roce_limits_come_from_the_adapter,
        ethernet_limits_come_from_the_resource_query,
        adapter_without_features_has_one_port_and_no_device_counters,
        a19_probe_brings_up_the_management_qp,
    ]
}

/// Probes `device` again, and returns the commands of its removal and its probe.
fn reprobe(device: &Device) -> Result<Trace> {
    let (result, trace) = model()?.watch(|| device.rebind(|| Ok(())))?;
    result.map(|()| trace)
}

fn override_reply(command: &str, fields: &[(&str, u32)]) -> Result<()> {
    fields.iter().try_for_each(|(field, value)| {
        model()?.fault(&format!(
            "command={command} action=override field={field} value={value}"
        ))
    })
}

fn dpdk_can_tell_the_devices_apart() -> Result<()> {
    let (roce, ethernet) = (Session::roce()?, Session::ethernet()?);
    let (roce, ethernet) = (roce.query_device()?, ethernet.query_device()?);
    assert_eq!((roce.vendor_id, ethernet.vendor_id), (0x1414, 0x1414));
    assert_eq!((roce.vendor_part_id, roce.raw_packet_caps), (3, 0));
    assert_eq!(ethernet.vendor_part_id, 2);
    assert_eq!(ethernet.raw_packet_caps, RAW_PACKET_IP_CHECKSUM);
    Ok(())
}

fn b19_both_devices_have_guids() -> Result<()> {
    let (roce, ethernet) = (Session::roce()?, Session::ethernet()?);
    let mac = rig::mac_of(&roce.device.netdev(1)?)?;
    let eui64 = [
        mac[0] ^ 2,
        mac[1],
        mac[2],
        0xff,
        0xfe,
        mac[3],
        mac[4],
        mac[5],
    ];
    let (roce, ethernet) = (roce.query_device()?, ethernet.query_device()?);
    assert_eq!(roce.node_guid.to_ne_bytes(), eui64);
    assert_ne!(ethernet.node_guid, 0);
    assert_ne!(roce.sys_image_guid, 0);
    assert_eq!(ethernet.sys_image_guid, roce.sys_image_guid);
    Ok(())
}

fn b19_windows_and_rss_are_advertised() -> Result<()> {
    assert_ne!(Session::roce()?.query_device()?.max_mw, 0);
    let ethernet = Session::ethernet()?.query_device()?;
    assert_eq!(ethernet.rss_supported_qpts, 1 << qp_type::RAW_PACKET);
    assert_eq!(ethernet.max_rwq_indirection_table_size, 64);
    assert_ne!(ethernet.max_rwq_indirection_tables, 0);
    assert_ne!(ethernet.max_wq_type_rq, 0);
    Ok(())
}

fn b19_limits_do_not_turn_negative() -> Result<()> {
    let device = Device::roce(0)?;
    let fields = ["max_qp", "max_cq", "max_mr", "max_pd", "max_mw"];
    override_reply("get_adapter_cap", &fields.map(|field| (field, u32::MAX)))?;
    let _restore = reprobe_at_end(&device);
    reprobe(&device)?;
    // The verbs API holds these in signed integers.
    let got = Session::roce()?.query_device()?;
    let limits = [
        got.max_qp,
        got.max_cq,
        got.max_mr,
        got.max_pd,
        got.max_res_rd_atom,
    ];
    assert_eq!(limits.map(|limit| limit as i32), [i32::MAX; 5]);
    assert!(got.max_mw as i32 >= 0);
    Ok(())
}

fn roce_limits_come_from_the_adapter() -> Result<()> {
    let device = Device::roce(0)?;
    let limits = [
        ("max_qp", 1001),
        ("max_cq", 1002),
        ("max_mr", 1003),
        ("max_pd", 1004),
        ("max_recv_sge", 9),
        ("max_requester_sq_size", 3000 * 512),
        ("max_requester_rq_size", 2000 * 256),
    ];
    override_reply("get_adapter_cap", &limits)?;
    let _restore = reprobe_at_end(&device);
    reprobe(&device)?;
    let got = Session::roce()?.query_device()?;
    assert_eq!(
        [got.max_qp, got.max_cq, got.max_mr, got.max_pd],
        [1001, 1002, 1003, 1004]
    );
    assert_eq!([got.max_sge, got.max_sge_rd, got.max_qp_wr], [9, 9, 2000]);
    assert_eq!(got.max_res_rd_atom, got.max_qp_rd_atom * 1001);
    assert_eq!(got.page_size_cap & 0x3f_ffff, 0x3f_f000);
    assert_eq!(got.atomic_cap, 0);
    Ok(())
}

fn ethernet_limits_come_from_the_resource_query() -> Result<()> {
    let device = Device::ethernet(0)?;
    let limits = [
        ("max_sq", 102),
        ("max_rq", 101),
        ("max_cq", 103),
        ("max_mst", 104),
    ];
    override_reply("query_max_resources", &limits)?;
    let _restore = reprobe_at_end(&device);
    assert_eq!(reprobe(&device)?.named("query_max_resources").len(), 1);
    let got = Session::ethernet()?.query_device()?;
    assert_eq!([got.max_qp, got.max_cq, got.max_mr], [101, 103, 104]);
    assert_eq!([got.max_qp_wr, got.max_cqe, got.max_sge], [2048, 2048, 15]);
    assert_eq!(got.page_size_cap, 0x3f_f000);
    let netdevs = system::list(device.function.join("net"));
    assert_eq!(usize::from(got.phys_port_cnt), netdevs.len());
    Ok(())
}

fn adapter_without_features_has_one_port_and_no_device_counters() -> Result<()> {
    let device = Device::roce(0)?;
    override_reply("get_adapter_cap", &[("features", 0)])?;
    let _restore = reprobe_at_end(&device);
    let trace = reprobe(&device)?;
    assert_eq!(trace.only("create_adapter").request("features"), 0);
    assert_eq!(trace.named("config_mac_addr").len(), 1);
    assert_eq!(device.port_count(), 1);
    assert!(!device.path("hw_counters").exists());
    assert!(device.path("ports/1/hw_counters").exists());
    Ok(())
}

/// The core's management layer is the one user of physical regions and of a Q_Key.
fn a19_probe_brings_up_the_management_qp() -> Result<()> {
    let before = rig::snapshot()?;
    let trace = reprobe(&Device::roce(0)?)?;
    let pd = trace.only("create_pd");
    assert_eq!(pd.request("flags"), PD_FLAG_PHYSICAL_REGIONS);
    let mr = trace.only("create_mr");
    assert_eq!(mr.request("mr_type"), mr_type::PHYSICAL);
    assert_eq!(mr.request("pd_handle"), pd.reply("pd_handle"));
    let kind = trace.only("create_ud_qp").request("qp_type");
    assert_eq!(kind, u64::from(qp_type::GSI));
    let changes = trace.named("set_qp_state");
    assert!(changes.iter().any(|c| c.request("qkey") == GSI_QKEY));
    assert_eq!(rig::live("qps", "type", "gsi")?["state"], "rts");
    before.expect_again(&model()?)
}
