// SPDX-License-Identifier: MIT OR Apache-2.0

//! The attributes that connect a queue pair to its peer.

use std::net::Ipv6Addr;

use crate::error::check_limit;
use crate::hw::SEQUENCE_MASK;
use crate::uverbs::{self, ModifyQp, QpDest, qp_attr, qp_state};
use crate::{Access, Result, Transport};

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1,024 bytes, the most that fits a 1,500-byte Ethernet frame.
    #[default]
    Bytes1024,
    /// 2,048 bytes.
    Bytes2048,
    /// 4,096 bytes.
    Bytes4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [
        Self::Bytes256,
        Self::Bytes512,
        Self::Bytes1024,
        Self::Bytes2048,
        Self::Bytes4096,
    ];

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| mtu as u8 == code)
    }
}

/// What the two ends of a connection tell each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The GID that it sends from.
    pub gid: Ipv6Addr,
    /// The number of its queue pair.
    pub qp_number: u32,
    /// The 24-bit sequence number of its first packet.
    pub psn: u32,
}

/// How to reach a peer. UC ignores the fields on reads and retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The other end.
    pub peer: Endpoint,
    /// The index of the GID to send from.
    pub gid_index: u8,
    /// The 24-bit sequence number of our first packet.
    pub psn: u32,
    /// The path MTU, which both ends must agree on.
    pub mtu: Mtu,
    /// The service level, up to 15.
    pub service_level: u8,
    /// The IP traffic class.
    pub traffic_class: u8,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// How many of our reads may be on the wire.
    pub max_reads_out: u8,
    /// How many of the peer's reads may be served at once.
    pub max_reads_in: u8,
    /// Packets are sent again after 4.096 µs times two to this power, up to 31. 0 means never.
    pub timeout: u8,
    /// How often that is tried, up to 7.
    pub retries: u8,
    /// How often a peer with no receive posted is tried again, up to 7, which means for ever.
    pub rnr_retries: u8,
    /// The code, up to 31, for how long the peer is to wait when we have no receive posted.
    pub min_rnr_timer: u8,
}

impl Connection {
    /// A connection that suits a routed network with 1,500-byte frames, and waits for receives.
    pub fn new(gid_index: u8, psn: u32, peer: Endpoint) -> Self {
        Self {
            peer,
            gid_index,
            psn,
            mtu: Mtu::default(),
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            max_reads_out: 1,
            max_reads_in: 1,
            timeout: 14,
            retries: 7,
            rnr_retries: 7,
            min_rnr_timer: 12,
        }
    }

    /// Refuses values that do not fit their fields on the wire.
    pub(crate) fn check(&self) -> Result<()> {
        check_limit("the PSN", self.psn, SEQUENCE_MASK)?;
        check_limit("the peer's PSN", self.peer.psn, SEQUENCE_MASK)?;
        check_limit("the peer's QP number", self.peer.qp_number, SEQUENCE_MASK)?;
        check_limit("the service level", self.service_level.into(), 15)?;
        check_limit("the time-out", self.timeout.into(), 31)?;
        check_limit("the retry count", self.retries.into(), 7)?;
        check_limit("the RNR retry count", self.rnr_retries.into(), 7)?;
        check_limit("the RNR timer", self.min_rnr_timer.into(), 31)
    }

    pub(crate) fn ready_to_receive(&self, transport: Transport, port: u8) -> ModifyQp {
        let reliable = match transport {
            Transport::Rc => qp_attr::MAX_DEST_RD_ATOMIC | qp_attr::MIN_RNR_TIMER,
            Transport::Uc => 0,
        };
        let path = qp_attr::AV | qp_attr::PATH_MTU | qp_attr::DEST_QPN | qp_attr::RQ_PSN;
        ModifyQp {
            attr_mask: path | reliable,
            qp_state: qp_state::RTR,
            dest: QpDest {
                dgid: self.peer.gid.octets(),
                sgid_index: self.gid_index,
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
                sl: self.service_level,
                is_global: 1,
                port_num: port,
                ..Default::default()
            },
            path_mtu: self.mtu as u8,
            dest_qp_num: self.peer.qp_number,
            rq_psn: self.peer.psn,
            max_dest_rd_atomic: self.max_reads_in,
            min_rnr_timer: self.min_rnr_timer,
            ..Default::default()
        }
    }

    pub(crate) fn ready_to_send(&self, transport: Transport) -> ModifyQp {
        let retries = qp_attr::TIMEOUT | qp_attr::RETRY_CNT | qp_attr::RNR_RETRY;
        let reliable = match transport {
            Transport::Rc => retries | qp_attr::MAX_QP_RD_ATOMIC,
            Transport::Uc => 0,
        };
        ModifyQp {
            attr_mask: qp_attr::SQ_PSN | reliable,
            qp_state: qp_state::RTS,
            sq_psn: self.psn,
            timeout: self.timeout,
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries,
            max_rd_atomic: self.max_reads_out,
            ..Default::default()
        }
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// New or reset.
    Reset,
    /// Bound to a port. Receives may be posted.
    Init,
    /// Serving its peer.
    ReadyToReceive,
    /// Fully connected.
    ReadyToSend,
    /// Stopped. Only a reset revives it.
    Error,
}

/// What the kernel knows of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttributes {
    /// Its state.
    pub state: QpState,
    /// Its port, once it has one.
    pub port: u8,
    /// What its peer may do.
    pub access: Access,
    /// Its connection, once it has a peer. The fields of the send side are 0 until it can send.
    pub connection: Option<Connection>,
}

impl From<uverbs::QueryQpResp> for QpAttributes {
    fn from(qp: uverbs::QueryQpResp) -> Self {
        let state = match qp.qp_state {
            qp_state::RESET => QpState::Reset,
            qp_state::INIT => QpState::Init,
            qp_state::RTR => QpState::ReadyToReceive,
            qp_state::RTS => QpState::ReadyToSend,
            _ => QpState::Error,
        };
        let has_peer = !matches!(state, QpState::Reset | QpState::Init);
        let connection = Mtu::from_code(qp.path_mtu)
            .filter(|_| has_peer)
            .map(|mtu| Connection {
                peer: Endpoint {
                    gid: qp.dest.dgid.into(),
                    qp_number: qp.dest_qp_num,
                    psn: qp.rq_psn,
                },
                gid_index: qp.dest.sgid_index,
                psn: qp.sq_psn,
                mtu,
                service_level: qp.dest.sl,
                traffic_class: qp.dest.traffic_class,
                hop_limit: qp.dest.hop_limit,
                max_reads_out: qp.max_rd_atomic,
                max_reads_in: qp.max_dest_rd_atomic,
                timeout: qp.timeout,
                retries: qp.retry_cnt,
                rnr_retries: qp.rnr_retry,
                min_rnr_timer: qp.min_rnr_timer,
            });
        let access = Access::from_bits_truncate(qp.qp_access_flags);
        Self {
            state,
            port: qp.port_num,
            access,
            connection,
        }
    }
}
