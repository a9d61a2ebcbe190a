// SPDX-License-Identifier: MIT OR Apache-2.0

//! Send and receive queues, and the framing of their entries.

use crate::bytes::{self, bit, le32};
use crate::engine::Engine;
use crate::findings::Kind;
use crate::memory::Region;

use super::Source;

pub const WQE_UNIT: u32 = 32;
pub const MAX_SEND_WQE: u32 = 512;
pub const MAX_RECEIVE_WQE: u32 = 256;
const HEADER: usize = 8;
const SGE_SIZE: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sge {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

pub fn total_length(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

#[derive(Debug)]
pub struct Wqe {
    /// Free-running, in bytes.
    pub position: u32,
    pub size: u32,
    pub oob: Vec<u8>,
    pub sges: Vec<Sge>,
    /// How many of the last `sges` only fill space.
    pub padding: usize,
    pub oob_in_sgl: bool,
    pub inline_data: bool,
    /// The path MTU for RDMA, the segment size for Ethernet.
    pub data_unit: u32,
}

impl Wqe {
    /// Parses the WQE at the start of `bytes`, which must hold all of it.
    fn parse(bytes: &[u8], position: u32) -> Result<Self, String> {
        let flags = le32(bytes, 4);
        let first_sge = match flags >> 8 & 7 {
            2 => 16,
            6 => 32,
            7 => 48,
            code => return Err(format!("out-of-band size code {code}")),
        };
        let end = first_sge + SGE_SIZE * (flags & 0xff) as usize;
        let size = end.next_multiple_of(WQE_UNIT as usize);
        if size > bytes.len() {
            return Err(format!("{size} bytes where {} fit", bytes.len()));
        }
        let sges = bytes[first_sge..end].chunks(SGE_SIZE).map(|sge| Sge {
            address: bytes::le(sge, 0, 8),
            key: le32(sge, 8),
            length: le32(sge, 12),
        });
        Ok(Self {
            position,
            size: size as u32,
            oob: bytes[HEADER..first_sge].to_vec(),
            sges: sges.collect(),
            padding: (le32(bytes, 0) & 0x1f) as usize,
            oob_in_sgl: bit(flags, 11),
            inline_data: bit(flags, 31),
            data_unit: flags >> 16 & 0x3fff,
        })
    }
}

/// The next WQE could not be parsed, which has been reported.
pub struct Malformed;

pub struct WorkQueue {
    pub source: Source,
    pub ring: Region,
    size: u32,
    produced: u32,
    consumed: u32,
}

impl WorkQueue {
    /// The ring is the largest power of two that fits `size`; an RC send ring has a trailer.
    pub fn new(source: Source, ring: Region, size: u64) -> Self {
        Self {
            source,
            ring,
            size: 1 << size.clamp(1, 1 << 30).ilog2(),
            produced: 0,
            consumed: 0,
        }
    }

    pub fn pending(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed)
    }

    /// The position of the oldest unread WQE.
    pub fn position(&self) -> u32 {
        self.consumed
    }

    pub fn restart(&mut self) {
        (self.produced, self.consumed) = (0, 0);
    }

    pub fn ring_doorbell(&mut self, engine: &mut Engine, position: u32) {
        let (source, old) = (self.source, self.produced);
        if !position.is_multiple_of(WQE_UNIT) || position.wrapping_sub(old) > self.size {
            let message = format!("{source} moved from {old:#x} to {position:#x}");
            return engine.findings.report(Kind::BadDoorbell, message);
        }
        let was_overrun = self.pending() > self.size;
        self.produced = position;
        if self.pending() > self.size && !was_overrun {
            let message = format!("{source} overwrote WQEs that were not read yet");
            engine.findings.report(Kind::BadDoorbell, message);
        }
    }

    /// Reads the oldest unread WQE, and leaves it on the queue.
    pub fn peek(&self, engine: &mut Engine) -> Result<Option<Wqe>, Malformed> {
        if self.pending() == 0 {
            return Ok(None);
        }
        let limit = match self.source {
            Source::Sq(_) => MAX_SEND_WQE,
            Source::Rq(_) => MAX_RECEIVE_WQE,
        };
        let mut buf = [0; MAX_SEND_WQE as usize];
        let buf = &mut buf[..self.pending().min(limit).min(self.size) as usize];
        let at = self.consumed & (self.size - 1);
        let (head, wrapped) = buf.split_at_mut(buf.len().min((self.size - at) as usize));
        let read = self.ring.read(&engine.memory, at.into(), head);
        let read = read.and_then(|()| self.ring.read(&engine.memory, 0, wrapped));
        engine.checked(read).ok_or(Malformed)?;
        let wqe = Wqe::parse(buf, self.consumed).map_err(|why| self.complain(engine, &why))?;
        Ok(Some(wqe))
    }

    pub fn consume(&mut self, wqe: &Wqe) {
        self.consumed = wqe.position.wrapping_add(wqe.size);
    }

    /// Takes the oldest WQE. After a malformed one the framing is lost, so all are dropped.
    pub fn pop(&mut self, engine: &mut Engine) -> Option<Wqe> {
        let Ok(wqe) = self.peek(engine) else {
            self.consumed = self.produced;
            return None;
        };
        wqe.inspect(|wqe| self.consume(wqe))
    }

    pub fn complain(&self, engine: &mut Engine, why: &str) -> Malformed {
        let message = format!("{} near {:#x}: {why}", self.source, self.consumed);
        engine.findings.report(Kind::BadWqe, message);
        Malformed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wqe(oob_code: u8, sges: u8, available: usize) -> Result<Wqe, String> {
        let mut bytes: Vec<u8> = (0..available).map(|at| at as u8).collect();
        bytes[..8].copy_from_slice(&[0, 0, 0, 0, sges, oob_code, 0, 0]);
        Wqe::parse(&bytes, 0)
    }

    #[test]
    fn the_size_code_places_the_first_sge() {
        for (code, first, size) in [(2, 16, 32), (6, 32, 64), (7, 48, 64)] {
            let wqe = wqe(code, 1, 512).unwrap();
            assert_eq!((wqe.sges[0].address as u8, wqe.size), (first, size));
        }
    }

    #[test]
    fn a_wqe_must_fit_what_was_posted() {
        assert_eq!(wqe(6, 30, 512).unwrap().size, 512);
        assert!(wqe(6, 31, 512).is_err());
        assert!(wqe(6, 1, 32).is_err());
        assert!(wqe(3, 1, 512).is_err());
    }
}
