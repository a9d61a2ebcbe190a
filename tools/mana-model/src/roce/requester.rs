// SPDX-License-Identifier: MIT OR Apache-2.0

//! The sending half of a connected QP: segmentation, acknowledgements, retries and completions.
//!
//! Packets are numbered from 0 with no wrap, and turned into PSNs only at the edges.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::packet::{self, Operation, Packet};
use super::work::Work;
use super::{PSN_MASK, Qp, Transport, code, cqe, psn_distance};
use crate::engine::Engine;
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::queue::Sge;

/// Packets in flight. It bounds the frames that one doorbell can queue.
const WINDOW: u64 = 64;
const ACK_INTERVAL: u64 = 16;
const ENDLESS_RNR_RETRIES: u32 = 7;
/// Retrying faster would only burn the time that an emulated receiver needs.
const MIN_RNR_DELAY: Duration = Duration::from_millis(1);

/// The delay that an RNR NAK's timer code stands for.
fn rnr_delay(timer: u8) -> Duration {
    let timer = if timer == 0 { 32 } else { timer };
    let micros = (10 + 5 * u64::from(timer & 1)) << (timer / 2);
    Duration::from_micros(micros).max(MIN_RNR_DELAY)
}

struct Message {
    work: Work,
    first: u64,
    end: u64,
}

impl Message {
    fn is_read(&self) -> bool {
        self.work.operation == Operation::Read
    }
}

#[derive(Default)]
pub struct Requester {
    base_psn: u32,
    /// Fetched and not yet complete, oldest first.
    messages: VecDeque<Message>,
    // Each of these is the number of the first packet that is not yet:
    reported: u64,
    completed: u64,
    acknowledged: u64,
    sent: u64,
    fetched: u64,
    /// The next packet to send, which a retry moves back.
    cursor: u64,
    /// The packet whose completion software waits for.
    armed: Option<i64>,
    /// A local error, reported once the messages before it are complete.
    failure: Option<u32>,
    retries: u32,
    rnr_retries: u32,
    /// After a loss, one packet goes at a time until there is progress.
    recovering: bool,
    waiting_for_receiver: bool,
    pub deadline: Option<Instant>,
}

impl Requester {
    pub fn starting_at(base_psn: u32) -> Self {
        Self {
            base_psn,
            ..Self::default()
        }
    }

    fn psn(&self, number: u64) -> u32 {
        self.base_psn.wrapping_add(number as u32) & PSN_MASK
    }

    fn number(&self, psn: u32) -> i64 {
        self.acknowledged as i64 + psn_distance(self.psn(self.acknowledged), psn)
    }

    pub fn has_work(&self) -> bool {
        !self.messages.is_empty() || self.failure.is_some()
    }

    /// The first PSN of the oldest incomplete message.
    pub fn failing_psn(&self) -> u32 {
        self.psn(self.completed)
    }
}

impl Qp {
    /// Returns whether there may be more to send without waiting for the peer.
    pub(super) fn send_requests(&mut self, engine: &mut Engine) -> bool {
        let mut budget = WINDOW;
        while budget > 0 && self.send_one(engine) {
            budget -= 1;
            if self.transport == Transport::Uc {
                self.advance(engine, self.requester.cursor);
            }
        }
        let state = &mut self.requester;
        if state.acknowledged < state.cursor && state.deadline.is_none() {
            let exponent = self.attributes.ack_timeout;
            let floor = Duration::from_millis(engine.settings.ack_floor_ms);
            let timeout = Duration::from_nanos(4096 << exponent).max(floor);
            state.deadline = (exponent > 0).then(|| engine.now + timeout);
        }
        if let Some(code) = state.failure.filter(|_| state.messages.is_empty()) {
            engine.rdma_counters.bump("requestor_local_prot_error");
            self.fail_send(engine, code);
        }
        budget == 0
    }

    fn fetch_message(&mut self, engine: &mut Engine) {
        if self.requester.failure.is_some() || !self.may_fetch(engine) {
            return;
        }
        let first = self.requester.fetched;
        match self.fetch(engine, self.requester.psn(first)) {
            Ok(Some(work)) => {
                let end =
                    first + u64::from(work.remote.length.div_ceil(self.attributes.mtu).max(1));
                self.requester.fetched = end;
                self.requester
                    .messages
                    .push_back(Message { work, first, end });
            }
            Ok(None) => {}
            Err(code) => self.requester.failure = Some(code),
        }
    }

    /// Sends the packet at the cursor, if there is one and it may go.
    fn send_one(&mut self, engine: &mut Engine) -> bool {
        let state = &self.requester;
        let window = if state.recovering { 1 } else { WINDOW };
        if state.waiting_for_receiver || state.cursor - state.acknowledged >= window {
            return false;
        }
        if state.cursor == state.fetched {
            self.fetch_message(engine);
        }
        let state = &self.requester;
        let index = state.messages.partition_point(|m| m.end <= state.cursor);
        let Some(message @ Message { work, .. }) = state.messages.get(index) else {
            return false;
        };
        let reads = state
            .messages
            .range(..index)
            .filter(|m| m.is_read())
            .count() as u32;
        let too_many_reads = message.is_read() && reads >= self.attributes.max_reads;
        if reads > 0 && (work.header.fence || too_many_reads) {
            return false;
        }

        let offset = (state.cursor - message.first) as u32 * self.attributes.mtu;
        let left = work.remote.length - offset;
        let piece = left.min(self.attributes.mtu);
        // The bytes carried, the bytes named at the peer, and the next packet.
        let (length, named, next) = match (message.is_read(), state.recovering) {
            (true, false) => (0, left, message.end),
            (true, true) => (0, piece, state.cursor + 1),
            (false, _) => (piece, left, state.cursor + 1),
        };
        let payload = engine.gather(
            self.parents.pd_id,
            &work.sges,
            offset.into(),
            length as usize,
            LOCAL_READ,
        );
        let payload = match payload {
            Ok(payload) => payload,
            Err(error) => {
                self.fail_send(engine, code::send_key(error));
                return false;
            }
        };
        let last = next == message.end || message.is_read();
        let psn = state.psn(state.cursor);
        let reliable = self.transport == Transport::Rc;
        let packet = Packet {
            operation: work.operation,
            first: offset == 0 || message.is_read(),
            last,
            solicited: last && work.header.solicited,
            wants_ack: reliable && (last || state.recovering || next.is_multiple_of(ACK_INTERVAL)),
            psn,
            remote: Sge {
                address: work.remote.address.wrapping_add(offset.into()),
                key: work.remote.key,
                length: named,
            },
            immediate: work.immediate.filter(|_| last),
            payload: &payload,
            ..Packet::default()
        };
        self.send(engine, packet);
        self.last_psn = Some(psn);
        self.requester.cursor = next;
        self.requester.sent = self.requester.sent.max(next);
        true
    }

    /// Takes every packet before `end` as delivered, and completes whole messages.
    fn advance(&mut self, engine: &mut Engine, end: u64) {
        let state = &mut self.requester;
        if end <= state.acknowledged {
            return;
        }
        state.acknowledged = end;
        state.cursor = state.cursor.max(end);
        (state.retries, state.rnr_retries) = (0, 0);
        (state.recovering, state.waiting_for_receiver) = (false, false);
        state.deadline = None;
        while let Some(message) = state.messages.pop_front_if(|message| message.end <= end) {
            state.completed = message.end;
            if self.transport == Transport::Uc && message.work.header.signaled {
                let words = [cqe::SEND, message.work.position];
                engine.complete(self.parents.send_cq, self.sq.source, &words);
            }
        }
        self.answer_arm(engine);
    }

    pub fn arm(&mut self, engine: &mut Engine, psn: u32) {
        let number = self.requester.number(psn);
        let earliest = self
            .requester
            .armed
            .map_or(number, |armed| armed.min(number));
        self.requester.armed = Some(earliest);
        self.answer_arm(engine);
    }

    fn answer_arm(&mut self, engine: &mut Engine) {
        let (state, Some(queue)) = (&mut self.requester, &self.read_queue) else {
            return;
        };
        let reached = state
            .armed
            .is_some_and(|armed| armed < state.completed as i64);
        if reached && state.reported < state.completed && !self.send_flushed {
            (state.armed, state.reported) = (None, state.completed);
            let words = [cqe::ARMED, 0, state.psn(state.completed - 1)];
            engine.complete(self.parents.send_cq, queue.source, &words);
        }
    }

    /// Acknowledges the packets before `end`, but never a read whose data has not come. Returns
    /// whether it got that far.
    fn acknowledge(&mut self, engine: &mut Engine, end: u64) -> bool {
        let first_read = self.requester.messages.iter().find(|m| m.is_read());
        self.advance(engine, first_read.map_or(end, |read| read.first.min(end)));
        self.requester.acknowledged >= end
    }

    pub(super) fn receive_response(&mut self, engine: &mut Engine, packet: &Packet) {
        let state = &self.requester;
        let number = u64::try_from(state.number(packet.psn)).ok();
        let Some(number) = number.filter(|n| (state.acknowledged..state.sent).contains(n)) else {
            return;
        };
        let is_data = packet.operation == Operation::ReadResponse;
        let is_ack = !is_data && packet.syndrome < packet::RNR_NAK;
        if !self.acknowledge(engine, number + u64::from(is_ack)) {
            if !self.requester.recovering {
                let counter = match is_data {
                    true => "requester_readresp_psn_mismatch",
                    false => "requester_implicit_nak",
                };
                self.retry(engine, counter);
            }
        } else if is_data {
            self.receive_read_data(engine, packet, number);
        } else if !is_ack {
            self.receive_nak(engine, packet.syndrome);
        }
    }

    fn receive_read_data(&mut self, engine: &mut Engine, packet: &Packet, number: u64) {
        let Some(read) = self.requester.messages.front().filter(|m| m.is_read()) else {
            return;
        };
        let mtu = u64::from(self.attributes.mtu);
        let offset = (number - read.first) * mtu;
        if packet.payload.len() as u64 != mtu.min(u64::from(read.work.remote.length) - offset) {
            return self.fail_send(engine, code::READ_LENGTH);
        }
        match engine.scatter(
            self.parents.pd_id,
            &read.work.sges,
            offset,
            packet.payload,
            LOCAL_WRITE,
        ) {
            Ok(()) => self.advance(engine, number + 1),
            Err(error) => self.fail_send(engine, code::receive_key(error)),
        }
    }

    fn receive_nak(&mut self, engine: &mut Engine, syndrome: u8) {
        let counter = match syndrome {
            packet::RNR_NAK..0x40 => return self.wait_for_receiver(engine, syndrome & 0x1f),
            packet::SEQUENCE_NAK => return self.retry(engine, "requester_oos_nak"),
            packet::INVALID_REQUEST_NAK => "nak_inv_req",
            packet::ACCESS_NAK => "nak_access_error",
            packet::OPERATION_NAK => "nak_opp_error",
            _ => return,
        };
        engine.rdma_counters.bump(counter);
        self.fail_send(engine, code::NAK + u32::from(syndrome & 0x1f));
    }

    fn rewind(&mut self) {
        let state = &mut self.requester;
        (state.cursor, state.recovering, state.deadline) = (state.acknowledged, true, None);
    }

    fn wait_for_receiver(&mut self, engine: &mut Engine, timer: u8) {
        engine.rdma_counters.bump("requester_rnr_nak");
        if self.attributes.rnr_retries != ENDLESS_RNR_RETRIES {
            self.requester.rnr_retries += 1;
            if self.requester.rnr_retries > self.attributes.rnr_retries {
                engine
                    .rdma_counters
                    .bump("requester_rnr_nak_retries_exceeded");
                return self.fail_send(engine, code::RNR_RETRIES);
            }
        }
        self.rewind();
        self.requester.retries = 0;
        self.requester.waiting_for_receiver = true;
        self.requester.deadline = Some(engine.now + rnr_delay(timer));
    }

    fn retry(&mut self, engine: &mut Engine, counter: &'static str) {
        engine.rdma_counters.bump(counter);
        self.requester.retries += 1;
        if self.requester.retries > self.attributes.retries {
            engine.rdma_counters.bump("requester_retries_exceeded");
            return self.fail_send(engine, code::RETRIES);
        }
        self.requester.waiting_for_receiver = false;
        self.rewind();
    }

    pub fn timer_expired(&mut self, engine: &mut Engine) {
        self.requester.deadline = None;
        if !std::mem::take(&mut self.requester.waiting_for_receiver) {
            self.retry(engine, "requester_timeout");
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let micros = [14, 15, 31, 0].map(|timer| super::rnr_delay(timer).as_micros());
        assert_eq!(micros, [1280, 1920, 491_520, 655_360]);
    }
}
