// SPDX-License-Identifier: MIT OR Apache-2.0

//! Receive-side scaling: choosing a queue by the Toeplitz hash of a flow.

use super::Port;
use crate::bytes::{be32, byte, slice};
use crate::net::{Headers, TCP, UDP};

/// Plain, TCP and UDP, for IPv4 and then IPv6.
pub const ALL_HASH_TYPES: u32 = 0x3f;

fn toeplitz(key: &[u8], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (at, value) in input.iter().enumerate() {
        let window = u64::from(be32(key, at)) << 8 | u64::from(byte(key, at + 4));
        for bit in (0..8).filter(|bit| value & 0x80 >> bit != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}

/// The handle of the queue, the hash type and the hash, if the port hashes this packet.
pub fn steer(port: &Port, headers: &Headers, frame: &[u8]) -> Option<(u64, u32, u32)> {
    let plain = if headers.source.is_ipv4() { 1 } else { 1 << 3 };
    let with_ports = match headers.protocol {
        Some(TCP) => plain << 1,
        Some(UDP) => plain << 2,
        _ => 0,
    };
    let (hash_type, port_bytes) = [(with_ports, 4), (plain, 0)]
        .into_iter()
        .find(|(hash_type, _)| port.rss_enabled && port.hash_types & hash_type != 0)?;
    let ports = slice(frame, headers.transport, port_bytes);
    let hash = toeplitz(&port.hash_key, &[headers.addresses(frame), ports].concat());
    let index = (hash as usize).checked_rem(port.table.len())?;
    Some((port.table[index], hash_type, hash))
}

#[cfg(test)]
mod tests {
    /// The key and the first vector of Microsoft's RSS verification suite.
    #[test]
    fn toeplitz_gives_the_published_hashes() {
        let key =
            "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa";
        let key = hex::decode(key).unwrap();
        let flow = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(&key, &flow[..8]), 0x323e_8fc2);
        assert_eq!(super::toeplitz(&key, &flow), 0x51cc_c178);
    }
}
