// SPDX-License-Identifier: GPL-2.0

//! Completion queues that the kernel polls.
//!
//! An entry from the device completes the oldest request of the work queue that it names. Requests
//! that the device will never complete are flushed in software, after all that it has completed.
//!
//! Lock order: the CQ, then a work queue.

use super::completers::{
    Completers,
    Name, //
};
use crate::qp::{
    Completer,
    DatagramQueue,
    Mode, //
};
use gdma::{
    CompletionQueue,
    QueueId, //
};
use kernel::{
    prelude::*,
    rbtree::RBTreeNode,
    sync::{
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    },
};
use rdma::cq::{
    Completions,
    Notifier, //
};

/// A completion queue of the kernel's.
#[pin_data]
pub(crate) struct KernelCq {
    entries: u32,
    notifier: Arc<Notifier>,
    #[pin]
    inner: SpinLockIrq<Inner>,
}

struct Inner {
    ring: CompletionQueue,
    queues: Completers,
    /// Whether some work queue may have requests to flush.
    flush_is_due: bool,
    /// Whether a flush should be notified. The device's own events do not clear this, at the price
    /// of one event too many.
    is_armed: bool,
}

/// Consecutive entries for one work queue, which need only one look-up.
struct Run<'a> {
    name: Name,
    completer: &'a mut Completer,
}

impl Drop for Run<'_> {
    #[inline]
    fn drop(&mut self) {
        self.completer.make_room();
    }
}

impl Inner {
    /// Completes requests from the device's entries. Returns whether none is left.
    #[inline]
    fn drain(&mut self, limit: u32, out: &mut Completions<'_>) -> Result<bool> {
        let mut run: Option<Run<'_>> = None;
        // Not every entry yields a completion, so `out` alone would not stop a device that babbles.
        for _ in 0..=limit {
            if out.is_full() {
                break;
            }
            let Some(entry) = self.ring.pop()? else {
                return Ok(true);
            };
            let Some(name) = entry.queue.map(Name::new) else {
                continue;
            };
            if run.as_ref().is_none_or(|run| run.name != name) {
                drop(run);
                let completer = self.queues.get(name);
                run = completer.map(|completer| Run { name, completer });
            }
            if let Some(run) = &mut run {
                run.completer.complete(entry.data, out);
            }
        }
        Ok(false)
    }
}

impl KernelCq {
    pub(super) fn new(
        ring: CompletionQueue,
        entries: u32,
        notifier: &Arc<Notifier>,
    ) -> Result<Arc<Self>> {
        let queues = Completers::new(entries)?;
        let cq = pin_init!(Self {
            entries,
            notifier: notifier.clone(),
            inner <- new_spinlock_irq!(Inner {
                ring,
                queues,
                flush_is_due: false,
                is_armed: false,
            }),
        });
        Arc::pin_init(cq, GFP_KERNEL)
    }

    #[inline]
    pub(super) fn poll(&self, out: &mut Completions<'_>) -> Result {
        let mut inner = self.inner.lock();
        let drained = inner.drain(self.entries, out);
        // After an overflow too, or a consumer could never get its requests back.
        if inner.flush_is_due && drained != Ok(false) {
            let finished = inner.queues.iter().all(|queue| queue.flush(out));
            inner.flush_is_due = !finished;
        }
        drained.map(|_| ())
    }

    /// Returns whether completions are waiting. Like the device, it then notifies at once.
    pub(super) fn arm(&self) -> bool {
        let mut inner = self.inner.lock();
        inner.ring.arm();
        inner.is_armed = !inner.flush_is_due;
        if inner.flush_is_due {
            self.notifier.notify_later();
        }
        inner.flush_is_due || !inner.ring.is_empty()
    }

    /// Makes the work queue that firmware has numbered `id` complete here.
    pub(crate) fn attach(
        self: &Arc<Self>,
        id: QueueId,
        completer: Completer,
    ) -> Result<Arc<Attachment>> {
        let (name, queue) = (Name::new((completer.side, id)), completer.queue.clone());
        let node = RBTreeNode::new(name, completer, GFP_KERNEL)?;
        let mut inner = self.inner.lock();
        // An earlier queue with this id may have left entries behind.
        inner.ring.disown(|named| Name::new(named) == name);
        // The adapter's table of QPs has made sure that this replaces nothing.
        let _replaced = inner.queues.bucket(name).map(|tree| tree.insert(node));
        drop(inner);
        let cq = self.clone();
        Ok(Arc::new(Attachment { cq, name, queue }, GFP_KERNEL)?)
    }
}

/// A work queue, for as long as it completes on a CQ.
pub(crate) struct Attachment {
    cq: Arc<KernelCq>,
    name: Name,
    pub(crate) queue: Arc<DatagramQueue>,
}

impl Attachment {
    /// Makes the next polls flush the work queue's requests.
    pub(crate) fn schedule_flush(&self) {
        let mut inner = self.cq.inner.lock();
        inner.flush_is_due = true;
        if core::mem::take(&mut inner.is_armed) {
            self.cq.notifier.notify_later();
        }
    }

    /// Changes what the work queue does with requests.
    pub(crate) fn set_mode(&self, mode: Mode) {
        let mut queue = self.queue.lock();
        queue.set_mode(mode);
        if DatagramQueue::unlock(queue) {
            self.schedule_flush();
        }
    }

    /// Empties the work queue without completions, and forgets those that are waiting.
    pub(crate) fn reset(&self) {
        let mut inner = self.cq.inner.lock();
        inner.ring.disown(|named| Name::new(named) == self.name);
        if let Some(completer) = inner.queues.get(self.name) {
            completer.reset();
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut inner = self.cq.inner.lock();
        let bucket = inner.queues.bucket(self.name);
        let _node = bucket.and_then(|tree| tree.remove_node(&self.name));
        // Freeing a work queue may sleep.
        drop(inner);
    }
}
