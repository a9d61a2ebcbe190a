// SPDX-License-Identifier: MIT OR Apache-2.0

//! Executing commands. A handler checks everything before it changes anything.

mod device;
mod ethernet;
mod memory;
mod qp;
mod rdma;

use std::collections::BTreeMap;
use std::fmt::LowerHex;

use crate::adapter::Adapter;
use crate::channel::MAX_MESSAGE;
use crate::findings::Kind;
use crate::memory::Region;
use crate::schema::{REPLY_HEADER_SIZE, Request, Target};

pub const ETHERNET_DEVICE: u32 = 2;
const RDMA_DEVICE: u32 = 3;
const DEVICE_INSTANCE: u32 = 1;

const REFUSED: u64 = 1;
const MORE_ENTRIES: u64 = 0x105;
const UNSUPPORTED: u64 = 0xffff_ffff;

struct Refusal {
    status: u64,
    finding: Option<Kind>,
    why: String,
}

/// The fields of the reply that are not zero.
type Outcome = Result<Vec<(&'static str, u64)>, Refusal>;

/// A refusal that a correct driver can get.
fn refused(why: impl Into<String>) -> Refusal {
    Refusal {
        status: REFUSED,
        finding: None,
        why: why.into(),
    }
}

/// A refusal that shows a fault in the driver.
fn blamed(kind: Kind, why: impl Into<String>) -> Refusal {
    Refusal {
        finding: Some(kind),
        ..refused(why)
    }
}

fn unsupported() -> Refusal {
    Refusal {
        status: UNSUPPORTED,
        ..refused("not supported")
    }
}

fn unknown(what: &str, name: impl LowerHex) -> Refusal {
    blamed(Kind::BadHandle, format!("there is no {what} {name:#x}"))
}

fn well_formed(condition: bool, why: &str) -> Result<(), Refusal> {
    condition
        .then_some(())
        .ok_or_else(|| blamed(Kind::BadRequest, why))
}

fn allowed(condition: bool, why: &str) -> Result<(), Refusal> {
    condition.then_some(()).ok_or_else(|| refused(why))
}

fn unused(users: usize, what: &str) -> Result<(), Refusal> {
    match users {
        0 => Ok(()),
        _ => Err(blamed(Kind::Busy, format!("the {what} has {users} users"))),
    }
}

fn below(count: usize, limit: u64, what: &str) -> Result<(), Refusal> {
    match (count as u64) < limit {
        true => Ok(()),
        false => Err(refused(format!("the limit of {limit} {what} is reached"))),
    }
}

/// The pools are larger than the limits, so only doorbell pages can really run out.
fn exhausted() -> Refusal {
    refused("no id is free")
}

fn find<'a, T>(
    map: &'a mut BTreeMap<u64, T>,
    what: &str,
    handle: u64,
) -> Result<&'a mut T, Refusal> {
    map.get_mut(&handle).ok_or_else(|| unknown(what, handle))
}

/// A successful reply of the size that the driver asked for, with nothing in its body.
pub fn empty_reply(request: &Request) -> Vec<u8> {
    let size = request
        .u32("reply_size")
        .clamp(REPLY_HEADER_SIZE as u32, MAX_MESSAGE);
    let mut reply = vec![0; size as usize];
    let layout = request.command.reply_layout();
    layout.set(&mut reply, "size", size.into());
    for (field, echoed) in [
        ("hdr_type", "reply_hdr_type"),
        ("type", "reply_type"),
        ("version", "reply_version"),
        ("msg_id", "msg_id"),
        ("dev_type", "dev_type"),
        ("dev_instance", "dev_instance"),
        ("activity_id", "activity_id"),
    ] {
        layout.set(&mut reply, field, request.u64(echoed));
    }
    reply
}

fn check_header(request: &Request) -> Result<(), Refusal> {
    let (size, code) = (request.u64("size"), request.u64("code"));
    well_formed(request.bytes.len() >= request.layout.size(), "too short")?;
    well_formed(size == request.bytes.len() as u64, "wrong message size")?;
    well_formed(request.u64("hdr_type") == 0, "unknown header type")?;
    well_formed(request.u64("version") > 0, "version 0")?;
    well_formed(request.u64("reply_type") == code, "wrong reply type")?;
    let room = request.u64("reply_size") >= request.command.reply_layout().size() as u64;
    well_formed(room, "no room for the reply")?;
    let device = (request.u32("dev_type"), request.u32("dev_instance"));
    let addressed = match request.command.target {
        Target::Function => device == (0, 0),
        Target::AnyDevice => true,
        Target::Ethernet => device == (ETHERNET_DEVICE, DEVICE_INSTANCE),
        Target::Rdma => device == (RDMA_DEVICE, DEVICE_INSTANCE),
    };
    well_formed(addressed, "wrong device id")
}

impl Adapter {
    /// Fills in `reply`, and returns the reason if the command was refused.
    pub fn execute(&mut self, request: &Request, reply: &mut [u8]) -> Result<(), String> {
        let layout = request.command.reply_layout();
        match self.dispatch(request) {
            Ok(fields) => {
                for (name, value) in fields {
                    debug_assert!(layout.find(name).is_some(), "the reply has no {name}");
                    layout.set(reply, name, value);
                }
                Ok(())
            }
            Err(refusal) => {
                layout.set(reply, "status", refusal.status);
                if let Some(kind) = refusal.finding {
                    let message = format!("{}: {}", request.command.name, refusal.why);
                    self.engine.findings.report(kind, message);
                }
                Err(refusal.why)
            }
        }
    }

    fn dispatch(&mut self, request: &Request) -> Outcome {
        check_header(request)?;
        let handler: fn(&mut Self, &Request) -> Outcome = match request.command.name {
            "verify_driver_version" => Self::verify_driver_version,
            "query_max_resources" => Self::query_max_resources,
            "query_hwc_timeout" => Self::query_hwc_timeout,
            "list_devices" => Self::list_devices,
            "register_device" => Self::register_device,
            "deregister_device" => Self::deregister_device,
            "generate_test_eqe" => Self::generate_test_eqe,
            "create_queue" => Self::create_queue,
            "disable_queue" => Self::disable_queue,
            "allocate_resource_range" => Self::allocate_doorbell,
            "destroy_resource_range" => Self::destroy_doorbell,
            "create_dma_region" => Self::create_dma_region,
            "dma_region_add_pages" => Self::dma_region_add_pages,
            "destroy_dma_region" => Self::destroy_dma_region,
            "create_pd" => Self::create_pd,
            "destroy_pd" => Self::destroy_pd,
            "create_mr" => Self::create_mr,
            "destroy_mr" => Self::destroy_mr,
            "alloc_dm" => Self::alloc_dm,
            "destroy_dm" => Self::destroy_dm,
            "query_dev_config" => Self::query_dev_config,
            "query_gf_stat" => Self::query_gf_stat,
            "config_vport_tx" => Self::config_vport_tx,
            "create_wq_obj" => Self::create_wq_obj,
            "destroy_wq_obj" => Self::destroy_wq_obj,
            "fence_rq" => Self::fence_rq,
            "config_vport_rx" => Self::config_vport_rx,
            "query_vport_config" => Self::query_vport_config,
            "query_link_config" => Self::query_link_config,
            "get_adapter_cap" => Self::get_adapter_cap,
            "create_adapter" => Self::create_adapter,
            "destroy_adapter" => Self::destroy_adapter,
            "config_ip_addr" => Self::config_ip_addr,
            "config_mac_addr" => Self::config_mac_addr,
            "create_cq" => Self::create_cq,
            "destroy_cq" => Self::destroy_cq,
            "query_vf_counters" => Self::query_vf_counters,
            "query_device_counters" => Self::query_device_counters,
            "create_rc_qp" => Self::create_rc_qp,
            "create_uc_qp" => Self::create_uc_qp,
            "create_ud_qp" => Self::create_ud_qp,
            "destroy_qp" | "destroy_ud_qp" => Self::destroy_qp,
            "set_qp_state" => Self::set_qp_state,
            _ => return Err(unsupported()),
        };
        handler(self, request)
    }

    /// Sends a completion event for the CQ that `request` names, if it names one.
    pub fn notify_named_cq(&mut self, request: &Request) {
        let field = |name| request.layout.get(request.bytes, name);
        let rdma = field("cq_handle").and_then(|handle| self.objects.cqs.get(&handle));
        let raw = field("wq_handle").and_then(|handle| self.objects.wqs.get(&handle));
        if let Some(id) = rdma.map(|cq| cq.id).or(raw.map(|wq| wq.cq)) {
            self.engine.notify(id);
        }
    }

    /// Handles are never reused and do not fit 32 bits.
    fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        0x4d << 40 | self.last_handle
    }

    fn check_doorbell(&self, page: u32) -> Result<(), Refusal> {
        match self.objects.registered.contains(&page) || self.objects.doorbells.contains(&page) {
            true => Ok(()),
            false => Err(unknown("doorbell page", page)),
        }
    }

    fn check_eq(&self, id: u32) -> Result<(), Refusal> {
        match self.engine.eqs.contains_key(&id) && id != crate::channel::EQ {
            true => Ok(()),
            false => Err(unknown("EQ", id)),
        }
    }

    fn complete_region(&self, handle: u64) -> Result<&Region, Refusal> {
        let region = self.objects.regions.get(&handle);
        let region = region.ok_or_else(|| unknown("DMA region", handle))?;
        well_formed(region.missing_pages() == 0, "the region lacks pages")?;
        Ok(region)
    }

    /// Checks that `handles` are different regions, each fit to be a ring of `min` bytes or more.
    fn check_rings(&self, handles: &[u64], min: u64) -> Result<(), Refusal> {
        for (index, handle) in handles.iter().enumerate() {
            let region = self.complete_region(*handle)?;
            well_formed(!handles[..index].contains(handle), "a region is repeated")?;
            well_formed(region.offset == 0, "a ring starts inside a page")?;
            allowed((min..1 << 32).contains(&region.length), "bad ring size")?;
        }
        Ok(())
    }

    fn take_region(&mut self, handle: u64) -> Result<Region, Refusal> {
        let region = self.objects.regions.remove(&handle);
        region.ok_or_else(|| unknown("DMA region", handle))
    }
}
