// SPDX-License-Identifier: GPL-2.0

//! Where memory waits while nobody knows whether the device can still reach it.

use crate::{
    channel::Channel,
    object::Record,
    sys,
    Failure, //
};
use core::iter;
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

#[derive(Default)]
struct Inner {
    first: Option<KBox<Record>>,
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
    pub(crate) fn admit(&self, channel: &Channel, mut record: KBox<Record>, failure: Failure) {
        record.note(failure);
        let bytes = record.bytes();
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
        self.keep(record);
    }

    /// Links a record that is counted already, unless there is no more need to.
    fn keep(&self, mut record: KBox<Record>) {
        let mut inner = self.inner.lock();
        if inner.device_is_quiet {
            drop(inner);
            self.free(record);
        } else {
            record.next = inner.first.take();
            inner.first = Some(record);
        }
    }

    fn free(&self, record: KBox<Record>) {
        let bytes = record.bytes();
        // Outside the lock, since this destroys parents, which may in turn be admitted.
        drop(record);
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
    fn take(&self) -> impl Iterator<Item = KBox<Record>> {
        let mut rest = self.inner.lock().first.take();
        iter::from_fn(move || {
            let mut record = rest.take()?;
            rest = record.next.take();
            Some(record)
        })
    }

    /// Tries again to destroy the objects whose destruction firmware refused.
    pub(crate) fn retry(&self, channel: &Channel) {
        // No acknowledgement could be believed.
        if channel.mailbox.has_timed_out() {
            return;
        }
        for mut record in self.take() {
            match record.destroy(channel) {
                Ok(()) => self.free(record),
                Err(failure) => {
                    record.note(failure);
                    self.keep(record);
                }
            }
        }
    }

    /// Frees everything, now and from now on. Only for a channel that has been torn down.
    pub(crate) fn release(&self) {
        self.inner.lock().device_is_quiet = true;
        self.take().for_each(|record| self.free(record));
    }
}
