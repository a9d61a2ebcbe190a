// SPDX-License-Identifier: MIT OR Apache-2.0

//! Ports, their WQ objects and receive steering.

use super::*;
use crate::adapter::Owner;
use crate::bytes;
use crate::ethernet::{ALL_HASH_TYPES, MAX_FRAME, WqObject};
use crate::queue::{Cq, CqOwner, Source, WQE_UNIT, WorkQueue};

const FIRST_VPORT: u64 = 0x56 << 40;
const MAX_PORT_QUEUES: u64 = 64;
const SQ_TYPE: u32 = 1;
const RQ_TYPE: u32 = 2;
const NO_EQ: u32 = 0xffff;

/// A switch in a steering request, which may also say "as before".
fn tri_state(value: u32, current: bool) -> bool {
    if value == u32::MAX {
        current
    } else {
        value != 0
    }
}

impl Adapter {
    fn port_index(&self, request: &Request) -> Result<usize, Refusal> {
        let vport = request.u64("vport");
        match vport.checked_sub(FIRST_VPORT) {
            Some(index) if index < self.ports.len() as u64 => Ok(index as usize),
            _ => Err(unknown("vport", vport)),
        }
    }

    pub(super) fn query_dev_config(&mut self, _: &Request) -> Outcome {
        Ok(vec![
            ("ports", self.ports.len() as u64),
            ("max_eq", device::MAX_EQS),
            ("mtu", MAX_FRAME as u64),
        ])
    }

    pub(super) fn query_gf_stat(&mut self, request: &Request) -> Outcome {
        let counters = self.engine.ethernet_counters.iter();
        Ok(counters
            .chain([("reported", request.u64("wanted"))])
            .collect())
    }

    pub(super) fn query_vport_config(&mut self, request: &Request) -> Outcome {
        let index = request.u64("port");
        let port = self
            .ports
            .get(index as usize)
            .ok_or_else(|| unknown("port", index))?;
        Ok(vec![
            ("max_sq", MAX_PORT_QUEUES),
            ("max_rq", MAX_PORT_QUEUES),
            ("table_len", self.engine.settings.rss_entries),
            ("mac", bytes::le(&port.mac, 0, 6)),
            ("vport", FIRST_VPORT + index),
        ])
    }

    pub(super) fn query_link_config(&mut self, request: &Request) -> Outcome {
        self.port_index(request)?;
        match self.engine.settings.link_mbps {
            0 => Err(unsupported()),
            speed => Ok(vec![("qos_mbps", speed), ("link_mbps", speed)]),
        }
    }

    pub(super) fn config_vport_tx(&mut self, request: &Request) -> Outcome {
        let index = self.port_index(request)?;
        let (pd_id, doorbell) = (request.u32("pd_id"), request.u32("doorbell"));
        if pd_id != ETHERNET_DEVICE && !self.objects.pds.values().any(|pd| pd.id == pd_id) {
            return Err(unknown("PD number", pd_id));
        }
        self.check_doorbell(doorbell)?;
        self.ports[index].user = Some((pd_id, doorbell));
        Ok(vec![
            ("tx_vport_offset", index as u64),
            ("short_form_allowed", 1),
        ])
    }

    pub(super) fn create_wq_obj(&mut self, request: &Request) -> Outcome {
        let port = self.port_index(request)?;
        let user = self.ports[port].user;
        let (pd_id, doorbell) = user.ok_or_else(|| refused("the port is not configured"))?;
        let wq_type = request.u32("wq_type");
        well_formed(matches!(wq_type, SQ_TYPE | RQ_TYPE), "unknown WQ type")?;
        let eq = Some(request.u32("eq_id")).filter(|id| *id != NO_EQ);
        eq.map(|id| self.check_eq(id)).transpose()?;
        let (wq_region, wq_size) = (request.u64("wq_region"), request.u64("wq_size"));
        let (cq_region, cq_size) = (request.u64("cq_region"), request.u64("cq_size"));
        self.check_rings(&[wq_region, cq_region], WQE_UNIT.into())?;
        allowed(wq_size >= WQE_UNIT.into() && cq_size >= 64, "bad ring size")?;
        self.check_rings(&[wq_region], wq_size)?;
        self.check_rings(&[cq_region], cq_size)?;
        let settings = &self.engine.settings;
        below(self.objects.wqs.len(), settings.max_qp, "WQ objects")?;

        let (ids, lowest) = (&mut self.objects.ids, settings.lowest_ids);
        let cq_id = ids.cq.take(lowest).ok_or_else(exhausted)?;
        let source = match wq_type {
            SQ_TYPE => ids.sq_block.take(lowest).map(|block| Source::Sq(4 * block)),
            _ => ids.rq_block.take(lowest).map(|block| Source::Rq(4 * block)),
        };
        let source = source.ok_or_else(exhausted)?;
        let cq_ring = self.take_region(cq_region)?;
        let cq = Cq::new(cq_ring, cq_size, CqOwner::Ethernet, eq, doorbell);
        let wq = WqObject {
            queue: WorkQueue::new(source, self.take_region(wq_region)?, wq_size),
            cq: cq_id,
            port,
            pd_id,
            doorbell,
            packets: 0,
        };
        let handle = self.new_handle();
        self.engine.cqs.insert(cq_id, cq);
        self.objects.wqs.insert(handle, wq);
        self.objects.owners.insert(source, Owner::Wq(handle));
        Ok(vec![
            ("wq_id", source.id().into()),
            ("cq_id", cq_id.into()),
            ("wq_handle", handle),
        ])
    }

    pub(super) fn destroy_wq_obj(&mut self, request: &Request) -> Outcome {
        let (objects, handle) = (&mut self.objects, request.u64("wq_handle"));
        let wq = find(&mut objects.wqs, "WQ object", handle)?;
        let (wq_type, pool) = match wq.queue.source {
            Source::Sq(_) => (SQ_TYPE, &mut objects.ids.sq_block),
            Source::Rq(_) => (RQ_TYPE, &mut objects.ids.rq_block),
        };
        well_formed(request.u32("wq_type") == wq_type, "wrong WQ type")?;
        if self.ports[wq.port].targets().any(|target| target == handle) {
            let message = format!("{} was destroyed with receive enabled", wq.queue.source);
            self.engine.findings.report(Kind::Dangling, message);
        }
        pool.release(wq.queue.source.id() / 4);
        objects.ids.cq.release(wq.cq);
        objects.owners.remove(&wq.queue.source);
        self.engine.cqs.remove(&wq.cq);
        objects.wqs.remove(&handle);
        Ok(vec![])
    }

    pub(super) fn fence_rq(&mut self, request: &Request) -> Outcome {
        let wq = find(&mut self.objects.wqs, "WQ object", request.u64("wq_handle"))?;
        well_formed(matches!(wq.queue.source, Source::Rq(_)), "not an RQ")?;
        wq.fence(&mut self.engine);
        Ok(vec![])
    }

    pub(super) fn config_vport_rx(&mut self, request: &Request) -> Outcome {
        let index = self.port_index(request)?;
        let mut port = self.ports[index].clone();
        port.rx_enabled = tri_state(request.u32("rx_enable"), port.rx_enabled);
        port.rss_enabled = tri_state(request.u32("rss_enable"), port.rss_enabled);
        port.hash_types = match request.u32("version") {
            5.. => request.u32("hash_types"),
            _ => ALL_HASH_TYPES,
        };
        if request.u32("update_default") != 0 {
            port.default_wq = request.u64("default_wq");
        }
        if request.u32("update_key") != 0 {
            port.hash_key = bytes::array(request.from("hash_key"), 0);
        }
        if request.u32("update_table") != 0 {
            let (at, len) = (request.u32("table_offset"), request.u32("table_len"));
            let table = bytes::slice(request.bytes, at as usize, 8 * len as usize);
            let whole = len.is_power_of_two() && table.len() == 8 * len as usize;
            well_formed(whole, "bad indirection table")?;
            port.table = table.chunks(8).map(|x| bytes::le(x, 0, 8)).collect();
        }
        for handle in port.targets() {
            let wq = self.objects.wqs.get(&handle);
            if !wq.is_some_and(|wq| wq.port == index && matches!(wq.queue.source, Source::Rq(_))) {
                return Err(unknown("RQ on this port with handle", handle));
            }
        }
        self.ports[index] = port;
        Ok(vec![])
    }
}
