// SPDX-License-Identifier: GPL-2.0

//! Giving kernel consumers their sends back when the device is removed.

use super::{
    datagram_queue::Mode,
    modify, //
};
use crate::{
    cq::Attachment,
    ManaIb, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_mutex,
        Arc,
        Mutex, //
    },
};
use rdma::qp::{
    Change,
    Type, //
};

/// What is needed to flush the sends of one QP.
struct Sender {
    target: modify::Target,
    kind: Type,
    send: Arc<Attachment>,
}

/// An adapter's datagram QPs, for when it is removed.
#[pin_data]
pub(crate) struct KernelQps {
    are_leaving: Atomic<bool>,
    #[pin]
    senders: Mutex<KVec<Sender>>,
}

impl KernelQps {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let list = pin_init!(Self {
            are_leaving: Atomic::new(false),
            senders <- new_mutex!(KVec::new()),
        });
        Arc::pin_init(list, GFP_KERNEL)
    }

    pub(super) fn insert(
        self: &Arc<Self>,
        target: modify::Target,
        kind: Type,
        send: &Arc<Attachment>,
    ) -> Result<Listing> {
        let sender = Sender {
            target,
            kind,
            send: send.clone(),
        };
        self.senders.lock().push(sender, GFP_KERNEL)?;
        Ok(Listing {
            list: self.clone(),
            send: send.clone(),
        })
    }

    /// Completes every outstanding send in error, and every later one.
    ///
    /// Servicing can take the device's QPs away first, and the core would wait for them for ever.
    pub(crate) fn flush_sends(&self, device: &ManaIb) {
        self.are_leaving.store(true, Relaxed);
        for sender in self.senders.lock().iter() {
            // Taking the queue's lock also makes every later post see the flag.
            if sender.send.queue.lock().is_with_device() {
                // If the device still listens, stop it from reading buffers that are about to be
                // handed back. If it does not, there is nothing better to do.
                let stop = Change::to_error(sender.kind);
                if let Ok(command) = modify::command(device, sender.target, None, &stop) {
                    let _ = device.gdma.request(&command);
                }
            }
            sender.send.set_mode(Mode::Flushing);
        }
    }
}

/// A QP's place among the [`KernelQps`].
pub(super) struct Listing {
    list: Arc<KernelQps>,
    send: Arc<Attachment>,
}

impl Listing {
    /// Whether [`KernelQps::flush_sends`] has been called.
    #[inline]
    pub(super) fn is_leaving(&self) -> bool {
        self.list.are_leaving.load(Relaxed)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut senders = self.list.senders.lock();
        senders.retain(|sender| !Arc::ptr_eq(&sender.send, &self.send));
    }
}
