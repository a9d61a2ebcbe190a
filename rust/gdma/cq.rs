// SPDX-License-Identifier: GPL-2.0

//! The kernel's own completion queues.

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
    sync::{
        barrier::{
            dma_mb,
            Read, //
        },
        Arc, //
    },
};
use rdma::qp::Side;

const ENTRY_SIZE: usize = size_of::<sys::gdma_cqe>();
/// An entry's last word holds its work queue and its lap, and is written last.
const LAST_WORD: usize = ENTRY_SIZE - size_of::<u64>();
const QUEUE_SHIFT: u32 = 32;
const QUEUE_MASK: u64 = 0xff_ffff << QUEUE_SHIFT;
const IS_SEND: u64 = 1 << 56;
const LAP_SHIFT: u32 = 61;
const LAPS: u32 = 8;
const ARM: u32 = 1 << 31;
/// The most entries that share one read barrier.
const BATCH: i32 = 16;

/// An entry of a completion queue.
pub struct CompletionEntry {
    /// The work queue that it is for, if it names a possible one.
    pub queue: Option<(Side, QueueId)>,
    /// The first 16 bytes, whose meaning depends on that queue.
    pub data: [u64; 2],
}

#[inline]
fn queue_of(last_word: u64) -> Option<(Side, QueueId)> {
    let id = QueueId::new(((last_word & QUEUE_MASK) >> QUEUE_SHIFT) as u32).ok()?;
    match last_word & IS_SEND {
        0 => Some((Side::Receive, id)),
        _ => Some((Side::Send, id)),
    }
}

/// A free-running index into a ring.
#[derive(Clone, Copy)]
struct Cursor {
    index: u32,
    log_entries: u32,
}

impl Cursor {
    /// The device starts in lap 1, so that zeroed memory reads as the lap before.
    fn new(log_entries: u32) -> Self {
        Self {
            index: 1 << log_entries,
            log_entries,
        }
    }

    #[inline]
    fn moved(self, by: i32) -> Self {
        let index = self.index.wrapping_add_signed(by);
        Self { index, ..self }
    }

    #[inline]
    fn position(self) -> usize {
        self.index as usize * ENTRY_SIZE
    }

    /// Whether the entry here is new, going by its last word. Fails if it has been overwritten.
    #[inline]
    fn is_ready(self, last_word: u64) -> Result<bool> {
        let lap = (last_word >> LAP_SHIFT) as u32;
        match (self.index >> self.log_entries).wrapping_sub(lap) % LAPS {
            0 => Ok(true),
            1 => Ok(false),
            _ => Err(EOVERFLOW),
        }
    }

    /// The index as a doorbell carries it.
    #[inline]
    fn for_doorbell(self) -> u32 {
        self.index & ((LAPS << self.log_entries) - 1)
    }

    /// Whether the device has not heard of the cursor for half of the laps that it can count.
    #[inline]
    fn is_overdue(self, announced: u32) -> bool {
        self.index.wrapping_sub(announced) >= (LAPS / 2) << self.log_entries
    }
}

/// The consumer's side of a completion queue. Works in any context.
pub struct CompletionQueue {
    ring: Arc<Ring>,
    doorbell: Doorbell,
    head: Cursor,
    announced: u32,
    /// How many entries from `head` were seen to be written before the last read barrier.
    readable: usize,
}

impl CompletionQueue {
    /// The size of one entry in bytes.
    pub const ENTRY_SIZE: u32 = ENTRY_SIZE as u32;

    /// Reads the queue that firmware has made from `ring` and numbered `id`.
    pub fn new(device: &Device, ring: Arc<Ring>, id: QueueId) -> Result<Self> {
        let head = Cursor::new((ring.size() / ENTRY_SIZE).ilog2());
        Ok(Self {
            ring,
            doorbell: Doorbell::new(device, Register::Completion, id)?,
            head,
            announced: head.index,
            readable: 0,
        })
    }

    /// The last word of the entry at `cursor`, if the device has written it.
    #[inline]
    fn peek(&self, cursor: Cursor) -> Result<Option<u64>> {
        let last_word = self.ring.read(cursor.position() + LAST_WORD);
        Ok(cursor.is_ready(last_word)?.then_some(last_word))
    }

    /// Whether [`Self::pop`] would find nothing.
    pub fn is_empty(&self) -> bool {
        self.peek(self.head) == Ok(None)
    }

    /// Takes the next entry. Fails with [`EOVERFLOW`] once entries have been lost.
    #[inline]
    pub fn pop(&mut self) -> Result<Option<CompletionEntry>> {
        let Some(last_word) = self.peek(self.head)? else {
            return Ok(None);
        };
        if self.readable == 0 {
            let is_written =
                |&ahead: &i32| matches!(self.peek(self.head.moved(ahead)), Ok(Some(_)));
            self.readable = 1 + (1..BATCH).take_while(is_written).count();
            dma_mb(Read);
        }
        self.readable -= 1;
        let start = self.head.position();
        let data = [
            self.ring.read(start),
            self.ring.read(start + size_of::<u64>()),
        ];
        self.head = self.head.moved(1);
        if self.head.is_overdue(self.announced) {
            // One behind, because the device ignores an arming that repeats the last index.
            self.announce(self.head.moved(-1), 0);
        }
        let queue = queue_of(last_word);
        Ok(Some(CompletionEntry { queue, data }))
    }

    /// Asks for one event as soon as there is an entry that has not been taken.
    pub fn arm(&mut self) {
        self.announce(self.head, ARM);
    }

    fn announce(&mut self, cursor: Cursor, flags: u32) {
        self.announced = cursor.index;
        self.doorbell.ring(cursor.for_doorbell() | flags);
    }

    /// Makes the waiting entries of the queues that `is_stale` picks name no queue.
    pub fn disown(&mut self, is_stale: impl Fn((Side, QueueId)) -> bool) {
        let mut cursor = self.head;
        for _ in 0..1u32 << cursor.log_entries {
            let Ok(Some(last_word)) = self.peek(cursor) else {
                break;
            };
            if queue_of(last_word).is_some_and(&is_stale) {
                self.ring
                    .write(cursor.position() + LAST_WORD, last_word | QUEUE_MASK);
            }
            cursor = cursor.moved(1);
        }
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_cq)]
mod tests {
    use super::*;

    fn lap(lap: u64) -> u64 {
        lap << LAP_SHIFT
    }

    #[test]
    fn first_lap_is_one() {
        let cursor = Cursor::new(6);
        assert_eq!(cursor.is_ready(lap(0)), Ok(false));
        assert_eq!(cursor.is_ready(lap(1)), Ok(true));
        assert_eq!(cursor.is_ready(lap(2)), Err(EOVERFLOW));
        assert_eq!(cursor.moved(64).is_ready(lap(1)), Ok(false));
    }

    #[test]
    fn laps_wrap_with_the_index() {
        let last = Cursor::new(6).moved(-65);
        assert_eq!(last.is_ready(lap(7)), Ok(true));
        assert_eq!(last.for_doorbell(), 511);
        assert_eq!(last.moved(1).is_ready(lap(7)), Ok(false));
        assert_eq!(last.moved(1).is_ready(lap(0)), Ok(true));
        assert_eq!(last.moved(1).for_doorbell(), 0);
    }

    #[test]
    fn a_doorbell_is_due_after_four_laps() {
        let start = Cursor::new(6).moved(-100);
        assert!(!start.moved(255).is_overdue(start.index));
        assert!(start.moved(256).is_overdue(start.index));
    }

    #[test]
    fn a_disowned_entry_names_no_queue() -> Result {
        let word = lap(1) | IS_SEND | 0x1234 << QUEUE_SHIFT;
        assert!(queue_of(word) == Some((Side::Send, QueueId::new(0x1234)?)));
        assert!(queue_of(word | QUEUE_MASK).is_none());
        Ok(())
    }
}
