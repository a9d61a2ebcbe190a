// SPDX-License-Identifier: MIT OR Apache-2.0

//! The RDMA adapter, its addresses, CQs and counters.

use std::net::IpAddr;

use super::*;
use crate::adapter::{RdmaAdapter, RdmaCq};
use crate::bytes::reversed;
use crate::ids::{CQ_TABLE_SIZE, QUEUE_ID_END};
use crate::queue::{Cq, CqOwner, MAX_RECEIVE_WQE, MAX_SEND_WQE};
use crate::settings::{FEATURE_DEVICE_COUNTERS, FEATURE_ERROR_CQE};

const MAX_ADAPTERS: u64 = 64;
const MAX_ADDRESSES: u64 = 256;
pub const MAX_READS: u64 = 16;
const WANTS_ERROR_CQE: u64 = 1 << 1;
const ADD: u32 = 1;
const REMOVE: u32 = 2;

/// A GID as commands carry it: reversed, with a type beside it.
pub(super) fn gid(bytes: &[u8], addr_type: u32) -> Result<IpAddr, Refusal> {
    match addr_type {
        1 => Ok(reversed::<4>(bytes, 0).into()),
        2 => Ok(reversed::<16>(bytes, 0).into()),
        _ => Err(blamed(Kind::BadRequest, "unknown address type")),
    }
}

fn configure<T: PartialEq>(list: &mut Vec<T>, op: u32, address: T) -> Outcome {
    well_formed(matches!(op, ADD | REMOVE), "unknown operation")?;
    if op == ADD {
        below(list.len(), MAX_ADDRESSES, "addresses")?;
        list.push(address);
    } else {
        let index = list.iter().position(|known| *known == address);
        list.remove(index.ok_or_else(|| blamed(Kind::BadHandle, "no such address"))?);
    }
    Ok(vec![])
}

impl Adapter {
    pub(super) fn rdma_adapter(&mut self, request: &Request) -> Result<&mut RdmaAdapter, Refusal> {
        find(
            &mut self.objects.adapters,
            "adapter",
            request.u64("adapter"),
        )
    }

    pub(super) fn get_adapter_cap(&mut self, _: &Request) -> Outcome {
        let settings = &self.engine.settings;
        let send_ring = settings.max_qp_wr * u64::from(MAX_SEND_WQE);
        let receive_ring = settings.max_qp_wr * u64::from(MAX_RECEIVE_WQE);
        Ok(vec![
            ("max_sq_id", QUEUE_ID_END.into()),
            ("max_rq_id", QUEUE_ID_END.into()),
            ("max_cq_id", CQ_TABLE_SIZE.into()),
            ("max_qp", settings.max_qp),
            ("max_cq", settings.max_cq),
            ("max_mr", settings.max_mr),
            ("max_pd", settings.max_pd),
            ("max_inbound_reads", MAX_READS),
            ("max_outbound_reads", MAX_READS),
            ("max_mw", settings.max_mw),
            ("max_requester_sq_size", send_ring),
            ("max_responder_sq_size", send_ring),
            ("max_requester_rq_size", receive_ring),
            ("max_responder_rq_size", receive_ring),
            ("max_send_sge", settings.max_send_sge),
            ("max_recv_sge", settings.max_recv_sge),
            ("features", settings.features),
        ])
    }

    pub(super) fn create_adapter(&mut self, request: &Request) -> Outcome {
        let (eq, wanted) = (request.u32("eq_id"), request.u64("features"));
        self.check_eq(eq)?;
        let offered = match self.engine.settings.features & FEATURE_ERROR_CQE {
            0 => 0,
            _ => WANTS_ERROR_CQE,
        };
        well_formed(wanted & !offered == 0, "a feature that was not offered")?;
        below(self.objects.adapters.len(), MAX_ADAPTERS, "adapters")?;
        let adapter = RdmaAdapter {
            eq,
            error_completions: wanted != 0,
            gids: Vec::new(),
            macs: Vec::new(),
            users: 0,
        };
        let handle = self.new_handle();
        self.objects.adapters.insert(handle, adapter);
        Ok(vec![("adapter", handle)])
    }

    pub(super) fn destroy_adapter(&mut self, request: &Request) -> Outcome {
        unused(self.rdma_adapter(request)?.users, "adapter")?;
        self.objects.adapters.remove(&request.u64("adapter"));
        Ok(vec![])
    }

    pub(super) fn config_ip_addr(&mut self, request: &Request) -> Outcome {
        let gid = gid(request.from("ip"), request.u32("addr_type"))?;
        configure(
            &mut self.rdma_adapter(request)?.gids,
            request.u32("op"),
            gid,
        )
    }

    pub(super) fn config_mac_addr(&mut self, request: &Request) -> Outcome {
        let mac = reversed(request.from("mac"), 0);
        configure(
            &mut self.rdma_adapter(request)?.macs,
            request.u32("op"),
            mac,
        )
    }

    pub(super) fn create_cq(&mut self, request: &Request) -> Outcome {
        let (eq, doorbell) = (request.u32("eq_id"), request.u32("doorbell"));
        self.rdma_adapter(request)?;
        self.check_eq(eq)?;
        self.check_doorbell(doorbell)?;
        self.check_rings(&[request.u64("region")], 64)?;
        let settings = &self.engine.settings;
        below(self.objects.cqs.len(), settings.max_cq, "CQs")?;
        let id = self
            .objects
            .ids
            .cq
            .take(settings.lowest_ids)
            .ok_or_else(exhausted)?;
        let ring = self.take_region(request.u64("region"))?;
        let size = ring.length;
        let cq = Cq::new(ring, size, CqOwner::Rdma, Some(eq), doorbell);
        self.engine.cqs.insert(id, cq);
        let (handle, adapter) = (self.new_handle(), request.u64("adapter"));
        self.objects.cqs.insert(
            handle,
            RdmaCq {
                id,
                adapter,
                users: 0,
            },
        );
        self.rdma_adapter(request)?.users += 1;
        Ok(vec![("cq_handle", handle), ("cq_id", id.into())])
    }

    /// The CQ in `field`, which must belong to the request's adapter.
    pub(super) fn rdma_cq(&self, request: &Request, field: &str) -> Result<&RdmaCq, Refusal> {
        let handle = request.u64(field);
        let cq = self.objects.cqs.get(&handle);
        let cq = cq.filter(|cq| cq.adapter == request.u64("adapter"));
        cq.ok_or_else(|| unknown("CQ", handle))
    }

    pub(super) fn destroy_cq(&mut self, request: &Request) -> Outcome {
        let &RdmaCq { id, users, .. } = self.rdma_cq(request, "cq_handle")?;
        unused(users, "CQ")?;
        self.objects.cqs.remove(&request.u64("cq_handle"));
        self.objects.ids.cq.release(id);
        self.engine.cqs.remove(&id);
        self.rdma_adapter(request)?.users -= 1;
        Ok(vec![])
    }

    pub(super) fn query_vf_counters(&mut self, request: &Request) -> Outcome {
        self.rdma_adapter(request)?;
        let rate = ("current_rate", self.engine.settings.link_mbps);
        Ok(self.engine.rdma_counters.iter().chain([rate]).collect())
    }

    /// These all count congestion, which the wire never has.
    pub(super) fn query_device_counters(&mut self, request: &Request) -> Outcome {
        self.rdma_adapter(request)?;
        match self.engine.settings.features & FEATURE_DEVICE_COUNTERS {
            0 => Err(unsupported()),
            _ => Ok(vec![]),
        }
    }
}
