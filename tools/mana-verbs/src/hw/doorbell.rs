// SPDX-License-Identifier: MIT OR Apache-2.0

//! Doorbells: one 64-bit store each, with the queue's id in the low 24 bits.

use crate::uverbs::DoorbellPage;

/// Something to tell the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Doorbell {
    /// An SQ is filled up to the free-running byte `position`.
    Send { id: u32, position: u32 },
    /// An RQ is filled up to `position`, with `count` more WQEs.
    Receive { id: u32, position: u32, count: u8 },
    /// Report once `psn` is acknowledged. `id` is the requester RQ's.
    WatchPsn { id: u32, psn: u32 },
    /// A CQ has been read up to `index`, modulo 8 laps.
    Completion { id: u32, index: u32, arm: bool },
}

impl Doorbell {
    /// The offset in the doorbell page, and the value.
    pub(super) fn encode(self) -> (usize, u64) {
        let (offset, id, middle, high) = match self {
            Self::Send { id, position } => (0x000, id, 0, position),
            Self::Receive {
                id,
                position,
                count,
            } => (0x400, id, count, position),
            Self::WatchPsn { id, psn } => (0x408, id, 1, psn),
            Self::Completion { id, index, arm } => (0x800, id, 0, index | u32::from(arm) << 31),
        };
        let low = id & 0xff_ffff | u32::from(middle) << 24;
        (offset, u64::from(high) << 32 | u64::from(low))
    }
}

/// Where doorbells go: the context's page, or a test's list.
pub(crate) trait Doorbells {
    /// Rings, after all earlier stores to memory.
    fn ring(&self, doorbell: Doorbell);
}

impl Doorbells for DoorbellPage {
    fn ring(&self, doorbell: Doorbell) {
        let (offset, value) = doorbell.encode();
        self.write(offset, value);
    }
}
