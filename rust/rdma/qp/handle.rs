// SPDX-License-Identifier: GPL-2.0

//! The part of a QP that interrupts and completion queues hold on to.

use crate::sys;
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
};

/// One of the two queues of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

/// The right to complete one accepted work request, once.
///
/// A consumer's identifier is often a pointer that the core calls through, so it can be neither
/// read, copied nor made up.
pub struct RequestId {
    wr_id: u64,
    /// The QP's serial number, with the side in bit 0.
    queue: u64,
}

impl RequestId {
    #[inline]
    pub(crate) fn wr_id(&self) -> u64 {
        self.wr_id
    }

    #[inline]
    pub(crate) fn side(&self) -> Side {
        match self.queue & 1 {
            0 => Side::Send,
            _ => Side::Receive,
        }
    }
}

/// What a work completion says of its QP.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    queue: u64,
    pub(crate) raw: *mut sys::ib_qp,
    pub(crate) port: u32,
}

impl Owner {
    /// Whether `request` is from the same queue as the one that this was found for.
    #[inline]
    pub(crate) fn also_owns(&self, request: &RequestId) -> bool {
        self.queue == request.queue
    }
}

/// A reference to a QP that turns harmless when the QP is destroyed.
///
/// # Invariants
///
/// `qp` is alive while `is_connected` is locked and true.
#[pin_data]
pub struct Handle {
    qp: *mut sys::ib_qp,
    /// Ties requests to this QP, from its last reset until the next or its destruction.
    serial: Atomic<u64>,
    port: Atomic<u32>,
    /// The addresses of the CQs, only ever compared.
    send_cq: usize,
    recv_cq: usize,
    #[pin]
    is_connected: SpinLockIrq<bool>,
}

// SAFETY: An event handler may be called from any context.
unsafe impl Send for Handle {}
// SAFETY: The QP is dereferenced only under the lock.
unsafe impl Sync for Handle {}

/// An even number that, unlike an address, is never used twice.
fn new_serial() -> u64 {
    static NEXT: Atomic<u64> = Atomic::new(0);
    NEXT.fetch_add(2, Relaxed)
}

impl Handle {
    pub(super) fn new(qp: *mut sys::ib_qp, attr: &sys::ib_qp_init_attr) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                qp,
                serial: Atomic::new(new_serial()),
                port: Atomic::new(attr.port_num),
                send_cq: attr.send_cq.addr(),
                recv_cq: attr.recv_cq.addr(),
                is_connected <- new_spinlock_irq!(false, "rdma::qp::Handle"),
            }),
            GFP_KERNEL,
        )
    }

    /// # Safety
    ///
    /// The QP must stay alive until [`Self::disconnect`] has returned.
    pub(super) unsafe fn connect(&self) {
        *self.is_connected.lock() = true;
    }

    /// Waits for a running event handler, and prevents further events and completions.
    pub(super) fn disconnect(&self) {
        *self.is_connected.lock() = false;
        // After the handler, which may post.
        self.reset();
    }

    /// Voids every [`RequestId`], since a consumer may free the requests of a QP that it has reset.
    pub(super) fn reset(&self) {
        self.serial.store(new_serial(), Relaxed);
    }

    pub(super) fn set_port(&self, port: u32) {
        self.port.store(port, Relaxed);
    }

    #[inline]
    pub(super) fn request_id(&self, side: Side, wr_id: u64) -> RequestId {
        RequestId {
            wr_id,
            queue: self.serial.load(Relaxed) | side as u64,
        }
    }

    /// The QP, if it still exists and `request` is one of its own that completes on `cq`.
    ///
    /// As with any driver, a consumer that destroys a QP while it polls must expect a stale
    /// pointer.
    #[inline]
    pub(crate) fn owner_of(&self, request: &RequestId, cq: *mut sys::ib_cq) -> Option<Owner> {
        let own_cq = match request.side() {
            Side::Send => self.send_cq,
            Side::Receive => self.recv_cq,
        };
        let is_ours = request.queue & !1 == self.serial.load(Relaxed);
        (is_ours && own_cq == cq.addr()).then(|| Owner {
            queue: request.queue,
            raw: self.qp,
            port: self.port.load(Relaxed),
        })
    }

    /// Tells the consumer that the QP has failed. For interrupt handlers.
    ///
    /// The consumer may call verbs, so the caller must not be in one, nor hold a lock that one
    /// takes.
    pub fn report_fatal(&self) {
        let (qp, is_connected) = (self.qp, self.is_connected.lock());
        if !*is_connected {
            return;
        }
        // SAFETY: The QP is alive while the lock is held, and the core set these fields before
        // `create_qp`. Event handlers must not sleep.
        unsafe {
            let mut event = sys::ib_event {
                device: (*qp).device,
                element: sys::ib_event__bindgen_ty_1 { qp },
                event: sys::IB_EVENT_QP_FATAL,
            };
            if let Some(handler) = (*qp).event_handler {
                handler(&mut event, (*qp).qp_context);
            }
        }
    }
}
