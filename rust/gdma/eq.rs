// SPDX-License-Identifier: GPL-2.0

//! Event queues, which turn the device's interrupts into calls.

use crate::{
    sys,
    Device, //
};
use core::ptr;
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::Arc, //
};

/// Receives the events that are not completions, in interrupt context.
pub trait EventHandler: Send + Sync + 'static {
    /// The QP whose receive queue is said to have the id `queue` has failed.
    fn qp_fatal(&self, queue: u32);
}

/// An event queue. The [`Device`] owns these, since none may outlive the binding.
///
/// # Invariants
///
/// `raw` is an owned EQ of `gc`, whose interrupt `vector` is referenced.
pub(crate) struct EventQueue {
    gc: *mut sys::gdma_context,
    raw: *mut sys::gdma_queue,
    vector: c_int,
    _handler: Option<Arc<dyn EventHandler>>,
}

// SAFETY: `mana.ko` ties a queue to no task.
unsafe impl Send for EventQueue {}

impl EventQueue {
    /// # Safety
    ///
    /// The device that made the queue must still be bound.
    pub(crate) unsafe fn destroy(self) {
        // SAFETY: By the type invariant. Destroying an EQ waits for its interrupt handler, so the
        // event handler can be dropped afterwards.
        unsafe {
            sys::mana_gd_destroy_queue(self.gc, self.raw);
            sys::mana_gd_put_gic(self.gc, false, self.vector);
        }
    }
}

/// # Safety
///
/// Only for `mana.ko` to call, for an EQ whose context is an `H`.
unsafe extern "C" fn event<H: EventHandler>(
    handler: *mut c_void,
    _queue: *mut sys::gdma_queue,
    event: *mut sys::gdma_event,
) {
    // SAFETY: The `EventQueue` holds the handler, and `mana_gd_process_eqe` lends its own copy of
    // the event.
    let (handler, event) = unsafe { (&*handler.cast::<H>(), &*event) };
    if u32::from(event.type_) == sys::GDMA_EQE_RNIC_QP_FATAL {
        handler.qp_fatal(event.details[0]);
    }
}

impl Device {
    /// Creates the queue for the adapter's own events, on the interrupt of the command channel.
    ///
    /// Returns its id. It is destroyed last when the device is unbound.
    pub fn create_event_queue<H: EventHandler>(&self, handler: Arc<H>) -> Result<u32> {
        let context = Arc::as_ptr(&handler).cast_mut().cast();
        // SAFETY: The context is the handler that goes with it.
        unsafe { self.create_eq(0, Some(event::<H>), context, Some(handler)) }
    }

    /// Creates the queue for the completion events of `vector`.
    ///
    /// Returns its id. It is destroyed last when the device is unbound.
    pub fn create_completion_event_queue(&self, vector: u32) -> Result<u32> {
        // Interrupt 0 comes last, as it is busy with the command channel.
        let interrupt = vector.wrapping_add(1).checked_rem(self.interrupts);
        // SAFETY: There is no callback.
        unsafe { self.create_eq(interrupt.ok_or(ENODEV)?, None, ptr::null_mut(), None) }
    }

    /// # Safety
    ///
    /// `callback` must be safe to call with `context` for as long as `handler` lives.
    unsafe fn create_eq(
        &self,
        interrupt: u32,
        callback: sys::gdma_eq_callback,
        context: *mut c_void,
        handler: Option<Arc<dyn EventHandler>>,
    ) -> Result<u32> {
        let entered = self.channel.enter()?;
        self.channel.mailbox.check_trusted()?;
        let mut queues = self.event_queues.lock();
        let queues = queues.as_mut().get_mut().as_mut().ok_or(ENODEV)?;
        queues.reserve(1, GFP_KERNEL)?;

        let mut vector = c_int::try_from(interrupt)?;
        // SAFETY: The list exists and is locked, so this very device is bound. The queue joins the
        // list below, with the handler.
        let raw = from_err_ptr(unsafe {
            sys::gdma_rs_eq_create(self.raw, &mut vector, callback, context)
        })?;
        let queue = EventQueue {
            gc: entered.info.gc,
            raw,
            vector,
            _handler: handler,
        };
        // There is room, so this cannot fail.
        queues.push(queue, GFP_KERNEL)?;
        // SAFETY: The queue is in the locked list.
        Ok(unsafe { sys::gdma_rs_queue_id(raw) })
    }
}
