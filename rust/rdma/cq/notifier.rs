// SPDX-License-Identifier: GPL-2.0

//! Telling a queue's consumer that there are completions.

use crate::sys;
use core::{
    mem::offset_of,
    ptr::NonNull, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    },
    types::Opaque, //
};

/// Calls a queue's completion handler, never twice at once and never after the queue is destroyed.
///
/// # Invariants
///
/// A queue in `target` is alive.
#[pin_data(PinnedDrop)]
pub struct Notifier {
    #[pin]
    target: SpinLockIrq<Option<NonNull<sys::ib_cq>>>,
    #[pin]
    work: Opaque<sys::work_struct>,
    /// Most queues never use the work item, and need not pay for cancelling it.
    was_queued: Atomic<bool>,
}

// SAFETY: A completion handler may be called from any context.
unsafe impl Send for Notifier {}
// SAFETY: The queue is used under the lock, and the workqueue code locks the work item.
unsafe impl Sync for Notifier {}

impl Notifier {
    pub(super) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                target <- new_spinlock_irq!(None, "rdma::cq::Notifier"),
                // SAFETY: The slot is pinned, and `run` expects a work item in a `Notifier`.
                work <- Opaque::ffi_init(|work| unsafe { sys::rdma_rs_work_init(work, Some(run)) }),
                was_queued: Atomic::new(false),
            }),
            GFP_KERNEL,
        )
    }

    /// # Safety
    ///
    /// `cq` must stay alive until [`Self::disconnect`] has returned.
    pub(super) unsafe fn connect(&self, cq: *mut sys::ib_cq) {
        *self.target.lock() = NonNull::new(cq);
    }

    /// Waits for a running handler, and prevents further calls.
    pub(super) fn disconnect(&self) {
        *self.target.lock() = None;
    }

    /// Calls the handler now. For interrupt handlers.
    ///
    /// The handler may call verbs, so the caller must not be in one, nor hold a lock that one
    /// takes.
    pub fn notify(&self) {
        let target = self.target.lock();
        let Some(cq) = *target else { return };
        let cq = cq.as_ptr();
        // SAFETY: The queue is alive while the lock is held. `__ib_alloc_cq` sets the handler after
        // the queue is created, so it is read anew for each event.
        unsafe {
            if let Some(handler) = (&raw const (*cq).comp_handler).read_volatile() {
                handler(cq, (*cq).cq_context);
            }
        }
    }

    /// Calls the handler soon, from a work item. For verbs, in any context.
    pub fn notify_later(&self) {
        self.was_queued.store(true, Relaxed);
        // SAFETY: The work item is initialised, and is cancelled before it is freed.
        unsafe { sys::rdma_rs_work_queue(self.work.get()) }
    }
}

#[pinned_drop]
impl PinnedDrop for Notifier {
    fn drop(self: Pin<&mut Self>) {
        // Lets a debug kernel catch a drop in atomic context, even of an unused work item.
        #[cfg(CONFIG_DEBUG_ATOMIC_SLEEP)]
        kernel::task::might_sleep();
        // Dropping the last `Arc` orders every `notify_later` before this load.
        if self.was_queued.load(Relaxed) {
            // SAFETY: The work item is initialised.
            unsafe { sys::disable_work_sync(self.work.get()) };
        }
    }
}

/// # Safety
///
/// Only for the workqueue to call, with the work item of a [`Notifier`].
unsafe extern "C" fn run(work: *mut sys::work_struct) {
    // SAFETY: Dropping the notifier waits for this function before it touches any field.
    unsafe { &*work.byte_sub(offset_of!(Notifier, work)).cast::<Notifier>() }.notify();
}
