// SPDX-License-Identifier: GPL-2.0

//! Driving the unchanged programs of rdma-core, perftest and DPDK.

pub mod clients;
mod process;
mod testpmd;

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{ensure, Context, Result};

pub use process::Process;
pub use testpmd::Testpmd;

use crate::{system, Device, Model};

/// The network namespace that holds the second adapter's netdev. With both netdevs in one
/// namespace the kernel would treat the peer as local, and nothing would cross the wire.
pub const PEER_NAMESPACE: &str = "peer";

/// The words that run a command in the network namespace of an adapter's netdevs.
pub fn beside(adapter: u32) -> String {
    match adapter {
        1 => format!("ip netns exec {PEER_NAMESPACE}"),
        _ => String::new(),
    }
}

/// Runs `action` on a thread in [`PEER_NAMESPACE`]. A socket that it opens stays there.
pub fn in_peer_namespace<T: Send>(action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let namespace = File::open(format!("/run/netns/{PEER_NAMESPACE}"))?;
    let enter_and_act = || {
        // SAFETY: `setns` takes no pointer, and moves only this thread.
        let entered = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
        ensure!(entered == 0, std::io::Error::last_os_error());
        action()
    };
    std::thread::scope(|scope| scope.spawn(enter_and_act).join()).expect("the action panicked")
}

/// The name of an adapter's netdev for a port (from 1), in whichever namespace it is.
pub fn netdev(adapter: u32, port: u8) -> Result<String> {
    if beside(adapter).is_empty() {
        return Device::ethernet(adapter)?.netdev(port);
    }
    let function = crate::device::pci_functions()
        .into_iter()
        .nth(adapter as usize);
    let directory = function.context("no such adapter")?.join("net");
    let (beside, directory, index) = (beside(adapter), directory.display(), port - 1);
    let found = system::run(&format!(
        "{beside} grep -rlx --include=dev_port {index} {directory}"
    ))?;
    let name = found.trim().rsplit('/').nth(1);
    Ok(name.context("no such netdev")?.to_owned())
}

/// Takes an adapter's netdev for a port (from 1) down.
pub fn take_down(adapter: u32, port: u8) -> Result<()> {
    let (beside, netdev) = (beside(adapter), netdev(adapter, port)?);
    system::run(&format!("{beside} ip link set {netdev} down")).map(drop)
}

/// An IP version, which picks a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4-mapped GIDs.
    Ipv4,
    /// Global IPv6 GIDs.
    Ipv6,
}

/// One end of a connection.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its RDMA device.
    pub device: Device,
    /// The index of `address` in the device's GID table.
    pub gid_index: u8,
    /// Its IP address.
    pub address: IpAddr,
}

impl Host {
    /// The RoCE device of an adapter, with an address of that family.
    pub fn new(adapter: u32, family: Family) -> Result<Self> {
        Self::on(Device::roce(adapter)?, family)
    }

    /// Any RoCE device, with an address of that family.
    pub fn on(device: Device, family: Family) -> Result<Self> {
        let (gid_index, address) = device.gid(family == Family::Ipv4)?;
        Ok(Self {
            device,
            gid_index,
            address,
        })
    }

    /// The model's first two adapters. Skips the test on real hardware.
    pub fn pair(family: Family) -> Result<[Self; 2]> {
        Model::adapter(0)?;
        Ok([Self::new(0, family)?, Self::new(1, family)?])
    }

    /// Starts a program in this host's network namespace.
    pub fn start(&self, command: &str) -> Result<Process> {
        Process::start(self.device.adapter, command)
    }
}

/// The RoCE frames that an adapter has sent and received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frames {
    /// Put on the wire.
    pub sent: u64,
    /// Taken from the wire.
    pub received: u64,
}

impl Frames {
    /// The totals so far.
    pub fn count(model: &Model) -> Result<Self> {
        let frames = model.stats()?["frames"].take();
        Ok(Self {
            sent: frames["roce_out"].as_u64().context("roce_out")?,
            received: frames["roce_in"].as_u64().context("roce_in")?,
        })
    }

    /// Runs `traffic` and returns the frames that it caused.
    pub fn during(model: &Model, traffic: impl FnOnce() -> Result<()>) -> Result<Self> {
        let before = Self::count(model)?;
        traffic()?;
        let after = Self::count(model)?;
        Ok(Self {
            sent: after.sent - before.sent,
            received: after.received - before.received,
        })
    }

    /// Fails unless at least so many frames went each way.
    pub fn expect_at_least(self, least: Self) -> Result<()> {
        ensure!(
            self.sent >= least.sent && self.received >= least.received,
            "the wire carried {self:?}, but the traffic needs {least:?}"
        );
        Ok(())
    }
}
