// SPDX-License-Identifier: GPL-2.0

//! Raw packet QPs, which transmit Ethernet frames from user space.

use crate::{
    cq::RawCq,
    fw::ethernet::{
        CreateRawQueue,
        SEND_QUEUE, //
    },
    pd::Pd,
    user_ring::{
        self,
        Claim, //
    },
    vport::Lease,
    ManaIb, //
};
use gdma::{
    CqEvents,
    Object,
    QueueId,
    Region,
    UserDoorbell,
    Uses, //
};
use kernel::prelude::*;
use mana_abi::{
    mana_ib_create_qp,
    mana_ib_create_qp_resp, //
};
use rdma::{
    details::Details,
    qp::Request,
    udata::User, //
};
use zerocopy::FromZeros;

/// A work queue of the Ethernet device with its CQ: one object in firmware.
pub(super) struct RawQueue {
    /// Dropped before `object`, whose CQ id may be reused at once.
    _events: CqEvents,
    pub(super) object: Object,
    _cq: Claim,
    pub(super) wq_id: QueueId,
    pub(super) cq_id: QueueId,
}

/// Whose raw queues are being created.
pub(super) struct Owner<'a> {
    pub(super) device: &'a ManaIb,
    pub(super) pd: &'a Pd,
    pub(super) doorbell: &'a UserDoorbell,
    pub(super) lease: &'a Lease,
}

impl Owner<'_> {
    /// Makes a queue of `kind` from `region`, which has `bytes`. `claim` is for the ring of `cq`.
    pub(super) fn create_queue(
        &self,
        kind: u32,
        (region, bytes): (&Region, u32),
        (cq, mut claim): (&RawCq, Claim),
    ) -> Result<RawQueue> {
        let (vport, event_queue) = self
            .lease
            .with(|vport| Ok((vport.handle(), vport.event_queue(cq.vector)?)))?;
        let cq_bytes = claim.bytes();
        let cq_region = claim.region(self.device)?;
        let command = CreateRawQueue {
            vport,
            kind,
            wq_region: region.handle(),
            cq_region: cq_region.handle(),
            wq_bytes: bytes,
            cq_bytes,
            event_queue,
            ..CreateRawQueue::new_zeroed()
        };
        let uses = Uses {
            regions: &[Some(region), Some(cq_region)],
            parents: &[Some(&self.pd.object), Some(self.doorbell.object())],
            ring: None,
        };
        let (object, reply) = self.device.gdma.create(&command, uses)?;
        let (wq_id, cq_id) = (QueueId::new(reply.wq_id)?, QueueId::new(reply.cq_id)?);
        claim.set_queue_id(cq_id);
        Ok(RawQueue {
            _events: CqEvents::new(&self.device.gdma, cq_id, &cq.notifier)?,
            object,
            _cq: claim,
            wq_id,
            cq_id,
        })
    }
}

/// Refuses a port that the device does not have.
pub(super) fn check_port(device: &ManaIb, port: u32) -> Result {
    if !device.links.exists(port) {
        return Err(device.refuse(EINVAL, fmt!("there is no port {port}")));
    }
    Ok(())
}

/// A raw packet QP without an indirection table.
pub(super) struct RawQp {
    /// Dropped before the port's event queues can go.
    queue: RawQueue,
    _lease: Lease,
    pub(super) port: u32,
    doorbell_page: u32,
}

impl RawQp {
    pub(super) fn new(
        device: &ManaIb,
        request: &Request<'_, ManaIb>,
        user: User<'_, ManaIb>,
    ) -> Result<Self> {
        let ring: mana_ib_create_qp = user.request.read(size_of::<mana_ib_create_qp>())?;
        let (pd, doorbell, port) = (request.pd, user.context, ring.port);
        check_port(device, port)?;
        let cq = request.send_cq.ok_or(EINVAL)?.raw()?;
        let claim = cq.ring.claim()?;
        let memory = user_ring::pin(device, user.device, ring.sq_buf_addr, ring.sq_buf_size)?;

        let vport = pd.vport.as_ref().ok_or(EINVAL)?;
        let lease = vport.lease(device, port, pd.id, doorbell.index())?;
        let region = Region::of_user_memory(&device.gdma, &memory)?;
        let owner = Owner {
            device,
            pd,
            doorbell,
            lease: &lease,
        };
        let queue = owner.create_queue(SEND_QUEUE, (&region, ring.sq_buf_size), (cq, claim))?;

        user.response.send(&mana_ib_create_qp_resp {
            sqid: queue.wq_id.get(),
            cqid: queue.cq_id.get(),
            tx_vp_offset: lease.with(|vport| Ok(vport.tx_offset().into()))?,
            reserved: 0,
        })?;
        Ok(Self {
            queue,
            _lease: lease,
            port,
            doorbell_page: doorbell.index(),
        })
    }

    pub(super) fn describe(&self, details: &mut Details) -> Result {
        details.put(c"sq_id", self.queue.wq_id.get())?;
        details.put(c"cq_id", self.queue.cq_id.get())?;
        details.put(c"doorbell", self.doorbell_page)
    }
}
