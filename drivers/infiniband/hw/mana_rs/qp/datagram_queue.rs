// SPDX-License-Identifier: GPL-2.0

//! Posting to one side of a datagram QP.

use super::completer::{
    Completer,
    Pending, //
};
use crate::ManaIb;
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
    fifo,
    qp::{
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

/// The most requests that `side` of a new QP may have outstanding, and the most buffers in each.
fn limits(side: Side, request: &Request<'_, ManaIb>) -> (u32, u32) {
    match side {
        Side::Send => (request.capacity.send_wr, request.capacity.send_sge),
        Side::Receive => (request.capacity.recv_wr, request.capacity.recv_sge),
    }
}

/// The size of a ring that those limits cannot overfill.
pub(super) fn ring_bytes(side: Side, request: &Request<'_, ManaIb>) -> Result<u32> {
    let (depth, max_sges) = limits(side, request);
    let entry = Wqe::size(side, max_sges as usize).ok_or(EINVAL)?;
    depth.checked_mul(entry).ok_or(EINVAL)
}

/// A send or receive queue. Its requests end at a [`Completer`].
#[pin_data]
pub(crate) struct DatagramQueue {
    #[pin]
    inner: SpinLockIrq<Inner>,
}

/// The locked part of a [`DatagramQueue`].
pub(crate) struct Inner {
    ring: WorkQueue,
    pending: fifo::Producer<Pending>,
    /// How many requests have been kept from the device. None is given to it after the first.
    unposted: usize,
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
        self.pending.outstanding() > self.unposted
    }

    /// Checks that one more request is welcome. Returns a number below the queue's depth that no
    /// other outstanding request has.
    #[inline]
    pub(super) fn next_slot(&mut self) -> Result<usize> {
        if self.mode == Mode::Closed {
            return Err(EINVAL);
        }
        self.pending.free_slot().ok_or(ENOMEM)
    }

    /// Writes a request to the ring, after [`Self::next_slot`]. Returns the size of its buffers,
    /// which must then be given to [`Self::push`].
    #[inline]
    pub(super) fn post(&mut self, wqe: &Wqe<'_>) -> Result<u32> {
        let (_, buffers) = wqe.parts();
        if buffers.len() > self.max_sges {
            return Err(EINVAL);
        }
        self.ring.post(wqe)?;
        let lengths = buffers.iter().map(|sge| sge.length);
        Ok(lengths.fold(0, u32::saturating_add))
    }

    #[inline]
    pub(super) fn push(&mut self, request: RequestId, buffer_bytes: u32, is_signalled: bool) {
        self.pending.push(Pending {
            request,
            buffer_bytes,
            is_posted: true,
            is_signalled: is_signalled || self.signal_all,
        });
    }

    /// Takes a request only to flush it.
    pub(super) fn push_unposted(&mut self, request: RequestId) {
        self.unposted = self.unposted.saturating_add(1);
        self.pending.push(Pending {
            request,
            buffer_bytes: 0,
            is_posted: false,
            is_signalled: true,
        });
    }

    /// Starts the ring again. The completer must have taken every request.
    pub(super) fn reset(&mut self) {
        self.ring.reset();
        self.unposted = 0;
        self.mode = Mode::Closed;
    }
}

impl DatagramQueue {
    /// Makes both ends of a queue. `ring` must have at least [`ring_bytes`].
    pub(super) fn with_completer(
        ring: WorkQueue,
        side: Side,
        request: &Request<'_, ManaIb>,
    ) -> Result<Completer> {
        let (depth, max_sges) = limits(side, request);
        let (producer, consumer) = fifo::new(depth as usize)?;
        let inner = Inner {
            ring,
            pending: producer,
            unposted: 0,
            mode: Mode::Closed,
            max_sges: max_sges as usize,
            signal_all: request.signal_all,
            psn: 0,
        };
        let queue = pin_init!(Self { inner <- new_spinlock_irq!(inner) });
        Ok(Completer {
            queue: Arc::pin_init(queue, GFP_KERNEL)?,
            pending: consumer,
            handle: request.handle.clone(),
            side,
        })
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
        // First, since the device may complete a request as soon as it hears of it.
        inner.pending.publish();
        inner.ring.announce();
        inner.is_flushing() && inner.pending.outstanding() != 0
    }
}
