// SPDX-License-Identifier: GPL-2.0

//! Routing completion events through `mana.ko`'s table of CQs.
//!
//! The interrupt handler looks a CQ's id up in a table that the Ethernet driver shares, and warns
//! if it finds nothing. Events can still be queued when a CQ is gone, so an entry stays in the
//! table, leading nowhere, until its id is used again or the channel closes. Destroying a CQ thus
//! frees nothing that an interrupt can see, and needs no grace period of its own.

use crate::{
    sys,
    Device,
    QueueId, //
};
use core::{
    mem,
    ptr, //
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{
            Atomic,
            Full, //
        },
        new_mutex,
        new_spinlock_irq,
        rcu,
        Arc,
        Mutex,
        SpinLockIrq, //
    },
    time::{
        delay::fsleep,
        Delta, //
    },
    types::Opaque, //
};
use rdma::cq::Notifier;

/// The Ethernet driver clears its entry a moment after firmware has freed the id.
const WAITS_FOR_ETHERNET: usize = 20;
const WAIT: Delta = Delta::from_millis(10);

#[pin_data]
struct Entry {
    #[pin]
    raw: Opaque<sys::gdma_queue>,
    #[pin]
    target: SpinLockIrq<Option<Arc<Notifier>>>,
}

// SAFETY: `raw` is tied to no task.
unsafe impl Send for Entry {}
// SAFETY: `raw` is only read once it is initialised.
unsafe impl Sync for Entry {}

impl Entry {
    fn new(id: u32) -> impl PinInit<Self> {
        pin_init!(&this in Self {
            // SAFETY: The helper writes the whole structure, and the entry is pinned.
            raw <- Opaque::ffi_init(|raw| unsafe {
                let context = this.as_ptr().cast();
                sys::gdma_rs_cq_entry_init(raw, id, Some(completion_event), context)
            }),
            target <- new_spinlock_irq!(None, "gdma::cq_table::Entry"),
        })
    }
}

/// The entries of neighbouring ids, which share one allocation.
type Group = [Entry; GROUP_SIZE];
const GROUP_SIZE: usize = 8;

/// The first id of the group that has `id`, and its place there.
fn locate(id: u32) -> (u32, usize) {
    let place = id % GROUP_SIZE as u32;
    (id - place, place as usize)
}

/// # Safety
///
/// Only for `mana.ko`'s interrupt handler to call, for an [`Entry`] in its table.
unsafe extern "C" fn completion_event(entry: *mut c_void, _raw: *mut sys::gdma_queue) {
    // SAFETY: `mana_gd_intr` holds the RCU read lock, and entries are freed a grace period after
    // they have left the table.
    let entry = unsafe { &*entry.cast::<Entry>() };
    if let Some(notifier) = &*entry.target.lock() {
        notifier.notify();
    }
}

/// # Safety
///
/// The table of `info` must exist for `'a`.
unsafe fn slot<'a>(info: &sys::gdma_rs_info, id: u32) -> Option<&'a Atomic<*mut sys::gdma_queue>> {
    // SAFETY: The table has `max_cqs` pointers, which C accesses as whole words.
    (id < info.max_cqs).then(|| unsafe { Atomic::from_ptr(info.cq_table.add(id as usize)) })
}

/// Every group that has had an entry in a channel's table, by its first id.
#[pin_data]
pub(crate) struct CqTable {
    #[pin]
    groups: Mutex<RBTree<u32, Arc<Group>>>,
}

impl CqTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            groups <- new_mutex!(RBTree::new()),
        })
    }

    fn group(&self, first: u32) -> Result<Arc<Group>> {
        let mut groups = self.groups.lock();
        if let Some(group) = groups.get(&first) {
            return Ok(group.clone());
        }
        let entries = pin_init::pin_init_array_from_fn(|place| Entry::new(first + place as u32));
        let group = Arc::pin_init(entries, GFP_KERNEL)?;
        groups.try_create_and_insert(first, group.clone(), GFP_KERNEL)?;
        Ok(group)
    }

    /// Takes our entries out of the table, and frees them.
    ///
    /// # Safety
    ///
    /// The table of `info` must exist, and nobody may be adding to it.
    pub(crate) unsafe fn withdraw(&self, info: &sys::gdma_rs_info) {
        let groups = mem::take(&mut *self.groups.lock());
        let entries = groups
            .iter()
            .flat_map(|(&first, group)| (first..).zip(group.iter()));
        for (id, entry) in entries {
            // SAFETY: By the caller's promise.
            if let Some(slot) = unsafe { slot(info, id) } {
                // The Ethernet driver may have taken the id since.
                let _ = slot.cmpxchg(entry.raw.get(), ptr::null_mut(), Full);
            }
        }
        if !groups.is_empty() {
            rcu::synchronize_rcu();
        }
    }
}

/// The delivery of one CQ's events. Dropping it waits for an event that is being delivered.
///
/// Drop it before the CQ is destroyed, since firmware may give the id to another CQ at once.
pub struct CqEvents {
    group: Arc<Group>,
    place: usize,
}

impl CqEvents {
    /// Sends the events of the CQ that firmware has numbered `id` to `notifier`.
    ///
    /// Fails with [`EPROTO`] if the id is out of range or in use.
    pub fn new(device: &Device, id: QueueId, notifier: &Arc<Notifier>) -> Result<Self> {
        let entered = device.channel.enter()?;
        // SAFETY: The table exists while the channel is open.
        let slot = unsafe { slot(entered.info, id.get()) }.ok_or(EPROTO)?;
        let (first, place) = locate(id.get());
        let group = device.channel.cq_table.group(first)?;
        let entry = &group[place];

        let ours = entry.raw.get();
        let mut waits = 0..WAITS_FOR_ETHERNET;
        while slot
            .cmpxchg(ptr::null_mut(), ours, Full)
            .is_err_and(|found| found != ours)
        {
            waits.next().ok_or(EPROTO)?;
            fsleep(WAIT);
        }

        let mut target = entry.target.lock();
        if target.is_some() {
            return Err(EPROTO);
        }
        *target = Some(notifier.clone());
        drop(target);
        Ok(Self { group, place })
    }
}

impl Drop for CqEvents {
    fn drop(&mut self) {
        // Dropping a notifier may sleep, so it happens after the unlock.
        let _notifier = self.group[self.place].target.lock().take();
    }
}
