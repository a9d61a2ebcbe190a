// SPDX-License-Identifier: MIT OR Apache-2.0

//! One virtual function: its registers, its objects and its clock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use crate::bytes;
use crate::channel::{Channel, WINDOW_SIZE};
use crate::control::Background;
use crate::doorbell;
use crate::engine::{Counters, Engine, Frame};
use crate::ethernet::{Port, WqObject};
use crate::fault::Faults;
use crate::ids::Ids;
use crate::keys::Backing;
use crate::memory::{PageBudget, Region};
use crate::net::Mac;
use crate::pci::ConfigSpace;
use crate::queue::Source;
use crate::roce::Qp;
use crate::settings::AdapterSpec;
use crate::trace::Trace;

const WINDOW_OFFSET: u64 = 0x1000;
const WINDOW_END: u64 = WINDOW_OFFSET + WINDOW_SIZE as u64;

pub struct Pd {
    pub id: u32,
    pub allows_physical: bool,
    pub users: usize,
}

/// What the RDMA driver calls an adapter. One whose destroy failed can outlive its driver.
pub struct RdmaAdapter {
    pub eq: u32,
    pub error_completions: bool,
    /// A driver may add an address once for each port.
    pub gids: Vec<IpAddr>,
    pub macs: Vec<Mac>,
    /// Its CQs. Each of its QPs holds one of those.
    pub users: usize,
}

pub struct RdmaCq {
    pub id: u32,
    pub adapter: u64,
    pub users: usize,
}

/// What a send or receive queue belongs to.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Owner {
    Qp(u32),
    Wq(u64),
}

/// Everything that a reset destroys, apart from what the engine holds. Keys are handles unless
/// noted.
#[derive(Default)]
pub struct Objects {
    pub ids: Ids,
    /// Device types.
    pub registered: BTreeSet<u32>,
    pub doorbells: BTreeSet<u32>,
    /// Regions that nothing has consumed yet.
    pub regions: BTreeMap<u64, Region>,
    pub pds: BTreeMap<u64, Pd>,
    /// The local key and the PD of each MR and window.
    pub mrs: BTreeMap<u64, (u32, u64)>,
    pub windows: usize,
    pub adapters: BTreeMap<u64, RdmaAdapter>,
    pub cqs: BTreeMap<u64, RdmaCq>,
    pub qpns: BTreeMap<u64, u32>,
    /// By QP number.
    pub qps: BTreeMap<u32, Qp>,
    pub wqs: BTreeMap<u64, WqObject>,
    /// By the first id of a block.
    pub owners: BTreeMap<Source, Owner>,
    /// Send queues that may have work.
    pub runnable: BTreeSet<Owner>,
    /// The numbers of the QPs that have a timer running.
    pub timed: BTreeSet<u32>,
}

#[derive(Default)]
pub struct Stats {
    pub commands: Counters,
    pub doorbells: Counters,
    pub frames: Counters,
    pub periodic: u64,
    pub established: u64,
}

pub struct Adapter {
    pub config: ConfigSpace,
    pub window: [u8; WINDOW_SIZE],
    pub engine: Engine,
    pub channel: Option<Channel>,
    pub objects: Objects,
    pub ports: Vec<Port>,
    pub page_budget: PageBudget,
    pub last_handle: u64,
    pub link_up: bool,
    /// A reset was requested, and the driver has not closed the channel yet.
    pub resetting: bool,
    pub faults: Faults,
    pub background: Background,
    /// A frame that a fault holds back, and until when.
    pub held_frame: Option<(Frame, Instant)>,
    pub trace: Trace,
    pub stats: Stats,
}

impl Adapter {
    pub fn new(index: u8, spec: &AdapterSpec) -> Self {
        let mac = |port| [0x02, 0x4d, 0x41, 0x4e, index, port];
        Self {
            config: ConfigSpace::default(),
            window: [0; WINDOW_SIZE],
            engine: Engine::new(spec.settings.clone()),
            channel: None,
            objects: Objects::default(),
            ports: (1..=spec.ports).map(|port| Port::new(mac(port))).collect(),
            page_budget: PageBudget::default(),
            last_handle: 0,
            link_up: true,
            resetting: false,
            faults: Faults::default(),
            background: Background::default(),
            held_frame: None,
            trace: Trace::default(),
            stats: Stats::default(),
        }
    }

    /// Destroys every object. Settings, faults and counts stay.
    pub fn reset(&mut self) {
        self.engine.destroy_objects();
        self.channel = None;
        self.objects = Objects::default();
        self.resetting = false;
        self.link_up = true;
        for port in &mut self.ports {
            *port = Port::new(port.mac);
        }
    }

    pub fn read_bar0(&self, offset: u64, buf: &mut [u8]) {
        let mut registers = [0; 0x28];
        bytes::put_le(&mut registers, 0x00, 4, 1 << 24);
        bytes::put_le(&mut registers, 0x08, 8, doorbell::OFFSET);
        bytes::put_le(&mut registers, 0x10, 4, doorbell::PAGE_SIZE);
        bytes::put_le(&mut registers, 0x18, 8, WINDOW_OFFSET);
        bytes::put_le(&mut registers, 0x20, 2, WINDOW_SIZE as u64);
        let (source, at) = match offset {
            WINDOW_OFFSET..WINDOW_END => (&self.window[..], offset - WINDOW_OFFSET),
            _ => (&registers[..], offset),
        };
        buf.fill(0);
        bytes::put(buf, 0, bytes::slice(source, at as usize, buf.len()));
    }

    pub fn write_bar0(&mut self, offset: u64, data: &[u8]) {
        match offset {
            WINDOW_OFFSET..WINDOW_END => {
                bytes::put(&mut self.window, (offset - WINDOW_OFFSET) as usize, data);
                if offset + data.len() as u64 >= WINDOW_END {
                    self.handshake();
                }
            }
            _ => self.doorbell(offset, data),
        }
    }

    /// Lets one send queue do a bounded amount of work. Returns false if none has any.
    pub fn run_one_queue(&mut self) -> bool {
        let Some(owner) = self.objects.runnable.pop_first() else {
            return false;
        };
        let more = match owner {
            Owner::Wq(handle) => self
                .objects
                .wqs
                .get_mut(&handle)
                .is_some_and(|wq| wq.transmit(&mut self.engine)),
            Owner::Qp(_) if self.resetting => false,
            Owner::Qp(qpn) => self.with_qp(qpn, Qp::transmit).unwrap_or(false),
        };
        if more {
            self.objects.runnable.insert(owner);
        }
        true
    }

    /// Runs `action` on a QP, and keeps track of the timer that it may start or stop.
    pub fn with_qp<T>(
        &mut self,
        qpn: u32,
        action: impl FnOnce(&mut Qp, &mut Engine) -> T,
    ) -> Option<T> {
        let qp = self.objects.qps.get_mut(&qpn)?;
        let result = action(qp, &mut self.engine);
        match qp.deadline() {
            Some(_) => self.objects.timed.insert(qpn),
            None => self.objects.timed.remove(&qpn),
        };
        Some(result)
    }

    fn qp_deadlines(&self) -> impl Iterator<Item = (u32, Instant)> {
        let timed = self.objects.timed.iter().filter(|_| !self.resetting);
        timed.filter_map(|qpn| Some((*qpn, self.objects.qps.get(qpn)?.deadline()?)))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let channel = self.channel.as_ref().filter(|_| !self.resetting);
        self.qp_deadlines()
            .map(|(_, deadline)| deadline)
            .chain(channel.and_then(|channel| channel.paused_until))
            .chain(self.held_frame.as_ref().map(|(_, until)| *until))
            .chain(self.background.next_deadline())
            .min()
    }

    pub fn tick(&mut self) {
        let now = self.engine.now;
        let due: Vec<_> = self.qp_deadlines().filter(|(_, at)| *at <= now).collect();
        for (qpn, _) in due {
            self.with_qp(qpn, Qp::timer_expired);
            self.objects.runnable.insert(Owner::Qp(qpn));
        }
        self.serve_channel();
        self.run_background();
    }

    pub fn object_counts(&self) -> [(&'static str, usize); 13] {
        let objects = &self.objects;
        let adapters = || objects.adapters.values();
        let channel_eqs = usize::from(self.channel.is_some());
        [
            ("adapter", objects.adapters.len()),
            ("cq", objects.cqs.len()),
            ("dm", self.engine.device_memory.len()),
            ("doorbell", objects.doorbells.len()),
            ("eq", self.engine.eqs.len() - channel_eqs),
            ("gid", adapters().map(|adapter| adapter.gids.len()).sum()),
            ("mac", adapters().map(|adapter| adapter.macs.len()).sum()),
            ("mr", objects.mrs.len() - objects.windows),
            ("mw", objects.windows),
            ("pd", objects.pds.len()),
            ("qp", objects.qps.len()),
            ("region", objects.regions.len()),
            ("wq", objects.wqs.len()),
        ]
    }

    /// The regions of verbs objects, each with its owner's kind. EQs and the netdev are left out.
    pub fn reachable(&self) -> impl Iterator<Item = (&'static str, &Region)> {
        let objects = &self.objects;
        let cq_ring = |id| self.engine.cqs.get(&id).map(|cq| &cq.ring.region);
        let mrs = self
            .engine
            .keys
            .mrs
            .values()
            .filter_map(|mr| match &mr.backing {
                Backing::Region(region) => Some(region),
                _ => None,
            });
        let cqs = objects.cqs.values().filter_map(move |cq| cq_ring(cq.id));
        let qps = objects.qps.values().flat_map(Qp::regions);
        let wqs = objects
            .wqs
            .values()
            .filter(|wq| !wq.belongs_to_netdev())
            .flat_map(move |wq| cq_ring(wq.cq).into_iter().chain([&wq.queue.ring]));
        objects
            .regions
            .values()
            .map(|region| ("region", region))
            .chain(mrs.map(|region| ("mr", region)))
            .chain(cqs.map(|region| ("cq", region)))
            .chain(qps.map(|region| ("qp", region)))
            .chain(wqs.map(|region| ("wq", region)))
    }
}
