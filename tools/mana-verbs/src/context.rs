// SPDX-License-Identifier: MIT OR Apache-2.0

//! Devices and contexts.

use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::error::failed;
use crate::uverbs::{self, ContextInfo, DoorbellPage, Request, Uverbs, event, mana};
use crate::{Errno, Error, Mtu, Result};

/// The part id of an adapter's RDMA function.
const RDMA_PART_ID: u32 = 3;

/// Lists the names of the MANA devices, in order.
pub fn devices() -> Result<Vec<String>> {
    let nodes = uverbs::nodes().map_err(failed("list devices"))?;
    Ok(nodes.into_iter().map(|node| node.name).collect())
}

/// What a device is and how much it can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// Whether it does RDMA. If not, it is a raw Ethernet device, which has no queues here.
    pub rdma: bool,
    /// Its GUID.
    pub node_guid: u64,
    /// How many ports it has. They are numbered from 1.
    pub ports: u8,
    /// The most protection domains.
    pub max_pds: u32,
    /// The most memory regions.
    pub max_regions: u32,
    /// The largest memory region, in bytes.
    pub max_region_len: u64,
    /// The most completion queues.
    pub max_cqs: u32,
    /// The most entries in a completion queue.
    pub max_cq_entries: u32,
    /// The most queue pairs.
    pub max_qps: u32,
    /// The most requests in a send or receive queue.
    pub max_requests: u32,
    /// The most reads that a queue pair may have on the wire.
    pub max_reads_out: u32,
    /// The most reads that a queue pair can serve at once.
    pub max_reads_in: u32,
}

/// The state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttributes {
    /// Whether it can carry traffic.
    pub active: bool,
    /// The largest path MTU that fits its netdev's.
    pub active_mtu: Option<Mtu>,
    /// The longest message, in bytes.
    pub max_message_len: u32,
    /// The length of its GID table.
    pub gid_table_len: u32,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// The GID. An IPv4 address is mapped, as in `::ffff:192.0.2.1`.
    pub address: Ipv6Addr,
    /// The index of the netdev that has the address.
    pub ifindex: u32,
}

/// Names a completion queue or a queue pair in events. A context never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(pub(crate) u64);

/// Something that happened to a device or to one of its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The device has gone. Drop the context, and open it again when it is back.
    DeviceFatal,
    /// A queue pair has stopped. [`QueuePair::fail`](crate::QueuePair::fail) flushes its requests.
    QpFatal(ObjectId),
    /// This port has come up.
    PortUp(u8),
    /// This port has gone down.
    PortDown(u8),
    /// This port's GID table has changed.
    GidChange(u8),
    /// Another value of `enum ib_event_type`.
    Other(u32),
}

/// An open device, with its doorbell page. It is the parent of every other object.
#[derive(Debug)]
pub struct Context {
    pub(crate) file: Uverbs,
    pub(crate) doorbells: DoorbellPage,
    info: ContextInfo,
    attributes: DeviceAttributes,
    next_id: AtomicU64,
    /// Counts the queue pairs that have failed, so that a poll need not look at each of them.
    pub(crate) failures: AtomicU64,
}

impl Context {
    /// Opens one of the [`devices`].
    pub fn open(name: &str) -> Result<Self> {
        // SAFETY: `file` never leaves this crate, whose requests name no memory but `Buffer`s.
        let file = match unsafe { Uverbs::open(name) } {
            Err(Errno::ENODEV) => return Err(Error::NoDevice(name.to_owned())),
            file => file.map_err(failed("open the device"))?,
        };
        let info = file.get_context().map_err(failed("create a context"))?;
        let doorbells = file.map_doorbell().map_err(failed("map the doorbells"))?;
        let device = file.send(&uverbs::QueryDevice::default());
        let device = device.map_err(failed("query the device"))?;
        let attributes = DeviceAttributes {
            rdma: device.vendor_part_id == RDMA_PART_ID,
            node_guid: u64::from_be(device.node_guid),
            ports: device.phys_port_cnt,
            max_pds: device.max_pd,
            max_regions: device.max_mr,
            max_region_len: device.max_mr_size,
            max_cqs: device.max_cq,
            max_cq_entries: device.max_cqe,
            max_qps: device.max_qp,
            max_requests: device.max_qp_wr,
            max_reads_out: device.max_qp_init_rd_atom,
            max_reads_in: device.max_qp_rd_atom,
        };
        Ok(Self {
            file,
            doorbells,
            info,
            attributes,
            next_id: AtomicU64::new(1),
            failures: AtomicU64::new(0),
        })
    }

    /// The device's attributes.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    /// Whether the kernel can create queue pairs with [`WqeLayout::Fixed`](crate::WqeLayout).
    pub fn has_fixed_wqes(&self) -> bool {
        self.info.comp_mask & mana::UCNTX_RC_EXT_SUPPORT != 0
    }

    /// Queries a port.
    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        let request = uverbs::QueryPort {
            port_num: port,
            ..Default::default()
        };
        let port = self.send("query the port", &request)?;
        Ok(PortAttributes {
            active: port.state == uverbs::port_state::ACTIVE,
            active_mtu: Mtu::from_code(port.active_mtu),
            max_message_len: port.max_msg_sz,
            gid_table_len: port.gid_tbl_len,
        })
    }

    /// Reads one entry of a port's GID table. The kernel's error for an empty one is `ENODATA`.
    pub fn gid(&self, port: u8, index: u8) -> Result<Gid> {
        let request = uverbs::QueryGid {
            port_num: port.into(),
            gid_index: index.into(),
            flags: 0,
        };
        let entry = self.send("read the GID", &request)?;
        Ok(Gid {
            index,
            address: entry.gid.into(),
            ifindex: entry.netdev_ifindex,
        })
    }

    /// Lists the entries of a port's GID table that are in use.
    pub fn gids(&self, port: u8) -> Result<Vec<Gid>> {
        let indices = (0..=u8::MAX).take(self.port(port)?.gid_table_len as usize);
        indices
            .map(|index| self.gid(port, index))
            .filter(|gid| {
                !matches!(
                    gid,
                    Err(Error::Kernel {
                        errno: Errno::ENODATA,
                        ..
                    })
                )
            })
            .collect()
    }

    /// Takes the next asynchronous event, or returns `None` if none comes within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let raw = self
            .info
            .events
            .next(timeout)
            .map_err(failed("read an event"))?;
        Ok(raw.map(|raw| match raw.event_type {
            event::DEVICE_FATAL => Event::DeviceFatal,
            event::QP_FATAL => Event::QpFatal(ObjectId(raw.element)),
            event::PORT_ACTIVE => Event::PortUp(raw.element as u8),
            event::PORT_ERR => Event::PortDown(raw.element as u8),
            event::GID_CHANGE => Event::GidChange(raw.element as u8),
            other => Event::Other(other),
        }))
    }

    /// The descriptor that is readable when [`Self::next_event`] has an event.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.info.events.as_fd()
    }

    pub(crate) fn send<R: Request>(&self, verb: &'static str, request: &R) -> Result<R::Response> {
        self.file.send(request).map_err(failed(verb))
    }

    /// Destroys an object from a destructor. If the kernel refuses, the object stays until the
    /// context is closed, and so do the pages that it pins.
    pub(crate) fn destroy(&self, request: &impl Request) {
        let _ = self.file.send(request);
    }

    pub(crate) fn new_id(&self) -> ObjectId {
        ObjectId(self.next_id.fetch_add(1, Ordering::Relaxed))
    }
}
