// SPDX-License-Identifier: MIT OR Apache-2.0

//! Work queue entries: an 8-byte header, out-of-band data (OOB), then SGEs, in 32-byte units.

use crate::{Operation, RemoteAddress};

/// WQEs are sized and placed in these units.
pub(super) const UNIT: usize = 32;
const SGE_SIZE: usize = 16;
const MAX_SIZE: usize = 512;

pub(crate) const MAX_SEND_SGES: u32 = 30;
pub(crate) const MAX_FIXED_SGES: u32 = 29;
pub(crate) const MAX_RECEIVE_SGES: u32 = 15;

/// Header word 1: the WQE's message consumes a receive, or carries a sequence number to check.
const CHECK_SEQUENCE: u32 = 1 << 30;

/// A length of OOB: its code in the header, and where it makes the SGEs start.
#[derive(Clone, Copy)]
struct Oob {
    code: u32,
    sge_offset: usize,
}

impl Oob {
    const RECEIVE: Self = Self {
        code: 2,
        sge_offset: 16,
    };
    const SEND: Self = Self {
        code: 6,
        sge_offset: 32,
    };
    /// A write with an immediate has no room for the immediate in the usual 24 bytes.
    const LONG_SEND: Self = Self {
        code: 7,
        sge_offset: 48,
    };

    fn of(operation: Operation) -> Self {
        match operation {
            Operation::WriteWithImmediate(..) => Self::LONG_SEND,
            _ => Self::SEND,
        }
    }

    fn wqe_size(self, sges: usize) -> usize {
        (self.sge_offset + SGE_SIZE * sges.max(1)).next_multiple_of(UNIT)
    }

    fn slots(self, wqe_size: usize) -> usize {
        (wqe_size - self.sge_offset) / SGE_SIZE
    }
}

/// The size of a receive WQE with `sges` elements.
pub(crate) fn receive_size(sges: usize) -> usize {
    Oob::RECEIVE.wqe_size(sges)
}

/// The size of the largest variable send WQE with `sges` elements.
pub(crate) fn send_size(sges: usize) -> usize {
    Oob::LONG_SEND.wqe_size(sges).min(MAX_SIZE)
}

/// The size of every send WQE of a QP with fixed WQEs, as the kernel tells it to firmware.
pub(crate) fn fixed_size(max_sges: usize) -> usize {
    Oob::LONG_SEND.wqe_size(max_sges).next_power_of_two()
}

/// How many elements the formats allow an operation.
pub(crate) fn max_sges(operation: Operation) -> usize {
    match operation {
        Operation::Read(_) => MAX_RECEIVE_SGES as usize,
        _ => Oob::of(operation).slots(MAX_SIZE),
    }
}

/// A scatter/gather element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
}

impl Sge {
    /// A WQE cannot have an empty list, so this stands for one.
    const NONE: Self = Self {
        address: 1,
        key: 0,
        len: 0,
    };
}

/// What a send WQE says, besides its SGEs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendWqe {
    pub(crate) operation: Operation,
    pub(crate) signaled: bool,
    pub(crate) fence: bool,
    pub(crate) solicited: bool,
    /// The length of the message.
    pub(crate) len: u32,
    /// The path MTU in bytes.
    pub(crate) mtu: u32,
    /// The sequence number of the first packet.
    pub(crate) psn: u32,
    /// The sequence number of the message.
    pub(crate) msn: u32,
}

/// An encoded WQE.
pub(crate) struct Wqe {
    bytes: [u8; MAX_SIZE],
    size: usize,
}

impl Wqe {
    /// Encodes a receive.
    pub(crate) fn receive(sges: &[Sge]) -> Self {
        Self::scatter(sges, 0)
    }

    /// Encodes the entry of the requester RQ that takes a read's data.
    pub(crate) fn read_target(sges: &[Sge], psn: u32, msn: u32) -> Self {
        let mut wqe = Self::scatter(sges, CHECK_SEQUENCE);
        wqe.put(2, &[psn, msn]);
        wqe
    }

    fn scatter(sges: &[Sge], flags: u32) -> Self {
        let mut wqe = Self::with_sges(Oob::RECEIVE, receive_size(sges.len()), sges);
        wqe.put(
            1,
            &[sges.len().max(1) as u32 | Oob::RECEIVE.code << 8 | flags],
        );
        wqe
    }

    /// Encodes a send, write or read, padded with empty SGEs to `fixed_size` or to a whole unit.
    pub(crate) fn send(send: &SendWqe, sges: &[Sge], fixed_size: Option<usize>) -> Self {
        let remote = |at: RemoteAddress, immediate| {
            [
                (at.address >> 32) as u32,
                at.address as u32,
                at.key,
                send.len,
                immediate,
            ]
        };
        let (opcode, flags, arguments) = match send.operation {
            Operation::Send => (2, CHECK_SEQUENCE, [0; 5]),
            Operation::SendWithImmediate(value) => (3, CHECK_SEQUENCE, [value, 0, 0, 0, 0]),
            Operation::Write(at) => (5, 0, remote(at, 0)),
            Operation::WriteWithImmediate(at, value) => (6, CHECK_SEQUENCE, remote(at, value)),
            Operation::Read(at) => (7, 0, remote(at, 0)),
        };
        let oob = Oob::of(send.operation);
        let size = fixed_size.unwrap_or(oob.wqe_size(sges.len()));
        let slots = oob.slots(size) as u32;
        let options = u32::from(send.fence) << 5
            | u32::from(send.signaled) << 6
            | u32::from(send.solicited) << 7;

        let mut wqe = Self::with_sges(oob, size, sges);
        let padding = slots - sges.len().max(1) as u32;
        wqe.put(
            0,
            &[padding, slots | oob.code << 8 | send.mtu << 16 | flags],
        );
        wqe.put(2, &[opcode | options | send.psn << 8, send.msn]);
        let oob_words = oob.sge_offset / 4 - 4;
        wqe.put(4, &arguments[..oob_words.min(arguments.len())]);
        wqe
    }

    fn with_sges(oob: Oob, size: usize, sges: &[Sge]) -> Self {
        let mut wqe = Self {
            bytes: [0; MAX_SIZE],
            size,
        };
        let sges = if sges.is_empty() { &[Sge::NONE] } else { sges };
        for (slot, sge) in sges.iter().enumerate() {
            let words = [
                sge.address as u32,
                (sge.address >> 32) as u32,
                sge.key,
                sge.len,
            ];
            wqe.put((oob.sge_offset + slot * SGE_SIZE) / 4, &words);
        }
        wqe
    }

    fn put(&mut self, first_word: usize, words: &[u32]) {
        for (index, word) in (first_word..).zip(words) {
            self.bytes[..self.size][index * 4..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.size]
    }
}
