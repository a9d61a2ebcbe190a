// SPDX-License-Identifier: GPL-2.0

//! The kernel's UD and GSI QPs.

use super::{
    datagram_queue::{
        ring_bytes,
        DatagramQueue,
        Mode, //
    },
    kernel_qps::Listing,
    roce::{
        Plan,
        RoceQp, //
    },
};
use crate::{
    adapter::Adapter,
    ah::Ah,
    cq::Attachment,
    fw::{
        datagram::SendOob,
        queue::CreateUdQp, //
    },
    ManaIb, //
};
use gdma::{
    Region,
    Ring,
    WorkQueue,
    Wqe, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    },
};
use rdma::qp::{
    Attributes,
    Receives,
    Request,
    Sends,
    Sge,
    Side,
    State,
    Type,
    GSI_QKEY, //
};

/// The room for one address vector: a power of two, so that none crosses a page.
const ADDRESS_SLOT: u32 = size_of::<Ah>().next_power_of_two() as u32;
/// A send with this bit in its Q_Key uses the QP's own instead.
const USE_OWN_QKEY: u32 = 1 << 31;

/// A datagram QP.
pub(super) struct DatagramQp {
    /// These three are dropped before `roce`, whose handle and ids may be reused at once.
    listing: Listing,
    send: Arc<Attachment>,
    receive: Arc<Attachment>,
    pub(super) roce: RoceQp,
    /// The address vector of each outstanding send.
    addresses: Arc<Ring>,
    kind: Type,
    port: Atomic<u32>,
    qkey: Atomic<u32>,
}

impl DatagramQp {
    pub(super) fn new(
        device: &ManaIb,
        adapter: &Adapter,
        request: &Request<'_, ManaIb>,
    ) -> Result<Self> {
        let (gdma, capacity) = (&*device.gdma, request.capacity);
        let plan = Plan::new(device, adapter, request, None)?;
        let send_cq = plan.send_cq.kernel.as_ref().ok_or(EINVAL)?;
        let recv_cq = plan.recv_cq.kernel.as_ref().ok_or(EINVAL)?;
        let send_bytes = ring_bytes(Side::Send, request)?;
        let recv_bytes = ring_bytes(Side::Receive, request)?;

        let addresses = Ring::new(
            gdma,
            capacity.send_wr.checked_mul(ADDRESS_SLOT).ok_or(EINVAL)?,
        )?;
        let (send_ring, recv_ring) = (Ring::new(gdma, send_bytes)?, Ring::new(gdma, recv_bytes)?);
        let regions = [
            Region::of_ring(gdma, &send_ring)?,
            Region::of_ring(gdma, &recv_ring)?,
        ];
        let command = CreateUdQp {
            adapter: adapter.handle(),
            parents: plan.parents(),
            regions: regions.each_ref().map(Region::handle),
            kind: request.kind as u32,
            doorbell_page: plan.doorbell_page(),
            sizes: capacity.into(),
        };
        let regions = regions.each_ref().map(Some);
        let (roce, _) = plan.create(&command, &regions, Some(&addresses), |reply| {
            reply.queue_ids
        })?;

        let queue = |side, ring, id| {
            DatagramQueue::with_completer(WorkQueue::new(gdma, side, ring, id)?, side, request)
        };
        let send = send_cq.attach(roce.send_id, queue(Side::Send, send_ring, roce.send_id)?)?;
        let receive = queue(Side::Receive, recv_ring, roce.receive_id)?;
        let receive = recv_cq.attach(roce.receive_id, receive)?;
        roce.listing.flush_on_failure([&send, &receive]);
        Ok(Self {
            listing: adapter
                .kernel_qps
                .insert(roce.target(), request.kind, &send)?,
            send,
            receive,
            roce,
            addresses,
            kind: request.kind,
            port: Atomic::new(0),
            qkey: Atomic::new(0),
        })
    }

    /// Whether the device is being removed, and may complete nothing more.
    pub(super) fn is_leaving(&self) -> bool {
        self.listing.is_leaving()
    }

    /// Follows a change that firmware has made.
    pub(super) fn modified(&self, state: State, attributes: &Attributes, send_psn: Option<u32>) {
        self.port.store(attributes.port.unwrap_or(0), Relaxed);
        self.qkey.store(attributes.qkey.unwrap_or(0), Relaxed);
        if let Some(psn) = send_psn {
            self.send.queue.lock().psn = psn;
        }
        let (send, receive) = match state {
            State::Reset => {
                self.send.reset();
                return self.receive.reset();
            }
            State::Init | State::Rtr => (Mode::Closed, Mode::Open),
            State::Rts | State::Sqd | State::Sqe => (Mode::Open, Mode::Open),
            State::Error => (Mode::Flushing, Mode::Flushing),
        };
        self.send.set_mode(send);
        self.receive.set_mode(receive);
    }

    #[inline]
    pub(super) fn post_send(&self, device: &ManaIb, requests: &mut Sends<'_, ManaIb>) -> Result {
        let mut queue = self.send.queue.lock();
        let is_leaving = self.is_leaving();
        // Sends that the device still has are flushed only once it has been told to stop.
        if is_leaving && !queue.is_with_device() {
            queue.set_mode(Mode::Flushing);
        }
        let key = requests.local_dma_key();
        let mtu = device.links.mtu(self.port.load(Relaxed));
        let mut post_all = || {
            while let Some(request) = requests.first() {
                let slot = queue.next_slot()?;
                if is_leaving || queue.is_flushing() {
                    // Any opcode will do: the core drains a QP with an RDMA write.
                    queue.push_unposted(request.accept());
                    continue;
                }
                let datagram = request.datagram().ok_or(EINVAL)?;
                let oob = SendOob {
                    fenced: request.is_fenced(),
                    solicited: request.is_solicited(),
                    psn: queue.psn,
                    remote_qp: datagram.remote_qp,
                    qkey: self.qkey_for(datagram.remote_qkey),
                };
                let bytes = queue.post(&Wqe::Send {
                    oob: oob.encode(),
                    extension: self.store_address(slot, datagram.ah, key),
                    mtu: mtu?,
                    buffers: request.sges()?,
                })?;
                queue.psn = queue.psn.wrapping_add(1);
                let is_signalled = request.is_signalled();
                queue.push(request.accept(), bytes, is_signalled);
            }
            Ok(())
        };
        let result = post_all();
        if DatagramQueue::unlock(queue) {
            self.send.schedule_flush();
        }
        result
    }

    #[inline]
    pub(super) fn post_recv(&self, requests: &mut Receives<'_>) -> Result {
        let mut queue = self.receive.queue.lock();
        let mut post_all = || {
            while let Some(request) = requests.first() {
                queue.next_slot()?;
                if queue.is_flushing() {
                    queue.push_unposted(request.accept());
                    continue;
                }
                let buffers = request.sges()?;
                let bytes = queue.post(&Wqe::Receive { buffers })?;
                queue.push(request.accept(), bytes, true);
            }
            Ok(())
        };
        let result = post_all();
        if DatagramQueue::unlock(queue) {
            self.receive.schedule_flush();
        }
        result
    }

    #[inline]
    fn qkey_for(&self, requested: u32) -> u32 {
        match self.kind {
            Type::Gsi => GSI_QKEY,
            _ if requested & USE_OWN_QKEY != 0 => self.qkey.load(Relaxed),
            _ => requested,
        }
    }

    /// Copies `ah` to where the device can read it until the send in `slot` completes.
    #[inline]
    fn store_address(&self, slot: usize, ah: &Ah, key: u32) -> Sge {
        let start = slot.wrapping_mul(ADDRESS_SLOT as usize);
        let mut position = start;
        for &word in ah {
            self.addresses.write(position, word);
            position = position.wrapping_add(size_of::<u64>());
        }
        Sge {
            address: self.addresses.bus_address(start),
            length: size_of::<Ah>() as u32,
            key,
        }
    }
}
