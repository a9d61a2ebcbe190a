// SPDX-License-Identifier: GPL-2.0

//! Ports: their state, their addresses, and following their network devices.

use crate::{
    fw,
    ManaIb, //
};
use gdma::{
    Kind,
    Port, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_mutex,
        Arc,
        Mutex, //
    },
};
use rdma::{
    device::Ports,
    port::{
        Attributes,
        Gid,
        Mtu,
        Protocol, //
    },
};

const GID_TABLE_SIZE: u16 = 16;
const MAX_MESSAGE_SIZE: u32 = 16 << 20;

/// What is remembered of each port's link.
#[pin_data]
pub(crate) struct Links {
    pub(crate) core: Arc<Ports>,
    kind: Kind,
    /// The RoCE MTU in bytes, for the send path, which cannot afford to look the port up.
    mtus: KVec<Atomic<u32>>,
    /// Whether the core believes the port to be up.
    #[pin]
    reported: Mutex<KVec<bool>>,
}

fn roce_mtu(port: &Port<'_>) -> Mtu {
    Mtu::for_roce(port.netdev().mtu())
}

/// Where the port `number` is in a list of ports. Port 0 is nowhere.
fn index(number: u32) -> usize {
    (number as usize).wrapping_sub(1)
}

impl Links {
    pub(crate) fn new(
        gdma: &gdma::Device,
        core: &Arc<Ports>,
        count: u32,
    ) -> Result<Pin<KBox<Self>>> {
        let (mut mtus, mut states) = (KVec::new(), KVec::new());
        for number in 1..=count {
            mtus.push(Atomic::new(0), GFP_KERNEL)?;
            states.push(gdma.port(number)?.netdev().is_up(), GFP_KERNEL)?;
        }
        let links = pin_init!(Self {
            core: core.clone(),
            kind: gdma.kind(),
            mtus,
            reported <- new_mutex!(states),
        });
        let links: Pin<KBox<Self>> = KBox::pin_init(links, GFP_KERNEL)?;
        for number in 1..=count {
            links.follow(&gdma.port(number)?)?;
        }
        Ok(links)
    }

    /// Whether this device has the port `number`. The adapter may have more.
    pub(crate) fn exists(&self, number: u32) -> bool {
        index(number) < self.mtus.len()
    }

    /// The most bytes that a datagram from the port `number` can carry.
    pub(crate) fn mtu(&self, number: u32) -> Result<u16> {
        Ok(self.mtus.get(index(number)).ok_or(EINVAL)?.load(Relaxed) as u16)
    }

    /// Takes on a RoCE port's MTU, and its GIDs from whichever device has its IP addresses.
    ///
    /// Raw ports are not bound, as the core finds an RDMA device by its network device.
    fn follow(&self, port: &Port<'_>) -> Result {
        let Some(mtu) = self.mtus.get(index(port.number())) else {
            return Ok(());
        };
        if self.kind == Kind::Rdma {
            mtu.store(roce_mtu(port).bytes().into(), Relaxed);
            port.with_upper(|upper| self.core.set_netdev(port.number(), upper))?;
        }
        Ok(())
    }

    /// Sends a port event if the port's state is not what the core last heard.
    pub(crate) fn report_state(&self, port: &Port<'_>) {
        let mut reported = self.reported.lock();
        let is_up = port.netdev().is_up();
        if let Some(reported) = reported.get_mut(index(port.number())) {
            if *reported != is_up && self.core.report(port.number(), is_up) {
                *reported = is_up;
            }
        }
    }
}

impl gdma::PortWatcher for ManaIb {
    fn port_changed(&self, port: &Port<'_>) {
        // After a failed probe the core's device goes before this watcher does.
        if let Some(error) = self.links.follow(port).err().filter(|&e| e != ENODEV) {
            let number = port.number();
            dev_err!(
                self.gdma.parent(),
                "port {number} cannot follow its netdev: {error:?}\n"
            );
        }
        self.links.report_state(port);
    }
}

impl rdma::port::Verbs for ManaIb {
    fn protocol(&self, port: u32) -> Protocol {
        match self.gdma.kind() {
            Kind::Ethernet => Protocol::RawPacket,
            Kind::Rdma => Protocol::Roce {
                gids: GID_TABLE_SIZE,
                // Firmware has one GSI QP for the whole adapter.
                managed: port == 1,
            },
        }
    }

    fn query_port(&self, number: u32) -> Result<Attributes> {
        let port = self.gdma.port(number)?;
        let netdev = port.netdev();
        let (active_mtu, max_message_size) = match self.gdma.kind() {
            Kind::Ethernet => (Mtu::within(netdev.mtu()), 0),
            Kind::Rdma => (roce_mtu(&port), MAX_MESSAGE_SIZE),
        };
        Ok(Attributes {
            speed: netdev.speed(),
            active: netdev.is_up(),
            max_mtu: Mtu::Bytes4096,
            active_mtu,
            max_message_size,
        })
    }

    fn add_gid(&self, gid: &Gid) -> Result {
        self.adapter()?
            .configure_ip(&self.gdma, fw::adapter::ADD, gid)
    }

    fn del_gid(&self, gid: &Gid) -> Result {
        self.adapter()?
            .configure_ip(&self.gdma, fw::adapter::REMOVE, gid)
    }
}
