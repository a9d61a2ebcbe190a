// SPDX-License-Identifier: GPL-2.0

//! Two connected QPs, and transfers between them that are checked byte for byte.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use mana_selftests::stock::{Family, Host};
use mana_selftests::{Context, Result};

use crate::ffi::{self, status, Sge};
use crate::memory::Region;
use crate::verbs::{Cq, Domain, Opcode, Path, Qp, Request, Transport};

const WC_SEND: u32 = 0;
const WC_WRITE: u32 = 1;
const WC_READ: u32 = 2;
const WC_RECEIVE: u32 = 128;
const WC_RECEIVE_WRITE: u32 = 129;

/// A connected QP and its memory.
pub struct End {
    pub qp: Qp,
    pub region: Region,
}

/// Connects the model's first two adapters.
pub fn connect(transport: Transport, family: Family, path: Path) -> Result<[End; 2]> {
    connect_hosts(Host::pair(family)?, transport, path)
}

/// An RC connection over IPv4 with the usual attributes.
pub fn connect_rc() -> Result<[End; 2]> {
    connect(Transport::Rc, Family::Ipv4, Path::default())
}

pub fn connect_hosts(hosts: [Host; 2], transport: Transport, path: Path) -> Result<[End; 2]> {
    let [first, second] = hosts.map(|host| -> Result<End> {
        let domain = Domain::open(host)?;
        Ok(End {
            qp: Qp::new(&domain, transport)?,
            region: Region::small(&domain)?,
        })
    });
    let (first, second) = (first?, second?);
    first.qp.connect(&second.qp, path)?;
    second.qp.connect(&first.qp, path)?;
    Ok([first, second])
}

/// Which bytes of the two regions a request names.
#[derive(Debug)]
pub struct Layout {
    pub local: Vec<Range<usize>>,
    /// One range for a write or a read; the receive's buffers for a send.
    pub remote: Vec<Range<usize>>,
}

impl Layout {
    pub fn plain(local: usize, remote: usize, length: usize) -> Self {
        Self {
            local: Vec::from_iter(Some(local..local + length)),
            remote: Vec::from_iter(Some(remote..remote + length)),
        }
    }
}

fn sges(region: &Region, ranges: &[Range<usize>]) -> Vec<Sge> {
    let ranges = ranges.iter().filter(|range| !range.is_empty());
    ranges.map(|r| region.mr.sge(r.start, r.len())).collect()
}

/// The memory of one side of a transfer, as it must be afterwards.
struct Image<'a> {
    bytes: Vec<u8>,
    margin: usize,
    ranges: &'a [Range<usize>],
}

impl<'a> Image<'a> {
    fn fill(region: &Region, ranges: &'a [Range<usize>], seed: u64) -> Self {
        Self {
            bytes: region.memory.fill(seed),
            margin: region.margin,
            ranges,
        }
    }

    /// Does what the device should do, and returns the length of the message.
    fn copy_from(&mut self, source: &Self) -> usize {
        let piece = |range: &Range<usize>| &source.bytes[source.margin..][range.clone()];
        let message = source.ranges.iter().map(piece).collect::<Vec<_>>().concat();
        let mut rest = &message[..];
        for range in self.ranges {
            let (now, later) = rest.split_at(range.len().min(rest.len()));
            self.bytes[self.margin + range.start..][..now.len()].copy_from_slice(now);
            rest = later;
        }
        message.len()
    }
}

/// Runs one request from `near`, and checks its completions and every byte of both memories.
pub fn transfer(near: &End, far: &End, opcode: Opcode, layout: &Layout) -> Result<()> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let device = &near.qp.domain.host.device.name;
    checked_transfer(near, far, opcode, layout, id)
        .with_context(|| format!("{opcode:?} from {device}, seed {id}, {layout:?}"))
}

fn checked_transfer(near: &End, far: &End, opcode: Opcode, layout: &Layout, id: u64) -> Result<()> {
    let mut local = Image::fill(&near.region, &layout.local, 2 * id);
    let mut remote = Image::fill(&far.region, &layout.remote, 2 * id + 1);
    let length = match opcode {
        Opcode::Read => local.copy_from(&remote),
        _ => remote.copy_from(&local),
    };

    let receives = opcode.is_send() || opcode.has_immediate();
    if opcode.is_send() {
        far.qp
            .post_receive(id, &sges(&far.region, &layout.remote))?;
    } else if receives {
        far.qp.post_receive(id, &[])?;
    }
    let buffers = sges(&near.region, &layout.local);
    let target = far.region.mr.remote(layout.remote[0].start);
    let request = Request::new(id, opcode, &buffers, target);
    near.qp.post_send(&request)?;

    let sent = near.qp.sends.expect(id, status::SUCCESS)?;
    let kind = match opcode {
        Opcode::Send | Opcode::SendWithImmediate => WC_SEND,
        Opcode::Write | Opcode::WriteWithImmediate => WC_WRITE,
        Opcode::Read => WC_READ,
    };
    assert_eq!((sent.opcode, sent.qp_number), (kind, near.qp.number()));
    if receives {
        let received = far.qp.receives.expect(id, status::SUCCESS)?;
        let kind = match opcode.is_send() {
            true => WC_RECEIVE,
            false => WC_RECEIVE_WRITE,
        };
        assert_eq!((received.opcode, received.length as usize), (kind, length));
        assert_eq!(received.qp_number, far.qp.number());
        let immediate = (received.flags & ffi::WC_WITH_IMM != 0).then_some(received.immediate);
        assert_eq!(
            immediate,
            opcode.has_immediate().then_some(request.immediate)
        );
    } else if near.qp.transport == Transport::Uc {
        // Nothing acknowledges a UC write, but a send that follows it arrives after it.
        transfer_nothing(near, far, id)?;
    }

    near.region.memory.expect(&local.bytes).context("local")?;
    far.region.memory.expect(&remote.bytes).context("remote")?;
    let mut queues = [near, far]
        .into_iter()
        .flat_map(|end| [&end.qp.sends, &end.qp.receives]);
    queues.try_for_each(Cq::expect_empty)
}

/// Sends an empty message and waits for both of its completions.
pub fn transfer_nothing(near: &End, far: &End, id: u64) -> Result<()> {
    far.qp.post_receive(id, &[])?;
    let request = Request::new(id, Opcode::Send, &[], (0, 0));
    near.qp.post_send(&request)?;
    near.qp.sends.expect(id, status::SUCCESS)?;
    far.qp.receives.expect(id, status::SUCCESS).map(drop)
}

/// Runs every opcode of the transport over the whole of both regions, from each end.
pub fn transfer_everything([first, second]: &[End; 2]) -> Result<()> {
    let layout = Layout::plain(0, 0, first.region.length().min(second.region.length()));
    for &opcode in first.qp.transport.opcodes() {
        transfer(first, second, opcode, &layout)?;
        transfer(second, first, opcode, &layout)?;
    }
    Ok(())
}
