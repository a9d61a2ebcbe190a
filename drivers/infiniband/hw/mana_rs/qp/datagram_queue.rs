// SPDX-License-Identifier: GPL-2.0

//! One side of a datagram QP: its ring, and the requests that have yet to be completed.

use crate::{
    fw,
    ManaIb, //
};
use gdma::{
    WorkQueue,
    Wqe, //
};
use kernel::{
    prelude::*,
    sync::{
        new_spinlock_irq,
        Arc,
        SpinLockIrq,
        SpinLockIrqGuard, //
    },
};
use rdma::{
    cq::{
        Completion,
        Completions,
        Outcome,
        Status, //
    },
    qp::{
        Handle,
        Request,
        RequestId,
        Side, //
    },
};

/// What a queue does with new requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Refuses them.
    Closed,
    /// Gives them to the device.
    Open,
    /// Completes them in error, with all the earlier ones. Only a reset ends this.
    Flushing,
}

/// What is known of a request that the device has been given.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    ring_bytes: u32,
    buffer_bytes: u32,
}

struct Pending {
    request: RequestId,
    posted: Option<Posted>,
    is_signalled: bool,
}

/// A first-in, first-out queue that never allocates once it is made.
struct Fifo<T> {
    slots: KVVec<Option<T>>,
    front: usize,
    back: usize,
}

impl<T> Fifo<T> {
    fn new(capacity: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push(None, GFP_KERNEL)?;
        }
        Ok(Self {
            slots,
            front: 0,
            back: 0,
        })
    }

    #[inline]
    fn after(&self, index: usize) -> usize {
        Some(index.wrapping_add(1))
            .filter(|&next| next < self.slots.len())
            .unwrap_or(0)
    }

    /// The slot that the next value goes into, unless all are taken.
    #[inline]
    fn free_slot(&self) -> Option<usize> {
        matches!(self.slots.get(self.back), Some(None)).then_some(self.back)
    }

    /// Appends `value`, for which there must be a [`Self::free_slot`].
    #[inline]
    fn push(&mut self, value: T) {
        if let Some(slot @ None) = self.slots.get_mut(self.back) {
            *slot = Some(value);
            self.back = self.after(self.back);
        }
    }

    #[inline]
    fn front(&self) -> Option<&T> {
        self.slots.get(self.front)?.as_ref()
    }

    #[inline]
    fn pop(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.front)?.take()?;
        self.front = self.after(self.front);
        Some(value)
    }
}

/// A send or receive queue, shared by its QP and its CQ.
#[pin_data]
pub(crate) struct DatagramQueue {
    handle: Arc<Handle>,
    side: Side,
    #[pin]
    inner: SpinLockIrq<Inner>,
}

/// The locked part of a [`DatagramQueue`].
pub(crate) struct Inner {
    ring: WorkQueue,
    pending: Fifo<Pending>,
    mode: Mode,
    max_sges: usize,
    signal_all: bool,
    /// The sequence number of the next send.
    pub(super) psn: u32,
}

impl Inner {
    pub(crate) fn set_mode(&mut self, mode: Mode) {
        if !self.is_flushing() {
            self.mode = mode;
        }
    }

    #[inline]
    pub(super) fn is_flushing(&self) -> bool {
        self.mode == Mode::Flushing
    }

    /// Whether the device has requests that it has not completed.
    #[inline]
    pub(super) fn is_with_device(&self) -> bool {
        self.pending
            .front()
            .is_some_and(|oldest| oldest.posted.is_some())
    }

    /// Checks that one more request is welcome. Returns a number below the queue's depth that no
    /// other outstanding request has.
    #[inline]
    pub(super) fn next_slot(&self) -> Result<usize> {
        if self.mode == Mode::Closed {
            return Err(EINVAL);
        }
        self.pending.free_slot().ok_or(ENOMEM)
    }

    /// Writes a request to the ring. It must then be given to [`Self::push`].
    #[inline]
    pub(super) fn post(&mut self, wqe: &Wqe<'_>) -> Result<Posted> {
        let (_, buffers) = wqe.parts();
        if buffers.len() > self.max_sges {
            return Err(EINVAL);
        }
        Ok(Posted {
            ring_bytes: self.ring.post(wqe)?,
            buffer_bytes: buffers
                .iter()
                .fold(0, |sum, sge| sum.saturating_add(sge.length)),
        })
    }

    #[inline]
    pub(super) fn push(&mut self, request: RequestId, posted: Posted, is_signalled: bool) {
        self.pending.push(Pending {
            request,
            posted: Some(posted),
            is_signalled: is_signalled || self.signal_all,
        });
    }

    /// Takes a request only to flush it.
    pub(super) fn push_unposted(&mut self, request: RequestId) {
        self.pending.push(Pending {
            request,
            posted: None,
            is_signalled: true,
        });
    }
}

impl DatagramQueue {
    pub(super) fn new(
        ring: WorkQueue,
        side: Side,
        request: &Request<'_, ManaIb>,
    ) -> Result<Arc<Self>> {
        let (depth, max_sges) = match side {
            Side::Send => (request.capacity.send_wr, request.capacity.send_sge),
            Side::Receive => (request.capacity.recv_wr, request.capacity.recv_sge),
        };
        let inner = Inner {
            ring,
            pending: Fifo::new(depth as usize)?,
            mode: Mode::Closed,
            max_sges: max_sges as usize,
            signal_all: request.signal_all,
            psn: 0,
        };
        let queue = pin_init!(Self {
            handle: request.handle.clone(),
            side,
            inner <- new_spinlock_irq!(inner),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(crate) fn side(&self) -> Side {
        self.side
    }

    /// Locks the queue. After posting or a change of mode, end with [`Self::unlock`].
    #[inline]
    pub(crate) fn lock(&self) -> SpinLockIrqGuard<'_, Inner> {
        self.inner.lock()
    }

    /// Rings one doorbell for all that was posted. Returns whether the CQ has requests to flush.
    #[inline]
    #[must_use]
    pub(crate) fn unlock(mut inner: SpinLockIrqGuard<'_, Inner>) -> bool {
        inner.ring.announce();
        inner.is_flushing() && inner.pending.front().is_some()
    }

    /// Completes the oldest request from the device's `entry`, into `out`, which must have room.
    ///
    /// `inner` is from this queue's [`Self::lock`].
    #[inline]
    pub(crate) fn complete(&self, inner: &mut Inner, entry: [u64; 2], out: &mut Completions<'_>) {
        // The request may have been flushed already.
        let Some(posted) = inner.pending.front().and_then(|oldest| oldest.posted) else {
            return;
        };
        let Some(oldest) = inner.pending.pop() else {
            return;
        };
        inner.ring.retire(posted.ring_bytes);
        let outcome = match fw::datagram::outcome(self.side, entry) {
            Outcome::Sent if !oldest.is_signalled => return,
            // The consumer would read that far.
            Outcome::Datagram { length, .. } if length > posted.buffer_bytes => {
                failed(Status::LocalLength)
            }
            outcome => outcome,
        };
        let request = oldest.request;
        out.push(&self.handle, Completion { request, outcome });
    }

    /// Flushes requests into `out`, if the queue is flushing. Returns whether it has finished.
    pub(crate) fn flush(&self, out: &mut Completions<'_>) -> bool {
        let mut inner = self.lock();
        while inner.is_flushing() && inner.pending.front().is_some() {
            if out.is_full() {
                return false;
            }
            if let Some(Pending { request, .. }) = inner.pending.pop() {
                let outcome = failed(Status::Flushed);
                out.push(&self.handle, Completion { request, outcome });
            }
        }
        true
    }

    /// Discards every request, and starts the ring again.
    pub(crate) fn reset(&self) {
        let mut inner = self.lock();
        while inner.pending.pop().is_some() {}
        inner.ring.reset();
        inner.mode = Mode::Closed;
    }
}

/// A failure that the driver has found, not the device.
fn failed(status: Status) -> Outcome {
    Outcome::Failed {
        status,
        vendor_error: 0,
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_datagram_queue)]
mod tests {
    use super::*;

    #[test]
    fn fifo_keeps_order_over_many_laps() -> Result {
        let mut fifo = Fifo::new(3)?;
        fifo.push(0);
        fifo.push(1);
        for (oldest, newest) in (0..10).zip(2usize..) {
            assert_eq!(fifo.free_slot(), Some(newest % 3));
            fifo.push(newest);
            assert_eq!(fifo.free_slot(), None);
            assert_eq!(fifo.pop(), Some(oldest));
        }
        Ok(())
    }

    #[test]
    fn fifo_without_slots_is_full_and_empty() -> Result {
        let mut fifo = Fifo::<u32>::new(0)?;
        assert_eq!(fifo.free_slot(), None);
        assert_eq!(fifo.pop(), None);
        Ok(())
    }
}
