// SPDX-License-Identifier: GPL-2.0

//! Completing the requests of one side of a datagram QP.

use super::DatagramQueue;
use crate::fw;
use kernel::sync::Arc;
use rdma::{
    cq::{
        Completion,
        Completions,
        Outcome,
        Status, //
    },
    fifo,
    qp::{
        Handle,
        RequestId,
        Side, //
    },
};

/// A request that has yet to be completed.
pub(super) struct Pending {
    pub(super) request: RequestId,
    pub(super) buffer_bytes: u32,
    /// Whether the device has been given it.
    pub(super) is_posted: bool,
    pub(super) is_signalled: bool,
}

/// The far end of a [`DatagramQueue`]. Its CQ owns it, so a poll takes no lock for each QP.
pub(crate) struct Completer {
    pub(crate) queue: Arc<DatagramQueue>,
    pub(super) pending: fifo::Consumer<Pending>,
    pub(super) handle: Arc<Handle>,
    pub(crate) side: Side,
}

impl Completer {
    /// Completes the oldest request from the device's `entry`, into `out`, which must have room.
    ///
    /// The request keeps its place in the queue until [`Self::make_room`].
    #[inline]
    pub(crate) fn complete(&mut self, entry: [u64; 2], out: &mut Completions<'_>) {
        // The request may have been flushed already.
        if !self.pending.front().is_some_and(|oldest| oldest.is_posted) {
            return;
        }
        let Some(oldest) = self.pending.pop() else {
            return;
        };
        let outcome = match fw::datagram::outcome(self.side, entry) {
            Outcome::Sent if !oldest.is_signalled => return,
            // The consumer would read that far.
            Outcome::Datagram { length, .. } if length > oldest.buffer_bytes => {
                failed(Status::LocalLength)
            }
            outcome => outcome,
        };
        let request = oldest.request;
        out.push(&self.handle, Completion { request, outcome });
    }

    /// Lets new requests take the places of the completed ones.
    #[inline]
    pub(crate) fn make_room(&mut self) {
        self.pending.publish();
    }

    /// Flushes requests into `out`, if the queue is flushing. Returns whether it has finished.
    pub(crate) fn flush(&mut self, out: &mut Completions<'_>) -> bool {
        if !self.queue.lock().is_flushing() {
            return true;
        }
        while !out.is_full() {
            let Some(Pending { request, .. }) = self.pending.pop() else {
                break;
            };
            let outcome = failed(Status::Flushed);
            out.push(&self.handle, Completion { request, outcome });
        }
        self.make_room();
        // Whoever has posted since the last `pop` schedules another flush.
        !out.is_full() || self.pending.front().is_none()
    }

    /// Discards every request, and starts the ring again.
    pub(crate) fn reset(&mut self) {
        let mut queue = self.queue.lock();
        while self.pending.pop().is_some() {}
        self.pending.publish();
        queue.reset();
    }
}

/// A failure that the driver has found, not the device.
fn failed(status: Status) -> Outcome {
    Outcome::Failed {
        status,
        vendor_error: 0,
    }
}
