// SPDX-License-Identifier: GPL-2.0

//! What a PCI function's auxiliary devices share, from when `mana.ko` establishes its command
//! channel until it tears it down.

use crate::{
    cq_table::CqTable,
    mailbox::Mailbox,
    quarantine::Quarantine,
    sys, //
};
use kernel::{
    device,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{
            Acquire,
            Atomic,
            Release, //
        },
        srcu::{
            self,
            new_srcu, //
        },
        Arc,
        Srcu, //
    },
};

/// One established command channel.
///
/// `mana.ko`'s structures have no reference count. They last while any of its auxiliary devices is
/// bound, so the channel is open just then. [`Channel::enter`], the mailbox and the CQ table are
/// the only ways to them.
///
/// # Invariants
///
/// The function-wide pointers in `info` are valid for a `users` reader that has seen `open` set.
#[pin_data]
pub(crate) struct Channel {
    info: sys::gdma_rs_info,
    open: Atomic<bool>,
    #[pin]
    users: Srcu,
    /// The PCI function.
    pub(crate) parent: ARef<device::Device>,
    /// How often the host has taken the RDMA device away and brought it back.
    pub(crate) rdma_servicings: Atomic<u32>,
    #[pin]
    pub(crate) mailbox: Mailbox,
    #[pin]
    pub(crate) quarantine: Quarantine,
    #[pin]
    pub(crate) cq_table: CqTable,
}

// SAFETY: `mana.ko` ties its structures to no task.
unsafe impl Send for Channel {}
// SAFETY: `info` never changes, and the mailbox and the CQ table use their own pointers under their
// locks. `mana.ko` locks what they lead to, except `hwc_timeout` and the table's slots, which are
// accessed here as whole words.
unsafe impl Sync for Channel {}

/// Proof that `mana.ko`'s structures exist. Unbinding waits for it to be dropped.
pub(crate) struct Entered<'a> {
    pub(crate) info: &'a sys::gdma_rs_info,
    _reader: srcu::Guard<'a>,
}

impl Channel {
    /// Makes a closed channel.
    pub(crate) fn new(info: &sys::gdma_rs_info, parent: &device::Device) -> Result<Arc<Self>> {
        Arc::try_pin_init(
            try_pin_init!(Self {
                info: *info,
                open: Atomic::new(false),
                users <- new_srcu!("gdma::Channel"),
                parent: parent.into(),
                rdma_servicings: Atomic::new(0),
                mailbox <- Mailbox::new(info.max_request, parent),
                quarantine <- Quarantine::new(),
                cq_table <- CqTable::new(),
            }),
            GFP_KERNEL,
        )
    }

    /// # Safety
    ///
    /// The channel must be closed. An auxiliary device from the same establishment of it as `info`
    /// must stay bound until [`Self::close`] has returned.
    pub(crate) unsafe fn open(&self) {
        // SAFETY: `mana.ko` tears the channel and its table down only after removing its auxiliary
        // devices, and `close` disconnects both.
        unsafe {
            self.mailbox.connect(&self.info);
            self.cq_table.connect(&self.info);
        }
        self.open.store(true, Release);
    }

    /// # Safety
    ///
    /// The channel must be open, and must not be opened again before this returns.
    pub(crate) unsafe fn close(&self) {
        self.open.store(false, Release);
        self.users.synchronize_expedited();
        self.mailbox.disconnect();
        self.cq_table.disconnect();
    }

    /// Keeps the channel open. Works in any context.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        let reader = self.users.read_lock();
        if !self.open.load(Acquire) {
            return Err(ENODEV);
        }
        Ok(Entered {
            info: &self.info,
            _reader: reader,
        })
    }
}
