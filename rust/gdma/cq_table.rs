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
use core::ptr;
use kernel::{
    prelude::*,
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

/// `mana.ko`'s table, and our entries for it.
///
/// # Invariants
///
/// `slots` has `length` pointers, which C accesses as whole words.
struct Connection {
    slots: *mut *mut sys::gdma_queue,
    length: u32,
    /// Every group that has had an entry in the table, in the order of their ids.
    groups: KVVec<Option<Arc<Group>>>,
}

impl Connection {
    fn slot(&self, id: u32) -> Option<&Atomic<*mut sys::gdma_queue>> {
        // SAFETY: By the type invariant.
        (id < self.length).then(|| unsafe { Atomic::from_ptr(self.slots.add(id as usize)) })
    }

    /// The group that has `id`, and its place there. Fails if the id is out of range.
    fn group(&mut self, id: u32) -> Result<(Arc<Group>, usize)> {
        if id >= self.length {
            return Err(EPROTO);
        }
        let (index, place) = (id as usize / GROUP_SIZE, id as usize % GROUP_SIZE);
        while self.groups.len() <= index {
            self.groups.push(None, GFP_KERNEL)?;
        }
        let group = match &mut self.groups[index] {
            Some(group) => group,
            absent => absent.insert(new_group(id - place as u32)?),
        };
        Ok((group.clone(), place))
    }
}

#[inline(never)]
fn new_group(first: u32) -> Result<Arc<Group>> {
    let entries = pin_init::pin_init_array_from_fn(|place| Entry::new(first + place as u32));
    Arc::pin_init(entries, GFP_KERNEL)
}

/// Our part in a channel's table of CQs.
#[pin_data]
pub(crate) struct CqTable {
    #[pin]
    connection: Mutex<Option<Connection>>,
}

impl CqTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            connection <- new_mutex!(None),
        })
    }

    /// # Safety
    ///
    /// `mana.ko` must keep the table of `info` until [`Self::disconnect`] has returned, and this
    /// must not be called again before then.
    pub(crate) unsafe fn connect(&self, info: &sys::gdma_rs_info) {
        *self.connection.lock() = Some(Connection {
            slots: info.cq_table,
            length: info.max_cqs,
            groups: KVVec::new(),
        });
    }

    /// Takes our entries out of the table, and frees them.
    pub(crate) fn disconnect(&self) {
        let mut guard = self.connection.lock();
        let Some(connection) = guard.take() else {
            return;
        };
        for (first, group) in (0..).step_by(GROUP_SIZE).zip(&connection.groups) {
            for (id, entry) in (first..).zip(group.iter().flat_map(|group| group.iter())) {
                if let Some(slot) = connection.slot(id) {
                    // The Ethernet driver may have taken the id since.
                    let _ = slot.cmpxchg(entry.raw.get(), ptr::null_mut(), Full);
                }
            }
        }
        if !connection.groups.is_empty() {
            rcu::synchronize_rcu();
        }
    }

    /// Puts our entry for `id` in the table. Returns `None` while another driver's is there.
    #[inline]
    fn enter(&self, id: u32) -> Result<Option<(Arc<Group>, usize)>> {
        let mut guard = self.connection.lock();
        let connection = guard.as_mut().get_mut().as_mut().ok_or(ENODEV)?;
        let (group, place) = connection.group(id)?;
        let ours = group[place].raw.get();
        let slot = connection.slot(id).ok_or(EPROTO)?;
        let found = slot.cmpxchg(ptr::null_mut(), ours, Full).err();
        Ok(found
            .is_none_or(|found| found == ours)
            .then_some((group, place)))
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
        let mut waits = 0..WAITS_FOR_ETHERNET;
        let (group, place) = loop {
            if let Some(entered) = device.channel.cq_table.enter(id.get())? {
                break entered;
            }
            waits.next().ok_or(EPROTO)?;
            fsleep(WAIT);
        };

        let mut target = group[place].target.lock();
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
