// SPDX-License-Identifier: GPL-2.0

//! RSS QPs, which spread a port's incoming frames over user space's work queues.

use super::raw::{
    check_port,
    Owner,
    RawQueue, //
};
use crate::{
    fw::ethernet::{
        Steer,
        KEY_SIZE,
        RECEIVE_QUEUE,
        TABLE_SIZE, //
    },
    pd::Pd,
    user_ring::Claim,
    vport::Lease,
    wq::Wq,
    ManaIb, //
};
use core::ptr;
use gdma::{
    Failure,
    Vport, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use mana_abi::{
    mana_ib_create_qp_rss,
    mana_ib_create_qp_rss_resp,
    MANA_IB_RX_HASH_FUNC_TOEPLITZ, //
};
use rdma::{
    details::Details,
    udata::User,
    wq::Table, //
};
use zerocopy::FromZeros;

/// A raw packet QP with an indirection table.
pub(super) struct RssQp {
    /// One for each distinct WQ, with the claim on its ring.
    queues: KVec<(RawQueue, Claim)>,
    /// Dropped last, as the queues use the port's event queues.
    lease: Lease,
    may_be_receiving: bool,
    pub(super) port: u32,
    doorbell_page: u32,
}

/// The Toeplitz key. The mask of fields is ignored: DPDK sets it, and firmware has no use for it.
fn hash_key(device: &ManaIb, request: &mana_ib_create_qp_rss) -> Result<[u8; KEY_SIZE]> {
    if u32::from(request.rx_hash_function) != MANA_IB_RX_HASH_FUNC_TOEPLITZ {
        return Err(device.refuse(EINVAL, fmt!("the only hash function is Toeplitz")));
    }
    match request.rx_hash_key_len as usize {
        0 => Ok(gdma::default_rss_key()),
        KEY_SIZE => Ok(request.rx_hash_key),
        length => Err(device.refuse(EINVAL, fmt!("a hash key of {length} bytes"))),
    }
}

/// The table's WQs, once each and in order.
fn distinct_wqs<'a>(device: &ManaIb, table: &Table<'a, ManaIb>) -> Result<KVec<&'a Wq>> {
    let slots = table.slots();
    device.check_limit(
        "the table's size",
        slots.len().try_into()?,
        TABLE_SIZE as u32,
    )?;
    let mut wqs = KVec::<&Wq>::with_capacity(slots.len(), GFP_KERNEL)?;
    for wq in slots {
        match wqs
            .iter()
            .find(|seen| Arc::ptr_eq(&seen.cq.ring, &wq.cq.ring))
        {
            None => wqs.push(wq, GFP_KERNEL)?,
            Some(&seen) if ptr::eq(seen, wq) => {}
            Some(_) => return Err(device.refuse(EINVAL, fmt!("two WQs cannot share a CQ"))),
        }
    }
    Ok(wqs)
}

impl RssQp {
    pub(super) fn new(
        device: &ManaIb,
        pd: &Pd,
        table: &Table<'_, ManaIb>,
        user: User<'_, ManaIb>,
    ) -> Result<Self> {
        let request: mana_ib_create_qp_rss =
            user.request.read(size_of::<mana_ib_create_qp_rss>())?;
        let key = hash_key(device, &request)?;
        check_port(device, request.port)?;
        let wqs = distinct_wqs(device, table)?;
        let vport = pd.vport.as_ref().ok_or(EINVAL)?;
        let mut qp = Self {
            queues: KVec::with_capacity(wqs.len(), GFP_KERNEL)?,
            lease: vport.lease_steering(device, request.port)?,
            may_be_receiving: false,
            port: request.port,
            doorbell_page: user.context.index(),
        };

        // Every ring is claimed first, so that a busy one costs no command.
        let mut claims = KVec::with_capacity(wqs.len(), GFP_KERNEL)?;
        for wq in &wqs {
            claims.push((wq.ring.claim()?, wq.cq.ring.claim()?), GFP_KERNEL)?;
        }
        let owner = Owner {
            device,
            pd,
            doorbell: user.context,
            lease: &qp.lease,
        };
        for (wq, (mut ring, cq_ring)) in wqs.iter().zip(claims) {
            let bytes = ring.bytes();
            let region = ring.region(device)?;
            let queue = owner.create_queue(RECEIVE_QUEUE, (region, bytes), (&wq.cq, cq_ring))?;
            qp.queues.push((queue, ring), GFP_KERNEL)?;
        }

        let mut response = mana_ib_create_qp_rss_resp::new_zeroed();
        let mut handles = KVec::with_capacity(table.slots().len(), GFP_KERNEL)?;
        for (slot, entry) in table.slots().zip(&mut response.entries) {
            let mut queues = wqs.iter().zip(&qp.queues);
            let (_, (queue, _)) = queues.find(|(&wq, _)| ptr::eq(wq, slot)).ok_or(EINVAL)?;
            (entry.wqid, entry.cqid) = (queue.wq_id.get(), queue.cq_id.get());
            handles.push(queue.object.handle(), GFP_KERNEL)?;
        }
        response.num_entries = handles.len() as u64;

        qp.steer(device, key, &handles)?;
        user.response.send(&response)?;
        Ok(qp)
    }

    // Keeps the large command out of the caller's stack frame.
    #[inline(never)]
    fn steer(&mut self, device: &ManaIb, key: [u8; KEY_SIZE], slots: &[u64]) -> Result {
        let vport = self.lease.with(|vport| Ok(vport.handle()))?;
        let result = device.gdma.request(&Steer::new(vport, key, slots));
        self.may_be_receiving = !matches!(result, Err(Failure::Refused(_)));
        result?;
        Ok(())
    }

    pub(super) fn describe(&self, details: &mut Details) -> Result {
        for (queue, _) in &self.queues {
            details.put(c"rq_id", queue.wq_id.get())?;
            details.put(c"cq_id", queue.cq_id.get())?;
        }
        details.put(c"doorbell", self.doorbell_page)
    }
}

impl Drop for RssQp {
    fn drop(&mut self) {
        // Destroying a queue that frames are still steered to would send them to whoever gets its
        // id next.
        if self.may_be_receiving && self.lease.with(Vport::disable_receive).is_err() {
            for (queue, _) in &self.queues {
                queue.object.abandon();
            }
        }
    }
}
