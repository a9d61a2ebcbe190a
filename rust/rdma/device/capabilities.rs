// SPDX-License-Identifier: GPL-2.0

//! What a device says of itself.

use super::{
    provider,
    Verbs, //
};
use crate::{
    object::status,
    sys,
    udata, //
};
use kernel::prelude::*;

/// A device's identity and limits. Zero means that it lacks the feature.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// The PCI vendor.
    pub vendor_id: u32,
    /// The vendor's number for this kind of device.
    pub vendor_part_id: u32,
    /// A GUID that all devices of one adapter share.
    pub system_image_guid: [u8; 8],
    /// The longest memory region, in bytes.
    pub max_mr_size: u64,
    /// A bitmap of the page sizes that the device can translate.
    pub page_sizes: u64,
    /// The most QPs.
    pub max_qp: u32,
    /// The most outstanding requests on one work queue.
    pub max_qp_wr: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u32,
    /// The most SGEs in a receive or a read.
    pub max_recv_sge: u32,
    /// The most CQs.
    pub max_cq: u32,
    /// The most entries in a CQ.
    pub max_cqe: u32,
    /// The most memory regions.
    pub max_mr: u32,
    /// The most memory windows.
    pub max_mw: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most reads that one QP serves at a time.
    pub max_inbound_reads: u32,
    /// The most reads that one QP has outstanding.
    pub max_outbound_reads: u32,
    /// The longest delay before an acknowledgement, as a power of two of 4.096 microseconds.
    pub ack_delay: u8,
    /// Whether RC QPs answer a send that finds no receive with an RNR NAK.
    pub generates_rnr_naks: bool,
    /// Whether raw packet QPs can compute IP checksums.
    pub raw_ip_checksum: bool,
    /// The most receive work queues.
    pub max_wq: u32,
    /// The most entries in the indirection table of a raw packet QP.
    pub max_rss_table_size: u32,
}

/// User space has signed fields for the limits.
fn signed(limit: u32) -> u32 {
    limit.min(i32::MAX as u32)
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
pub(super) unsafe extern "C" fn query_device<T: Verbs>(
    device: *mut sys::ib_device,
    out: *mut sys::ib_device_attr,
    udata: *mut sys::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: The core passes a live device, the verb's udata or null, and a zeroed structure
        // that is not yet shared.
        let (caps, out) = unsafe {
            udata::expect_none(udata)?;
            (provider::<T>(device).query_device(), &mut *out)
        };
        out.vendor_id = caps.vendor_id;
        out.vendor_part_id = caps.vendor_part_id;
        out.sys_image_guid = u64::from_ne_bytes(caps.system_image_guid);
        out.max_mr_size = caps.max_mr_size;
        out.page_size_cap = caps.page_sizes;
        out.max_qp = signed(caps.max_qp);
        out.max_qp_wr = signed(caps.max_qp_wr);
        out.max_send_sge = signed(caps.max_send_sge);
        out.max_recv_sge = signed(caps.max_recv_sge);
        out.max_sge_rd = signed(caps.max_recv_sge);
        out.max_cq = signed(caps.max_cq);
        out.max_cqe = signed(caps.max_cqe);
        out.max_mr = signed(caps.max_mr);
        out.max_mw = signed(caps.max_mw);
        out.max_pd = signed(caps.max_pd);
        out.max_ah = signed(caps.max_ah);
        out.max_qp_rd_atom = signed(caps.max_inbound_reads);
        out.max_qp_init_rd_atom = signed(caps.max_outbound_reads);
        out.max_res_rd_atom = signed(caps.max_inbound_reads.saturating_mul(caps.max_qp));
        out.max_pkeys = 1;
        out.local_ca_ack_delay = caps.ack_delay;
        out.max_wq_type_rq = signed(caps.max_wq);
        if caps.generates_rnr_naks {
            out.device_cap_flags = sys::IB_DEVICE_RC_RNR_NAK_GEN as u64;
        }
        if caps.raw_ip_checksum {
            out.raw_packet_caps = sys::IB_RAW_PACKET_CAP_IP_CSUM;
        }
        if caps.max_rss_table_size != 0 {
            out.rss_caps = sys::ib_rss_caps {
                supported_qpts: 1 << sys::IB_QPT_RAW_PACKET,
                max_rwq_indirection_tables: signed(caps.max_wq),
                max_rwq_indirection_table_size: caps.max_rss_table_size,
            };
        }
        Ok(())
    })
}
