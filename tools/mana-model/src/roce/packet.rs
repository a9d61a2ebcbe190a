// SPDX-License-Identifier: MIT OR Apache-2.0

//! RoCE v2 on the wire.

use std::net::IpAddr;

use super::PSN_MASK;
use crate::bytes::{array, be32, bit, le32, put, slice};
use crate::net::{self, ETHERNET_HEADER, Headers, Mac, UDP};
use crate::queue::Sge;

pub const UDP_PORT: u16 = 4791;
const UDP_HEADER: usize = 8;
const BASE_HEADER: usize = 12;
const ICRC: usize = 4;
const DEFAULT_PKEY: u32 = 0xffff;

// The top three bits of an opcode.
pub const RELIABLE: u8 = 0;
pub const UNRELIABLE: u8 = 1;
pub const DATAGRAM: u8 = 3;

// Acknowledgement syndromes. That of an ACK says that credits are not in use.
pub const ACK: u8 = 0x1f;
pub const RNR_NAK: u8 = 0x20;
pub const SEQUENCE_NAK: u8 = 0x60;
pub const INVALID_REQUEST_NAK: u8 = 0x61;
pub const ACCESS_NAK: u8 = 0x62;
pub const OPERATION_NAK: u8 = 0x63;

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub source_mac: Mac,
    pub dest_mac: Mac,
    pub source: IpAddr,
    pub dest: IpAddr,
    pub source_port: u16,
    pub dscp: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Operation {
    #[default]
    Send,
    Write,
    Read,
    ReadResponse,
    Acknowledge,
    /// Atomics, invalidation and anything reserved.
    Unsupported,
}

/// The low five bits of an opcode index this: operation, first, last and immediate.
const OPCODES: [(Operation, bool, bool, bool); 18] = {
    use Operation::*;
    [
        (Send, true, false, false),
        (Send, false, false, false),
        (Send, false, true, false),
        (Send, false, true, true),
        (Send, true, true, false),
        (Send, true, true, true),
        (Write, true, false, false),
        (Write, false, false, false),
        (Write, false, true, false),
        (Write, false, true, true),
        (Write, true, true, false),
        (Write, true, true, true),
        (Read, true, true, false),
        (ReadResponse, true, false, false),
        (ReadResponse, false, false, false),
        (ReadResponse, false, true, false),
        (ReadResponse, true, true, false),
        (Acknowledge, true, true, false),
    ]
};

/// The fields of headers that the opcode does not have are ignored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet<'a> {
    pub service: u8,
    pub operation: Operation,
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    pub wants_ack: bool,
    pub dest_qpn: u32,
    pub psn: u32,
    pub qkey: u32,
    pub source_qpn: u32,
    pub remote: Sge,
    pub syndrome: u8,
    pub msn: u32,
    pub immediate: Option<u32>,
    pub payload: &'a [u8],
}

/// The invariant CRC of an IP packet, which covers all but what routers change.
fn icrc(packet: &[u8]) -> u32 {
    let (udp, variant): (usize, &[usize]) = match packet.first() {
        Some(0x45) => (20, &[1, 8, 10, 11]),
        _ => (40, &[1, 2, 3, 7]),
    };
    let mut head: [u8; 60] = array(packet, 0);
    for at in variant
        .iter()
        .chain(&[udp + 6, udp + 7, udp + UDP_HEADER + 4])
    {
        head[*at] = 0xff;
    }
    if udp == 40 {
        head[0] |= 0xf;
    }
    let head = &head[..udp + UDP_HEADER + BASE_HEADER];
    let mut crc = crc32fast::Hasher::new();
    crc.update(&[0xff; 8]);
    crc.update(head);
    crc.update(slice(packet, head.len(), usize::MAX));
    crc.finalize()
}

impl Path {
    /// The Ethernet, IP and UDP headers for `payload` bytes.
    fn headers(&self, payload: usize) -> Vec<u8> {
        let udp_length = (UDP_HEADER + payload) as u16;
        let mut frame = Vec::with_capacity(ETHERNET_HEADER + 40 + usize::from(udp_length));
        frame.extend(self.dest_mac);
        frame.extend(self.source_mac);
        if let (IpAddr::V4(source), IpAddr::V4(dest)) = (self.source, self.dest) {
            frame.extend(net::IPV4.to_be_bytes());
            frame.extend([0x45, self.dscp << 2]);
            frame.extend((20 + udp_length).to_be_bytes());
            frame.extend([0, 0, 0x40, 0, self.hop_limit, UDP, 0, 0]);
            frame.extend(source.octets());
            frame.extend(dest.octets());
            let sum = net::checksum(&[&frame[ETHERNET_HEADER..]]);
            put(&mut frame, ETHERNET_HEADER + 10, &sum.to_be_bytes());
        } else {
            frame.extend(net::IPV6.to_be_bytes());
            frame.extend((6 << 28 | u32::from(self.dscp) << 22 | self.flow_label).to_be_bytes());
            frame.extend(udp_length.to_be_bytes());
            frame.extend([UDP, self.hop_limit]);
            for address in [self.source, self.dest] {
                frame.extend(match address {
                    IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                    IpAddr::V6(address) => address.octets(),
                });
            }
        }
        for field in [self.source_port, UDP_PORT, udp_length, 0] {
            frame.extend(field.to_be_bytes());
        }
        frame
    }
}

impl<'a> Packet<'a> {
    pub fn is_response(&self) -> bool {
        matches!(
            self.operation,
            Operation::ReadResponse | Operation::Acknowledge
        )
    }

    fn names_memory(&self) -> bool {
        self.first && matches!(self.operation, Operation::Write | Operation::Read)
    }

    fn acknowledges(&self) -> bool {
        self.is_response() && (self.first || self.last)
    }

    pub fn encode(&self, path: &Path) -> Vec<u8> {
        let shape = (
            self.operation,
            self.first,
            self.last,
            self.immediate.is_some(),
        );
        let index = OPCODES.iter().position(|known| *known == shape);
        let opcode = u32::from(self.service) << 5 | index.unwrap_or(0x1f) as u32;
        let pad = self.payload.len().wrapping_neg() % 4;
        let mut words = vec![
            opcode << 24 | u32::from(self.solicited) << 23 | (pad as u32) << 20 | DEFAULT_PKEY,
            self.dest_qpn,
            u32::from(self.wants_ack) << 31 | self.psn & PSN_MASK,
        ];
        if self.service == DATAGRAM {
            words.extend([self.qkey, self.source_qpn]);
        }
        if self.names_memory() {
            let Sge {
                address,
                key,
                length,
            } = self.remote;
            words.extend([(address >> 32) as u32, address as u32, key, length]);
        }
        if self.acknowledges() {
            words.push(u32::from(self.syndrome) << 24 | self.msn & PSN_MASK);
        }
        words.extend(self.immediate);

        let mut frame = path.headers(4 * words.len() + self.payload.len() + pad + ICRC);
        frame.extend(words.into_iter().flat_map(u32::to_be_bytes));
        frame.extend_from_slice(self.payload);
        frame.resize(frame.len() + pad, 0);
        frame.extend(icrc(&frame[ETHERNET_HEADER..]).to_le_bytes());
        frame
    }

    /// None if the packet is cut short or its CRC is wrong.
    pub fn decode(frame: &'a [u8], ip: &Headers) -> Option<Self> {
        let end = ip.end.checked_sub(ICRC).filter(|_| ip.end <= frame.len())?;
        if icrc(frame.get(ip.network..end)?) != le32(frame, end) {
            return None;
        }
        let mut rest = frame.get(ip.transport + UDP_HEADER..end)?;
        let mut word = || rest.split_off(..4).map(|word| be32(word, 0));
        let (flags, dest_qpn, psn) = (word()?, word()?, word()?);
        let shape = OPCODES.get((flags >> 24 & 0x1f) as usize).copied();
        let (operation, first, last, immediate) =
            shape.unwrap_or((Operation::Unsupported, true, true, false));
        let mut packet = Self {
            service: (flags >> 29) as u8,
            operation,
            first,
            last,
            solicited: bit(flags, 23),
            wants_ack: bit(psn, 31),
            dest_qpn: dest_qpn & PSN_MASK,
            psn: psn & PSN_MASK,
            ..Self::default()
        };
        if packet.service == DATAGRAM {
            (packet.qkey, packet.source_qpn) = (word()?, word()? & PSN_MASK);
        }
        if packet.names_memory() {
            packet.remote = Sge {
                address: u64::from(word()?) << 32 | u64::from(word()?),
                key: word()?,
                length: word()?,
            };
        }
        if packet.acknowledges() {
            let word = word()?;
            (packet.syndrome, packet.msn) = ((word >> 24) as u8, word & PSN_MASK);
        }
        if immediate {
            packet.immediate = Some(word()?);
        }
        let pad = (flags >> 20 & 3) as usize;
        packet.payload = &rest[..rest.len().checked_sub(pad)?];
        Some(packet)
    }
}
