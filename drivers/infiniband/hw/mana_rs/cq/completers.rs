// SPDX-License-Identifier: GPL-2.0

//! Finding the work queue that a completion is for, in a time that does not grow with their number.

use crate::qp::Completer;
use gdma::QueueId;
use kernel::{
    prelude::*,
    rbtree::RBTree, //
};
use rdma::qp::Side;

/// A flush visits every bucket with interrupts off.
const MAX_BUCKETS: u32 = 1024;

/// How an entry names a work queue: its block of ids, with the side in bit 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name(u32);

impl Name {
    #[inline]
    pub(super) fn new((side, id): (Side, QueueId)) -> Self {
        Self(id.block().get() | side as u32)
    }

    /// Multiplying by the golden ratio spreads ids of any stride over the top bits.
    #[inline]
    fn bucket(self, buckets: usize) -> usize {
        let hash = u64::from(self.0.wrapping_mul(0x9e37_79b9));
        (hash.wrapping_mul(buckets as u64) >> u32::BITS) as usize
    }
}

/// A CQ's work queues. The buckets are trees, so even ids that all collide are found quickly.
pub(super) struct Completers(KVec<RBTree<Name, Completer>>);

impl Completers {
    /// A CQ has room for all outstanding requests, so its `entries` bound its busy queues.
    pub(super) fn new(entries: u32) -> Result<Self> {
        let count = (entries / 2).clamp(1, MAX_BUCKETS) as usize;
        let mut buckets = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buckets.push(RBTree::new(), GFP_KERNEL)?;
        }
        Ok(Self(buckets))
    }

    /// The tree in which `name` belongs. There is one for every name.
    #[inline]
    pub(super) fn bucket(&mut self, name: Name) -> Option<&mut RBTree<Name, Completer>> {
        let index = name.bucket(self.0.len());
        self.0.get_mut(index)
    }

    #[inline]
    pub(super) fn get(&mut self, name: Name) -> Option<&mut Completer> {
        self.bucket(name)?.get_mut(&name)
    }

    pub(super) fn iter(&mut self) -> impl Iterator<Item = &mut Completer> {
        let buckets = self.0.iter_mut().filter(|bucket| !bucket.is_empty());
        buckets.flat_map(RBTree::values_mut)
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_completers)]
mod tests {
    use super::*;

    #[test]
    fn ids_of_any_stride_are_spread() -> Result {
        for stride in [4, 8, 12, 64, 4096, 65536] {
            let mut loads = [0u8; 256];
            for id in (0x100..).step_by(stride).take(64) {
                for side in [Side::Send, Side::Receive] {
                    let bucket = Name::new((side, QueueId::new(id)?)).bucket(loads.len());
                    let load = loads.get_mut(bucket).ok_or(ERANGE)?;
                    *load = load.saturating_add(1);
                }
            }
            assert!(loads.iter().all(|&load| load <= 4));
        }
        Ok(())
    }
}
