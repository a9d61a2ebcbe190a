// SPDX-License-Identifier: GPL-2.0

//! Valid requests for every kind of object, for a test to send as they are or to spoil.
//!
//! ```text
//! let pd = session.create(plan::pd())?;
//! let cq = session.create(plan::cq(64))?;
//! let bad = session.create(plan::raw_qp(&pd, &cq).with(|p| p.input.port = 0));
//! ```

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use mana_verbs::uverbs::*;

use crate::device::gid_of;
use crate::session::{Cq, Dm, Pd, Plan, Qp, Table, Wq};

/// The device's smallest page, and so its smallest ring.
pub const PAGE: usize = 4096;
/// The rights that most tests want on a region or a QP.
pub const FULL_ACCESS: u32 = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ;

const DEPTH: u32 = 16;
const CQE_SIZE: usize = 64;
/// User space keeps a rollback block after an RC QP's send ring.
const ROLLBACK_SIZE: usize = 16;

/// Fresh memory. Panics if there is none.
pub fn buffer(bytes: usize) -> Buffer {
    Buffer::new(bytes.max(1)).expect("mapping a buffer")
}

fn ring_bytes(depth: u32, header: usize, sges: u32) -> usize {
    let wqe = (header + 16 * sges.max(1) as usize).next_multiple_of(32);
    (depth as usize * wqe).next_power_of_two().max(PAGE)
}

fn rings<const N: usize>(sizes: [usize; N]) -> ([u64; N], [u32; N], Vec<Buffer>) {
    let rings = sizes.map(buffer);
    let addresses = rings.each_ref().map(Buffer::addr);
    (addresses, sizes.map(|size| size as u32), rings.into())
}

/// A protection domain.
pub fn pd() -> Plan<AllocPd, mana::AllocPd, mana::AllocPdResp> {
    Plan::new(AllocPd::default(), mana::AllocPd::default(), vec![])
}

/// A region over all of `memory`, with [`FULL_ACCESS`]. Its plan keeps the memory.
pub fn mr(pd: &Pd, memory: Buffer) -> Plan<RegMr> {
    let request = RegMr {
        start: memory.addr(),
        length: memory.len() as u64,
        hca_va: memory.addr(),
        pd_handle: pd.handle(),
        access_flags: FULL_ACCESS,
        ..Default::default()
    };
    Plan::new(request, (), vec![memory])
}

/// A region over the first `length` bytes of a dma-buf, at address 0.
pub fn dmabuf_mr(pd: &Pd, dmabuf: BorrowedFd<'_>, length: u64) -> Plan<RegDmabufMr> {
    let request = RegDmabufMr {
        length,
        pd_handle: pd.handle(),
        fd: dmabuf.as_raw_fd(),
        access_flags: FULL_ACCESS,
        ..Default::default()
    };
    Plan::new(request, (), vec![])
}

/// A memory window of type 1 or 2.
pub fn mw(pd: &Pd, mw_type: u8) -> Plan<AllocMw> {
    let request = AllocMw {
        pd_handle: pd.handle(),
        mw_type,
        ..Default::default()
    };
    Plan::new(request, (), vec![])
}

/// Device memory.
pub fn dm(length: u64) -> Plan<AllocDm> {
    let request = AllocDm {
        length,
        ..Default::default()
    };
    Plan::new(request, (), vec![])
}

/// A region over the first `length` bytes of device memory.
pub fn dm_mr(pd: &Pd, dm: &Dm, length: u64) -> Plan<RegDmMr> {
    let request = RegDmMr {
        length,
        pd_handle: pd.handle(),
        dm_handle: dm.handle(),
        access_flags: FULL_ACCESS | access::ZERO_BASED,
        ..Default::default()
    };
    Plan::new(request, (), vec![])
}

/// A completion queue of `cqe` entries, with no channel.
pub fn cq(cqe: u32) -> Plan<CreateCq, mana::CreateCq, mana::CreateCqResp> {
    let ring = buffer(cqe as usize * CQE_SIZE);
    let request = CreateCq {
        cqe,
        ..Default::default()
    };
    let input = mana::CreateCq {
        buf_addr: ring.addr(),
        ..Default::default()
    };
    Plan::new(request, input, vec![ring])
}

fn qp_request(qp_type: u8, pd: &Pd, cq: &Cq, depth: u32, sges: u32) -> CreateQp {
    CreateQp {
        pd_handle: pd.handle(),
        send_cq_handle: cq.handle(),
        recv_cq_handle: cq.handle(),
        max_send_wr: depth,
        max_recv_wr: depth,
        max_send_sge: sges,
        max_recv_sge: sges,
        qp_type,
        ..Default::default()
    }
}

/// The plan of an RC QP.
pub type RcPlan = Plan<CreateQp, mana::CreateRcQp, mana::CreateRcQpResp>;
/// The plan of a UC QP.
pub type UcPlan = Plan<CreateQp, mana::CreateUcQp, mana::CreateUcQpResp>;

/// A small RC QP.
pub fn rc_qp(pd: &Pd, cq: &Cq) -> RcPlan {
    rc_qp_sized(pd, cq, DEPTH, 1)
}

/// An RC QP with room for `depth` requests of `sges` elements each way.
pub fn rc_qp_sized(pd: &Pd, cq: &Cq, depth: u32, sges: u32) -> RcPlan {
    let send = ring_bytes(depth, 48, sges) + ROLLBACK_SIZE;
    let (queue_buf, queue_size, rings) = rings([send, PAGE, PAGE, ring_bytes(depth, 16, sges)]);
    let input = mana::CreateRcQp {
        queue_buf,
        queue_size,
    };
    Plan::new(qp_request(qp_type::RC, pd, cq, depth, sges), input, rings)
}

/// A small UC QP.
pub fn uc_qp(pd: &Pd, cq: &Cq) -> UcPlan {
    uc_qp_sized(pd, cq, DEPTH, 1)
}

/// A UC QP with room for `depth` requests of `sges` elements each way.
pub fn uc_qp_sized(pd: &Pd, cq: &Cq, depth: u32, sges: u32) -> UcPlan {
    let [send, receive] = [48, 16].map(|header| ring_bytes(depth, header, sges));
    let (queue_buf, queue_size, rings) = rings([send, receive, PAGE]);
    let input = mana::CreateUcQp {
        queue_buf,
        queue_size,
        comp_mask: 0,
    };
    Plan::new(qp_request(qp_type::UC, pd, cq, depth, sges), input, rings)
}

/// A raw-packet QP that transmits on port 1, whose netdev must be down. It needs a CQ of its own.
pub fn raw_qp(pd: &Pd, cq: &Cq) -> Plan<CreateQp, mana::CreateQp, mana::CreateQpResp> {
    let ([sq_buf_addr], [sq_buf_size], rings) = rings([PAGE]);
    let input = mana::CreateQp {
        sq_buf_addr,
        sq_buf_size,
        port: 1,
    };
    let request = CreateQp {
        max_recv_wr: 0,
        max_recv_sge: 0,
        ..qp_request(qp_type::RAW_PACKET, pd, cq, DEPTH, 1)
    };
    Plan::new(request, input, rings)
}

/// A receive work queue. It needs a CQ of its own.
pub fn wq(pd: &Pd, cq: &Cq) -> Plan<CreateWq, mana::CreateWq> {
    let ([wq_buf_addr], [wq_buf_size], rings) = rings([PAGE]);
    let request = CreateWq {
        pd_handle: pd.handle(),
        cq_handle: cq.handle(),
        max_wr: DEPTH,
        max_sge: 1,
        ..Default::default()
    };
    let input = mana::CreateWq {
        wq_buf_addr,
        wq_buf_size,
        reserved: 0,
    };
    Plan::new(request, input, rings)
}

/// An indirection table with one slot for each of `wqs`, whose number is a power of two.
pub fn table<'a>(wqs: impl IntoIterator<Item = &'a Wq>) -> Plan<CreateRwqIndTable> {
    let handles: Vec<u32> = wqs.into_iter().map(Wq::handle).collect();
    Plan::new(CreateRwqIndTable::new(&handles), (), vec![])
}

/// An RSS QP on port 1, where `pd` must already have a raw QP. Its key is 1, 2, ... 40.
pub fn rss_qp(pd: &Pd, table: &Table) -> Plan<CreateQp, mana::CreateQpRss, mana::CreateQpRssResp> {
    let request = CreateQp {
        pd_handle: pd.handle(),
        qp_type: qp_type::RAW_PACKET,
        comp_mask: CREATE_QP_MASK_IND_TABLE,
        rwq_ind_tbl_handle: table.handle(),
        ..Default::default()
    };
    let input = mana::CreateQpRss {
        rx_hash_function: mana::RX_HASH_FUNC_TOEPLITZ,
        rx_hash_key_len: 40,
        rx_hash_key: std::array::from_fn(|index| index as u8 + 1),
        port: 1,
        ..Default::default()
    };
    Plan::new(request, input, vec![])
}

/// A change of state that sets nothing else, as suits RESET and ERR.
pub fn to_state<O>(qp: &Qp<O>, qp_state: u8) -> ModifyQp {
    ModifyQp {
        qp_handle: qp.handle(),
        attr_mask: qp_attr::STATE,
        qp_state,
        ..Default::default()
    }
}

/// The changes that take an RC or UC QP through INIT and RTR to RTS, connected to itself.
///
/// `gid` is a GID of port 1 and its index, from [`Device::gid`](crate::Device::gid).
pub fn connect<O>(qp: &Qp<O>, qp_type: u8, gid: (u8, IpAddr)) -> [ModifyQp; 3] {
    use qp_attr::*;

    let if_reliable = |bits: u32| if qp_type == qp_type::RC { bits } else { 0 };
    let dest = QpDest {
        dgid: gid_of(gid.1),
        sgid_index: gid.0,
        hop_limit: 64,
        is_global: 1,
        port_num: 1,
        ..Default::default()
    };
    let init = ModifyQp {
        attr_mask: STATE | PKEY_INDEX | PORT | ACCESS_FLAGS,
        port_num: 1,
        qp_access_flags: FULL_ACCESS,
        ..to_state(qp, qp_state::INIT)
    };
    let receive = if_reliable(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER);
    let rtr = ModifyQp {
        attr_mask: STATE | AV | PATH_MTU | DEST_QPN | RQ_PSN | receive,
        dest,
        path_mtu: mtu::MTU_1024,
        dest_qp_num: qp.core.qpn,
        rq_psn: 0x1234,
        max_dest_rd_atomic: 1,
        min_rnr_timer: 12,
        ..to_state(qp, qp_state::RTR)
    };
    let send = if_reliable(TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC);
    let rts = ModifyQp {
        attr_mask: STATE | SQ_PSN | send,
        sq_psn: 0x1234,
        timeout: 14,
        retry_cnt: 7,
        rnr_retry: 7,
        max_rd_atomic: 1,
        ..to_state(qp, qp_state::RTS)
    };
    [init, rtr, rts]
}
