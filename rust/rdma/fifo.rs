// SPDX-License-Identifier: GPL-2.0

//! A queue from whoever posts work requests to whoever completes them.
//!
//! As with a `kfifo`, the two ends share no lock, so each can live under its own. Neither sees what
//! the other has done until that end has published it, which a batch needs to do only once.

use core::cell::UnsafeCell;
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            Release, //
        },
        barrier::{
            smp_mb,
            Read, //
        },
        Arc, //
    },
};

/// # Invariants
///
/// Counts run freely and wrap. The `n`th value goes through slot `n` modulo the number of slots,
/// which only the [`Producer`] touches until it is counted in `pushed`, and then only the
/// [`Consumer`] until it is counted in `popped`.
struct Shared<T> {
    slots: KVVec<UnsafeCell<Option<T>>>,
    pushed: Atomic<usize>,
    popped: Atomic<usize>,
}

// SAFETY: By the type invariant, values move between threads but are never shared by the two ends.
unsafe impl<T: Send> Sync for Shared<T> {}

/// What one end knows.
///
/// # Invariants
///
/// From `count` up to `limit`, the slots are this end's. `slot` is the one for `count`.
struct End<T> {
    shared: Arc<Shared<T>>,
    slot: usize,
    count: usize,
    limit: usize,
}

impl<T> End<T> {
    /// The next slot, if it is known to be this end's.
    #[inline]
    fn next(&mut self) -> Option<&mut Option<T>> {
        let slot = self.shared.slots.get(self.slot)?;
        // SAFETY: By the type invariant the slot is this end's, and the end is borrowed mutably.
        (self.count != self.limit).then(|| unsafe { &mut *slot.get() })
    }

    /// Swaps `value` with the content of the next slot, and moves on if there is one.
    #[inline]
    fn exchange(&mut self, value: &mut Option<T>) {
        let Some(slot) = self.next() else { return };
        core::mem::swap(slot, value);
        self.count = self.count.wrapping_add(1);
        self.slot = self.slot.wrapping_add(1);
        if self.slot == self.shared.slots.len() {
            self.slot = 0;
        }
    }
}

/// Makes a queue with room for `capacity` values. It never allocates again.
///
/// Dropping the second of its ends may sleep.
pub fn new<T>(capacity: usize) -> Result<(Producer<T>, Consumer<T>)> {
    let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
    for _ in 0..capacity {
        slots.push(UnsafeCell::new(None), GFP_KERNEL)?;
    }
    let shared = Shared {
        slots,
        pushed: Atomic::new(0),
        popped: Atomic::new(0),
    };
    let shared = Arc::new(shared, GFP_KERNEL)?;
    // INVARIANT: Every slot starts as the producer's.
    let end = |limit| End {
        shared: shared.clone(),
        slot: 0,
        count: 0,
        limit,
    };
    Ok((Producer(end(capacity)), Consumer(end(0))))
}

/// The end that adds values.
pub struct Producer<T>(End<T>);

impl<T> Producer<T> {
    /// How many values the consumer has not published as taken.
    #[inline]
    pub fn outstanding(&self) -> usize {
        let End { shared, count, .. } = &self.0;
        count.wrapping_sub(shared.popped.load(Acquire))
    }

    /// The slot for the next value, if there is room: a number below the capacity that no
    /// outstanding value has.
    #[inline]
    pub fn free_slot(&mut self) -> Option<usize> {
        let end = &mut self.0;
        if end.count == end.limit {
            // Pairs with the barrier after a poll: a caller that has heard of a completion, in
            // whatever way, finds its slot free.
            smp_mb(Read);
            // INVARIANT: Pairs with `Consumer::publish`, which hands over the slots.
            let popped = end.shared.popped.load(Acquire);
            end.limit = popped.wrapping_add(end.shared.slots.len());
        }
        (end.count != end.limit).then_some(end.slot)
    }

    /// Adds `value` in the slot that [`Self::free_slot`] has found. Without one it may be dropped.
    #[inline]
    pub fn push(&mut self, value: T) {
        self.0.exchange(&mut Some(value));
    }

    /// Lets the consumer have all that has been pushed.
    #[inline]
    pub fn publish(&mut self) {
        self.0.shared.pushed.store(self.0.count, Release);
    }
}

/// The end that takes values, oldest first.
pub struct Consumer<T>(End<T>);

impl<T> Consumer<T> {
    /// The oldest value.
    #[inline]
    pub fn front(&mut self) -> Option<&T> {
        let end = &mut self.0;
        if end.count == end.limit {
            // INVARIANT: Pairs with `Producer::publish`, which hands over the slots.
            end.limit = end.shared.pushed.load(Acquire);
        }
        end.next()?.as_ref()
    }

    /// Takes the oldest value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.front()?;
        let mut value = None;
        self.0.exchange(&mut value);
        value
    }

    /// Gives the producer the slots of all that has been popped.
    #[inline]
    pub fn publish(&mut self) {
        self.0.shared.popped.store(self.0.count, Release);
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_rdma_fifo)]
mod tests {
    use super::*;

    #[test]
    fn order_is_kept_over_many_laps() -> Result {
        let (mut producer, mut consumer) = new(3)?;
        producer.push(0);
        producer.push(1);
        for (oldest, newest) in (0..10).zip(2usize..) {
            assert_eq!(producer.free_slot(), Some(newest % 3));
            producer.push(newest);
            assert_eq!(producer.free_slot(), None);
            producer.publish();
            assert_eq!(consumer.pop(), Some(oldest));
            consumer.publish();
        }
        Ok(())
    }

    #[test]
    fn each_end_sees_only_what_is_published() -> Result {
        let (mut producer, mut consumer) = new(1)?;
        producer.push(7);
        assert_eq!(consumer.pop(), None);
        producer.publish();
        assert_eq!(consumer.pop(), Some(7));
        assert_eq!((producer.outstanding(), producer.free_slot()), (1, None));
        consumer.publish();
        assert_eq!((producer.outstanding(), producer.free_slot()), (0, Some(0)));
        Ok(())
    }

    #[test]
    fn a_push_without_room_overwrites_nothing() -> Result {
        let (mut producer, mut consumer) = new(1)?;
        producer.push(7);
        producer.push(8);
        producer.publish();
        assert_eq!((consumer.pop(), consumer.pop()), (Some(7), None));
        Ok(())
    }

    #[test]
    fn a_queue_without_slots_is_full_and_empty() -> Result {
        let (mut producer, mut consumer) = new::<u32>(0)?;
        assert_eq!(producer.free_slot(), None);
        assert_eq!(consumer.pop(), None);
        Ok(())
    }
}
