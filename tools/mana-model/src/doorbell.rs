// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decoding doorbell writes and checking that they come from the queue's own page.

use crate::adapter::{Adapter, Owner};
use crate::bytes::{bit, le32};
use crate::channel;
use crate::findings::Kind;
use crate::ids::BLOCK_MASK;
use crate::pci::BAR0_SIZE;
use crate::queue::{CqOwner, Source};

pub const OFFSET: u64 = 0x1_0000;
pub const PAGE_SIZE: u64 = 4096;
pub const PAGES: u32 = ((BAR0_SIZE - OFFSET) / PAGE_SIZE) as u32;

const SQ: u64 = 0x000;
const RQ: u64 = 0x400;
const ARM_PSN: u64 = 0x408;
const CQ: u64 = 0x800;
const CQ_MODERATION: u64 = 0x820;
const EQ: u64 = 0xff8;

/// The name that the doorbell is counted under, or why it is wrong.
type Rung = Result<&'static str, &'static str>;

const UNKNOWN: &str = "no such queue";

fn check_page(page: u32, expected: u32) -> Result<(), &'static str> {
    (page == expected)
        .then_some(())
        .ok_or("not the queue's page")
}

impl Adapter {
    pub fn doorbell(&mut self, offset: u64, data: &[u8]) {
        match self.ring(offset, data) {
            Ok(kind) => self.stats.doorbells.bump(kind),
            // The driver and its users carry on blindly through a reset.
            Err(_) if self.resetting => {}
            Err(why) => {
                let message = format!("{} at {offset:#x}: {why}", hex::encode(data));
                self.engine.findings.report(Kind::BadDoorbell, message);
            }
        }
    }

    fn ring(&mut self, offset: u64, data: &[u8]) -> Rung {
        let offset = offset.checked_sub(OFFSET).ok_or("not a doorbell")?;
        let page = u32::try_from(offset / PAGE_SIZE).or(Err("not a doorbell"))?;
        if data.len() != 8 {
            return Err("not a 64-bit write");
        }
        let (id, value) = (le32(data, 0) & 0xff_ffff, le32(data, 4));
        let (index, arm) = (value & 0x7fff_ffff, bit(value, 31));
        match offset % PAGE_SIZE {
            SQ => self.ring_work_queue(page, Source::Sq(id), value),
            RQ => self.ring_work_queue(page, Source::Rq(id), value),
            ARM_PSN => self.arm_psn(page, id, value),
            CQ => self.ring_cq(page, id, index, arm),
            CQ_MODERATION => Ok("eth_cq"),
            EQ => self.ring_eq(page, id & 0xffff, index, arm),
            _ => Err("not a doorbell"),
        }
    }

    fn ring_work_queue(&mut self, page: u32, source: Source, position: u32) -> Rung {
        if let Source::Sq(channel::SQ) | Source::Rq(channel::RQ) = source {
            check_page(page, channel::DEVICE)?;
            let channel = self.channel.as_mut().ok_or(UNKNOWN)?;
            if !self.resetting {
                let queue = match source {
                    Source::Sq(_) => &mut channel.sq,
                    Source::Rq(_) => &mut channel.rq,
                };
                queue.ring_doorbell(&mut self.engine, position);
                self.serve_channel();
            }
            return Ok("channel");
        }
        let (block, kinds) = match source {
            Source::Sq(id) => (Source::Sq(id & BLOCK_MASK), ["sq", "eth_sq"]),
            Source::Rq(id) => (Source::Rq(id & BLOCK_MASK), ["rq", "eth_rq"]),
        };
        let owner = *self.objects.owners.get(&block).ok_or(UNKNOWN)?;
        let (doorbell, queue, kind) = match owner {
            Owner::Qp(qpn) => {
                let qp = self.objects.qps.get_mut(&qpn).ok_or(UNKNOWN)?;
                (qp.doorbell, qp.queue(source), kinds[0])
            }
            Owner::Wq(handle) => {
                let wq = self.objects.wqs.get_mut(&handle).ok_or(UNKNOWN)?;
                let queue = Some(&mut wq.queue).filter(|queue| queue.source == source);
                (wq.doorbell, queue, kinds[1])
            }
        };
        check_page(page, doorbell)?;
        let queue = queue.ok_or(UNKNOWN)?;
        if !(self.resetting && matches!(owner, Owner::Qp(_))) {
            queue.ring_doorbell(&mut self.engine, position);
            self.objects.runnable.insert(owner);
        }
        Ok(kind)
    }

    fn arm_psn(&mut self, page: u32, id: u32, psn: u32) -> Rung {
        let qp = self.objects.qps.get_mut(&(id & BLOCK_MASK));
        let qp = qp.filter(|qp| qp.is_read_queue(id)).ok_or(UNKNOWN)?;
        check_page(page, qp.doorbell)?;
        if !self.resetting {
            qp.arm(&mut self.engine, psn);
        }
        Ok("psn")
    }

    fn ring_cq(&mut self, page: u32, id: u32, index: u32, arm: bool) -> Rung {
        let cq = self.engine.cqs.get(&id).ok_or(UNKNOWN)?;
        check_page(page, cq.doorbell)?;
        let owner = cq.owner;
        if !(self.resetting && owner == CqOwner::Rdma) {
            self.engine.ring_cq(id, index, arm);
        }
        Ok(match owner {
            CqOwner::Channel => "channel",
            CqOwner::Rdma => "cq",
            CqOwner::Ethernet => "eth_cq",
        })
    }

    fn ring_eq(&mut self, page: u32, id: u32, index: u32, arm: bool) -> Rung {
        check_page(page, self.engine.eqs.get(&id).ok_or(UNKNOWN)?.doorbell)?;
        self.engine.ring_eq(id, index, arm);
        Ok(if id == channel::EQ { "channel" } else { "eq" })
    }
}
