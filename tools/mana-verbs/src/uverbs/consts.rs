// SPDX-License-Identifier: MIT OR Apache-2.0

//! The numbers that go in requests, under the names that `ib_verbs.h` gives them.

#![allow(missing_docs, reason = "the names are the kernel's")]

/// [`CreateQp::comp_mask`](super::CreateQp::comp_mask): `rwq_ind_tbl_handle` is valid.
pub const CREATE_QP_MASK_IND_TABLE: u32 = 1 << 0;

/// Access flags of memory regions and queue pairs.
pub mod access {
    pub const LOCAL_WRITE: u32 = 1 << 0;
    pub const REMOTE_WRITE: u32 = 1 << 1;
    pub const REMOTE_READ: u32 = 1 << 2;
    pub const REMOTE_ATOMIC: u32 = 1 << 3;
    pub const MW_BIND: u32 = 1 << 4;
    pub const ZERO_BASED: u32 = 1 << 5;
    pub const ON_DEMAND: u32 = 1 << 6;
    pub const HUGETLB: u32 = 1 << 7;
    pub const RELAXED_ORDERING: u32 = 1 << 20;
}

/// Types of queue pair.
pub mod qp_type {
    pub const GSI: u8 = 1;
    pub const RC: u8 = 2;
    pub const UC: u8 = 3;
    pub const UD: u8 = 4;
    pub const RAW_PACKET: u8 = 8;
    pub const XRC_INI: u8 = 9;
    pub const DRIVER: u8 = 255;
}

/// States of a queue pair.
pub mod qp_state {
    pub const RESET: u8 = 0;
    pub const INIT: u8 = 1;
    pub const RTR: u8 = 2;
    pub const RTS: u8 = 3;
    pub const SQD: u8 = 4;
    pub const SQE: u8 = 5;
    pub const ERR: u8 = 6;
}

/// Bits of `attr_mask`.
pub mod qp_attr {
    pub const STATE: u32 = 1 << 0;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const DEST_QPN: u32 = 1 << 20;
    pub const RATE_LIMIT: u32 = 1 << 25;
}

/// Path MTUs.
pub mod mtu {
    pub const MTU_256: u8 = 1;
    pub const MTU_512: u8 = 2;
    pub const MTU_1024: u8 = 3;
    pub const MTU_2048: u8 = 4;
    pub const MTU_4096: u8 = 5;
}

/// States of a port.
pub mod port_state {
    pub const DOWN: u8 = 1;
    pub const ACTIVE: u8 = 4;
}

/// Types of GID.
pub mod gid_type {
    pub const ROCE_V2: u32 = 2;
}

/// Types of asynchronous event.
pub mod event {
    pub const QP_FATAL: u32 = 1;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERR: u32 = 10;
    pub const GID_CHANGE: u32 = 18;
}
