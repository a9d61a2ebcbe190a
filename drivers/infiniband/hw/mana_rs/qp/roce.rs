// SPDX-License-Identifier: GPL-2.0

//! What all QPs of the RoCE adapter have in common.

use super::{
    modify::Target,
    table::Listing, //
};
use crate::{
    adapter::Adapter,
    cq::RoceCq,
    fw::queue::QpParents,
    ManaIb, //
};
use gdma::{
    Create,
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
use rdma::{
    details::Details,
    qp::{
        Request,
        Type, //
    },
};

/// A QP in firmware.
pub(super) struct RoceQp {
    /// Dropped before `object`, whose ids may be reused at once.
    pub(super) listing: Listing,
    object: Object,
    pub(super) number: u32,
    pub(super) send_id: QueueId,
    pub(super) receive_id: QueueId,
    doorbell_page: u32,
}

/// The checked parents of a QP that is about to be created.
pub(super) struct Plan<'a> {
    device: &'a ManaIb,
    adapter: &'a Adapter,
    request: &'a Request<'a, ManaIb>,
    doorbell: Option<&'a UserDoorbell>,
    pub(super) send_cq: &'a RoceCq,
    pub(super) recv_cq: &'a RoceCq,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        device: &'a ManaIb,
        adapter: &'a Adapter,
        request: &'a Request<'a, ManaIb>,
        doorbell: Option<&'a UserDoorbell>,
    ) -> Result<Self> {
        Ok(Self {
            device,
            adapter,
            request,
            doorbell,
            send_cq: request.send_cq.ok_or(EINVAL)?.roce()?,
            recv_cq: request.recv_cq.ok_or(EINVAL)?.roce()?,
        })
    }

    pub(super) fn parents(&self) -> QpParents {
        QpParents {
            pd: self.request.pd.object.handle(),
            send_cq: self.send_cq.object.handle(),
            recv_cq: self.recv_cq.object.handle(),
        }
    }

    pub(super) fn doorbell_page(&self) -> u32 {
        let kernel_page = self.device.gdma.doorbell_page();
        self.doorbell.map_or(kernel_page, UserDoorbell::index)
    }

    /// Sends `command`. `ids` picks from its reply the queues for sends and for receives.
    pub(super) fn create<C: Create>(
        &self,
        command: &C,
        regions: &[Option<&Region>],
        ring: Option<&Arc<Ring>>,
        ids: impl FnOnce(&C::Reply) -> [u32; 2],
    ) -> Result<(RoceQp, C::Reply)> {
        let parents = &[
            Some(&self.adapter.object),
            Some(&self.request.pd.object),
            Some(&self.send_cq.object),
            Some(&self.recv_cq.object),
            self.doorbell.map(UserDoorbell::object),
        ];
        let uses = Uses {
            regions,
            ring,
            parents,
        };
        let (object, reply) = self.device.gdma.create(command, uses)?;
        let [send_id, receive_id] = ids(&reply).map(QueueId::new);
        let (send_id, receive_id) = (send_id?, receive_id?);
        let qp = RoceQp {
            listing: self
                .adapter
                .qps
                .insert(send_id, receive_id, self.request.handle)?,
            object,
            number: match self.request.kind {
                // The core tells its management QPs apart by number, and takes 0 for another.
                Type::Gsi => 1,
                _ => receive_id.get(),
            },
            send_id,
            receive_id,
            doorbell_page: self.doorbell_page(),
        };
        Ok((qp, reply))
    }
}

impl RoceQp {
    pub(super) fn target(&self) -> Target {
        Target {
            handle: self.object.handle(),
            number: self.number,
        }
    }

    pub(super) fn describe(&self, details: &mut Details) -> Result {
        details.put(c"sq_id", self.send_id.get())?;
        details.put(c"rq_id", self.receive_id.get())?;
        details.put(c"doorbell", self.doorbell_page)
    }
}
