// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checksums, TCP segmentation and VLAN insertion.

use crate::bytes::{be16, be32, bit, byte, le32, put, slice};
use crate::net::{Headers, TCP, UDP, VLAN};
use crate::queue::Wqe;

const FIN_AND_PUSH: u8 = 0x09;
const CONGESTION_WINDOW_REDUCED: u8 = 0x80;
/// The least that TCP uses. With the size of the headers, it bounds what one WQE can produce.
const MIN_SEGMENT: usize = 8;
const MAX_SEGMENTED_HEADERS: usize = 256;

fn put16(frame: &mut [u8], at: usize, value: u16) {
    put(frame, at, &value.to_be_bytes());
}

/// The frames that a send WQE asks for, or none if it cannot be segmented.
pub fn apply(wqe: &Wqe, frame: Vec<u8>) -> Option<Vec<Vec<u8>>> {
    let (flags, long) = (le32(&wqe.oob, 0), le32(&wqe.oob, 8));
    let mut frames = match wqe.oob_in_sgl {
        true => segment(
            &frame,
            wqe.sges.first()?.length as usize,
            wqe.data_unit as usize,
        )?,
        false => vec![frame],
    };
    for frame in &mut frames {
        fill_checksums(frame, bit(flags, 4), bit(flags, 5) || bit(flags, 6));
        let long_format = flags & 3 == 1;
        if long_format && bit(long, 3) {
            let (priority, drop_eligible, id) = (long >> 16 & 7, long >> 19 & 1, long >> 20);
            let tag = u32::from(VLAN) << 16 | priority << 13 | drop_eligible << 12 | id;
            *frame = [
                slice(frame, 0, 12),
                &tag.to_be_bytes(),
                slice(frame, 12, usize::MAX),
            ]
            .concat();
        }
    }
    Some(frames)
}

fn segment(frame: &[u8], header_size: usize, mss: usize) -> Option<Vec<Vec<u8>>> {
    let ip = Headers::parse(frame).filter(|ip| ip.protocol == Some(TCP) && mss >= MIN_SEGMENT)?;
    if !(ip.transport + 20..=MAX_SEGMENTED_HEADERS).contains(&header_size) {
        return None;
    }
    let (header, payload) = frame.split_at_checked(header_size)?;
    let segments = payload.chunks(mss).enumerate().map(|(index, data)| {
        let mut frame = [header, data].concat();
        let length = (frame.len() - ip.network) as u16;
        if ip.source.is_ipv4() {
            let id = be16(header, ip.network + 4).wrapping_add(index as u16);
            put16(&mut frame, ip.network + 2, length);
            put16(&mut frame, ip.network + 4, id);
        } else {
            put16(&mut frame, ip.network + 4, length - 40);
        }
        let sequence = be32(header, ip.transport + 4).wrapping_add((index * mss) as u32);
        put(&mut frame, ip.transport + 4, &sequence.to_be_bytes());
        let mut flags = byte(header, ip.transport + 13);
        if index > 0 {
            flags &= !CONGESTION_WINDOW_REDUCED;
        }
        if (index + 1) * mss < payload.len() {
            flags &= !FIN_AND_PUSH;
        }
        put(&mut frame, ip.transport + 13, &[flags]);
        frame
    });
    Some(segments.collect())
}

fn fill_checksums(frame: &mut [u8], network: bool, transport: bool) {
    let Some(ip) = Headers::parse(frame) else {
        return;
    };
    if network && ip.source.is_ipv4() {
        put16(frame, ip.network + 10, 0);
        put16(frame, ip.network + 10, ip.ip_checksum(frame));
    }
    let at = match ip.protocol.filter(|_| transport) {
        Some(TCP) => ip.transport + 16,
        Some(UDP) => ip.transport + 6,
        _ => return,
    };
    put16(frame, at, 0);
    match ip.transport_checksum(frame) {
        0 => put16(frame, at, 0xffff),
        sum => put16(frame, at, sum),
    }
}

/// The checksum bits of a receive completion. Each failure bit follows its success bit.
pub fn verify(ip: &Headers, frame: &[u8]) -> u32 {
    let result = |success_bit: u32, sum: u16| 1 << (success_bit + u32::from(sum != 0));
    let network = match ip.source.is_ipv4() {
        true => result(25, ip.ip_checksum(frame)),
        false => 0,
    };
    let transport = match ip.protocol {
        Some(TCP) => result(27, ip.transport_checksum(frame)),
        Some(UDP) if be16(frame, ip.transport + 6) != 0 => result(29, ip.transport_checksum(frame)),
        _ => 0,
    };
    network | transport
}
