// SPDX-License-Identifier: MIT OR Apache-2.0

//! The small ids that the device gives out and takes back.

use std::collections::BTreeSet;
use std::ops::Range;

/// The size of the driver's table of CQs, which every CQ id must stay below.
pub const CQ_TABLE_SIZE: u32 = 1 << 16;
/// Work queue ids come in blocks of four, whose low bits tell a QP's queues apart.
pub const BLOCK_MASK: u32 = !3;
/// One past the largest work queue id.
pub const QUEUE_ID_END: u32 = 0x5_0000;

pub struct IdPool {
    range: Range<u32>,
    /// Ids from here on were never given out.
    fresh: u32,
    released: BTreeSet<u32>,
    last: u32,
}

impl IdPool {
    pub fn new(range: Range<u32>) -> Self {
        Self {
            fresh: range.start,
            range,
            released: BTreeSet::new(),
            last: 0,
        }
    }

    /// Takes the `lowest` free id, or else the one that follows the last taken.
    pub fn take(&mut self, lowest: bool) -> Option<u32> {
        let fresh = (self.fresh < self.range.end).then_some(self.fresh);
        let first = self.released.first().copied();
        let id = if lowest {
            first.or(fresh)
        } else {
            let next = self.released.range(self.last + 1..).next().copied();
            fresh.or(next).or(first)
        }?;
        if !self.released.remove(&id) {
            self.fresh += 1;
        }
        self.last = id;
        Some(id)
    }

    /// Ids outside the pool, such as the GSI QP's, are ignored.
    pub fn release(&mut self, id: u32) {
        if (self.range.start..self.fresh).contains(&id) {
            self.released.insert(id);
        }
    }
}

/// The ranges differ, so that an id used in the wrong space is likely to be caught.
pub struct Ids {
    pub eq: IdPool,
    pub cq: IdPool,
    pub rq_block: IdPool,
    pub sq_block: IdPool,
    pub pd: IdPool,
    pub key: IdPool,
    pub doorbell: IdPool,
}

impl Default for Ids {
    fn default() -> Self {
        Self {
            eq: IdPool::new(8..0x400),
            cq: IdPool::new(0x400..CQ_TABLE_SIZE),
            rq_block: IdPool::new(4..0xa000),
            sq_block: IdPool::new(0xa000..QUEUE_ID_END / 4),
            pd: IdPool::new(16..0x1_0000),
            key: IdPool::new(16..1 << 20),
            doorbell: IdPool::new(16..crate::doorbell::PAGES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_is_late_unless_the_lowest_is_asked_for() {
        let mut pool = IdPool::new(5..8);
        assert_eq!([pool.take(false), pool.take(false)], [Some(5), Some(6)]);
        pool.release(5);
        assert_eq!(pool.take(true), Some(5));
        pool.release(5);
        assert_eq!([pool.take(false), pool.take(false)], [Some(7), Some(5)]);
        assert_eq!(pool.take(false), None);
    }
}
