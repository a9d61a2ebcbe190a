// SPDX-License-Identifier: GPL-2.0

//! Receive work queues of the Ethernet device. Firmware sees them only once an RSS QP uses them.

use crate::{
    cq::RawCq,
    user_ring::{
        self,
        IdleRing, //
    },
    ManaIb, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use mana_abi::mana_ib_create_wq;
use rdma::{
    udata::User,
    wq::Request, //
};

/// A receive work queue.
pub(crate) struct Wq {
    pub(crate) ring: Arc<IdleRing>,
    pub(crate) cq: RawCq,
}

impl rdma::wq::Verbs for ManaIb {
    type Wq = Wq;

    fn create_wq(
        &self,
        request: Request<'_, Self>,
        user: User<'_, Self>,
    ) -> impl PinInit<Wq, Error> {
        let buffer: mana_ib_create_wq = user.request.read(size_of::<mana_ib_create_wq>())?;
        self.check_limit("max_wr", request.max_wr, self.limits.max_qp_wr)?;
        self.check_limit("max_sge", request.max_sge, self.limits.max_recv_sge)?;
        let cq = request.cq.raw()?.clone();
        user.response.send(&())?;

        let memory = user_ring::pin(self, user.device, buffer.wq_buf_addr, buffer.wq_buf_size)?;
        IdleRing::new(self, memory, buffer.wq_buf_size).map(|ring| Wq { ring, cq })
    }
}
