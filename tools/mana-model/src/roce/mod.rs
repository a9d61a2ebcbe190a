// SPDX-License-Identifier: MIT OR Apache-2.0

//! The RDMA transports, over RoCE v2.

mod datagram;
mod packet;
mod qp;
mod requester;
mod responder;
mod work;

pub use packet::{Path, UDP_PORT};
pub use qp::{Attributes, Parents, Qp, State, Transport};

use crate::adapter::{Adapter, Owner};
use crate::bytes::{array, be16};
use crate::net::{Headers, Mac, UDP};
use packet::Packet;

pub const GSI_QPN: u32 = 1;
const MAX_MESSAGE: u64 = 16 << 20;
const PSN_MASK: u32 = 0xff_ffff;

/// How far `psn` is past `origin`, negative if it is in the half of the space before it.
fn psn_distance(origin: u32, psn: u32) -> i64 {
    ((psn.wrapping_sub(origin) << 8) as i32 >> 8).into()
}

/// Completion types.
mod cqe {
    pub const SEND: u32 = 1;
    pub const UD_RECEIVE: u32 = 1;
    pub const UD_RECEIVE_IMMEDIATE: u32 = 2;
    pub const RECEIVE: u32 = 3;
    pub const RECEIVE_IMMEDIATE: u32 = 4;
    pub const WRITE_IMMEDIATE: u32 = 6;
    pub const ARMED: u32 = 7;
    pub const ERROR: u32 = 34;
}

/// The vendor codes of error completions.
mod code {
    use crate::keys::KeyError;

    pub const INVALID_REQUEST: u32 = 0x003;
    pub const RECEIVE_TOO_SMALL: u32 = 0x102;
    pub const RECEIVE_MALFORMED: u32 = 0x109;
    pub const READ_LENGTH: u32 = 0x10f;
    /// Plus the NAK's own code.
    pub const NAK: u32 = 0x160;
    pub const RNR_RETRIES: u32 = 0x164;
    pub const RETRIES: u32 = 0x1c6;
    pub const FLUSHED: u32 = 0x1c7;
    pub const WQE_SIZE: u32 = 0x210;
    pub const WQE_FIELD: u32 = 0x211;
    pub const WQE_UNSUPPORTED: u32 = 0x215;
    pub const TOO_LONG: u32 = 0x216;

    pub fn remote_key(error: KeyError) -> u32 {
        match error {
            KeyError::Unknown => 0x043,
            KeyError::Rights => 0x083,
            KeyError::Range => 0x0c3,
        }
    }

    pub fn receive_key(error: KeyError) -> u32 {
        0x100 + remote_key(error)
    }

    pub fn send_key(error: KeyError) -> u32 {
        match error {
            KeyError::Rights => 0x206,
            KeyError::Range => 0x207,
            KeyError::Unknown => 0x208,
        }
    }
}

/// The headers of `frame`, if it is RoCE v2.
pub fn headers(frame: &[u8]) -> Option<Headers> {
    let is_roce =
        |ip: &Headers| ip.protocol == Some(UDP) && be16(frame, ip.transport + 2) == UDP_PORT;
    Headers::parse(frame).filter(is_roce)
}

impl Adapter {
    /// Whether a RoCE frame is for this adapter's RDMA function.
    pub fn claims_roce(&self, frame: &[u8], ip: &Headers) -> bool {
        let mac: Mac = array(frame, 0);
        let of_port = self.ports.iter().any(|port| port.mac == mac);
        self.objects.adapters.values().any(|adapter| {
            adapter.gids.contains(&ip.dest) && (of_port || adapter.macs.contains(&mac))
        })
    }

    /// Returns whether the packet was intact and its QP exists.
    pub fn receive_roce(&mut self, frame: &[u8], ip: &Headers) -> bool {
        let Some(packet) = Packet::decode(frame, ip) else {
            return false;
        };
        self.engine.rdma_counters.bump("rx_packets");
        self.engine
            .rdma_counters
            .add("rx_bytes", frame.len() as u64);
        let qpn = packet.dest_qpn;
        let found = self.with_qp(qpn, |qp, engine| qp.receive(engine, &packet, frame, ip));
        if packet.is_response() {
            self.objects.runnable.insert(Owner::Qp(qpn));
        }
        found.is_some()
    }
}
