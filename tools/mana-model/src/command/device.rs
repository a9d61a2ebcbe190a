// SPDX-License-Identifier: MIT OR Apache-2.0

//! Versions, devices, EQs and doorbell pages.

use super::*;
use crate::pci::VECTORS;
use crate::queue::{Event, EventQueue};

const PROTOCOL: u64 = 1;
const CAP_TIMEOUT_QUERY: u64 = 1 << 3;
const CAP_LARGE_PAGES: u64 = 1 << 4;
const QUEUE_TYPE_EQ: u32 = 4;
const RESOURCE_DOORBELL: u32 = 27;
pub const MAX_EQS: u64 = 512;

fn check_doorbell_range(request: &Request) -> Result<(), Refusal> {
    let resource = request.u32("resource_type");
    well_formed(resource == RESOURCE_DOORBELL, "unknown resource type")?;
    allowed(request.u32("count") == 1, "doorbell pages come singly")
}

impl Adapter {
    pub(super) fn verify_driver_version(&mut self, request: &Request) -> Outcome {
        let offered = request.u64("protocol_min")..=request.u64("protocol_max");
        allowed(offered.contains(&PROTOCOL), "no common protocol")?;
        let large = CAP_LARGE_PAGES * u64::from(self.engine.settings.large_pages);
        Ok(vec![
            ("protocol", PROTOCOL),
            ("flags1", CAP_TIMEOUT_QUERY | large),
        ])
    }

    pub(super) fn query_max_resources(&mut self, _: &Request) -> Outcome {
        let settings = &self.engine.settings;
        Ok(vec![
            ("max_sq", settings.max_qp),
            ("max_rq", settings.max_qp),
            ("max_cq", settings.max_cq),
            ("max_eq", MAX_EQS),
            ("max_doorbells", settings.max_doorbells),
            ("max_mst", settings.max_mr),
            ("max_msix", VECTORS.into()),
        ])
    }

    pub(super) fn query_hwc_timeout(&mut self, _: &Request) -> Outcome {
        Ok(vec![("timeout_ms", self.engine.settings.timeout_ms)])
    }

    pub(super) fn list_devices(&mut self, _: &Request) -> Outcome {
        let id = |device: u32| u64::from(device | DEVICE_INSTANCE << 16);
        let rdma = u64::from(self.engine.settings.rdma);
        Ok(vec![
            ("count", 1 + rdma),
            ("device0", id(ETHERNET_DEVICE)),
            ("device1", id(RDMA_DEVICE) * rdma),
        ])
    }

    pub(super) fn register_device(&mut self, request: &Request) -> Outcome {
        let device = request.u32("dev_type");
        let rdma = device == RDMA_DEVICE && self.engine.settings.rdma;
        well_formed(device == ETHERNET_DEVICE || rdma, "no such device")?;
        well_formed(self.objects.registered.insert(device), "registered twice")?;
        Ok(vec![
            ("pd_id", device.into()),
            ("key", crate::keys::device_key(device).into()),
            ("doorbell", device.into()),
        ])
    }

    pub(super) fn deregister_device(&mut self, request: &Request) -> Outcome {
        let device = request.u32("dev_type");
        well_formed(self.objects.registered.remove(&device), "not registered")?;
        Ok(vec![])
    }

    pub(super) fn generate_test_eqe(&mut self, request: &Request) -> Outcome {
        let id = request.u32("eq_id");
        if id != crate::channel::EQ {
            self.check_eq(id)?;
        }
        self.engine.post_event(id, Event::Test);
        Ok(vec![])
    }

    pub(super) fn create_queue(&mut self, request: &Request) -> Outcome {
        let (region, size) = (request.u64("region"), request.u64("queue_size"));
        let (vector, doorbell) = (request.u32("msix"), request.u32("doorbell"));
        well_formed(request.u32("queue_type") == QUEUE_TYPE_EQ, "not an EQ")?;
        well_formed(size.is_power_of_two() && size >= 4096, "bad EQ size")?;
        well_formed(vector < VECTORS, "no such MSI-X vector")?;
        self.check_doorbell(doorbell)?;
        self.check_rings(&[region], size)?;
        below(self.engine.eqs.len(), MAX_EQS, "EQs")?;
        let id = self.objects.ids.eq.take(self.engine.settings.lowest_ids);
        let id = id.ok_or_else(exhausted)?;
        let eq = EventQueue::new(self.take_region(region)?, size, vector, doorbell);
        self.engine.eqs.insert(id, eq);
        Ok(vec![("eq_id", id.into())])
    }

    /// The driver frees an EQ whatever the answer, so one in use is destroyed too.
    pub(super) fn disable_queue(&mut self, request: &Request) -> Outcome {
        let id = request.u32("eq_id");
        well_formed(request.u32("queue_type") == QUEUE_TYPE_EQ, "not an EQ")?;
        self.check_eq(id)?;
        self.engine.eqs.remove(&id);
        self.objects.ids.eq.release(id);
        let cqs = self.engine.cqs.values_mut();
        let orphans = cqs.filter_map(|cq| cq.eq.take_if(|eq| *eq == id)).count();
        if orphans > 0 {
            let message = format!("EQ {id} was destroyed under {orphans} CQs");
            self.engine.findings.report(Kind::Dangling, message);
        }
        Ok(vec![])
    }

    pub(super) fn allocate_doorbell(&mut self, request: &Request) -> Outcome {
        check_doorbell_range(request)?;
        let alignment = request.u32("alignment").max(1);
        well_formed(alignment.is_power_of_two(), "bad alignment")?;
        let (objects, settings) = (&mut self.objects, &self.engine.settings);
        below(objects.doorbells.len(), settings.max_doorbells, "doorbells")?;
        let pool = &mut objects.ids.doorbell;
        let mut skipped = Vec::new();
        let page = loop {
            match pool.take(settings.lowest_ids) {
                Some(page) if !page.is_multiple_of(alignment) => skipped.push(page),
                page => break page,
            }
        };
        skipped.into_iter().for_each(|page| pool.release(page));
        let page = page.ok_or_else(exhausted)?;
        objects.doorbells.insert(page);
        Ok(vec![("doorbell", page.into())])
    }

    pub(super) fn destroy_doorbell(&mut self, request: &Request) -> Outcome {
        check_doorbell_range(request)?;
        let page = request.u32("doorbell");
        if !self.objects.doorbells.remove(&page) {
            return Err(unknown("doorbell page", page));
        }
        self.objects.ids.doorbell.release(page);
        Ok(vec![])
    }
}
