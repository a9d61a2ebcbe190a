// SPDX-License-Identifier: GPL-2.0

//! Port attributes, GIDs and port events.

use std::net::IpAddr;

use mana_selftests::device::borrow_network;
use mana_selftests::ktap::Test;
use mana_selftests::system::{self, run, Undo};
use mana_selftests::uverbs::*;
use mana_selftests::{plan, tests, Device, Model, Result, Session};

use crate::rig::{self, hex, model, refused, traced, Rig};

const CM_SUPPORTED: u32 = 1 << 16;
const LINK_LAYER_ETHERNET: u8 = 2;
const PHYS_LINK_UP: u8 = 5;
/// What RoCE v2 may add to a payload, from the IP header to the ICRC.
const ROCE_HEADERS: u32 = 96;

pub fn tests() -> Vec<Test> {
    tests![
        every_port_is_ethernet_with_the_default_pkey,
        only_roce_ports_have_gids,
        gids_follow_the_addresses,
        gid_that_the_device_refuses_is_not_listed,
        second_roce_port_has_its_own_path_and_no_cm,
        a27_roce_messages_reach_16_mib,
        a28_rate_follows_the_link,
        b30_every_port_has_a_rate,
        b31_one_event_for_each_change_of_link,
        b32_active_mtu_leaves_room_for_headers,
    ]
}

fn sessions() -> Result<[Session; 2]> {
    Ok([Session::roce()?, Session::ethernet()?])
}

fn every_port_is_ethernet_with_the_default_pkey() -> Result<()> {
    for session in sessions()? {
        let count = session.query_device()?.phys_port_cnt;
        for port in 1..=count {
            let attributes = session.query_port(port)?;
            assert_eq!(attributes.link_layer, LINK_LAYER_ETHERNET);
            assert_eq!(attributes.max_mtu, mtu::MTU_4096);
            assert_eq!(attributes.pkey_tbl_len, 1);
            let pkey = session.device.read(&format!("ports/{port}/pkeys/0"))?;
            assert_eq!(pkey, "0xffff");
        }
        refused(Errno::EINVAL, || session.query_port(0))?;
        refused(Errno::EINVAL, || session.query_port(count + 1))?;
    }
    Ok(())
}

fn query_gid(session: &Session, gid_index: u8) -> Result<GidEntry, Errno> {
    session.send(&QueryGid {
        port_num: 1,
        gid_index: gid_index.into(),
        flags: 0,
    })
}

fn only_roce_ports_have_gids() -> Result<()> {
    let [roce, ethernet] = sessions()?;
    assert_eq!(ethernet.query_port(1)?.gid_tbl_len, 0);
    refused(Errno::EINVAL, || query_gid(&ethernet, 0))?;
    assert_eq!(ethernet.query_port(1)?.port_cap_flags & CM_SUPPORTED, 0);

    assert_eq!(roce.query_port(1)?.gid_tbl_len, 16);
    assert_ne!(roce.query_port(1)?.port_cap_flags & CM_SUPPORTED, 0);
    let (index, address) = roce.device.gid(true)?;
    let entry = query_gid(&roce, index)?;
    assert_eq!(IpAddr::from(entry.gid).to_canonical(), address);
    assert_eq!(entry.gid_type, gid_type::ROCE_V2);
    Ok(())
}

fn gids_follow_the_addresses() -> Result<()> {
    let device = Device::roce(0)?;
    // Skips on real hardware before an address is added.
    device.model()?;
    let netdev = device.netdev(1)?;
    for (address, options) in [("198.51.100.7", ""), ("2001:db8:7::7", "nodad")] {
        run(&format!("ip address add {address} dev {netdev} {options}"))?;
        device.wait_for_gid(address, true)?;
        run(&format!("ip address flush to {address} dev {netdev}"))?;
        device.wait_for_gid(address, false)?;
    }
    Ok(())
}

fn gid_that_the_device_refuses_is_not_listed() -> Result<()> {
    let (model, device) = (model()?, Device::roce(0)?);
    let netdev = device.netdev(1)?;
    let _flush = Undo(|| {
        drop(run(&format!(
            "ip address flush to 198.51.100.0/24 dev {netdev}"
        )))
    });
    model.fault("command=config_ip_addr action=fail count=all")?;
    run(&format!("ip address add 198.51.100.8 dev {netdev}"))?;
    model.wait_for_fault()?;
    model.clear()?;
    // The core handles addresses in order, so the first has been dealt with once this is listed.
    run(&format!("ip address add 198.51.100.9 dev {netdev}"))?;
    device.wait_for_gid("198.51.100.9", true)?;
    device.wait_for_gid("198.51.100.8", false)
}

fn second_roce_port_has_its_own_path_and_no_cm() -> Result<()> {
    let _network = borrow_network()?;
    let rig = Rig::roce()?;
    rig::need_second_port(&rig.device)?;
    let netdev = rig.device.netdev(2)?;
    let _down = Undo(|| {
        drop(run(&format!("ip address flush dev {netdev}")));
        drop(run(&format!("ip link set {netdev} down")));
    });
    run(&format!("ip link set {netdev} down"))?;
    assert_eq!(rig.query_port(2)?.state, port_state::DOWN);
    assert_eq!(rig.query_port(1)?.state, port_state::ACTIVE);
    run(&format!("ip link set {netdev} up"))?;
    run(&format!("ip address add 198.51.100.2/24 dev {netdev}"))?;
    assert_eq!(rig.query_port(2)?.state, port_state::ACTIVE);
    assert_eq!(rig.query_port(2)?.port_cap_flags & CM_SUPPORTED, 0);

    let gid = || rig.device.gids(2).into_iter().find(|gid| gid.1.is_ipv4());
    system::wait_for("a GID on port 2", || Ok(gid().is_some()))?;
    let qp = rig.rc_qp()?;
    let [mut init, mut rtr, _] = plan::connect(&qp, qp_type::RC, gid().unwrap());
    (init.port_num, rtr.dest.port_num) = (2, 2);
    rig.send(&init)?;
    let (_, trace) = traced(|| rig.send(&rtr))?;
    let mac = hex(rig::mac_of(&netdev)?.into_iter().rev());
    assert_eq!(trace.only("set_qp_state").0["request"]["src_mac"], mac);
    Ok(rig.destroy(&qp)?)
}

fn a27_roce_messages_reach_16_mib() -> Result<()> {
    assert_eq!(Session::roce()?.query_port(1)?.max_msg_sz, 16 << 20);
    Ok(())
}

#[track_caller]
fn expect_rate(device: Device, gigabits: &str) -> Result<()> {
    let rate = device.read("ports/1/rate")?;
    assert!(rate.starts_with(&format!("{gigabits} Gb/sec")), "{rate}");
    Ok(())
}

fn a28_rate_follows_the_link() -> Result<()> {
    rig::with_setting("link_mbps", 25_000, || expect_rate(Device::roce(0)?, "25"))?;
    expect_rate(Device::roce(0)?, "100")
}

fn b30_every_port_has_a_rate() -> Result<()> {
    let check_every_port = || {
        for session in sessions()? {
            for port in 1..=session.device.port_count() {
                let rate = session.device.read(&format!("ports/{port}/rate"))?;
                assert!(rate.contains("Gb/sec"), "{rate}");
                let attributes = session.query_port(port)?;
                assert!(attributes.active_width != 0 && attributes.active_speed != 0);
            }
        }
        Ok(())
    };
    check_every_port()?;
    if Model::is_present() {
        expect_rate(Device::ethernet(0)?, "100")?;
        // This adapter does not tell its speed.
        rig::with_setting("link_mbps", 0, check_every_port)?;
    }
    Ok(())
}

/// Takes port 1 down and up twice through `set`, and checks what both devices say.
///
/// A repeated event would be taken for that of the next change, and fail.
fn expect_one_event_each(set: impl Fn(&str) -> Result<()>) -> Result<()> {
    let sessions = sessions()?;
    let down = ("down", event::PORT_ERR, port_state::DOWN);
    let up = ("up", event::PORT_ACTIVE, port_state::ACTIVE);
    for (word, event_type, state) in [down, up, down, up] {
        set(word)?;
        for session in &sessions {
            let event = loop {
                let event = session.wait_for_event(&[event::PORT_ERR, event::PORT_ACTIVE])?;
                if event.element == 1 {
                    break event;
                }
            };
            let (name, port) = (&session.device.name, session.query_port(1)?);
            assert_eq!(event.event_type, event_type, "{name}, {word}");
            assert_eq!(port.state, state, "{name}, {word}");
            assert_eq!(port.phys_state == PHYS_LINK_UP, word == "up");
        }
    }
    Ok(())
}

/// Cuts and restores the wire.
pub fn expect_events_of_the_wire() -> Result<()> {
    let model = model()?;
    let _link = Undo(|| drop(model.ask("link state=up")));
    expect_one_event_each(|state| model.ask(&format!("link state={state}")).map(drop))
}

fn b31_one_event_for_each_change_of_link() -> Result<()> {
    let _network = borrow_network()?;
    let netdev = Device::roce(0)?.netdev(1)?;
    expect_one_event_each(|state| run(&format!("ip link set {netdev} {state}")).map(drop))?;
    expect_events_of_the_wire()
}

fn b32_active_mtu_leaves_room_for_headers() -> Result<()> {
    // The MTU of a netdev that is down changes without rebuilding its queues.
    let session = Session::roce()?;
    let _network = session.device.take_netdevs_down()?;
    let netdev = session.device.netdev(1)?;
    let set_mtu = |bytes: u32| run(&format!("ip link set {netdev} mtu {bytes}"));
    let _mtu = Undo(|| drop(set_mtu(1500)));
    for (payload, step) in [
        (1024, mtu::MTU_1024),
        (2048, mtu::MTU_2048),
        (4096, mtu::MTU_4096),
    ] {
        set_mtu(payload + ROCE_HEADERS)?;
        assert_eq!(session.query_port(1)?.active_mtu, step);
        set_mtu(payload + ROCE_HEADERS - 1)?;
        assert_eq!(session.query_port(1)?.active_mtu, step - 1);
    }
    Ok(())
}
