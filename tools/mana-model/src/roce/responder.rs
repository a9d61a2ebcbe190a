// SPDX-License-Identifier: MIT OR Apache-2.0

//! The receiving half of a connected QP: sequencing, placement and acknowledgements.

use super::packet::{self, Operation, Packet};
use super::{MAX_MESSAGE, PSN_MASK, Qp, code, cqe, psn_distance};
use crate::engine::Engine;
use crate::keys::{KeyError, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::queue::{Sge, Wqe, total_length};

// A QP's access flags are those of the verbs.
const QP_REMOTE_WRITE: u32 = 1 << 1;
const QP_REMOTE_READ: u32 = 1 << 2;

/// A message that has begun to arrive.
#[derive(Clone, Copy)]
struct Incoming {
    operation: Operation,
    remote: Sge,
    received: u64,
}

#[derive(Default)]
pub struct Responder {
    expected_psn: u32,
    msn: u32,
    /// The peer has been told of a gap, and is not told again.
    nak_sent: bool,
    incoming: Option<Incoming>,
}

impl Responder {
    pub fn starting_at(psn: u32) -> Self {
        Self {
            expected_psn: psn & PSN_MASK,
            ..Self::default()
        }
    }

    fn accept(&mut self, packet: &Packet, psns: u32) {
        self.expected_psn = packet.psn.wrapping_add(psns) & PSN_MASK;
        self.msn = self.msn.wrapping_add(packet.last.into());
        self.nak_sent = false;
    }
}

enum Rejection {
    NoBuffer,
    Invalid,
    Access(KeyError),
    /// The receive WQE is at fault, with this vendor code.
    Local(u32),
}

impl Qp {
    pub(super) fn receive_reliable(&mut self, engine: &mut Engine, packet: &Packet) {
        let expected = self.responder.expected_psn;
        let distance = psn_distance(expected, packet.psn);
        if distance > 0 {
            engine.rdma_counters.bump("responder_oos");
            if !std::mem::replace(&mut self.responder.nak_sent, true) {
                self.reply(engine, expected, packet::SEQUENCE_NAK);
            }
            return;
        }
        let duplicate = distance < 0;
        if duplicate {
            engine.rdma_counters.bump("responder_dup_request");
            engine.rdma_counters.bump("dup_rx_requests");
        }
        let result = match packet.operation {
            Operation::Read => self.answer_read(engine, packet),
            _ if duplicate => Ok(()),
            _ => self.place(engine, packet),
        };
        match result {
            Ok(()) if packet.operation != Operation::Read && (packet.wants_ack || packet.last) => {
                let latest = self.responder.expected_psn.wrapping_sub(1);
                self.reply(engine, latest, packet::ACK);
            }
            Ok(()) => {}
            Err(rejection) => self.reject(engine, packet.psn, rejection),
        }
    }

    /// A loss drops the message, and its receive buffer goes to the next.
    pub(super) fn receive_unreliable(&mut self, engine: &mut Engine, packet: &Packet) {
        if packet.first || packet.psn != self.responder.expected_psn {
            self.responder.incoming = None;
        }
        match self.place(engine, packet) {
            Ok(()) => {}
            Err(Rejection::Local(code)) => self.fail_receive(engine, code),
            Err(_) => self.responder.incoming = None,
        }
    }

    fn reply(&self, engine: &mut Engine, psn: u32, syndrome: u8) {
        let packet = Packet {
            operation: Operation::Acknowledge,
            first: true,
            last: true,
            psn,
            syndrome,
            msn: self.responder.msn,
            ..Packet::default()
        };
        self.send(engine, packet);
    }

    fn reject(&mut self, engine: &mut Engine, psn: u32, rejection: Rejection) {
        let (syndrome, code, counter) = match rejection {
            Rejection::NoBuffer => {
                engine.rdma_counters.bump("responder_rnr_nak");
                self.responder.nak_sent = true;
                return self.reply(
                    engine,
                    psn,
                    packet::RNR_NAK | self.attributes.rnr_timer as u8,
                );
            }
            Rejection::Invalid => (
                packet::INVALID_REQUEST_NAK,
                code::INVALID_REQUEST,
                "responder_local_qp_error",
            ),
            Rejection::Access(error) => (
                packet::ACCESS_NAK,
                code::remote_key(error),
                "responder_rem_access_error",
            ),
            Rejection::Local(code @ code::RECEIVE_TOO_SMALL) => (
                packet::INVALID_REQUEST_NAK,
                code,
                "responder_local_len_error",
            ),
            Rejection::Local(code) => (packet::OPERATION_NAK, code, "responder_malformed_wqe"),
        };
        engine.rdma_counters.bump(counter);
        self.reply(engine, psn, syndrome);
        self.fail_receive(engine, code);
    }

    fn check_remote(&self, engine: &Engine, remote: Sge, right: u32) -> Result<(), Rejection> {
        let flag = if right == REMOTE_READ {
            QP_REMOTE_READ
        } else {
            QP_REMOTE_WRITE
        };
        if u64::from(remote.length) > MAX_MESSAGE {
            return Err(Rejection::Invalid);
        }
        if self.attributes.access & flag == 0 {
            return Err(Rejection::Access(KeyError::Rights));
        }
        engine
            .keys
            .check(self.parents.pd_id, &[remote], right)
            .map_err(Rejection::Access)
    }

    fn answer_read(&mut self, engine: &mut Engine, request: &Packet) -> Result<(), Rejection> {
        let (remote, mtu) = (request.remote, self.attributes.mtu);
        self.check_remote(engine, remote, REMOTE_READ)?;
        let count = remote.length.div_ceil(mtu).max(1);
        // A repeated read is answered again, and is new if it reaches further than before.
        if psn_distance(self.responder.expected_psn, request.psn + count) > 0 {
            if self.responder.incoming.is_some() {
                return Err(Rejection::Invalid);
            }
            engine.rdma_counters.bump("rx_read_requests");
            self.responder.accept(request, count);
        }
        for index in 0..count {
            let offset = index * mtu;
            let length = (remote.length - offset).min(mtu) as usize;
            let payload = engine.gather(
                self.parents.pd_id,
                &[remote],
                offset.into(),
                length,
                REMOTE_READ,
            );
            let packet = Packet {
                operation: Operation::ReadResponse,
                first: index == 0,
                last: index == count - 1,
                psn: request.psn + index,
                syndrome: packet::ACK,
                msn: self.responder.msn,
                payload: &payload.map_err(Rejection::Access)?,
                ..Packet::default()
            };
            self.send(engine, packet);
        }
        Ok(())
    }

    /// The receive WQE stays on its queue until its message is whole.
    fn receive_buffer(&self, engine: &mut Engine) -> Result<Wqe, Rejection> {
        let wqe = self
            .rq
            .peek(engine)
            .or(Err(Rejection::Local(code::RECEIVE_MALFORMED)))?;
        wqe.ok_or(Rejection::NoBuffer)
    }

    /// The message that `packet` starts or continues.
    fn message_of(&self, engine: &Engine, packet: &Packet) -> Result<Incoming, Rejection> {
        let (length, mtu) = (packet.payload.len(), self.attributes.mtu as usize);
        if length > mtu || length < mtu && !packet.last {
            return Err(Rejection::Invalid);
        }
        let (operation, remote) = (packet.operation, packet.remote);
        match (self.responder.incoming, packet.first, operation) {
            (Some(message), false, _) if message.operation == operation => return Ok(message),
            (None, true, Operation::Send) => {}
            (None, true, Operation::Write) => self.check_remote(engine, remote, REMOTE_WRITE)?,
            _ => return Err(Rejection::Invalid),
        }
        Ok(Incoming {
            operation,
            remote,
            received: 0,
        })
    }

    /// Stores one packet of a send or a write.
    fn place(&mut self, engine: &mut Engine, packet: &Packet) -> Result<(), Rejection> {
        let mut message = self.message_of(engine, packet)?;
        let is_send = message.operation == Operation::Send;
        let needs_buffer = is_send || packet.immediate.is_some();
        let buffer = needs_buffer
            .then(|| self.receive_buffer(engine))
            .transpose()?;
        let (pd_id, offset, data) = (self.parents.pd_id, message.received, packet.payload);
        message.received += data.len() as u64;
        if let Some(wqe) = buffer.as_ref().filter(|_| is_send) {
            if message.received > total_length(&wqe.sges) {
                return Err(Rejection::Local(code::RECEIVE_TOO_SMALL));
            }
            engine
                .scatter(pd_id, &wqe.sges, offset, data, LOCAL_WRITE)
                .map_err(|error| Rejection::Local(code::receive_key(error)))?;
        } else {
            let total = u64::from(message.remote.length);
            if message.received > total || packet.last != (message.received == total) {
                return Err(Rejection::Invalid);
            }
            engine
                .scatter(pd_id, &[message.remote], offset, data, REMOTE_WRITE)
                .map_err(Rejection::Access)?;
        }

        self.responder.accept(packet, 1);
        self.responder.incoming = (!packet.last).then_some(message);
        if !packet.last {
            return Ok(());
        }
        let (counter, kind) = match (is_send, packet.immediate) {
            (true, None) => ("rx_send_requests", cqe::RECEIVE),
            (true, Some(_)) => ("rx_send_requests", cqe::RECEIVE_IMMEDIATE),
            (false, _) => ("rx_write_requests", cqe::WRITE_IMMEDIATE),
        };
        engine.rdma_counters.bump(counter);
        if let Some(wqe) = buffer {
            self.rq.consume(&wqe);
            let (length, immediate) = (message.received as u32, packet.immediate.unwrap_or(0));
            let words = [kind, length, packet.psn, immediate, wqe.position];
            engine.complete(self.parents.recv_cq, self.rq.source, &words);
        }
        Ok(())
    }
}
