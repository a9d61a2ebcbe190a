// SPDX-License-Identifier: MIT OR Apache-2.0

//! UD and GSI QPs.

use std::net::IpAddr;

use super::packet::{DATAGRAM, Operation, Packet, Path};
use super::work::{OOB_SIZE, SendHeader};
use super::{PSN_MASK, Qp, Transport, code, cqe};
use crate::bytes::{self, bit, le32, reversed, slice};
use crate::engine::Engine;
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::net::{Headers, Mac};
use crate::queue::{Wqe, total_length};

const GSI_QKEY: u32 = 0x8001_0000;
const ADDRESS_VECTOR_SIZE: u32 = 48;
/// A received datagram is preceded by its IP header, at the end of this many bytes.
const NETWORK_HEADER_SIZE: usize = 40;

fn parse_address_vector(vector: &[u8], source_mac: Mac) -> Path {
    let flags = le32(vector, 40);
    let address = |at: usize| match bit(flags, 31) {
        true => IpAddr::from(reversed::<16>(vector, at)),
        false => IpAddr::from(reversed::<4>(vector, at + 12)),
    };
    Path {
        source_mac,
        dest_mac: reversed(vector, 16),
        source: address(24),
        dest: address(0),
        source_port: bytes::le(vector, 22, 2) as u16,
        dscp: (flags >> 20 & 0x3f) as u8,
        hop_limit: flags as u8,
        flow_label: 0,
    }
}

impl Qp {
    fn own_qkey(&self) -> u32 {
        match self.transport {
            Transport::Gsi => GSI_QKEY,
            _ => self.attributes.qkey,
        }
    }

    /// Sends one WQE, if there is one. Each completes, signalled or not, and an error stops only
    /// its own.
    pub(super) fn send_datagram(&mut self, engine: &mut Engine) -> bool {
        let Some(wqe) = self
            .may_fetch(engine)
            .then(|| self.sq.pop(engine))
            .flatten()
        else {
            return false;
        };
        let status = match self.send_wqe(engine, &wqe) {
            Ok(()) => cqe::SEND,
            Err(code) => cqe::ERROR | code << 8,
        };
        engine.complete(
            self.parents.send_cq,
            self.sq.source,
            &[status, wqe.position],
        );
        true
    }

    fn send_wqe(&mut self, engine: &mut Engine, wqe: &Wqe) -> Result<(), u32> {
        let header = SendHeader::parse(wqe);
        let word = |index: usize| le32(&wqe.oob, 4 * index);
        let immediate = match header.kind {
            0 => None,
            1 => Some(word(3)),
            _ => return Err(self.malformed(engine, code::WQE_UNSUPPORTED, "not a datagram")),
        };
        let has_vector = wqe.oob_in_sgl
            && wqe
                .sges
                .first()
                .is_some_and(|sge| sge.length == ADDRESS_VECTOR_SIZE);
        if !has_vector || wqe.oob.len() < OOB_SIZE {
            return Err(self.malformed(engine, code::WQE_FIELD, "no address vector"));
        }
        if !matches!(wqe.data_unit, 256 | 512 | 1024 | 2048 | 4096) {
            return Err(self.malformed(engine, code::WQE_FIELD, "not an MTU"));
        }
        let length = total_length(&wqe.sges);
        if length > (ADDRESS_VECTOR_SIZE + wqe.data_unit).into() {
            return Err(code::TOO_LONG);
        }
        let data = engine
            .gather(
                self.parents.pd_id,
                &wqe.sges,
                0,
                length as usize,
                LOCAL_READ,
            )
            .map_err(code::send_key)?;
        let (vector, payload) = data.split_at(ADDRESS_VECTOR_SIZE as usize);
        let controlled = bit(word(2), 31) && self.transport == Transport::Ud;
        let packet = Packet {
            service: DATAGRAM,
            operation: Operation::Send,
            first: true,
            last: true,
            solicited: header.solicited,
            dest_qpn: word(1) & PSN_MASK,
            psn: header.psn,
            qkey: if controlled { self.own_qkey() } else { word(2) },
            source_qpn: self.qpn,
            immediate,
            payload,
            ..Packet::default()
        };
        engine.send_roce(&packet, &parse_address_vector(vector, self.port_mac));
        self.last_psn = Some(header.psn);
        Ok(())
    }

    /// A datagram that cannot be stored is dropped, and the buffer stays posted.
    pub(super) fn receive_datagram(
        &mut self,
        engine: &mut Engine,
        packet: &Packet,
        frame: &[u8],
        ip: &Headers,
    ) {
        let whole = packet.operation == Operation::Send && packet.first && packet.last;
        if !whole || packet.qkey != self.own_qkey() {
            return;
        }
        let Ok(Some(wqe)) = self.rq.peek(engine) else {
            return;
        };
        let header_size = if ip.source.is_ipv4() { 20 } else { 40 };
        let mut data = vec![0; NETWORK_HEADER_SIZE - header_size];
        data.extend(slice(frame, ip.network, header_size));
        data.extend(packet.payload);
        let fits = data.len() as u64 <= total_length(&wqe.sges);
        if !fits
            || engine
                .scatter(self.parents.pd_id, &wqe.sges, 0, &data, LOCAL_WRITE)
                .is_err()
        {
            return engine.rdma_counters.bump("responder_local_len_error");
        }
        self.rq.consume(&wqe);
        engine.rdma_counters.bump("rx_send_requests");
        let (kind, immediate) = match packet.immediate {
            Some(immediate) => (cqe::UD_RECEIVE_IMMEDIATE, immediate),
            None => (cqe::UD_RECEIVE, 0),
        };
        let words = [
            kind,
            data.len() as u32,
            packet.source_qpn,
            immediate,
            wqe.position,
        ];
        engine.complete(self.parents.recv_cq, self.rq.source, &words);
    }
}
