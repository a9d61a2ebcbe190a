// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finding the IP and transport headers of a frame, and the Internet checksum.

use std::net::IpAddr;

use crate::bytes::{array, be16, byte, slice};

pub type Mac = [u8; 6];

pub const ETHERNET_HEADER: usize = 14;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const VLAN: u16 = 0x8100;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const IPV6_OPTION_HEADERS: [u8; 3] = [0, 43, 60];

/// Where the headers of an IP packet are, as offsets into its frame.
pub struct Headers {
    pub network: usize,
    pub transport: usize,
    /// The end of the packet, by its length field.
    pub end: usize,
    /// None for a fragment.
    pub protocol: Option<u8>,
    pub source: IpAddr,
    pub dest: IpAddr,
}

impl Headers {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let network = ETHERNET_HEADER + if be16(frame, 12) == VLAN { 4 } else { 0 };
        let ip = frame.get(network..)?;
        let headers = match be16(frame, network - 2) {
            IPV4 if byte(ip, 0) & 0xf >= 5 => Self {
                network,
                transport: network + 4 * usize::from(byte(ip, 0) & 0xf),
                end: network + usize::from(be16(ip, 2)),
                protocol: (be16(ip, 6) & 0x3fff == 0).then_some(byte(ip, 9)),
                source: array::<4>(ip, 12).into(),
                dest: array::<4>(ip, 16).into(),
            },
            IPV6 => {
                let (mut protocol, mut at) = (byte(ip, 6), 40);
                while IPV6_OPTION_HEADERS.contains(&protocol) && at < ip.len() {
                    protocol = byte(ip, at);
                    at += 8 + 8 * usize::from(byte(ip, at + 1));
                }
                Self {
                    network,
                    transport: network + at,
                    end: network + 40 + usize::from(be16(ip, 4)),
                    protocol: Some(protocol),
                    source: array::<16>(ip, 8).into(),
                    dest: array::<16>(ip, 24).into(),
                }
            }
            _ => return None,
        };
        (headers.transport <= frame.len()).then_some(headers)
    }

    /// The source and destination addresses, which are adjacent in both versions.
    pub fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        match self.source {
            IpAddr::V4(_) => slice(frame, self.network + 12, 8),
            IpAddr::V6(_) => slice(frame, self.network + 8, 32),
        }
    }

    /// Zero if the IPv4 header's checksum is right.
    pub fn ip_checksum(&self, frame: &[u8]) -> u16 {
        checksum(&[slice(frame, self.network, self.transport - self.network)])
    }

    /// Zero if the TCP or UDP checksum is right.
    pub fn transport_checksum(&self, frame: &[u8]) -> u16 {
        let segment = slice(
            frame,
            self.transport,
            self.end.saturating_sub(self.transport),
        );
        let length = (segment.len() as u32).to_be_bytes();
        let protocol = [0, self.protocol.unwrap_or(0)];
        checksum(&[self.addresses(frame), &protocol, &length, segment])
    }
}

/// Only the last part may have an odd length.
pub fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let mut sum: u64 = words.map(|word| u64::from(be16(word, 0))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}
