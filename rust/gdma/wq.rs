// SPDX-License-Identifier: GPL-2.0

//! The kernel's own work queues, and the framing of their entries.

use crate::{
    doorbell::{
        Doorbell,
        Register, //
    },
    sys,
    Device,
    QueueId,
    Ring, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::qp::{
    Sge,
    Side, //
};

const WORD: usize = size_of::<u64>();
const SGE_SIZE: usize = size_of::<sys::gdma_sge>();
const UNIT: usize = sys::GDMA_WQE_BU_SIZE as usize;

/// The device needs at least one buffer, and takes this one to mean none.
const NO_BUFFER: Sge = Sge {
    address: 1,
    length: 0,
    key: 0,
};

/// A work queue entry.
pub enum Wqe<'a> {
    /// Something to transmit.
    Send {
        /// The 24 bytes of out-of-band data that say what to do.
        oob: [u64; 3],
        /// A buffer with more such data, which precedes the payload.
        extension: Sge,
        /// The most payload for one packet.
        mtu: u16,
        /// The payload.
        buffers: &'a [Sge],
    },
    /// Where to put a message.
    Receive {
        /// The space for it.
        buffers: &'a [Sge],
    },
}

impl Wqe<'_> {
    /// The bytes that an entry with that many buffers takes, if the device accepts so many.
    #[inline]
    pub fn size(side: Side, buffers: usize) -> Option<u32> {
        let (fixed, max) = match side {
            Side::Send => (4 * WORD + SGE_SIZE, sys::GDMA_MAX_SQE_SIZE),
            Side::Receive => (2 * WORD, sys::GDMA_MAX_RQE_SIZE),
        };
        let room = (max as usize - fixed) / SGE_SIZE;
        (buffers <= room).then(|| (fixed + buffers.max(1) * SGE_SIZE).next_multiple_of(UNIT) as u32)
    }

    /// The queue that the entry is for, and its buffers.
    #[inline]
    pub fn parts(&self) -> (Side, &[Sge]) {
        match *self {
            Self::Send { buffers, .. } => (Side::Send, buffers),
            Self::Receive { buffers } => (Side::Receive, buffers),
        }
    }

    /// Hands the words of an entry of valid size to `emit`. The device ignores the padding.
    #[inline]
    fn encode(&self, mut emit: impl FnMut(u64)) {
        let buffers = match self.parts().1 {
            [] => &[NO_BUFFER],
            buffers => buffers,
        };
        let header = |sges: usize, oob_words: u64| (sges as u64 | (oob_words * 2) << 8) << 32;
        let extension = match self {
            Self::Send {
                oob,
                extension,
                mtu,
                ..
            } => {
                const OOB_IN_SGL: u64 = 1 << 43;
                emit(header(buffers.len() + 1, 3) | OOB_IN_SGL | u64::from(mtu & 0x3fff) << 48);
                oob.iter().copied().for_each(&mut emit);
                Some(extension)
            }
            Self::Receive { .. } => {
                emit(header(buffers.len(), 1));
                emit(0);
                None
            }
        };
        for sge in Iterator::chain(extension.into_iter(), buffers) {
            emit(sge.address);
            emit(u64::from(sge.length) << 32 | u64::from(sge.key));
        }
    }
}

/// The producer's side of a send or receive queue. Works in any context.
///
/// It does not hear of completions. Its owner must keep the outstanding entries, by
/// [`Wqe::size`], within the ring.
pub struct WorkQueue {
    ring: Arc<Ring>,
    doorbell: Doorbell,
    side: Side,
    /// Byte positions, which run freely and wrap at 2^32 as the device's do.
    head: u32,
    announced: u32,
}

impl WorkQueue {
    /// Drives the queue that firmware has made from `ring` and numbered `id`.
    pub fn new(device: &Device, side: Side, ring: Arc<Ring>, id: QueueId) -> Result<Self> {
        let register = match side {
            Side::Send => Register::Send,
            Side::Receive => Register::Receive,
        };
        Ok(Self {
            ring,
            doorbell: Doorbell::new(device, register, id)?,
            side,
            head: 0,
            announced: 0,
        })
    }

    /// Writes an entry, unseen by the device until [`Self::announce`].
    #[inline]
    pub fn post(&mut self, wqe: &Wqe<'_>) -> Result {
        let (side, buffers) = wqe.parts();
        let size = Wqe::size(side, buffers.len()).filter(|_| side == self.side);
        let mut position = self.head as usize;
        self.head = self.head.wrapping_add(size.ok_or(EINVAL)?);
        wqe.encode(|word| {
            self.ring.write(position, word);
            position += WORD;
        });
        Ok(())
    }

    /// Rings the doorbell once for all that has been posted, if anything has.
    #[inline]
    pub fn announce(&mut self) {
        if self.announced != self.head {
            self.announced = self.head;
            self.doorbell.ring(self.head);
        }
    }

    /// Starts again from position zero, as the device does when the queue's QP is reset.
    pub fn reset(&mut self) {
        (self.head, self.announced) = (0, 0);
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_wq)]
mod tests {
    use super::*;

    const BUFFER: Sge = Sge {
        address: 0x1122_3344_5566,
        length: 0x100,
        key: 0xab,
    };

    fn encodes_as(wqe: Wqe<'_>, words: &[u64]) -> bool {
        let (mut words, mut equal) = (words.iter(), true);
        wqe.encode(|word| equal &= words.next() == Some(&word));
        equal && words.next().is_none()
    }

    #[test]
    fn sizes() {
        assert_eq!(Wqe::size(Side::Send, 0), Some(64));
        assert_eq!(Wqe::size(Side::Send, 2), Some(96));
        assert_eq!(Wqe::size(Side::Send, 29), Some(512));
        assert_eq!(Wqe::size(Side::Send, 30), None);
        assert_eq!(Wqe::size(Side::Receive, 1), Some(32));
        assert_eq!(Wqe::size(Side::Receive, 15), Some(256));
        assert_eq!(Wqe::size(Side::Receive, 16), None);
        assert_eq!(Wqe::size(Side::Receive, usize::MAX), None);
    }

    #[test]
    fn send_encoding() {
        let wqe = Wqe::Send {
            oob: [7, 8, 9],
            extension: BUFFER,
            mtu: 1024,
            buffers: &[],
        };
        let header = 0x0400_0e02_0000_0000;
        let words = [header, 7, 8, 9, 0x1122_3344_5566, 0x100_0000_00ab, 1, 0];
        assert!(encodes_as(wqe, &words));
    }

    #[test]
    fn receive_encoding() {
        let words = [0x0201_0000_0000, 0, 0x1122_3344_5566, 0x100_0000_00ab];
        assert!(encodes_as(Wqe::Receive { buffers: &[BUFFER] }, &words));
    }
}
