// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decoding the send WQEs of RDMA QPs.

use super::packet::Operation;
use super::{MAX_MESSAGE, Qp, Transport, code};
use crate::bytes::{bit, le32};
use crate::engine::Engine;
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::queue::{Sge, Wqe, total_length};

/// The out-of-band bytes of a send WQE, and of one that has an immediate besides an address.
pub const OOB_SIZE: usize = 24;
const LARGE_OOB_SIZE: usize = 40;

/// The fields that every send WQE starts with.
pub struct SendHeader {
    pub kind: u32,
    pub fence: bool,
    pub signaled: bool,
    pub solicited: bool,
    pub psn: u32,
}

impl SendHeader {
    pub fn parse(wqe: &Wqe) -> Self {
        let word = le32(&wqe.oob, 0);
        Self {
            kind: word & 0x1f,
            fence: bit(word, 5),
            signaled: bit(word, 6),
            solicited: bit(word, 7),
            psn: word >> 8,
        }
    }
}

/// A request of a connected QP.
pub struct Work {
    pub header: SendHeader,
    pub operation: Operation,
    pub position: u32,
    /// The data to send, or the place for the data that is read.
    pub sges: Vec<Sge>,
    /// The length counts for a send too.
    pub remote: Sge,
    pub immediate: Option<u32>,
}

impl Qp {
    /// Reports a WQE that no provider should post, and returns `code`.
    pub(super) fn malformed(&self, engine: &mut Engine, code: u32, why: &str) -> u32 {
        self.sq.complain(engine, why);
        code
    }

    /// Takes the next request, which must start at `psn`. An error is a vendor code, and leaves
    /// the WQE on the queue.
    pub(super) fn fetch(&mut self, engine: &mut Engine, psn: u32) -> Result<Option<Work>, u32> {
        let Some(wqe) = self.sq.peek(engine).or(Err(code::WQE_SIZE))? else {
            return Ok(None);
        };
        let mut work = self.decode(engine, &wqe)?;
        if work.header.psn != psn {
            let why = format!("PSN {:#x} instead of {psn:#x}", work.header.psn);
            return Err(self.malformed(engine, code::WQE_FIELD, &why));
        }
        if work.operation == Operation::Read {
            work.sges = self.fetch_read_buffer(engine, psn)?;
        }
        let length = total_length(&work.sges);
        if length > MAX_MESSAGE {
            return Err(code::TOO_LONG);
        }
        if work.operation == Operation::Send {
            work.remote.length = length as u32;
        } else if length != u64::from(work.remote.length) {
            return Err(self.malformed(engine, code::WQE_FIELD, "the lengths differ"));
        }
        let (keys, pd_id) = (&engine.keys, self.parents.pd_id);
        match work.operation {
            Operation::Read => keys
                .check(pd_id, &work.sges, LOCAL_WRITE)
                .map_err(code::receive_key),
            _ => keys
                .check(pd_id, &work.sges, LOCAL_READ)
                .map_err(code::send_key),
        }?;
        self.sq.consume(&wqe);
        Ok(Some(work))
    }

    fn decode(&self, engine: &mut Engine, wqe: &Wqe) -> Result<Work, u32> {
        let header = SendHeader::parse(wqe);
        let word = |index: usize| le32(&wqe.oob, 4 * index);
        let (operation, immediate, oob_size) = match header.kind {
            _ if wqe.inline_data || wqe.oob_in_sgl => return Err(code::WQE_UNSUPPORTED),
            2 => (Operation::Send, None, OOB_SIZE),
            3 => (Operation::Send, Some(word(2)), OOB_SIZE),
            5 => (Operation::Write, None, OOB_SIZE),
            6 => (Operation::Write, Some(word(6)), LARGE_OOB_SIZE),
            7 if self.transport == Transport::Rc => (Operation::Read, None, OOB_SIZE),
            _ => return Err(code::WQE_UNSUPPORTED),
        };
        let used = wqe.sges.len().checked_sub(wqe.padding);
        let Some(used) = used.filter(|_| wqe.oob.len() >= oob_size) else {
            return Err(self.malformed(engine, code::WQE_SIZE, "too short"));
        };
        if self.fixed_wqe_size.is_some_and(|size| size != wqe.size) {
            return Err(self.malformed(engine, code::WQE_SIZE, "not the fixed size"));
        }
        if wqe.data_unit != self.attributes.mtu {
            return Err(self.malformed(engine, code::WQE_FIELD, "not the path MTU"));
        }
        Ok(Work {
            header,
            operation,
            position: wqe.position,
            sges: wqe.sges[..used].to_vec(),
            remote: Sge {
                address: u64::from(word(2)) << 32 | u64::from(word(3)),
                key: word(4),
                length: word(5),
            },
            immediate,
        })
    }

    /// A read's own buffer is posted first, on a queue of its own.
    fn fetch_read_buffer(&mut self, engine: &mut Engine, psn: u32) -> Result<Vec<Sge>, u32> {
        let wqe = self.read_queue.as_mut().and_then(|queue| queue.pop(engine));
        match wqe.filter(|wqe| le32(&wqe.oob, 0) & super::PSN_MASK == psn) {
            Some(wqe) => Ok(wqe.sges),
            None => Err(self.malformed(engine, code::WQE_FIELD, "no buffer for the read")),
        }
    }
}
