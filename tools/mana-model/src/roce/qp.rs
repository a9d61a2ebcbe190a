// SPDX-License-Identifier: MIT OR Apache-2.0

//! What all QPs have: queues, attributes, states and errors.

use std::time::Instant;

use super::packet::{self, Packet, Path};
use super::requester::Requester;
use super::responder::Responder;
use super::{code, cqe};
use crate::engine::{Engine, Frame, Stall};
use crate::memory::Region;
use crate::net::{Headers, Mac};
use crate::queue::{Event, Source, WorkQueue};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Gsi,
}

impl Transport {
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc)
    }

    pub(super) fn service(self) -> u8 {
        match self {
            Self::Rc => packet::RELIABLE,
            Self::Uc => packet::UNRELIABLE,
            Self::Ud | Self::Gsi => packet::DATAGRAM,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Error,
}

impl State {
    pub fn from_verbs(value: u32) -> Option<Self> {
        match value {
            0 => Some(Self::Reset),
            1 => Some(Self::Init),
            2 => Some(Self::Rtr),
            3 => Some(Self::Rts),
            4 => Some(Self::Sqd),
            6 => Some(Self::Error),
            _ => None,
        }
    }

    pub fn is_receiving(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd)
    }
}

/// The objects that a QP depends on: handles first, then what the data path needs of them.
#[derive(Clone, Copy)]
pub struct Parents {
    pub adapter: u64,
    pub pd: u64,
    pub cqs: [u64; 2],
    pub pd_id: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub fatal_eq: u32,
    pub error_completions: bool,
}

#[derive(Clone, Copy)]
pub struct Attributes {
    pub path: Option<Path>,
    pub mtu: u32,
    pub dest_qpn: u32,
    pub access: u32,
    pub qkey: u32,
    pub ack_timeout: u32,
    pub retries: u32,
    pub rnr_retries: u32,
    pub rnr_timer: u32,
    pub max_reads: u32,
}

const INITIAL_ATTRIBUTES: Attributes = Attributes {
    path: None,
    mtu: 256,
    dest_qpn: 0,
    access: 0,
    qkey: 0,
    ack_timeout: 0,
    retries: 0,
    rnr_retries: 0,
    rnr_timer: 0,
    max_reads: 0,
};

pub struct Qp {
    pub qpn: u32,
    pub transport: Transport,
    pub parents: Parents,
    pub doorbell: u32,
    pub state: State,
    pub attributes: Attributes,
    pub sq: WorkQueue,
    pub rq: WorkQueue,
    pub read_queue: Option<WorkQueue>,
    pub idle_rings: Vec<Region>,
    pub fixed_wqe_size: Option<u32>,
    /// The source of datagrams, whose address vectors name none.
    pub port_mac: Mac,
    /// The PSN of the last request or datagram sent.
    pub last_psn: Option<u32>,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// Each side gets at most one error completion; software flushes the rest.
    pub(super) send_flushed: bool,
    receive_flushed: bool,
}

impl Qp {
    pub fn new(
        transport: Transport,
        parents: Parents,
        sq: WorkQueue,
        rq: WorkQueue,
        doorbell: u32,
    ) -> Self {
        Self {
            qpn: rq.source.id(),
            transport,
            parents,
            doorbell,
            state: State::Reset,
            attributes: INITIAL_ATTRIBUTES,
            sq,
            rq,
            read_queue: None,
            idle_rings: Vec::new(),
            fixed_wqe_size: None,
            port_mac: Mac::default(),
            last_psn: None,
            requester: Requester::default(),
            responder: Responder::default(),
            send_flushed: false,
            receive_flushed: false,
        }
    }

    fn queues(&mut self) -> impl Iterator<Item = &mut WorkQueue> {
        [&mut self.sq, &mut self.rq]
            .into_iter()
            .chain(&mut self.read_queue)
    }

    pub fn queue(&mut self, source: Source) -> Option<&mut WorkQueue> {
        self.queues().find(|queue| queue.source == source)
    }

    pub fn is_read_queue(&self, id: u32) -> bool {
        self.read_queue
            .as_ref()
            .is_some_and(|queue| queue.source.id() == id)
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        let queues = [&self.sq, &self.rq].into_iter().chain(&self.read_queue);
        queues.map(|queue| &queue.ring).chain(&self.idle_rings)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.requester.deadline
    }

    /// Makes a transition that has been checked. Each PSN counts only where its side starts.
    pub fn enter(&mut self, engine: &mut Engine, state: State, rq_psn: u32, sq_psn: u32) {
        match (self.state, state) {
            (_, State::Reset) => {
                self.queues().for_each(WorkQueue::restart);
                self.attributes = INITIAL_ATTRIBUTES;
                self.requester = Requester::default();
                self.responder = Responder::default();
                (self.send_flushed, self.receive_flushed) = (false, false);
            }
            (_, State::Rtr) => self.responder = Responder::starting_at(rq_psn),
            (State::Rtr, State::Rts) => self.requester = Requester::starting_at(sq_psn),
            (_, State::Error) => self.stop(engine, code::FLUSHED, code::FLUSHED),
            _ => {}
        }
        self.state = state;
    }

    /// Enters the error state, with one completion for each side that has work.
    fn stop(&mut self, engine: &mut Engine, send_code: u32, receive_code: u32) {
        self.state = State::Error;
        self.requester.deadline = None;
        if !self.transport.is_connected() || !self.parents.error_completions {
            return;
        }
        let has_sends = self.sq.pending() > 0 || self.requester.has_work();
        if has_sends && !std::mem::replace(&mut self.send_flushed, true) {
            let words = [cqe::ERROR | send_code << 8, 0, self.requester.failing_psn()];
            engine.complete(self.parents.send_cq, self.sq.source, &words);
        }
        if self.rq.pending() > 0 && !std::mem::replace(&mut self.receive_flushed, true) {
            let words = [cqe::ERROR | receive_code << 8];
            engine.complete(self.parents.recv_cq, self.rq.source, &words);
        }
    }

    pub(super) fn fail_send(&mut self, engine: &mut Engine, code: u32) {
        self.fail(engine, code, code::FLUSHED, true);
    }

    pub(super) fn fail_receive(&mut self, engine: &mut Engine, code: u32) {
        self.fail(engine, code::FLUSHED, code, self.rq.pending() > 0);
    }

    pub fn fail_fatally(&mut self, engine: &mut Engine) {
        self.fail(engine, code::FLUSHED, code::FLUSHED, false);
    }

    /// An error that no completion can carry raises the fatal event.
    fn fail(&mut self, engine: &mut Engine, send_code: u32, receive_code: u32, has_wqe: bool) {
        engine.rdma_counters.bump("total_fatal_error");
        self.stop(engine, send_code, receive_code);
        if !has_wqe || !self.parents.error_completions {
            engine.post_event(self.parents.fatal_eq, Event::QpFatal { qpn: self.qpn });
        }
    }

    /// Whether new send WQEs may be read.
    pub(super) fn may_fetch(&self, engine: &Engine) -> bool {
        let kind = match self.transport {
            Transport::Rc => Stall::Rc,
            Transport::Uc => Stall::Uc,
            Transport::Ud | Transport::Gsi => Stall::Ud,
        };
        let stalls = [Stall::AllQps, kind, Stall::Qp(self.qpn)];
        self.state == State::Rts && !stalls.iter().any(|stall| engine.stalls.contains(stall))
    }

    /// Does a bounded amount of work, and returns whether there may be more.
    pub fn transmit(&mut self, engine: &mut Engine) -> bool {
        match self.state {
            State::Rts | State::Sqd if self.transport.is_connected() => self.send_requests(engine),
            State::Rts => self.send_datagram(engine),
            // Software may post before it learns of the error.
            State::Error => {
                self.stop(engine, code::FLUSHED, code::FLUSHED);
                false
            }
            _ => false,
        }
    }

    pub(super) fn receive(
        &mut self,
        engine: &mut Engine,
        packet: &Packet,
        frame: &[u8],
        ip: &Headers,
    ) {
        if !self.state.is_receiving() || packet.service != self.transport.service() {
            return;
        }
        let from_peer = self
            .attributes
            .path
            .is_some_and(|path| path.dest == ip.source);
        match self.transport {
            Transport::Ud | Transport::Gsi => self.receive_datagram(engine, packet, frame, ip),
            _ if !from_peer => {}
            Transport::Rc if packet.is_response() => self.receive_response(engine, packet),
            Transport::Rc => self.receive_reliable(engine, packet),
            Transport::Uc => self.receive_unreliable(engine, packet),
        }
    }

    /// Sends a packet to the connected peer.
    pub(super) fn send(&self, engine: &mut Engine, packet: Packet) {
        let packet = Packet {
            service: self.transport.service(),
            dest_qpn: self.attributes.dest_qpn,
            ..packet
        };
        if let Some(path) = &self.attributes.path {
            engine.send_roce(&packet, path);
        }
    }
}

impl Engine {
    pub(super) fn send_roce(&mut self, packet: &Packet, path: &Path) {
        let bytes = packet.encode(path);
        self.rdma_counters.bump("tx_packets");
        self.rdma_counters.add("tx_bytes", bytes.len() as u64);
        self.outbox.push_back(Frame { bytes, port: None });
    }
}
