// SPDX-License-Identifier: GPL-2.0

//! One RDMA device: what it can do, and how it comes to be registered.

use crate::{
    adapter::Adapter,
    fw::{
        self,
        adapter::feature, //
    },
    port::Links, //
};
use gdma::Kind;
use kernel::{
    device::{
        Bound,
        Device, //
    },
    fmt::Arguments,
    prelude::*,
    sync::Arc, //
};
use rdma::device::{
    Attribute,
    Builder,
    Capabilities,
    Config, //
};

/// Every power of two from 4 KiB to 2 MiB.
const PAGE_SIZES: u64 = 0x3f_f000;
/// 4 MiB, 1 GiB and 2 GiB.
const HUGE_PAGE_SIZES: u64 = 1 << 22 | 1 << 30 | 1 << 31;
/// About 270 ms.
const ACK_DELAY: u8 = 16;
const MAX_SEND_WQE_BYTES: u32 = 512;
const MAX_RECEIVE_WQE_BYTES: u32 = 256;
/// Firmware reports no limit for CQs, so this only rules out the absurd: rings above 64 MiB.
const MAX_ROCE_CQE: u32 = 1 << 20;
/// The Ethernet device reports nothing about the sizes of its rings, which may be up to 1 MiB.
const MAX_RAW_DEPTH: u32 = (1 << 20) / MAX_SEND_WQE_BYTES;

/// `mana_N` if it has an adapter, and `manae_N` if not.
pub(crate) struct ManaIb {
    pub(crate) gdma: Arc<gdma::Device>,
    pub(crate) limits: Capabilities,
    pub(crate) links: Pin<KBox<Links>>,
    pub(crate) adapter: Option<Adapter>,
}

/// The EUI-64 of `mac`, with `filler` in the middle.
fn guid([a, b, c, d, e, f]: [u8; 6], filler: [u8; 2]) -> [u8; 8] {
    [a ^ 2, b, c, filler[0], filler[1], d, e, f]
}

fn roce_limits(gdma: &gdma::Device, limits: &fw::adapter::Limits) -> Capabilities {
    let huge_pages = if gdma.has_huge_pages() {
        HUGE_PAGE_SIZES
    } else {
        0
    };
    Capabilities {
        page_sizes: PAGE_SIZES | huge_pages,
        max_qp: limits.qps,
        max_qp_wr: u32::min(
            limits.requester_sq_bytes / MAX_SEND_WQE_BYTES,
            limits.requester_rq_bytes / MAX_RECEIVE_WQE_BYTES,
        ),
        max_send_sge: limits.send_sges,
        max_recv_sge: limits.recv_sges,
        max_cq: limits.cqs,
        max_cqe: MAX_ROCE_CQE,
        max_mr: limits.mrs,
        max_mw: limits.mws,
        max_pd: limits.pds,
        max_inbound_reads: limits.inbound_reads,
        max_outbound_reads: limits.outbound_reads,
        ..Default::default()
    }
}

fn ethernet_limits(resources: &fw::ethernet::Resources) -> Capabilities {
    Capabilities {
        page_sizes: PAGE_SIZES,
        max_qp: resources.send_queues.min(resources.receive_queues),
        max_qp_wr: MAX_RAW_DEPTH,
        max_send_sge: 30,
        max_recv_sge: 15,
        max_cq: resources.cqs,
        max_cqe: MAX_RAW_DEPTH,
        max_mr: resources.keys,
        max_pd: 0x6000,
        raw_ip_checksum: true,
        max_wq: resources.receive_queues,
        max_rss_table_size: fw::ethernet::TABLE_SIZE as u32,
        ..Default::default()
    }
}

impl ManaIb {
    /// Brings a GDMA device up as an RDMA device.
    pub(crate) fn register(gdma: &Arc<gdma::Device>, parent: &Device<Bound>) -> Result {
        let (limits, features) = match gdma.kind() {
            Kind::Rdma => {
                let limits = gdma.request(&fw::adapter::QueryLimits {})?;
                (roce_limits(gdma, &limits), Some(limits.features))
            }
            Kind::Ethernet => {
                let resources = gdma.request(&fw::ethernet::QueryResources {})?;
                (ethernet_limits(&resources), None)
            }
        };
        // Only a reply that was cut short describes a device with no use.
        if [limits.max_qp, limits.max_qp_wr, limits.max_cq].contains(&0) {
            return Err(EPROTO);
        }

        let mac = gdma.port(1)?.mac();
        let system_image_guid = guid(mac, [0xff, 0xfe]);
        let (name, node_guid) = match gdma.kind() {
            Kind::Rdma => (c"mana", system_image_guid),
            // librdmacm finds its device by GUID, so the two must differ.
            Kind::Ethernet => (c"manae", guid(mac, [0xff, 0xff])),
        };
        let ports = match features {
            Some(features) if features & feature::MULTIPLE_PORTS == 0 => 1,
            _ => gdma.port_count(),
        };
        let config = Config {
            name,
            ports,
            completion_vectors: gdma.parallel_queues(),
            node_guid,
        };
        let mut builder = Builder::<Self>::new(parent, config)?;
        builder.enable_windows();
        if let Some(features) = features {
            builder.enable_device_memory();
            builder.enable_port_counters();
            if features & feature::DEVICE_COUNTERS != 0 {
                builder.enable_device_counters();
            }
        } else {
            builder.enable_work_queues();
        }

        let device = Self {
            gdma: gdma.clone(),
            limits: Capabilities {
                vendor_id: gdma.vendor(),
                // DPDK picks its device by this.
                vendor_part_id: gdma.kind() as u32,
                system_image_guid,
                max_mr_size: u64::MAX,
                max_ah: u32::MAX,
                ack_delay: ACK_DELAY,
                generates_rnr_naks: true,
                ..limits
            },
            links: Links::new(gdma, builder.ports(), ports)?,
            adapter: features
                .map(|features| Adapter::new(gdma, features, ports))
                .transpose()?,
        };
        let device = Arc::new(device, GFP_KERNEL)?;
        gdma.watch_ports(device.clone())?;
        gdma.register(builder, device.clone())?;
        // The core could not be told of changes while it was registering the device.
        for number in 1..=ports {
            device.links.report_state(&gdma.port(number)?);
        }
        Ok(())
    }

    /// The RoCE adapter, for a verb that the Ethernet device lacks.
    pub(crate) fn adapter(&self) -> Result<&Adapter> {
        self.adapter.as_ref().ok_or(EOPNOTSUPP)
    }

    /// Returns `error`, having given the reason to dynamic debug.
    pub(crate) fn refuse(&self, error: Error, reason: Arguments<'_>) -> Error {
        rdma::log::debug(self.links.core.device(), reason);
        error
    }

    /// Refuses a `value` above `limit`.
    pub(crate) fn check_limit(&self, name: &str, value: u32, limit: u32) -> Result {
        if value > limit {
            return Err(self.refuse(EINVAL, fmt!("{name} is {value}, but the limit is {limit}")));
        }
        Ok(())
    }

    /// Refuses a `comp_mask` with bits that are not `known`.
    pub(crate) fn check_comp_mask(&self, comp_mask: u32, known: u32) -> Result {
        if comp_mask & !known != 0 {
            return Err(self.refuse(EOPNOTSUPP, fmt!("unknown bits in comp_mask {comp_mask:#x}")));
        }
        Ok(())
    }
}

impl Drop for ManaIb {
    fn drop(&mut self) {
        // The last chance for the adapter's children: their handles go with it.
        self.gdma.retry_quarantine();
    }
}

#[vtable]
impl rdma::device::Verbs for ManaIb {
    const DRIVER_ID: u32 = mana_abi::RDMA_DRIVER_MANA;
    const ABI_VERSION: u32 = mana_abi::MANA_IB_UVERBS_ABI_VERSION;
    const ATTRIBUTES: &'static [Attribute<Self>] = &[
        Attribute::Number(c"quarantine_objects", |device| {
            device.gdma.quarantine().objects()
        }),
        Attribute::Number(c"quarantine_bytes", |device| {
            device.gdma.quarantine().bytes()
        }),
        Attribute::Trigger(c"quarantine_retry", |device| {
            device.gdma.retry_quarantine();
            Ok(())
        }),
    ];

    fn query_device(&self) -> Capabilities {
        self.limits
    }

    fn quiesce(&self) {
        if let Some(adapter) = &self.adapter {
            adapter.kernel_qps.flush_sends(self);
        }
    }
}
