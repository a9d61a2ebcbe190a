// SPDX-License-Identifier: GPL-2.0

//! What the kernel's datagram queues exchange with the device.

use super::{
    reversed,
    wire, //
};
use kernel::prelude::*;
use rdma::{
    ah::Address,
    cq::{
        Outcome,
        Status, //
    },
    qp::Side, //
};

wire! {
    /// Where a datagram goes. Its addresses are reversed.
    struct AddressVector[48] {
        destination: [u8; 16],
        destination_mac: [u8; 6],
        source_port: u16,
        source: [u8; 16],
        /// The hop limit in bits 0-7, the DSCP in 20-25, and whether it is IPv6 in 31.
        header: u32,
        reserved: u32,
    }
}

/// An IPv4 address is reversed where it stands in its GID, behind `prefix`.
fn reversed_ipv4(prefix: u8, [.., a, b, c, d]: [u8; 16]) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, prefix, prefix, d, c, b, a]
}

impl From<&Address> for AddressVector {
    fn from(address: &Address) -> Self {
        let (to, from) = (address.destination, address.source.bytes);
        let (destination, source) = if address.source.is_ipv6 {
            (reversed(to), reversed(from))
        } else {
            (reversed_ipv4(0xff, to), reversed_ipv4(0, from))
        };
        Self {
            destination,
            destination_mac: reversed(address.destination_mac),
            source_port: address.udp_source_port(0, 0),
            source,
            header: u32::from(address.hop_limit)
                | u32::from(address.dscp()) << 20
                | u32::from(address.source.is_ipv6) << 31,
            reserved: 0,
        }
    }
}

/// The out-of-band data of a datagram send.
pub(crate) struct SendOob {
    pub(crate) fenced: bool,
    pub(crate) solicited: bool,
    pub(crate) psn: u32,
    pub(crate) remote_qp: u32,
    pub(crate) qkey: u32,
}

const LOW_24_BITS: u32 = 0xff_ffff;

impl SendOob {
    /// Every send asks for a completion, since each completion retires exactly one request.
    #[inline]
    pub(crate) fn encode(&self) -> [u64; 3] {
        const SIGNALLED: u64 = 1 << 6;
        let first = u64::from(self.fenced) << 5
            | SIGNALLED
            | u64::from(self.solicited) << 7
            | u64::from(self.psn & LOW_24_BITS) << 8
            | u64::from(self.remote_qp & LOW_24_BITS) << 32;
        [first, self.qkey.into(), 0]
    }
}

/// The meaning of one of the device's error codes, of those that a datagram can meet.
fn status(code: u32) -> Status {
    match code {
        0x005 | 0x102 => Status::LocalLength,
        0x109 | 0x201 | 0x205 | 0x209..=0x20b | 0x210 | 0x211 | 0x215..=0x217 => {
            Status::LocalQpOperation
        }
        0x143 | 0x1c3 | 0x202..=0x204 | 0x206..=0x208 | 0x220..=0x227 => Status::LocalProtection,
        0x10b | 0x183 => Status::LocalAccess,
        0x1c7 => Status::Flushed,
        0x108 | 0x10a | 0x10c | 0x111 | 0x145 | 0x185 | 0x1c5 | 0x212..=0x214 | 0x218 => {
            Status::Fatal
        }
        _ => Status::General,
    }
}

/// Reads the start of a completion entry for a datagram queue.
#[inline]
pub(crate) fn outcome(side: Side, [first, second]: [u64; 2]) -> Outcome {
    const DATAGRAM: u8 = 1;
    const DATAGRAM_WITH_IMMEDIATE: u8 = 2;
    const ERROR: u8 = 34;
    /// Codes of the transmit path have this bit, for which a send's own completion has no room.
    const TRANSMIT: u32 = 0x200;

    let kind = first as u8;
    let code = (first >> 8) as u32 & 0x3ff;
    let failed = |status, vendor_error| Outcome::Failed {
        status,
        vendor_error,
    };
    match (kind, side) {
        (DATAGRAM | DATAGRAM_WITH_IMMEDIATE, Side::Send) => match code & !TRANSMIT {
            0 => Outcome::Sent,
            code @ 0x100.. => failed(status(code), code),
            code => failed(status(code | TRANSMIT), code),
        },
        (DATAGRAM | DATAGRAM_WITH_IMMEDIATE, Side::Receive) => Outcome::Datagram {
            length: (first >> 32) as u32,
            source_qp: second as u32 & LOW_24_BITS,
            immediate: (kind == DATAGRAM_WITH_IMMEDIATE).then_some((second >> 32) as u32),
        },
        (ERROR, _) => failed(status(code), code),
        _ => failed(Status::General, kind.into()),
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_fw_datagram)]
mod tests {
    use super::*;

    fn fails_with(side: Side, first: u64, expected: Status) -> bool {
        matches!(outcome(side, [first, 0]), Outcome::Failed { status, .. } if status == expected)
    }

    #[test]
    fn send_oob_keeps_fields_apart() {
        let oob = SendOob {
            fenced: false,
            solicited: true,
            psn: 0xff12_3456,
            remote_qp: 0xffab_cdef,
            qkey: 0x8001_0000,
        };
        assert_eq!(oob.encode(), [0x00ab_cdef_1234_56c0, 0x8001_0000, 0]);
    }

    #[test]
    fn ipv4_is_reversed_in_place() {
        let gid = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1];
        let source = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 192];
        assert_eq!(reversed_ipv4(0, gid), source);
    }

    #[test]
    fn successful_completions() {
        assert_eq!(
            outcome(Side::Send, [0xffff_ffff_0000_0001, 0]),
            Outcome::Sent
        );
        let expected = Outcome::Datagram {
            length: 296,
            source_qp: 5,
            immediate: Some(7),
        };
        assert_eq!(
            outcome(Side::Receive, [0x128_0000_0002, 0x7_ff00_0005]),
            expected
        );
    }

    #[test]
    fn codes_become_statuses() {
        assert!(fails_with(Side::Send, 0x0_08_01, Status::LocalProtection));
        assert!(fails_with(Side::Send, 0x1_c7_01, Status::Flushed));
        assert!(fails_with(Side::Send, 0x2_11_22, Status::LocalQpOperation));
        assert!(fails_with(Side::Receive, 0x1_02_22, Status::LocalLength));
        assert!(fails_with(Side::Receive, 0x0_00_22, Status::General));
        assert!(fails_with(Side::Receive, 0x0_00_03, Status::General));
    }
}
