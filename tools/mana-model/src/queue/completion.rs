// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completion and event queues: owner bits, arming and interrupts.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{Ordering, fence};

use crate::bytes;
use crate::channel;
use crate::engine::{Engine, Stall};
use crate::findings::Kind;
use crate::memory::{BadAddress, GuestMemory, Region};

const CQE_SIZE: u64 = 64;
const EQE_SIZE: u64 = 16;
/// Owner bits and doorbell indices count this many laps.
const LAPS: u64 = 8;
const MAX_BACKLOG: usize = 1 << 16;

/// The work queue that a completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Source {
    Sq(u32),
    Rq(u32),
}

impl Source {
    pub fn id(self) -> u32 {
        let (Self::Sq(id) | Self::Rq(id)) = self;
        id
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sq(id) => write!(f, "SQ {id}"),
            Self::Rq(id) => write!(f, "RQ {id}"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Event {
    Completion { cq: u32 },
    Test,
    InitEq { id: u32, doorbell: u32 },
    InitData { key: u32, value: u32 },
    InitDone,
    Timeout { ms: u32 },
    Link { up: bool },
    Suspend,
    Resume,
    ResetRequest,
    QpFatal { qpn: u32 },
}

impl Event {
    /// The entry's type and first word.
    fn encode(self) -> (u32, u32) {
        match self {
            Self::Completion { cq } => (3, cq),
            Self::Test => (64, 0),
            Self::InitEq { id, doorbell } => (129, id | doorbell << 16),
            Self::InitData { key, value } => (130, key << 24 | value),
            Self::InitDone => (131, 0),
            Self::Timeout { ms } => (133, 1 << 24 | ms),
            Self::Link { up } => (133, if up { 2 << 24 } else { 3 << 24 }),
            Self::Suspend => (134, 1 << 28),
            Self::Resume => (134, 2 << 28),
            Self::ResetRequest => (135, 0),
            Self::QpFatal { qpn } => (176, qpn),
        }
    }
}

/// A ring that the device fills.
pub struct Ring {
    pub region: Region,
    entry_size: u64,
    pub entries: u64,
    pub produced: u64,
}

impl Ring {
    fn new(region: Region, size: u64, entry_size: u64) -> Self {
        Self {
            region,
            entry_size,
            entries: (size / entry_size).max(1),
            produced: 0,
        }
    }

    /// The last word carries the owner bits, so it is written once the rest is visible.
    fn push(&mut self, memory: &GuestMemory, words: &[u32], last: u32) -> Result<(), BadAddress> {
        let at = self.produced % self.entries * self.entry_size;
        let owner = (self.produced / self.entries + 1) % LAPS;
        self.produced += 1;
        let mut body = [0; CQE_SIZE as usize];
        let body = &mut body[..self.entry_size as usize - 4];
        for (index, word) in words.iter().enumerate() {
            bytes::put(body, 4 * index, &word.to_le_bytes());
        }
        self.region.write(memory, at, body)?;
        fence(Ordering::SeqCst);
        let last = (last | (owner as u32) << 29).to_le_bytes();
        self.region.write(memory, at + self.entry_size - 4, &last)
    }

    /// How far a doorbell's index is behind the producer, or none if it is ahead. The driver
    /// counts from one lap.
    fn unread(&self, index: u32) -> Option<u64> {
        let period = LAPS * self.entries;
        let behind = (self.produced + self.entries + period - u64::from(index) % period) % period;
        (behind <= period / 2).then_some(behind)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum CqOwner {
    Channel,
    Rdma,
    Ethernet,
}

pub struct Cq {
    pub ring: Ring,
    pub owner: CqOwner,
    pub eq: Option<u32>,
    pub doorbell: u32,
    pub armed: bool,
    last_index: Option<u32>,
    produced_when_rung: u64,
}

impl Cq {
    pub fn new(region: Region, size: u64, owner: CqOwner, eq: Option<u32>, doorbell: u32) -> Self {
        Self {
            ring: Ring::new(region, size, CQE_SIZE),
            owner,
            eq,
            doorbell,
            armed: owner == CqOwner::Channel,
            last_index: None,
            produced_when_rung: 0,
        }
    }
}

pub struct EventQueue {
    pub ring: Ring,
    pub doorbell: u32,
    vector: u32,
    armed: bool,
    consumed: u64,
    /// Events that wait for room in the ring.
    backlog: VecDeque<Event>,
}

impl EventQueue {
    pub fn new(region: Region, size: u64, vector: u32, doorbell: u32) -> Self {
        Self {
            ring: Ring::new(region, size, EQE_SIZE),
            doorbell,
            vector,
            armed: true,
            consumed: 0,
            backlog: VecDeque::new(),
        }
    }

    fn unread(&self) -> u64 {
        self.ring.produced - self.consumed
    }

    /// The events that the driver has yet to read, in the ring or not.
    pub fn outstanding(&self) -> u64 {
        self.unread() + self.backlog.len() as u64
    }
}

impl Engine {
    pub fn complete(&mut self, cq_id: u32, source: Source, words: &[u32]) {
        let Some(cq) = self.cqs.get_mut(&cq_id) else {
            return;
        };
        let is_sq = u32::from(matches!(source, Source::Sq(_)));
        let written = cq.ring.push(&self.memory, words, source.id() | is_sq << 24);
        let starved = cq.ring.produced - cq.produced_when_rung == LAPS * cq.ring.entries;
        if starved && self.settings.strict_laps && cq.owner == CqOwner::Rdma {
            let message = format!("CQ {cq_id} went {LAPS} laps without a doorbell");
            self.findings.report(Kind::Overflow, message);
        }
        if std::mem::take(&mut cq.armed) {
            self.notify(cq_id);
        }
        self.checked(written);
    }

    /// Sends the CQ's completion event, armed or not.
    pub fn notify(&mut self, cq: u32) {
        if let Some(eq) = self.cqs.get(&cq).and_then(|cq| cq.eq) {
            self.post_event(eq, Event::Completion { cq });
        }
    }

    pub fn ring_cq(&mut self, cq_id: u32, index: u32, arm: bool) {
        let Some(cq) = self.cqs.get_mut(&cq_id) else {
            return;
        };
        let unread = cq.ring.unread(index);
        let strict = self.settings.strict_arming && cq.owner == CqOwner::Rdma;
        if strict && (unread.is_none() || cq.last_index == Some(index)) {
            return;
        }
        cq.last_index = Some(index);
        cq.produced_when_rung = cq.ring.produced;
        if arm {
            cq.armed = unread.unwrap_or(0) == 0;
            if !cq.armed {
                self.notify(cq_id);
            }
        }
    }

    pub fn post_event(&mut self, eq_id: u32, event: Event) {
        let Some(eq) = self.eqs.get_mut(&eq_id) else {
            return;
        };
        if eq.backlog.len() == MAX_BACKLOG {
            let message = format!("EQ {eq_id} is not being read");
            return self.findings.report(Kind::Overflow, message);
        }
        eq.backlog.push_back(event);
        self.flush_events(eq_id);
    }

    pub fn ring_eq(&mut self, eq_id: u32, index: u32, arm: bool) {
        let Some(eq) = self.eqs.get_mut(&eq_id) else {
            return;
        };
        let Some(unread) = eq.ring.unread(index).filter(|n| *n <= eq.unread()) else {
            let message = format!("EQ {eq_id} cannot be at index {index}");
            return self.findings.report(Kind::BadDoorbell, message);
        };
        eq.consumed = eq.ring.produced - unread;
        eq.armed |= arm;
        self.flush_events(eq_id);
    }

    /// Writes the events that fit, and interrupts if the EQ is armed and any is unread.
    pub fn flush_events(&mut self, eq_id: u32) {
        let Some(eq) = self.eqs.get_mut(&eq_id) else {
            return;
        };
        let held = eq_id != channel::EQ
            && self.stalls.contains(&Stall::Events)
            && !matches!(eq.backlog.back(), Some(Event::Test));
        let mut written = Ok(());
        while !held
            && eq.unread() < eq.ring.entries
            && let Some(event) = eq.backlog.pop_front()
        {
            let (kind, word) = event.encode();
            written = written.and(eq.ring.push(&self.memory, &[word], kind));
        }
        if eq.unread() > 0 && std::mem::take(&mut eq.armed) {
            self.interrupts.raise(eq.vector);
        }
        self.checked(written);
    }
}
