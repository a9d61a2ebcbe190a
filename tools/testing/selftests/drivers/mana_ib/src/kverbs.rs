// SPDX-License-Identifier: GPL-2.0

//! The verbs of kernel users, called through the `mana_kverbs` module.
//!
//! Each method is one verb and one system call. An object keeps its parents alive and is destroyed
//! with its last clone. The verbs that may not sleep run with interrupts off. [`Endpoint`] puts
//! the objects together for tests that move data.

mod abi;
mod endpoint;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use mana_verbs::uverbs::{qp_attr, qp_state, qp_type, Errno, Result};

use crate::{skip, system, Device, Model};
use abi::{ByValue, Request};
pub use abi::{Caps, Completion, Events, QpState, Route, Sge};
pub use endpoint::{payload, route, wait_until_idle, Endpoint, Peer, Shape, GRH_LEN};

const NODE: &str = "/dev/mana_kverbs";

/// The Q_Key that [`Qp::make_ready`] sets.
pub const QKEY: u32 = 0x1234_5678;
/// The first PSN that [`Qp::make_ready`] sets.
pub const FIRST_PSN: u32 = 0xff_fffe;

/// The values of `ib_verbs.h` that requests and completions hold.
pub mod ib {
    pub const WR_RDMA_WRITE: u32 = 0;
    pub const WR_SEND: u32 = 2;
    pub const SEND_SIGNALED: u32 = 1 << 1;
    pub const WC_SEND: u32 = 0;
    pub const WC_RECV: u32 = 1 << 7;
    pub const WC_GRH: u32 = 1 << 0;
    pub const WC_SUCCESS: u32 = 0;
    pub const WC_LOC_LEN_ERR: u32 = 1;
    pub const WC_LOC_PROT_ERR: u32 = 4;
    pub const WC_WR_FLUSH_ERR: u32 = 5;
    pub const CQ_NEXT_COMP: u32 = 1 << 1;
    pub const CQ_REPORT_MISSED_EVENTS: u32 = 1 << 2;
}

/// Who polls a CQ.
#[derive(Clone, Copy, Debug)]
pub enum Poller {
    /// The test, which also arms it.
    Test,
    /// The core, in a soft interrupt. Request ids must be below the CQ's size.
    SoftIrq,
    /// The core, in a work item. Request ids must be below the CQ's size.
    WorkQueue,
}

/// A kernel user of one device, with a DMA buffer.
#[derive(Clone)]
pub struct Session(Arc<File>);

impl Session {
    /// Loads the module if need be. Skips the test on real hardware if it is not installed.
    pub fn open(device: &Device, buffer_size: u32) -> anyhow::Result<Self> {
        Self::holding_removal(device, buffer_size, Duration::ZERO)
    }

    /// Like [`Session::open`], but the device's removal stops, after the driver has begun it and
    /// before the core's own users leave, until the session is dropped or `limit` has passed.
    pub fn holding_removal(
        device: &Device,
        buffer_size: u32,
        limit: Duration,
    ) -> anyhow::Result<Self> {
        if !std::fs::exists(NODE)? {
            match system::run("modprobe mana_kverbs") {
                Err(_) if !Model::is_present() => skip!("mana_kverbs.ko is not installed"),
                other => other?,
            };
        }
        let file = File::options().read(true).write(true).open(NODE);
        let file = file.context(NODE)?;
        let mut request = abi::Attach {
            device: [0; 64],
            buffer_size,
            hold_removal_ms: limit.as_millis().try_into()?,
        };
        request.device[..device.name.len()].copy_from_slice(device.name.as_bytes());
        request.send(&file).context("attaching to the device")?;
        Ok(Self(Arc::new(file)))
    }

    /// Whether the device's removal is waiting for this session.
    pub fn is_removing(&self) -> Result<bool> {
        Ok(ByValue::IsRemoving.send(&self.0, 0)? != 0)
    }

    /// Copies `bytes` into the DMA buffer.
    pub fn write(&self, offset: u32, bytes: &[u8]) -> std::io::Result<()> {
        self.0.write_all_at(bytes, offset.into())
    }

    /// Copies `length` bytes out of the DMA buffer.
    pub fn read(&self, offset: u32, length: u32) -> std::io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.0.read_exact_at(&mut bytes, offset.into())?;
        Ok(bytes)
    }

    /// `ib_alloc_pd`, which also registers the PD's DMA MR.
    pub fn create_pd(&self) -> Result<Pd> {
        let object = Object::new(&self.0, &[]);
        let handle = object.handle;
        let lkey = abi::CreatePd { handle, lkey: 0 }.send(&self.0)?.lkey;
        Ok(Pd { object, lkey })
    }

    /// `ib_create_cq` or `ib_alloc_cq`.
    pub fn create_cq(&self, entries: u32, poller: Poller) -> Result<Cq> {
        let object = Object::new(&self.0, &[]);
        let request = abi::CreateCq {
            handle: object.handle,
            kind: poller as u32,
            entries,
        };
        let entries = request.send(&self.0)?.entries;
        Ok(Cq { object, entries })
    }

    /// `ib_register_mad_agent`, for sends on the GSI QP.
    pub fn create_mad_agent(&self, route: Route) -> Result<MadAgent> {
        let object = Object::new(&self.0, &[]);
        let handle = object.handle;
        abi::CreateMadAgent { handle, route }.send(&self.0)?;
        Ok(MadAgent(object))
    }
}

/// Exists before its creation is asked for, since a failed request may still have made it.
struct Object {
    file: Arc<File>,
    handle: u32,
    _parents: Vec<Arc<Object>>,
}

impl Object {
    fn new(file: &Arc<File>, parents: &[&Arc<Object>]) -> Arc<Self> {
        static NEXT_HANDLE: AtomicU32 = AtomicU32::new(0);
        Arc::new(Self {
            file: file.clone(),
            handle: NEXT_HANDLE.fetch_add(1, Ordering::Relaxed),
            _parents: parents.iter().copied().cloned().collect(),
        })
    }

    fn events(&self) -> Result<Events> {
        let request = abi::ReadEvents(self.handle, Events::default());
        Ok(request.send(&self.file)?.1)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        match ByValue::Destroy.send(&self.file, self.handle) {
            // Never made, or gone with the device.
            Ok(_) | Err(Errno::ENOENT | Errno::ENODEV) => {}
            Err(errno) => panic!("a kernel user's destroy failed: {errno}"),
        }
    }
}

/// A protection domain.
#[derive(Clone)]
pub struct Pd {
    object: Arc<Object>,
    /// The key of its DMA MR.
    pub lkey: u32,
}

impl Pd {
    /// `rdma_create_ah`, in atomic context like its destruction.
    pub fn create_ah(&self, route: Route) -> Result<Ah> {
        let object = Object::new(&self.object.file, &[&self.object]);
        let (handle, pd) = (object.handle, self.object.handle);
        abi::CreateAh { handle, pd, route }.send(&object.file)?;
        Ok(Ah(object))
    }

    /// `ib_create_qp`, for a UD QP.
    pub fn create_qp(&self, cqs: [&Cq; 2], caps: Caps, signal_all: bool) -> Result<Qp> {
        let [send_cq, recv_cq] = cqs.map(|cq| &cq.object);
        let object = Object::new(&self.object.file, &[&self.object, send_cq, recv_cq]);
        let request = abi::CreateQp {
            handle: object.handle,
            pd: self.object.handle,
            send_cq: send_cq.handle,
            recv_cq: recv_cq.handle,
            qp_type: qp_type::UD.into(),
            signal_all: signal_all.into(),
            caps,
            number: 0,
        };
        let abi::CreateQp { caps, number, .. } = request.send(&object.file)?;
        Ok(Qp {
            object,
            number,
            caps,
        })
    }
}

/// An address handle.
#[derive(Clone)]
pub struct Ah(Arc<Object>);

/// A completion queue.
#[derive(Clone)]
pub struct Cq {
    object: Arc<Object>,
    /// The size that the driver reported.
    pub entries: u32,
}

impl Cq {
    /// One `ib_poll_cq`, or what the core has polled since the last call.
    pub fn poll(&self, most: u32) -> Result<Vec<Completion>> {
        Ok(self.poll_timed(most, most, 1)?.0)
    }

    /// Polls for `batch` entries at a time, `calls` times or until it has `most`.
    pub fn poll_timed(
        &self,
        most: u32,
        batch: u32,
        calls: u32,
    ) -> Result<(Vec<Completion>, Duration)> {
        let mut found = vec![Completion::default(); most as usize];
        let request = abi::Poll::new(self.object.handle, &mut found, batch, calls);
        let reply = request.send(&self.object.file)?;
        let (count, elapsed) = (reply.count(), Duration::from_nanos(reply.elapsed_ns));
        found.truncate(count);
        Ok((found, elapsed))
    }

    /// Polls until it has `count` completions.
    pub fn wait(&self, count: u32) -> anyhow::Result<Vec<Completion>> {
        let mut found = Vec::new();
        let waited = system::wait_for("completions", || {
            found.extend(self.poll(count - found.len() as u32)?);
            Ok(found.len() == count as usize)
        });
        waited.with_context(|| format!("{} of {count} completions", found.len()))?;
        Ok(found)
    }

    /// `ib_req_notify_cq`. Returns whether the driver reported missed events.
    pub fn arm(&self, flags: u32) -> Result<bool> {
        let request = abi::Arm {
            cq: self.object.handle,
            flags,
            result: 0,
        };
        match request.send(&self.object.file)?.result {
            errno @ ..0 => Err(Errno::from_raw(-errno)),
            missed => Ok(missed > 0),
        }
    }

    /// The notifications and errors so far.
    pub fn events(&self) -> Result<Events> {
        self.object.events()
    }
}

/// A receive request.
#[derive(Clone)]
pub struct Recv {
    pub id: u32,
    pub sges: Vec<Sge>,
}

/// A send request.
#[derive(Clone)]
pub struct Send {
    pub id: u32,
    pub sges: Vec<Sge>,
    pub opcode: u32,
    pub flags: u32,
    pub to: Peer,
}

/// Why a list was not posted in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub errno: Errno,
    /// The index of the request that the driver named.
    pub bad_wr: Option<usize>,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "posting: {} at {:?}", self.errno, self.bad_wr)
    }
}

impl std::error::Error for Refusal {}

/// The time that the driver took to post a list.
pub type Posted = std::result::Result<Duration, Refusal>;

/// A UD queue pair.
#[derive(Clone)]
pub struct Qp {
    object: Arc<Object>,
    pub number: u32,
    /// The capacities that the driver granted.
    pub caps: Caps,
}

impl Qp {
    /// `ib_modify_qp`, with the attributes that the way to `state` needs.
    pub fn move_to(&self, state: u8) -> Result<()> {
        let needs = match state {
            qp_state::INIT => qp_attr::PKEY_INDEX | qp_attr::PORT | qp_attr::QKEY,
            qp_state::RTS => qp_attr::SQ_PSN,
            _ => 0,
        };
        let attributes = QpState {
            mask: qp_attr::STATE | needs,
            state: state.into(),
            qkey: QKEY,
            sq_psn: FIRST_PSN,
        };
        let request = abi::ModifyQp(self.object.handle, attributes);
        request.send(&self.object.file).map(drop)
    }

    /// Goes from RESET to RTS.
    pub fn make_ready(&self) -> Result<()> {
        let states = [qp_state::INIT, qp_state::RTR, qp_state::RTS];
        states.into_iter().try_for_each(|state| self.move_to(state))
    }

    /// `ib_query_qp`.
    pub fn query(&self) -> Result<QpState> {
        let wanted = QpState {
            mask: qp_attr::STATE | qp_attr::QKEY | qp_attr::SQ_PSN,
            ..QpState::default()
        };
        let request = abi::QueryQp(self.object.handle, wanted);
        Ok(request.send(&self.object.file)?.1)
    }

    /// `ib_drain_qp`. The core must be polling both CQs.
    pub fn drain(&self) -> Result<()> {
        ByValue::DrainQp
            .send(&self.object.file, self.object.handle)
            .map(drop)
    }

    /// The asynchronous events so far.
    pub fn events(&self) -> Result<Events> {
        self.object.events()
    }

    /// One `ib_post_send`.
    pub fn post_send(&self, list: &[Send]) -> Posted {
        let describe = |send: &Send| abi::Wr {
            id: send.id,
            num_sge: send.sges.len() as u32,
            opcode: send.opcode,
            flags: send.flags,
            ah: send.to.ah.0.handle,
            remote_qp: send.to.qp,
            remote_qkey: send.to.qkey,
        };
        let sges = list.iter().flat_map(|send| &send.sges);
        self.post(true, list.iter().map(describe), sges)
    }

    /// One `ib_post_recv`.
    pub fn post_recv(&self, list: &[Recv]) -> Posted {
        let describe = |recv: &Recv| abi::Wr {
            id: recv.id,
            num_sge: recv.sges.len() as u32,
            ..abi::Wr::default()
        };
        let sges = list.iter().flat_map(|recv| &recv.sges);
        self.post(false, list.iter().map(describe), sges)
    }

    fn post<'a>(
        &self,
        is_send: bool,
        wrs: impl Iterator<Item = abi::Wr>,
        sges: impl Iterator<Item = &'a Sge>,
    ) -> Posted {
        let (wrs, sges): (Vec<_>, Vec<_>) = (wrs.collect(), sges.copied().collect());
        let request = abi::Post::new(self.object.handle, is_send, &wrs, &sges);
        let (errno, bad_wr) = match request.send(&self.object.file) {
            Ok(reply) if reply.result == 0 => return Ok(Duration::from_nanos(reply.elapsed_ns)),
            Ok(reply) => (Errno::from_raw(-reply.result), reply.bad_wr.try_into().ok()),
            Err(errno) => (errno, None),
        };
        Err(Refusal { errno, bad_wr })
    }
}

/// A user of the MAD layer. Dropping it waits for its sends.
pub struct MadAgent(Arc<Object>);

impl MadAgent {
    /// Sends one datagram that nobody will answer.
    pub fn send(&self) -> Result<()> {
        ByValue::SendMad.send(&self.0.file, self.0.handle).map(drop)
    }

    /// The sends that have succeeded and failed so far.
    pub fn events(&self) -> Result<Events> {
        self.0.events()
    }
}
