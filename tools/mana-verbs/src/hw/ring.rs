// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rings that the process shares with the adapter. Their sizes are powers of two.

use zerocopy::IntoBytes;

use super::wqe::UNIT;
use super::{Cqe, Doorbell, Doorbells, PAGE, Wqe, cqe};
use crate::{Buffer, Errno};

/// An RC requester SQ is followed by a block that shows firmware how far it may rewind: a tag, the
/// block's size, the end of the last retired WQE and the start of the newest.
const ROLLBACK_SIZE: usize = 16;
const ROLLBACK_RETIRED: usize = 8;
const ROLLBACK_NEWEST: usize = 12;

/// An SQ or an RQ. Positions count bytes, and wrap at 2^32 rather than at the ring's end.
#[derive(Debug)]
pub(crate) struct WorkRing {
    /// The adapter's id for the queue, known once the QP exists.
    pub(crate) id: u32,
    memory: Buffer,
    size: usize,
    produced: u32,
    /// WQEs that no doorbell has announced.
    unannounced: usize,
}

impl WorkRing {
    /// A ring of at least `bytes`, or `ENOMEM` if positions could not describe it.
    pub(crate) fn new(bytes: usize) -> Result<Self, Errno> {
        Self::with_trailer(bytes, 0)
    }

    /// A ring of at least `bytes`, followed by a rollback block.
    pub(crate) fn with_rollback(bytes: usize) -> Result<Self, Errno> {
        let mut ring = Self::with_trailer(bytes, ROLLBACK_SIZE)?;
        ring.memory.write(ring.size, b"RLBK");
        ring.memory
            .write(ring.size + 4, &(ROLLBACK_SIZE as u32).to_le_bytes());
        Ok(ring)
    }

    fn with_trailer(bytes: usize, trailer: usize) -> Result<Self, Errno> {
        if bytes > 1 << 31 {
            return Err(Errno::ENOMEM);
        }
        let size = bytes.next_power_of_two().max(PAGE);
        let memory = Buffer::new(size + trailer)?;
        Ok(Self {
            id: 0,
            memory,
            size,
            produced: 0,
            unannounced: 0,
        })
    }

    pub(crate) fn memory(&self) -> &Buffer {
        &self.memory
    }

    /// The position of the next WQE.
    pub(crate) fn position(&self) -> u32 {
        self.produced
    }

    /// Appends a WQE, which may wrap around the end. The caller knows that there is room.
    pub(crate) fn push(&mut self, wqe: &Wqe) {
        let bytes = wqe.bytes();
        let offset = self.produced as usize % self.size;
        let (first, wrapped) = bytes.split_at(bytes.len().min(self.size - offset));
        self.memory.write(offset, first);
        self.memory.write(0, wrapped);
        self.set_rollback(ROLLBACK_NEWEST, self.produced);
        self.produced = self.produced.wrapping_add(bytes.len() as u32);
        self.unannounced += 1;
    }

    /// Appends a WQE to an RQ, whose doorbell cannot count past 255.
    pub(crate) fn push_receive(&mut self, wqe: &Wqe, doorbells: &impl Doorbells) {
        if self.unannounced == u8::MAX.into() {
            self.announce_receives(doorbells);
        }
        self.push(wqe);
    }

    /// Rings an SQ's doorbell, if there is news.
    pub(crate) fn announce_sends(&mut self, doorbells: &impl Doorbells) {
        if std::mem::take(&mut self.unannounced) > 0 {
            doorbells.ring(Doorbell::Send {
                id: self.id,
                position: self.produced,
            });
        }
    }

    /// Rings an RQ's doorbell, if there is news.
    pub(crate) fn announce_receives(&mut self, doorbells: &impl Doorbells) {
        let count = std::mem::take(&mut self.unannounced) as u8;
        if count > 0 {
            doorbells.ring(Doorbell::Receive {
                id: self.id,
                position: self.produced,
                count,
            });
        }
    }

    /// Records that the WQEs before `position` are finished with.
    pub(crate) fn retire(&mut self, position: u32) {
        self.set_rollback(ROLLBACK_RETIRED, position);
    }

    /// Starts again at `position`. After a QP's reset the adapter expects 0.
    pub(crate) fn restart(&mut self, position: u32) {
        self.produced = position;
        self.set_rollback(ROLLBACK_RETIRED, position);
        self.set_rollback(ROLLBACK_NEWEST, position);
    }

    fn set_rollback(&mut self, field: usize, position: u32) {
        if self.memory.len() > self.size {
            self.memory
                .publish(self.size + field, position / UNIT as u32);
        }
    }
}

/// The adapter has overwritten entries that were not yet read.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overrun;

/// The owner bits of a CQE count laps modulo this.
const LAPS: u32 = 8;

/// A CQ.
#[derive(Debug)]
pub(crate) struct CompletionRing {
    /// The adapter's id for the queue, known once the CQ exists.
    pub(crate) id: u32,
    pub(super) memory: Buffer,
    entries: u32,
    /// The free-running index of the next entry. It starts one lap in, so that zeroed memory reads
    /// as the lap before.
    next: u32,
    /// The index in the last doorbell.
    reported: u32,
}

impl CompletionRing {
    /// A ring of at least `entries`, or `ENOMEM` if a doorbell could not index it.
    pub(crate) fn new(entries: u32) -> Result<Self, Errno> {
        if entries > (1 << 31) / LAPS {
            return Err(Errno::ENOMEM);
        }
        let entries = entries.next_power_of_two().max((PAGE / cqe::SIZE) as u32);
        let memory = Buffer::new(entries as usize * cqe::SIZE)?;
        Ok(Self {
            id: 0,
            memory,
            entries,
            next: entries,
            reported: entries - 1,
        })
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.addr()
    }

    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    /// Takes the next entry, if the adapter has written it.
    pub(crate) fn pop(&mut self, doorbells: &impl Doorbells) -> Result<Option<Cqe>, Overrun> {
        let offset = (self.next % self.entries) as usize * cqe::SIZE;
        let mut last_byte = [0];
        self.memory.read(offset + cqe::SIZE - 1, &mut last_byte);
        let lap = u32::from(last_byte[0] >> 5);
        match (self.next / self.entries).wrapping_sub(lap) % LAPS {
            0 => {}
            1 => return Ok(None),
            _ => return Err(Overrun),
        }
        load_barrier();
        let mut words = [0; cqe::SIZE / 4];
        self.memory.read(offset, words.as_mut_bytes());

        // Hardware wants a doorbell at least every 8 laps. This one names the entry being read, so
        // that arming just afterwards names a different one.
        if self.next.wrapping_sub(self.reported) >= self.entries * LAPS / 2 {
            self.report(false, doorbells);
        }
        self.next = self.next.wrapping_add(1);
        Ok(Some(Cqe::decode(words)))
    }

    /// Asks for an event when there is an entry to read. Call it only after [`Self::pop`] has found
    /// none: hardware ignores a repeated index, and then the earlier request must still stand.
    pub(crate) fn arm(&mut self, doorbells: &impl Doorbells) {
        if self.next != self.reported {
            self.report(true, doorbells);
        }
    }

    fn report(&mut self, arm: bool, doorbells: &impl Doorbells) {
        self.reported = self.next;
        let index = self.next % (self.entries * LAPS);
        doorbells.ring(Doorbell::Completion {
            id: self.id,
            index,
            arm,
        });
    }
}

/// Keeps later loads of what the adapter wrote behind earlier ones.
fn load_barrier() {
    // SAFETY: A barrier touches no memory or register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
}
