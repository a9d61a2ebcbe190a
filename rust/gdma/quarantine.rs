// SPDX-License-Identifier: GPL-2.0

//! Where memory waits while nobody knows whether the device can still reach it.

use crate::{
    channel::Channel,
    record::Record,
    sys,
    Failure, //
};
use core::{
    iter,
    mem::MaybeUninit, //
};
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Mutex, //
    },
};

/// The objects of one PCI function that firmware has not confirmed as destroyed.
///
/// Only this module can ever release them, so it cannot be unloaded while there are any.
#[pin_data]
pub struct Quarantine {
    #[pin]
    inner: Mutex<Inner>,
}

/// A record in the list.
struct Held {
    record: Record,
    next: Option<KBox<Held>>,
}

impl Held {
    /// Waits for memory rather than fail, as the record could be neither dropped nor found again.
    fn new(record: Record) -> KBox<Self> {
        const_assert!(align_of::<Self>() <= align_of::<u64>());
        // SAFETY: With `__GFP_NOFAIL`, `kmalloc` returns memory of that size, aligned for a `u64`.
        // `KBox` frees with `kfree`.
        let memory = unsafe {
            let raw = sys::gdma_rs_kmalloc_nofail(size_of::<Self>());
            KBox::<MaybeUninit<Self>>::from_raw(raw.cast())
        };
        memory.write(Self { record, next: None })
    }
}

#[derive(Default)]
struct Inner {
    first: Option<KBox<Held>>,
    /// Both totals include records that are out of the list for a retry.
    objects: u64,
    bytes: u64,
    holds_module: bool,
    device_is_quiet: bool,
}

impl Quarantine {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            inner <- new_mutex!(Inner::default()),
        })
    }

    /// How many objects are held.
    pub fn objects(&self) -> u64 {
        self.inner.lock().objects
    }

    /// The memory of the held objects, summed over them.
    pub fn bytes(&self) -> u64 {
        self.inner.lock().bytes
    }

    /// Holds the record of an object whose creation or destruction ended in `failure`.
    pub(crate) fn admit(&self, channel: &Channel, mut record: Record, failure: Failure) {
        // Emptying the quarantine drops parents, and must not wait for memory to do so.
        if self.inner.lock().device_is_quiet {
            return;
        }
        record.note(failure);
        let bytes = record.bytes();
        let held = Held::new(record);
        let mut inner = self.inner.lock();
        if inner.objects == 0 && !inner.device_is_quiet {
            // SAFETY: This module's code is running, so it exists. The call fails if it is going.
            inner.holds_module = unsafe { sys::gdma_rs_module_get() };
            rdma::log::warn_ratelimited(
                &channel.parent,
                fmt!("mana_ib: command failed with {failure:?}; keeping memory in quarantine"),
            );
        }
        inner.objects += 1;
        inner.bytes += bytes;
        drop(inner);
        self.keep(held);
    }

    /// Links a record that is counted already, unless there is no more need to.
    fn keep(&self, mut held: KBox<Held>) {
        let mut inner = self.inner.lock();
        if inner.device_is_quiet {
            drop(inner);
            self.free(held);
        } else {
            held.next = inner.first.take();
            inner.first = Some(held);
        }
    }

    fn free(&self, held: KBox<Held>) {
        let bytes = held.record.bytes();
        // Outside the lock, since this destroys parents, which may in turn be admitted.
        drop(held);
        let mut inner = self.inner.lock();
        inner.objects -= 1;
        inner.bytes -= bytes;
        if inner.objects == 0 && core::mem::take(&mut inner.holds_module) {
            // SAFETY: `admit` took the reference. Unloading waits for every caller: probe, removal,
            // verbs and sysfs through unregistering, and `function_unbound` through `Functions`.
            unsafe { sys::gdma_rs_module_put() };
        }
    }

    /// Unlinks every record. They are handed out singly, as dropping a chain would recurse.
    fn take(&self) -> impl Iterator<Item = KBox<Held>> {
        let mut rest = self.inner.lock().first.take();
        iter::from_fn(move || {
            let mut held = rest.take()?;
            rest = held.next.take();
            Some(held)
        })
    }

    /// Tries again to destroy the objects whose destruction firmware refused.
    pub(crate) fn retry(&self, channel: &Channel) {
        // No acknowledgement could be believed.
        if channel.mailbox.has_timed_out() {
            return;
        }
        for mut held in self.take() {
            match held.record.destroy(channel) {
                Ok(()) => self.free(held),
                Err(failure) => {
                    held.record.note(failure);
                    self.keep(held);
                }
            }
        }
    }

    /// Frees everything, now and from now on. Only for a channel that has been torn down.
    pub(crate) fn release(&self) {
        self.inner.lock().device_is_quiet = true;
        self.take().for_each(|held| self.free(held));
    }
}
