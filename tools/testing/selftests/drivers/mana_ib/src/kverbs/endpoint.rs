// SPDX-License-Identifier: GPL-2.0

//! A UD QP with everything around it, and messages whose bytes follow from their ids.

use std::ops::Range;

use anyhow::{ensure, Context, Result};
use serde_json::Value;

use super::{ib, Ah, Caps, Completion, Cq, Pd, Poller, Qp, Recv, Route, Send, Session, Sge, QKEY};
use crate::device::gid_of;
use crate::{system, Device};

/// The network header that precedes every received datagram.
pub const GRH_LEN: u32 = 40;

/// The route from one RoCE device to another, or to itself.
pub fn route(from: &Device, to: &Device, ipv4: bool) -> Result<Route> {
    let gid = gid_of(to.gid(ipv4)?.1);
    // The netdev may be in another namespace, but the node GUID is its MAC as an EUI-64.
    let guid = u64::from_str_radix(&to.read("node_guid")?.replace(':', ""), 16)?;
    let [a, b, c, _, _, d, e, f] = guid.to_be_bytes();
    Ok(Route {
        gid,
        mac: [a ^ 2, b, c, d, e, f],
        traffic_class: 0,
        hop_limit: 64,
        source_gid_index: from.gid(ipv4)?.0.into(),
    })
}

/// The bytes of message `id`. No two ids share their first four.
pub fn payload(id: u32, length: u32) -> Vec<u8> {
    let step = |word: &u32| Some(word.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let words = std::iter::successors(step(&id), step);
    let bytes = words.flat_map(u32::to_le_bytes);
    bytes.take(length as usize).collect()
}

/// Where a send goes.
#[derive(Clone)]
pub struct Peer {
    pub ah: Ah,
    pub qp: u32,
    pub qkey: u32,
}

/// The sizes of an [`Endpoint`].
#[derive(Clone, Copy)]
pub struct Shape {
    /// Requests on each queue.
    pub depth: u32,
    /// Entries of each CQ, if not twice `depth`.
    pub cq_entries: Option<u32>,
    /// Bytes of buffer for each request.
    pub slot: u32,
    pub poller: Poller,
    pub signal_all: bool,
}

impl Shape {
    /// Queues of `depth` small messages, polled by the test.
    pub fn of(depth: u32) -> Self {
        Self {
            depth,
            cq_entries: None,
            slot: 128,
            poller: Poller::Test,
            signal_all: false,
        }
    }
}

/// A UD QP in RTS, with two CQs and a slot of buffer for each request.
pub struct Endpoint {
    pub qp: Qp,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub pd: Pd,
    pub session: Session,
    pub device: Device,
    shape: Shape,
}

impl Endpoint {
    /// Makes one on an adapter's RoCE device.
    pub fn new(adapter: u32, shape: Shape) -> Result<Self> {
        let device = Device::roce(adapter)?;
        let session = Session::open(&device, 2 * shape.depth * shape.slot)?;
        let pd = session.create_pd().context("creating a PD")?;
        let entries = shape.cq_entries.unwrap_or(2 * shape.depth);
        let cq = || session.create_cq(entries, shape.poller);
        let (send_cq, recv_cq) = (cq().context("creating a CQ")?, cq()?);
        let caps = Caps {
            send_depth: shape.depth,
            recv_depth: shape.depth,
            send_sges: 2,
            recv_sges: 2,
        };
        let qp = pd.create_qp([&send_cq, &recv_cq], caps, shape.signal_all);
        let qp = qp.context("creating a QP")?;
        qp.make_ready().context("taking the QP to RTS")?;
        Ok(Self {
            qp,
            send_cq,
            recv_cq,
            pd,
            session,
            device,
            shape,
        })
    }

    /// Makes an address handle for `other`.
    pub fn reach(&self, other: &Endpoint, ipv4: bool) -> Result<Peer> {
        let route = route(&self.device, &other.device, ipv4)?;
        Ok(Peer {
            ah: self.pd.create_ah(route).context("creating an AH")?,
            qp: other.qp.number,
            qkey: QKEY,
        })
    }

    /// Two SGEs, so that every message is gathered and scattered.
    fn sges(&self, offset: u32, length: u32) -> Vec<Sge> {
        let (first, lkey) = (length / 3, self.pd.lkey);
        let parts = [(offset, first), (offset + first, length - first)];
        let sge = |(offset, length)| Sge {
            offset,
            length,
            lkey,
        };
        let parts = parts.into_iter().filter(|&(_, length)| length > 0);
        parts.map(sge).collect()
    }

    fn send_offset(&self, id: u32) -> u32 {
        id % self.shape.depth * self.shape.slot
    }

    fn recv_offset(&self, id: u32) -> u32 {
        self.shape.depth * self.shape.slot + self.send_offset(id)
    }

    /// Writes each id's [`payload`] to its slot and returns signalled sends for them.
    pub fn sends(&self, ids: Range<u32>, length: u32, to: &Peer) -> Result<Vec<Send>> {
        let send = |id| {
            let offset = self.send_offset(id);
            self.session.write(offset, &payload(id, length))?;
            Ok(Send {
                id,
                sges: self.sges(offset, length),
                opcode: ib::WR_SEND,
                flags: ib::SEND_SIGNALED,
                to: to.clone(),
            })
        };
        ids.map(send).collect()
    }

    /// Receives for the whole of each id's slot.
    pub fn receives(&self, ids: Range<u32>) -> Vec<Recv> {
        let receive = |id| Recv {
            id,
            sges: self.sges(self.recv_offset(id), self.shape.slot),
        };
        ids.map(receive).collect()
    }

    /// Posts [`Endpoint::receives`].
    pub fn post_receives(&self, ids: Range<u32>) -> Result<()> {
        self.qp.post_recv(&self.receives(ids))?;
        Ok(())
    }

    /// The network header and the payload behind a successful receive completion.
    pub fn received(&self, completion: &Completion) -> Result<(Vec<u8>, Vec<u8>)> {
        let is_receive = (completion.status, completion.opcode) == (ib::WC_SUCCESS, ib::WC_RECV);
        ensure!(
            is_receive && completion.byte_len >= GRH_LEN,
            "{completion:?}"
        );
        let offset = self.recv_offset(completion.id as u32);
        let mut header = self.session.read(offset, completion.byte_len)?;
        let payload = header.split_off(GRH_LEN as usize);
        Ok((header, payload))
    }

    /// Waits for the receives `ids`, in order, each holding the payload of the same id.
    pub fn expect_messages(&self, ids: Range<u32>, length: u32) -> Result<Vec<Completion>> {
        let completions = self.recv_cq.wait(ids.len() as u32)?;
        for (id, completion) in ids.zip(&completions) {
            ensure!(completion.id == u64::from(id), "not {id}: {completion:?}");
            let intact = self.received(completion)?.1 == payload(id, length);
            ensure!(intact, "message {id} of {length} bytes is corrupt");
        }
        Ok(completions)
    }

    /// Sends the messages `ids` to `other`, and checks them and the completions on both sides.
    pub fn transfer(
        &self,
        other: &Endpoint,
        to: &Peer,
        ids: Range<u32>,
        length: u32,
    ) -> Result<Vec<Completion>> {
        other.post_receives(ids.clone())?;
        self.qp.post_send(&self.sends(ids.clone(), length, to)?)?;
        self.send_cq.expect(ids.clone(), ib::WC_SUCCESS)?;
        other.expect_messages(ids, length)
    }

    /// What the model knows of the QP, once it has seen every doorbell.
    pub fn in_model(&self) -> Result<Value> {
        let model = self.device.model()?;
        model.stats()?;
        model.object("qps", "qpn", self.qp.number)
    }
}

/// Waits, without polling a CQ, until the model has completed every send posted to `device`.
pub fn wait_until_idle(device: &Device) -> Result<()> {
    let model = device.model()?;
    system::wait_for("the device to take the sends", || {
        model.stats()?;
        Ok(model.objects("qps")?.iter().all(|qp| qp["sq_pending"] == 0))
    })
}

impl Cq {
    /// Waits for the requests `ids` to complete, in order and with `status`.
    pub fn expect(&self, ids: impl IntoIterator<Item = u32>, status: u32) -> Result<()> {
        let wanted: Vec<_> = ids.into_iter().map(|id| (id.into(), status)).collect();
        let found = self.wait(wanted.len() as u32)?;
        let found: Vec<_> = found.iter().map(|wc| (wc.id, wc.status)).collect();
        ensure!(found == wanted, "(id, status): {found:?}, not {wanted:?}");
        Ok(())
    }

    /// Fails if a poll finds anything.
    pub fn expect_empty(&self) -> Result<()> {
        let found = self.poll(16)?;
        ensure!(found.is_empty(), "unexpected completions: {found:?}");
        Ok(())
    }
}
