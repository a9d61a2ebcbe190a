// SPDX-License-Identifier: MIT OR Apache-2.0

//! The parts of an adapter that all its queues share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use crate::findings::Findings;
use crate::keys::Keys;
use crate::memory::GuestMemory;
use crate::pci::Interrupts;
use crate::queue::{Cq, EventQueue};
use crate::settings::Settings;

/// A frame on its way to the wire.
#[derive(Clone)]
pub struct Frame {
    pub bytes: Vec<u8>,
    /// The Ethernet port that sent it, or none for the RDMA function.
    pub port: Option<usize>,
}

#[derive(Default)]
pub struct Counters(BTreeMap<&'static str, u64>);

impl Counters {
    pub fn add(&mut self, name: &'static str, amount: u64) {
        *self.0.entry(name).or_default() += amount;
    }

    pub fn bump(&mut self, name: &'static str) {
        self.add(name, 1);
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(name, value)| (*name, *value))
    }
}

/// What a test has asked the adapter to stop doing.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Stall {
    AllQps,
    Rc,
    Uc,
    Ud,
    Qp(u32),
    Ethernet,
    Events,
}

pub struct Engine {
    pub settings: Settings,
    pub now: Instant,
    pub memory: GuestMemory,
    pub interrupts: Interrupts,
    pub findings: Findings,
    pub keys: Keys,
    pub device_memory: BTreeMap<u64, Vec<u8>>,
    pub eqs: BTreeMap<u32, EventQueue>,
    pub cqs: BTreeMap<u32, Cq>,
    pub outbox: VecDeque<Frame>,
    pub stalls: BTreeSet<Stall>,
    /// Named as in the replies to the counter queries.
    pub rdma_counters: Counters,
    pub ethernet_counters: Counters,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            now: Instant::now(),
            memory: GuestMemory::default(),
            interrupts: Interrupts::default(),
            findings: Findings::default(),
            keys: Keys::default(),
            device_memory: BTreeMap::new(),
            eqs: BTreeMap::new(),
            cqs: BTreeMap::new(),
            outbox: VecDeque::new(),
            stalls: BTreeSet::new(),
            rdma_counters: Counters::default(),
            ethernet_counters: Counters::default(),
        }
    }

    pub fn destroy_objects(&mut self) {
        self.keys.mrs.clear();
        self.device_memory.clear();
        self.eqs.clear();
        self.cqs.clear();
        self.outbox.clear();
    }
}
