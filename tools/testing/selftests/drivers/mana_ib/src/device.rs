// SPDX-License-Identifier: GPL-2.0

//! Finding an adapter's two RDMA devices and its netdevs.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::system::{self, Undo};
use crate::{note, skip, Model};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The sysfs directories of the MANA functions, in the order in which the model numbers them.
pub fn pci_functions() -> Vec<PathBuf> {
    let is_mana = |path: &PathBuf| {
        let id = |file| system::read(path.join(file)).unwrap_or_default();
        id("vendor") == "0x1414" && matches!(&*id("device"), "0x00b9" | "0x00ba" | "0x00c1")
    };
    let names = system::list(PCI_DEVICES).into_iter();
    let paths = names.map(|name| Path::new(PCI_DEVICES).join(name));
    paths.filter(is_mana).collect()
}

/// The GID of an IP address.
pub fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// One of the two RDMA devices of an adapter.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its present name, such as `mana_0`.
    pub name: String,
    /// The number of its adapter.
    pub adapter: u32,
    /// The sysfs directory of its PCI function.
    pub function: PathBuf,
}

impl Device {
    /// The RoCE device of an adapter, usually `mana_N`. Skips the test if there is none.
    pub fn roce(adapter: u32) -> Result<Self> {
        Self::find(adapter, true)
    }

    /// The raw Ethernet device of an adapter, usually `manae_N`. Skips the test if there is none.
    pub fn ethernet(adapter: u32) -> Result<Self> {
        Self::find(adapter, false)
    }

    fn find(adapter: u32, roce: bool) -> Result<Self> {
        let Some(function) = pci_functions().into_iter().nth(adapter as usize) else {
            skip!("no adapter {adapter}");
        };
        // udev may rename the devices, but only the RoCE one has a GID table.
        let has_gids = |name: &str| system::device_path(name).join("ports/1/gids/0").exists();
        let mut names = system::list(function.join("infiniband")).into_iter();
        let Some(name) = names.find(|name| has_gids(name) == roce) else {
            let kind = if roce { "RoCE" } else { "Ethernet" };
            // The model's adapters have both, unless the test was misconfigured.
            anyhow::ensure!(!Model::is_present(), "adapter {adapter}: no {kind} device");
            skip!("adapter {adapter} has no {kind} device");
        };
        Ok(Self {
            name,
            adapter,
            function,
        })
    }

    /// The model of its adapter. Skips the test on real hardware.
    pub fn model(&self) -> Result<Model> {
        Model::adapter(self.adapter)
    }

    /// The path of a file under its sysfs directory.
    pub fn path(&self, file: &str) -> PathBuf {
        system::device_path(&self.name).join(file)
    }

    /// Reads a file under its sysfs directory.
    pub fn read(&self, file: &str) -> Result<String> {
        system::read(self.path(file))
    }

    /// The number of its ports.
    pub fn port_count(&self) -> u8 {
        system::list(self.path("ports")).len() as u8
    }

    /// The adapter's own netdev for a port (from 1), which must be in this network namespace.
    pub fn netdev(&self, port: u8) -> Result<String> {
        let directory = self.function.join("net");
        let is_port = |name: &String| {
            system::read(directory.join(name).join("dev_port"))
                .is_ok_and(|index| index == (port - 1).to_string())
        };
        let name = system::list(&directory).into_iter().find(is_port);
        name.with_context(|| format!("{} has no netdev for port {port}", self.name))
    }

    /// The valid GIDs of a port, with their indices. IPv4 addresses are unmapped.
    pub fn gids(&self, port: u8) -> Vec<(u8, IpAddr)> {
        let table = self.path(&format!("ports/{port}/gids"));
        let entry = |index: String| {
            let gid: Ipv6Addr = system::read(table.join(&index)).ok()?.parse().ok()?;
            (!gid.is_unspecified()).then_some((index.parse().ok()?, gid.to_canonical()))
        };
        system::list(&table).into_iter().filter_map(entry).collect()
    }

    /// Whether port 1's GID table has `address`.
    pub fn lists_gid(&self, address: &str) -> bool {
        self.gids(1).iter().any(|gid| gid.1.to_string() == address)
    }

    /// Waits until port 1's GID table and the model both do, or do not, have `address`.
    pub fn wait_for_gid(&self, address: &str, present: bool) -> Result<()> {
        let model = self.model()?;
        system::wait_for(&format!("GID {address} to be present: {present}"), || {
            let known = model.objects("gids")?.contains(&address.into());
            Ok(self.lists_gid(address) == present && known == present)
        })
    }

    /// The index and address of port 1's first IPv4 GID, or of its first global IPv6 one.
    pub fn gid(&self, ipv4: bool) -> Result<(u8, IpAddr)> {
        let fits = |(_, address): &(u8, IpAddr)| match address {
            IpAddr::V4(_) => ipv4,
            IpAddr::V6(address) => !ipv4 && address.segments()[0] != 0xfe80,
        };
        let find = || self.gids(1).into_iter().find(fits);
        if Model::is_present() {
            // The core fills the table in the background after an address is added.
            system::wait_for("a GID", || Ok(find().is_some()))?;
        }
        match find() {
            Some(gid) => Ok(gid),
            None => skip!("{} has no such address", self.name),
        }
    }

    /// Takes the adapter's netdevs down, which frees its ports for raw QPs, until the guard is
    /// dropped. Declare the guard before the QPs. Skips the test on real hardware.
    pub fn take_netdevs_down(&self) -> Result<Undo<impl FnMut()>> {
        let restore = borrow_network()?;
        for netdev in system::list(self.function.join("net")) {
            system::run(&format!("ip link set {netdev} down"))?;
        }
        Ok(restore)
    }

    /// Unbinds the driver from this device and binds it again.
    pub fn rebind(&self, while_unbound: impl FnOnce() -> Result<()>) -> Result<()> {
        let is_roce = self.path("ports/1/gids/0").exists();
        let prefix = if is_roce { "mana.rdma." } else { "mana.eth." };
        let mut children = system::list(&self.function).into_iter();
        let auxiliary = children.find(|name| name.starts_with(prefix));
        let auxiliary = auxiliary.context("no auxiliary device")?;
        let driver = fs::canonicalize(self.function.join(&auxiliary).join("driver"))?;
        system::write(driver.join("unbind"), &auxiliary)?;
        let result = while_unbound();
        system::write(driver.join("bind"), &auxiliary)?;
        result
    }
}

/// Lets a test disturb the network, which is restored when the guard is dropped.
///
/// Skips the test on real hardware.
pub fn borrow_network() -> Result<Undo<impl FnMut()>> {
    if !Model::is_present() {
        skip!("would disturb the network");
    }
    Ok(Undo(|| {
        if let Err(error) = system::run("mana-net") {
            note!("{error:#}");
        }
    }))
}
