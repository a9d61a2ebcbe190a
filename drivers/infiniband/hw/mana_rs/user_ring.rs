// SPDX-License-Identifier: GPL-2.0

//! The memory of the queues that user space drives.

use crate::ManaIb;
use gdma::{
    QueueId,
    Region,
    UserMemory,
    DEVICE_PAGE_SIZE, //
};
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Arc,
        Mutex, //
    },
};
use rdma::{
    device::Device,
    mr::Access,
    umem::{
        Source,
        Umem, //
    },
};

/// Pins a ring. Firmware needs it to start a page, whichever page size is chosen.
pub(crate) fn pin(device: &ManaIb, core: &Device, address: u64, bytes: u32) -> Result<UserMemory> {
    const PAGE: u64 = DEVICE_PAGE_SIZE as u64;
    if bytes == 0 || address % PAGE != 0 {
        return Err(device.refuse(EINVAL, fmt!("a ring of {bytes} bytes at {address:#x}")));
    }
    let source = Source::Virtual { address };
    let umem = Umem::pin(core, source, bytes.into(), Access::LOCAL_WRITE)?;
    UserMemory::new(umem.into_pages(device.limits.page_sizes, 0)?)
}

/// The ring of a raw CQ or WQ. It is a queue in firmware only while a QP has claimed it.
#[pin_data]
pub(crate) struct IdleRing {
    memory: UserMemory,
    bytes: u32,
    #[pin]
    state: Mutex<State>,
}

enum State {
    /// Has no region if an earlier user's queue has consumed it.
    Free(Option<Region>),
    /// Has the id of the ring's queue once there is one.
    Claimed(Option<QueueId>),
}

impl IdleRing {
    pub(crate) fn new(device: &ManaIb, memory: UserMemory, bytes: u32) -> Result<Arc<Self>> {
        let region = Region::of_user_memory(&device.gdma, &memory)?;
        let ring = pin_init!(Self {
            memory,
            bytes,
            state <- new_mutex!(State::Free(Some(region))),
        });
        Arc::pin_init(ring, GFP_KERNEL)
    }

    /// Takes the ring for one queue. Firmware cannot share it between two.
    pub(crate) fn claim(self: &Arc<Self>) -> Result<Claim> {
        let mut state = self.state.lock();
        let State::Free(region) = &mut *state else {
            return Err(EBUSY);
        };
        let (ring, region) = (self.clone(), region.take());
        *state = State::Claimed(None);
        Ok(Claim { ring, region })
    }

    /// The id of the queue that uses the ring now.
    pub(crate) fn queue_id(&self) -> Option<QueueId> {
        match *self.state.lock() {
            State::Claimed(id) => id,
            State::Free(_) => None,
        }
    }
}

/// The sole use of an [`IdleRing`]. Dropping it frees the ring for another.
pub(crate) struct Claim {
    ring: Arc<IdleRing>,
    region: Option<Region>,
}

impl Claim {
    pub(crate) fn bytes(&self) -> u32 {
        self.ring.bytes
    }

    pub(crate) fn set_queue_id(&self, id: QueueId) {
        *self.ring.state.lock() = State::Claimed(Some(id));
    }

    /// The ring's region, which is made anew if need be.
    pub(crate) fn region(&mut self, device: &ManaIb) -> Result<&Region> {
        let region = match self.region.take() {
            Some(region) => region,
            None => Region::of_user_memory(&device.gdma, &self.ring.memory)?,
        };
        Ok(self.region.insert(region))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let unused = self.region.take().filter(|region| !region.is_consumed());
        *self.ring.state.lock() = State::Free(unused);
    }
}
