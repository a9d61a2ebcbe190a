// SPDX-License-Identifier: GPL-2.0

//! The RoCE adapter's completion queues and queue pairs.

use super::{
    commands,
    opposites,
    wire, //
};
use kernel::prelude::*;
use rdma::qp::Capacity;

/// Bits of [`CreateRcQp::flags`].
pub(crate) const RC_NO_MMQ: u64 = 1 << 1;
pub(crate) const RC_FIXED_WQE: u64 = 1 << 3;
pub(crate) const RC_MSN_IN_WQE: u64 = 1 << 4;

wire! {
    struct CreateCq[24] {
        adapter: u64,
        region: u64,
        event_queue: u32,
        doorbell_page: u32,
    }

    struct CqCreated[16] {
        handle: u64,
        id: u32,
        reserved: u32,
    }

    struct DestroyCq[16] {
        adapter: u64,
        handle: u64,
    }

    /// The handles that every kind of QP is created with.
    struct QpParents[24] {
        pd: u64,
        send_cq: u64,
        recv_cq: u64,
    }

    struct QpSizes[16] {
        send_wr: u32,
        recv_wr: u32,
        send_sge: u32,
        recv_sge: u32,
    }

    struct CreateRcQp[120] {
        adapter: u64,
        parents: QpParents,
        /// Requester SQ, responder SQ, memory-management SQ, requester RQ, responder RQ.
        regions: [u64; 5],
        deprecated: [u64; 2],
        flags: u64,
        doorbell_page: u32,
        sizes: QpSizes,
        /// With [`RC_FIXED_WQE`], the size of every send in units of 32 bytes.
        wqe_units: u8,
        reserved: [u8; 3],
    }

    struct RcQpCreated[32] {
        handle: u64,
        queue_ids: [u32; 5],
        reserved: u32,
    }

    struct CreateUcQp[88] {
        adapter: u64,
        parents: QpParents,
        /// SQ, RQ, memory-management SQ.
        regions: [u64; 3],
        flags: u64,
        doorbell_page: u32,
        sizes: QpSizes,
        reserved: u32,
    }

    struct UcQpCreated[24] {
        handle: u64,
        queue_ids: [u32; 3],
        reserved: u32,
    }

    struct DestroyConnectedQp[16] {
        adapter: u64,
        handle: u64,
    }

    struct CreateUdQp[72] {
        adapter: u64,
        parents: QpParents,
        /// SQ, RQ.
        regions: [u64; 2],
        /// As `enum ib_qp_type`.
        kind: u32,
        doorbell_page: u32,
        sizes: QpSizes,
    }

    struct UdQpCreated[16] {
        handle: u64,
        queue_ids: [u32; 2],
    }

    struct DestroyUdQp[16] {
        adapter: u64,
        handle: u64,
    }

    /// The path of a connected QP. Its addresses are reversed.
    struct Path[56] {
        source: [u8; 16],
        destination: [u8; 16],
        source_mac: [u8; 6],
        destination_mac: [u8; 6],
        source_type: u8,
        destination_type: u8,
        hop_limit: u8,
        dscp: u8,
        source_port: u16,
        destination_port: u16,
        flow_label: u32,
    }

    /// The mask, the state, the MTU and the rights have the values of the kernel's verbs.
    struct ModifyQp[144] {
        adapter: u64,
        qp: u64,
        mask: u64,
        state: u32,
        path_mtu: u32,
        receive_psn: u32,
        send_psn: u32,
        remote_qp: u32,
        inbound_reads: u32,
        retry_count: u32,
        rnr_retry: u32,
        min_rnr_timer: u32,
        rate_limit: u32,
        path: Path,
        reserved1: u64,
        qkey: u32,
        access: u32,
        timeout: u8,
        outbound_reads: u8,
        reserved2: [u8; 6],
    }
}

static_assert!(core::mem::offset_of!(CreateRcQp, wqe_units) == 116);

commands! {
    CreateUdQp = 0x30006 to Device -> UdQpCreated;
    DestroyUdQp = 0x30007 to Device -> ();
    CreateCq = 0x30008 to Device -> CqCreated;
    DestroyCq = 0x30009 to Device -> ();
    CreateRcQp = 0x3000a to Device -> RcQpCreated;
    DestroyConnectedQp = 0x3000b to Device -> ();
    ModifyQp = 0x3000d to Device -> (), VERSION = 3;
    CreateUcQp = 0x30020 to Device -> UcQpCreated;
}

opposites! {
    CreateCq => DestroyCq { adapter };
    CreateRcQp => DestroyConnectedQp { adapter };
    CreateUcQp => DestroyConnectedQp { adapter };
    CreateUdQp => DestroyUdQp { adapter };
}

impl From<Capacity> for QpSizes {
    fn from(capacity: Capacity) -> Self {
        Self {
            send_wr: capacity.send_wr,
            recv_wr: capacity.recv_wr,
            send_sge: capacity.send_sge,
            recv_sge: capacity.recv_sge,
        }
    }
}

/// The value for [`CreateRcQp::wqe_units`], unless so many SGEs would not fit the largest entry.
pub(crate) fn fixed_wqe_units(sges: u32) -> Option<u8> {
    const HEADER_AND_OOB: u32 = 8 + 32;
    const MAX_BYTES: u32 = 512;
    let bytes = sges.checked_mul(16)?.checked_add(HEADER_AND_OOB)?;
    (bytes <= MAX_BYTES).then(|| (bytes.next_power_of_two() / 32) as u8)
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_fw_queue)]
mod tests {
    use super::*;

    #[test]
    fn fixed_wqe_sizes() {
        let units = [0, 1, 2, 5, 6, 13, 14, 29].map(fixed_wqe_units);
        assert_eq!(units, [2, 2, 4, 4, 8, 8, 16, 16].map(Some));
        assert_eq!([30, 1 << 28, u32::MAX].map(fixed_wqe_units), [None; 3]);
    }
}
