// SPDX-License-Identifier: GPL-2.0

//! RC and UC QPs, whose queues belong to user space.

use super::roce::{
    Plan,
    RoceQp, //
};
use crate::{
    adapter::Adapter,
    fw::{
        self,
        adapter::feature,
        queue::{
            CreateRcQp,
            CreateUcQp, //
        },
    },
    user_ring,
    ManaIb, //
};
use core::mem::offset_of;
use gdma::{
    QueueId,
    Region, //
};
use kernel::prelude::*;
use mana_abi::{
    mana_ib_create_rc_qp,
    mana_ib_create_rc_qp_ext,
    mana_ib_create_rc_qp_ext_resp,
    mana_ib_create_uc_qp,
    mana_ib_create_uc_qp_resp,
    MANA_IB_RC_MMQ_CREATE,
    MANA_IB_RC_QP_FIXED_WQE, //
};
use rdma::{
    details::Details,
    device::Device,
    qp::Request,
    udata::User, //
};
use zerocopy::FromZeros;

static_assert!(size_of::<mana_ib_create_rc_qp_ext>() == 64);
static_assert!(size_of::<mana_ib_create_rc_qp_ext_resp>() == 24);
/// The size of the request before it was extended. Linux 7.3's structure ends there.
const MIN_RC_REQUEST: usize = offset_of!(mana_ib_create_rc_qp_ext, mmq_buf);
static_assert!(MIN_RC_REQUEST == size_of::<mana_ib_create_rc_qp>());

/// An RC or UC QP.
pub(super) struct ConnectedQp {
    pub(super) roce: RoceQp,
    mmq_id: Option<QueueId>,
    /// The size of every send in units of 32 bytes, or zero if sizes vary.
    wqe_units: u8,
}

/// Makes a region of each ring that is given as an address and a size.
///
/// All are pinned first, so that a bad address costs no command.
fn regions<const N: usize>(
    device: &ManaIb,
    core: &Device,
    rings: [Option<(u64, u32)>; N],
) -> Result<[Option<Region>; N]> {
    let mut pinned = [const { None }; N];
    for (pinned, ring) in pinned.iter_mut().zip(rings) {
        if let Some((address, bytes)) = ring {
            *pinned = Some(user_ring::pin(device, core, address, bytes)?);
        }
    }
    let mut regions = [const { None }; N];
    for (region, memory) in regions.iter_mut().zip(&pinned) {
        if let Some(memory) = memory {
            *region = Some(Region::of_user_memory(&device.gdma, memory)?);
        }
    }
    Ok(regions)
}

fn handles<const N: usize>(regions: [Option<&Region>; N]) -> [u64; N] {
    regions.map(|region| region.map_or(0, Region::handle))
}

impl ConnectedQp {
    pub(super) fn reliable(
        device: &ManaIb,
        adapter: &Adapter,
        request: &Request<'_, ManaIb>,
        user: User<'_, ManaIb>,
    ) -> Result<Self> {
        let rings: mana_ib_create_rc_qp_ext = user.request.read(MIN_RC_REQUEST)?;
        device.check_comp_mask(
            rings.comp_mask,
            MANA_IB_RC_QP_FIXED_WQE | MANA_IB_RC_MMQ_CREATE,
        )?;
        let plan = Plan::new(device, adapter, request, Some(user.context))?;

        let has_mmq = rings.comp_mask & MANA_IB_RC_MMQ_CREATE != 0;
        let mut flags = if has_mmq { 0 } else { fw::queue::RC_NO_MMQ };
        let mut wqe_units = 0;
        if rings.comp_mask & MANA_IB_RC_QP_FIXED_WQE != 0 {
            let sges = request.capacity.send_sge;
            wqe_units = fw::queue::fixed_wqe_units(sges)
                .ok_or_else(|| device.refuse(EINVAL, fmt!("no fixed WQE holds {sges} SGEs")))?;
            flags |= fw::queue::RC_FIXED_WQE;
            if adapter.has(feature::MSN_IN_WQE) {
                flags |= fw::queue::RC_MSN_IN_WQE;
            }
        }

        // Firmware has the memory-management queue in the middle; user space has it apart.
        let (address, bytes) = (rings.queue_buf, rings.queue_size);
        let ordered = [
            Some((address[0], bytes[0])),
            Some((address[1], bytes[1])),
            has_mmq.then_some((rings.mmq_buf, rings.mmq_size)),
            Some((address[2], bytes[2])),
            Some((address[3], bytes[3])),
        ];
        let regions = regions(device, user.device, ordered)?;
        let regions = regions.each_ref().map(Option::as_ref);
        let command = CreateRcQp {
            adapter: adapter.handle(),
            parents: plan.parents(),
            regions: handles(regions),
            flags,
            doorbell_page: plan.doorbell_page(),
            sizes: request.capacity.into(),
            wqe_units,
            ..CreateRcQp::new_zeroed()
        };
        let (roce, reply) = plan.create(&command, &regions, None, |reply| {
            [reply.queue_ids[0], reply.queue_ids[4]]
        })?;

        let [send, responder_send, mmq, requester_receive, receive] = reply.queue_ids;
        QueueId::new(responder_send)?;
        QueueId::new(requester_receive)?;
        let mmq_id = has_mmq.then(|| QueueId::new(mmq)).transpose()?;
        user.response.send(&mana_ib_create_rc_qp_ext_resp {
            queue_id: [send, responder_send, requester_receive, receive],
            mmq_id: mmq_id.map_or(0, QueueId::get),
            reserved: 0,
        })?;
        Ok(Self {
            roce,
            mmq_id,
            wqe_units,
        })
    }

    pub(super) fn unreliable(
        device: &ManaIb,
        adapter: &Adapter,
        request: &Request<'_, ManaIb>,
        user: User<'_, ManaIb>,
    ) -> Result<Self> {
        let rings: mana_ib_create_uc_qp = user.request.read(size_of::<mana_ib_create_uc_qp>())?;
        device.check_comp_mask(rings.comp_mask, 0)?;
        let plan = Plan::new(device, adapter, request, Some(user.context))?;

        let (address, bytes) = (rings.queue_buf, rings.queue_size);
        let ordered = [
            Some((address[0], bytes[0])),
            Some((address[1], bytes[1])),
            Some((address[2], bytes[2])),
        ];
        let regions = regions(device, user.device, ordered)?;
        let regions = regions.each_ref().map(Option::as_ref);
        let command = CreateUcQp {
            adapter: adapter.handle(),
            parents: plan.parents(),
            regions: handles(regions),
            doorbell_page: plan.doorbell_page(),
            sizes: request.capacity.into(),
            ..CreateUcQp::new_zeroed()
        };
        let (roce, reply) = plan.create(&command, &regions, None, |reply| {
            [reply.queue_ids[0], reply.queue_ids[1]]
        })?;

        let mmq_id = Some(QueueId::new(reply.queue_ids[2])?);
        user.response.send(&mana_ib_create_uc_qp_resp {
            queue_id: reply.queue_ids,
            reserved: 0,
        })?;
        Ok(Self {
            roce,
            mmq_id,
            wqe_units: 0,
        })
    }

    pub(super) fn describe(&self, details: &mut Details) -> Result {
        self.roce.describe(details)?;
        if let Some(id) = self.mmq_id {
            details.put(c"mmq_id", id.get())?;
        }
        if self.wqe_units != 0 {
            details.put(c"wqe_size", u32::from(self.wqe_units).saturating_mul(32))?;
        }
        Ok(())
    }
}
