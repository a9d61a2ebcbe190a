// SPDX-License-Identifier: GPL-2.0

//! Which netdev a RoCE port belongs to. A bond stands in for Azure's netvsc.

use std::fs::File;
use std::io::{Error, Read};
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};
use std::thread;

use mana_selftests::device::borrow_network;
use mana_selftests::ktap::Test;
use mana_selftests::system::{self, run, Undo, PATIENCE};
use mana_selftests::{ensure, stock, tests, Context, Device, Result, Value};

use crate::port::expect_events_of_the_wire;
use crate::rig::{self, hex, model};

const BOND: &str = "mana_bond";
const BOND_ADDRESS: &str = "203.0.113.1";

pub fn tests() -> Vec<Test> {
    tests![
        a08_probe_binds_the_upper_netdev_or_its_own,
        a15_port_follows_the_upper_netdev,
        a17_address_handle_traffic_class_becomes_dscp,
        b31_events_agree_with_the_port_under_a_bond,
        b33_enslaving_during_probe_and_removal_is_not_missed,
    ]
}

/// Makes a bond with an address and no member, until the guard is dropped.
fn add_bond() -> Result<Undo<impl FnMut()>> {
    let network = borrow_network()?;
    // The adapter's MAC address cannot change, so the bond must take it.
    run(&format!(
        "ip link add {BOND} up type bond mode active-backup fail_over_mac active"
    ))?;
    let bond = Undo(move || {
        let _restored_later = &network;
        drop(run(&format!("ip link delete {BOND}")));
    });
    run(&format!("ip address add {BOND_ADDRESS}/24 dev {BOND}"))?;
    Ok(bond)
}

fn enslave(netdev: &str) -> Result<()> {
    run(&format!("ip link set {netdev} down"))?;
    run(&format!("ip link set {netdev} master {BOND}")).map(drop)
}

fn release(netdev: &str) -> Result<()> {
    run(&format!("ip link set {netdev} nomaster")).map(drop)
}

/// The netdev that the RDMA core has for port 1.
fn bound_netdev(device: &Device) -> Result<Value> {
    let links = run(&format!("rdma -j link show {}/1", device.name))?;
    Ok(serde_json::from_str::<Value>(&links)?[0]["netdev"].take())
}

fn a08_probe_binds_the_upper_netdev_or_its_own() -> Result<()> {
    let _bond = add_bond()?;
    let device = Device::roce(0)?;
    let netdev = device.netdev(1)?;
    let (result, trace) = model()?.watch(|| device.rebind(|| enslave(&netdev)))?;
    result?;
    assert_eq!(bound_netdev(&device)?, BOND);
    device.wait_for_gid(BOND_ADDRESS, true)?;
    let mac = hex(rig::mac_of(&netdev)?.into_iter().rev());
    assert_eq!(trace.named("config_mac_addr")[0].0["request"]["mac"], mac);

    device.rebind(|| release(&netdev))?;
    assert_eq!(bound_netdev(&device)?, netdev);
    device.wait_for_gid(BOND_ADDRESS, false)
}

/// Runs `command` so that any work which it queues in the kernel preempts it at once.
fn run_behind_its_work(command: &str) -> Result<()> {
    const WORKER_CPUS: &str = "/sys/devices/virtual/workqueue/cpumask";
    let usual = system::read(WORKER_CPUS)?;
    system::write(WORKER_CPUS, "1")?;
    let result = run(&format!("taskset 1 chrt --idle 0 {command}"));
    system::write(WORKER_CPUS, &usual)?;
    result.map(drop)
}

fn a15_port_follows_the_upper_netdev() -> Result<()> {
    let _bond = add_bond()?;
    let device = Device::roce(0)?;
    let netdev = device.netdev(1)?;
    // Deleting the bond would hang if the driver kept a reference to it.
    for undo in [
        format!("ip link set {netdev} nomaster"),
        format!("ip link delete {BOND}"),
    ] {
        enslave(&netdev)?;
        assert_eq!(bound_netdev(&device)?, BOND);
        device.wait_for_gid(BOND_ADDRESS, true)?;
        // The core updates the GIDs in a work item, which must find the port's new netdev.
        run_behind_its_work(&undo)?;
        assert_eq!(bound_netdev(&device)?, netdev);
        device.wait_for_gid(BOND_ADDRESS, false)?;
    }
    run(&format!("ip link set {netdev} up"))?;
    device.wait_for_gid("192.0.2.1", true)
}

/// A socket that sees the IPv4 packets which reach the peer's netdev.
fn listen_on_the_peer() -> Result<File> {
    stock::in_peer_namespace(|| {
        let protocol = (libc::ETH_P_IP as u16).to_be().into();
        // SAFETY: `socket` takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM, protocol) };
        ensure!(socket >= 0, Error::last_os_error());
        // SAFETY: The descriptor is new, so nothing else owns it.
        Ok(unsafe { File::from_raw_fd(socket) })
    })
}

/// Only the kernel has address handles. The connection manager makes one for its request, which
/// goes to an address that is no GID of the peer, and so reaches the peer's netdev.
fn a17_address_handle_traffic_class_becomes_dscp() -> Result<()> {
    let device = Device::roce(0)?;
    // The request needs a source GID.
    device.gid(true)?;
    let ports = Device::ethernet(1)?.model()?.objects("ports")?;
    let peer_mac = ports[0]["mac"].as_str().context("the peer's MAC")?;
    let neighbour = format!("192.0.2.77 lladdr {peer_mac} dev {}", device.netdev(1)?);
    run(&format!("ip neighbour replace {neighbour}"))?;
    let _neighbour = Undo(|| drop(run(&format!("ip neighbour delete {neighbour}"))));

    let mut socket = listen_on_the_peer()?;
    let mut client = Command::new("ucmatose");
    let client = client
        .args(["-s", "192.0.2.77", "-t", "184"])
        .stdout(Stdio::null());
    let mut client = client.spawn().context("ucmatose")?;
    let _client = Undo(|| drop((client.kill(), client.wait())));

    let mut packet = [0; 24];
    while packet[16..20] != [192, 0, 2, 77] {
        ensure!(system::readable(&socket, PATIENCE), "no request arrived");
        socket.read_exact(&mut packet)?;
    }
    assert_eq!(packet[1] >> 2, 184 >> 2);
    assert_eq!(packet[12..16], [192, 0, 2, 1]);
    assert_eq!(packet[22..24], 4791u16.to_be_bytes());
    Ok(())
}

fn b31_events_agree_with_the_port_under_a_bond() -> Result<()> {
    let _bond = add_bond()?;
    let device = Device::roce(0)?;
    enslave(&device.netdev(1)?)?;
    device.wait_for_gid(BOND_ADDRESS, true)?;
    expect_events_of_the_wire()
}

fn b33_enslaving_during_probe_and_removal_is_not_missed() -> Result<()> {
    let _bond = add_bond()?;
    let (model, device) = (model()?, Device::roce(0)?);
    let netdev = device.netdev(1)?;
    // A driver that missed a change would keep the bond from being deleted.
    let _forget = rig::reprobe_at_end(&device);
    // Each of these commands is held up while the netdev changes hands. The change has to wait if
    // it needs the command channel, and then falls into the following steps.
    for (round, command) in [
        "config_mac_addr",
        "create_adapter",
        "destroy_ud_qp",
        "config_mac_addr",
    ]
    .into_iter()
    .enumerate()
    {
        let joins = round % 2 == 0;
        run(&format!("ip link set {netdev} down"))?;
        model.fault(&format!("command={command} action=delay ms=500"))?;
        thread::scope(|scope| {
            let rebind = scope.spawn(|| device.rebind(|| Ok(())));
            model.wait_for_fault().context(command)?;
            if joins {
                run(&format!("ip link set {netdev} master {BOND}"))?;
            } else {
                release(&netdev)?;
            }
            rebind.join().unwrap()
        })?;
        model.clear()?;
        let expected = if joins { BOND } else { &netdev };
        assert_eq!(bound_netdev(&device)?, expected, "during {command}");
    }
    Ok(())
}
