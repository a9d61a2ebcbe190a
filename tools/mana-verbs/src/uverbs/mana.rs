// SPDX-License-Identifier: MIT OR Apache-2.0

//! The driver data of `mana-abi.h`, including the RC extension of Linux 7.4.

/// [`AllocUcontextResp::comp_mask`]: [`AllocPd`] is understood.
pub const UCNTX_ALLOC_PDN_SUPPORT: u64 = 1 << 0;
/// [`AllocUcontextResp::comp_mask`]: [`CreateRcQpEx`] is understood.
pub const UCNTX_RC_EXT_SUPPORT: u64 = 1 << 1;
/// [`AllocPd::comp_mask`]: ask for a 16-bit PD number.
pub const PD_SHORT_PDN: u32 = 1 << 0;
/// [`CreateCq::comp_mask`]: the queue is for RDMA. Only older kernels need to be told.
pub const CREATE_RNIC_CQ: u16 = 1 << 0;
/// [`CreateRcQpEx::comp_mask`]: every send WQE has the same size.
pub const RC_QP_FIXED_WQE: u32 = 1 << 0;
/// [`CreateRcQpEx::comp_mask`]: create the memory-management queue.
pub const RC_MMQ_CREATE: u32 = 1 << 1;
/// [`CreateQpRss::rx_hash_function`]: the Toeplitz hash.
pub const RX_HASH_FUNC_TOEPLITZ: u8 = 1 << 0;

structs! {
    /// Output of a new context.
    AllocUcontextResp[8] { comp_mask: u64 }

    /// Optional input for a protection domain.
    AllocPd[8] { comp_mask: u32, reserved: u32 }
    /// Output of a protection domain.
    AllocPdResp[8] { pdn: u32, reserved: u32 }

    /// Input for a completion queue, whose ring has 64 bytes per entry.
    CreateCq[16] { buf_addr: u64, comp_mask: u16, reserved0: u16, reserved1: u32 }
    /// Output of a completion queue.
    CreateCqResp[8] { cqid: u32, reserved: u32 }

    /// Input for a raw-packet QP.
    CreateQp[16] { sq_buf_addr: u64, sq_buf_size: u32, port: u32 }
    /// Output of a raw-packet QP.
    CreateQpResp[16] { sqid: u32, cqid: u32, tx_vp_offset: u32, reserved: u32 }

    /// Input for an RC QP: requester SQ, responder SQ, requester RQ, responder RQ.
    CreateRcQp[48] { queue_buf: [u64; 4], queue_size: [u32; 4] }
    /// Output of an RC QP, in the order of the input.
    CreateRcQpResp[16] { queue_id: [u32; 4] }
    /// [`CreateRcQp`] as Linux 7.4 extends it.
    CreateRcQpEx[64] {
        queue_buf: [u64; 4], queue_size: [u32; 4], mmq_buf: u64, mmq_size: u32, comp_mask: u32,
    }
    /// [`CreateRcQpResp`] as Linux 7.4 extends it.
    CreateRcQpExResp[24] { queue_id: [u32; 4], mmq_id: u32, reserved: u32 }

    /// Input for a UC QP: requester SQ, responder RQ, memory-management SQ.
    CreateUcQp[40] { queue_buf: [u64; 3], queue_size: [u32; 3], comp_mask: u32 }
    /// Output of a UC QP, in the order of the input.
    CreateUcQpResp[16] { queue_id: [u32; 3], reserved: u32 }

    /// Input for a work queue.
    CreateWq[16] { wq_buf_addr: u64, wq_buf_size: u32, reserved: u32 }

    /// Input for an RSS QP.
    CreateQpRss[64] {
        rx_hash_fields_mask: u64, rx_hash_function: u8, reserved: [u8; 7], rx_hash_key_len: u32,
        rx_hash_key: [u8; 40], port: u32,
    }
    /// The queues behind one slot of an RSS QP's table.
    RssRespEntry[8] { cqid: u32, wqid: u32 }
    /// Output of an RSS QP.
    CreateQpRssResp[520] { num_entries: u64, entries: [RssRespEntry; 64] }
}
