// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod completers;
mod kernel_cq;

pub(crate) use kernel_cq::{
    Attachment,
    KernelCq, //
};

use crate::{
    adapter::Adapter,
    fw::queue::CreateCq,
    user_ring::{
        self,
        IdleRing, //
    },
    ManaIb, //
};
use core::mem::offset_of;
use gdma::{
    CompletionQueue,
    CqEvents,
    Object,
    QueueId,
    Region,
    Ring,
    UserDoorbell,
    Uses, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use mana_abi::{
    mana_ib_create_cq,
    mana_ib_create_cq_resp,
    MANA_IB_CREATE_RNIC_CQ, //
};
use rdma::{
    cq::{
        Completions,
        Notifier,
        Request, //
    },
    details::Details,
    udata::User, //
};

/// A completion queue.
pub(crate) struct Cq {
    entries: u32,
    kind: Kind,
}

enum Kind {
    Roce(RoceCq),
    Raw(RawCq),
}

/// A queue of the RoCE adapter.
pub(crate) struct RoceCq {
    /// Dropped before `object`, whose id may be reused at once.
    _events: CqEvents,
    pub(crate) object: Arc<Object>,
    /// Present if the kernel polls the queue.
    pub(crate) kernel: Option<Arc<KernelCq>>,
    id: QueueId,
    doorbell_page: u32,
}

/// A queue of the Ethernet device. Firmware makes it together with the work queue that uses it.
#[derive(Clone)]
pub(crate) struct RawCq {
    pub(crate) ring: Arc<IdleRing>,
    pub(crate) notifier: Arc<Notifier>,
    pub(crate) vector: u32,
}

impl RoceCq {
    fn new(
        device: &ManaIb,
        adapter: &Adapter,
        request: &Request<'_>,
        region: Region,
        doorbell: Option<&UserDoorbell>,
    ) -> Result<Self> {
        let doorbell_page = doorbell.map_or(device.gdma.doorbell_page(), UserDoorbell::index);
        let command = CreateCq {
            adapter: adapter.handle(),
            region: region.handle(),
            event_queue: adapter.event_queue(request.vector)?,
            doorbell_page,
        };
        let uses = Uses {
            regions: &[Some(&region)],
            parents: &[Some(&adapter.object), doorbell.map(UserDoorbell::object)],
            ring: None,
        };
        let (object, reply) = device.gdma.create_shared(&command, uses)?;
        let id = QueueId::new(reply.id)?;
        Ok(Self {
            _events: CqEvents::new(&device.gdma, id, request.notifier)?,
            object,
            kernel: None,
            id,
            doorbell_page,
        })
    }
}

impl Cq {
    fn for_user(
        device: &ManaIb,
        request: Request<'_>,
        bytes: u32,
        user: User<'_, ManaIb>,
    ) -> Result<Self> {
        let buffer: mana_ib_create_cq = user
            .request
            .read(offset_of!(mana_ib_create_cq, comp_mask))?;
        // The one flag once chose the kind of queue, which now follows from the device.
        device.check_comp_mask(buffer.comp_mask.into(), MANA_IB_CREATE_RNIC_CQ)?;
        let memory = user_ring::pin(device, user.device, buffer.buf_addr, bytes)?;

        let (cqid, kind) = if let Some(adapter) = &device.adapter {
            let region = Region::of_user_memory(&device.gdma, &memory)?;
            let cq = RoceCq::new(device, adapter, &request, region, Some(user.context))?;
            (cq.id.get(), Kind::Roce(cq))
        } else {
            let cq = RawCq {
                ring: IdleRing::new(device, memory, bytes)?,
                notifier: request.notifier.clone(),
                vector: request.vector,
            };
            // User space learns the id when it creates a QP.
            (u32::MAX, Kind::Raw(cq))
        };
        user.response
            .send(&mana_ib_create_cq_resp { cqid, reserved: 0 })?;
        let entries = request.entries;
        Ok(Self { entries, kind })
    }

    fn for_kernel(device: &ManaIb, request: Request<'_>, bytes: u32) -> Result<Self> {
        let adapter = device.adapter()?;
        let ring = Ring::new(&device.gdma, bytes)?;
        let entries = u32::try_from(ring.size())? / CompletionQueue::ENTRY_SIZE;
        let region = Region::of_ring(&device.gdma, &ring)?;
        let mut cq = RoceCq::new(device, adapter, &request, region, None)?;
        let queue = CompletionQueue::new(&device.gdma, ring, cq.id)?;
        cq.kernel = Some(KernelCq::new(queue, entries, request.notifier)?);
        let kind = Kind::Roce(cq);
        Ok(Self { entries, kind })
    }

    pub(crate) fn roce(&self) -> Result<&RoceCq> {
        match &self.kind {
            Kind::Roce(cq) => Ok(cq),
            Kind::Raw(_) => Err(EINVAL),
        }
    }

    pub(crate) fn raw(&self) -> Result<&RawCq> {
        match &self.kind {
            Kind::Raw(cq) => Ok(cq),
            Kind::Roce(_) => Err(EINVAL),
        }
    }

    #[inline]
    fn kernel(&self) -> Result<&KernelCq> {
        self.roce()?.kernel.as_deref().ok_or(EINVAL)
    }
}

impl rdma::cq::Verbs for ManaIb {
    type Cq = Cq;

    fn create_cq(
        &self,
        request: Request<'_>,
        user: Option<User<'_, Self>>,
    ) -> impl PinInit<Cq, Error> {
        self.check_limit("cqe", request.entries, self.limits.max_cqe)?;
        let bytes = request.entries.checked_mul(CompletionQueue::ENTRY_SIZE);
        let bytes = bytes.ok_or(EINVAL)?;
        match user {
            Some(user) => Cq::for_user(self, request, bytes, user),
            None => Cq::for_kernel(self, request, bytes),
        }
    }

    fn cq_capacity(&self, cq: &Cq) -> u32 {
        cq.entries
    }

    #[inline]
    fn poll_cq(&self, cq: &Cq, out: &mut Completions<'_>) -> Result {
        cq.kernel()?.poll(out)
    }

    fn arm_cq(&self, cq: &Cq) -> Result<bool> {
        Ok(cq.kernel()?.arm())
    }

    fn describe_cq(&self, cq: &Cq, details: &mut Details) -> Result {
        match &cq.kind {
            Kind::Roce(cq) => {
                details.put(c"cq_id", cq.id.get())?;
                details.put(c"doorbell", cq.doorbell_page)
            }
            Kind::Raw(cq) => {
                if let Some(id) = cq.ring.queue_id() {
                    details.put(c"cq_id", id.get())?;
                }
                details.put(c"vector", cq.vector)
            }
        }
    }
}
