// SPDX-License-Identifier: GPL-2.0

//! The adapter's QPs by queue id, for fatal events and to catch an id that is given out twice.

use super::Mode;
use crate::cq::Attachment;
use gdma::QueueId;
use kernel::{
    prelude::*,
    rbtree::{
        RBTree,
        RBTreeNode, //
    },
    sync::{
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    },
};
use rdma::qp::{
    Handle,
    Side, //
};

struct Entry {
    handle: Arc<Handle>,
    has_failed: bool,
    /// The work queues of a kernel QP, which a failure must flush.
    queues: Option<[Arc<Attachment>; 2]>,
}

/// Every QP of an adapter, under the ids of both its sides.
///
/// Its lock comes before those of CQs and work queues.
#[pin_data]
pub(crate) struct QpTable {
    #[pin]
    entries: SpinLockIrq<RBTree<(Side, QueueId), Entry>>,
}

impl QpTable {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            entries <- new_spinlock_irq!(RBTree::new()),
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// Enters a QP. Fails if firmware has given one of its ids to another QP.
    pub(super) fn insert(
        self: &Arc<Self>,
        send: QueueId,
        receive: QueueId,
        handle: &Arc<Handle>,
    ) -> Result<Listing> {
        let (send, receive) = ((Side::Send, send.block()), (Side::Receive, receive.block()));
        let node = |key| {
            let entry = Entry {
                handle: handle.clone(),
                has_failed: false,
                queues: None,
            };
            RBTreeNode::new(key, entry, GFP_KERNEL)
        };
        let nodes = [node(send)?, node(receive)?];

        let mut entries = self.entries.lock();
        if entries.get(&send).is_some() || entries.get(&receive).is_some() {
            return Err(EPROTO);
        }
        for node in nodes {
            entries.insert(node);
        }
        Ok(Listing {
            table: self.clone(),
            send,
            receive,
        })
    }
}

impl gdma::EventHandler for QpTable {
    fn qp_fatal(&self, queue: u32) {
        let Ok(queue) = QueueId::new(queue) else {
            return;
        };
        if let Some(entry) = self.entries.lock().get_mut(&(Side::Receive, queue.block())) {
            entry.has_failed = true;
            for queue in entry.queues.iter().flatten() {
                queue.set_mode(Mode::Flushing);
            }
            entry.handle.report_fatal();
        }
    }
}

/// A QP's place in the table. Drop it before the QP is destroyed and its ids are reused.
pub(super) struct Listing {
    table: Arc<QpTable>,
    send: (Side, QueueId),
    receive: (Side, QueueId),
}

impl Listing {
    /// Whether there has been a fatal event since the last [`Self::forget_failure`].
    pub(super) fn has_failed(&self) -> bool {
        let entries = self.table.entries.lock();
        entries
            .get(&self.receive)
            .is_some_and(|entry| entry.has_failed)
    }

    /// Names the queues to flush on a fatal event. Call it only once.
    pub(super) fn flush_on_failure(&self, queues: [&Arc<Attachment>; 2]) {
        if let Some(entry) = self.table.entries.lock().get_mut(&self.receive) {
            entry.queues = Some(queues.map(Arc::clone));
        }
    }

    pub(super) fn forget_failure(&self) {
        if let Some(entry) = self.table.entries.lock().get_mut(&self.receive) {
            entry.has_failed = false;
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut entries = self.table.entries.lock();
        let _nodes = [self.send, self.receive].map(|key| entries.remove_node(&key));
        // Freeing a work queue may sleep.
        drop(entries);
    }
}
