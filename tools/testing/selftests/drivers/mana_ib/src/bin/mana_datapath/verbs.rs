// SPDX-License-Identifier: GPL-2.0

//! Owned libibverbs objects. A failed destroy panics, which fails the test.

use std::ffi::{c_int, CStr};
use std::io::Error;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use mana_selftests::device::gid_of;
use mana_selftests::stock::Host;
use mana_selftests::system::{self, PATIENCE};
use mana_selftests::{ensure, skip, Context, Result};

use crate::ffi::{self, mask, state, Completion, Handle, Library, Sge};

pub const QUEUE_DEPTH: u32 = 32;
const MAX_SGES: u32 = 4;

/// Turns a constructor's null into its `errno`.
pub fn created<T>(what: &'static str, object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(Error::last_os_error()).context(what),
        false => Ok(object),
    }
}

fn done(what: &'static str, errno: c_int) -> Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(Error::from_raw_os_error(errno.abs())).context(what),
    }
}

/// Checks a destructor's result, unless the test is already failing.
pub fn destroyed(what: &str, errno: c_int) {
    assert!(errno == 0 || std::thread::panicking(), "{what}: {errno}");
}

/// An open device with one protection domain.
pub struct Domain {
    pub host: Host,
    pub library: &'static Library,
    pub context: *mut ffi::Context,
    pub pd: Handle,
}

impl Domain {
    pub fn open(host: Host) -> Result<Rc<Self>> {
        let Some(library) = ffi::library() else {
            skip!("libibverbs is not installed");
        };
        // SAFETY: The list ends with a null, and its devices are valid until it is freed.
        let context = unsafe {
            let list = created("device list", (library.ibv_get_device_list)(null_mut()))?;
            let device = (0..)
                .map(|index| *list.add(index))
                .take_while(|device| !device.is_null())
                .find(|&device| {
                    let name = CStr::from_ptr((library.ibv_get_device_name)(device));
                    name.to_bytes() == host.device.name.as_bytes()
                });
            let device = device.context("libibverbs does not list the device")?;
            let context = created("ibv_open_device", (library.ibv_open_device)(device));
            (library.ibv_free_device_list)(list);
            context?
        };
        // SAFETY: The context is open.
        let pd = created("ibv_alloc_pd", unsafe { (library.ibv_alloc_pd)(context) })?;
        Ok(Rc::new(Self {
            host,
            library,
            context,
            pd,
        }))
    }

    /// Waits for an asynchronous event, and returns its kind and the object that it names.
    pub fn next_event(&self) -> Result<(u32, Handle)> {
        // SAFETY: The context is open, and owns the descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) };
        ensure!(system::readable(events, PATIENCE), "no asynchronous event");
        let mut event = ffi::AsyncEvent {
            element: null_mut(),
            kind: 0,
        };
        // SAFETY: The context is open, and `event` is valid for the write.
        unsafe {
            let errno = (self.library.ibv_get_async_event)(self.context, &mut event);
            done("ibv_get_async_event", errno)?;
            (self.library.ibv_ack_async_event)(&mut event);
        }
        Ok((event.kind, event.element))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: Every child holds a reference to the domain, so none is left.
        unsafe {
            destroyed("PD", (self.library.ibv_dealloc_pd)(self.pd));
            destroyed("context", (self.library.ibv_close_device)(self.context));
        }
    }
}

/// A completion queue with a channel of its own.
pub struct Cq {
    domain: Rc<Domain>,
    channel: *mut ffi::Channel,
    raw: Handle,
}

impl Cq {
    fn new(domain: &Rc<Domain>) -> Result<Self> {
        let (library, context) = (domain.library, domain.context);
        // SAFETY: The context is open.
        let channel = unsafe { (library.ibv_create_comp_channel)(context) };
        let channel = created("ibv_create_comp_channel", channel)?;
        let entries = 2 * QUEUE_DEPTH as c_int;
        // SAFETY: The context and the channel are open.
        let raw = unsafe { (library.ibv_create_cq)(context, entries, null_mut(), channel, 0) };
        Ok(Self {
            domain: domain.clone(),
            channel,
            raw: created("ibv_create_cq", raw)?,
        })
    }

    fn poll(&self) -> Result<Option<Completion>> {
        let mut completion = Completion::default();
        // SAFETY: The CQ is alive, and there is room for the one completion asked for.
        let count = unsafe { ((*self.domain.context).poll_cq)(self.raw, 1, &mut completion) };
        ensure!(count >= 0, "ibv_poll_cq: {count}");
        Ok((count == 1).then_some(completion))
    }

    /// Polls until there is a completion.
    fn next(&self) -> Result<Completion> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            ensure!(Instant::now() < deadline, "no completion");
            // Spinning would take the host's CPU from the model.
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Takes the next completion, which must be of that request and have that status.
    pub fn expect(&self, id: u64, status: u32) -> Result<Completion> {
        let wanted = || format!("expected request {id} to end with status {status}");
        let found = self.next().with_context(wanted)?;
        let matches = (found.id, found.status) == (id, status);
        ensure!(matches, "{}, but got {found:x?}", wanted());
        Ok(found)
    }

    pub fn expect_empty(&self) -> Result<()> {
        let found = self.poll()?;
        ensure!(found.is_none(), "unexpected {found:x?}");
        Ok(())
    }

    pub fn arm(&self) -> Result<()> {
        // SAFETY: The CQ is alive.
        let errno = unsafe { ((*self.domain.context).req_notify_cq)(self.raw, 0) };
        done("ibv_req_notify_cq", errno)
    }

    /// Takes a completion event, if one comes within `timeout`.
    pub fn take_event(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: The channel is open, and owns the descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*self.channel).fd) };
        if !system::readable(events, timeout) {
            return Ok(false);
        }
        let (library, mut cq, mut cookie) = (self.domain.library, null_mut(), null_mut());
        // SAFETY: The channel is open, and both results are valid for the write.
        let errno = unsafe { (library.ibv_get_cq_event)(self.channel, &mut cq, &mut cookie) };
        done("ibv_get_cq_event", errno)?;
        assert_eq!(cq, self.raw);
        // SAFETY: The CQ is alive.
        unsafe { (library.ibv_ack_cq_events)(cq, 1) };
        Ok(true)
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let library = self.domain.library;
        // SAFETY: The QP that owns this CQ has been destroyed.
        unsafe {
            destroyed("CQ", (library.ibv_destroy_cq)(self.raw));
            destroyed("channel", (library.ibv_destroy_comp_channel)(self.channel));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rc = 2,
    Uc = 3,
}

impl Transport {
    pub fn opcodes(self) -> &'static [Opcode] {
        use Opcode::*;
        let all = &[Send, SendWithImmediate, Write, WriteWithImmediate, Read];
        match self {
            Self::Rc => all,
            Self::Uc => &all[..4],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Write = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    Read = 4,
}

impl Opcode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::SendWithImmediate => "send_imm",
            Self::Write => "write",
            Self::WriteWithImmediate => "write_imm",
            Self::Read => "read",
        }
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImmediate)
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendWithImmediate | Self::WriteWithImmediate)
    }
}

/// A send work request.
pub struct Request<'a> {
    pub id: u64,
    pub opcode: Opcode,
    pub flags: u32,
    pub local: &'a [Sge],
    /// The address and key of a write or a read.
    pub remote: (u64, u32),
    pub immediate: [u8; 4],
}

impl<'a> Request<'a> {
    /// A signalled request.
    pub fn new(id: u64, opcode: Opcode, local: &'a [Sge], remote: (u64, u32)) -> Self {
        Self {
            id,
            opcode,
            flags: ffi::SEND_SIGNALED,
            local,
            remote,
            immediate: [0xa1, 0xb2, 0xc3, id as u8],
        }
    }
}

/// The attributes of a connection that tests vary.
#[derive(Clone, Copy)]
pub struct Path {
    pub mtu_bytes: u32,
    pub first_psn: u32,
    pub retries: u8,
    /// 7 means without end.
    pub rnr_retries: u8,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            mtu_bytes: 1024,
            first_psn: 0x12_3456,
            retries: 7,
            rnr_retries: 7,
        }
    }
}

/// A queue pair with a CQ for each side.
pub struct Qp {
    pub raw: *mut ffi::Qp,
    pub domain: Rc<Domain>,
    pub sends: Cq,
    pub receives: Cq,
    pub transport: Transport,
}

impl Qp {
    pub fn new(domain: &Rc<Domain>, transport: Transport) -> Result<Self> {
        let (sends, receives) = (Cq::new(domain)?, Cq::new(domain)?);
        let mut attributes = ffi::QpInitAttr {
            qp_context: null_mut(),
            send_cq: sends.raw,
            recv_cq: receives.raw,
            srq: null_mut(),
            cap: ffi::QpCap {
                max_send_wr: QUEUE_DEPTH,
                max_recv_wr: QUEUE_DEPTH,
                max_send_sge: MAX_SGES,
                max_recv_sge: MAX_SGES,
                max_inline_data: 0,
            },
            qp_type: transport as u32,
            sq_sig_all: 0,
        };
        // SAFETY: The PD and both CQs are alive.
        let raw = unsafe { (domain.library.ibv_create_qp)(domain.pd, &mut attributes) };
        Ok(Self {
            raw: created("ibv_create_qp", raw)?,
            domain: domain.clone(),
            sends,
            receives,
            transport,
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: The QP is alive.
        unsafe { (*self.raw).number }
    }

    fn modify(&self, attributes: &mut ffi::QpAttr, state: u32, fields: c_int) -> Result<()> {
        attributes.qp_state = state;
        let fields = fields | mask::STATE;
        // SAFETY: The QP is alive.
        let errno = unsafe { (self.domain.library.ibv_modify_qp)(self.raw, attributes, fields) };
        done("ibv_modify_qp", errno).with_context(|| format!("entering state {state}"))
    }

    /// Enters a state that takes no attributes.
    pub fn enter(&self, state: u32) -> Result<()> {
        self.modify(&mut ffi::QpAttr::default(), state, 0)
    }

    /// Goes from RESET to RTS.
    pub fn connect(&self, peer: &Self, path: Path) -> Result<()> {
        let mut attributes = ffi::QpAttr {
            path_mtu: path.mtu_bytes.ilog2() - 7,
            rq_psn: path.first_psn,
            sq_psn: path.first_psn,
            dest_qp_num: peer.number(),
            qp_access_flags: ffi::access::REMOTE_WRITE | ffi::access::REMOTE_READ,
            ah_attr: ffi::AhAttr {
                dgid: gid_of(peer.domain.host.address),
                sgid_index: self.domain.host.gid_index,
                hop_limit: 64,
                is_global: 1,
                port_num: 1,
                ..Default::default()
            },
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 14,
            port_num: 1,
            timeout: 14,
            retry_cnt: path.retries,
            rnr_retry: path.rnr_retries,
            ..Default::default()
        };
        let init = mask::PKEY_INDEX | mask::PORT | mask::ACCESS_FLAGS;
        let mut receive = mask::AV | mask::PATH_MTU | mask::DEST_QPN | mask::RQ_PSN;
        let mut send = mask::SQ_PSN;
        if self.transport == Transport::Rc {
            receive |= mask::MAX_DEST_RD_ATOMIC | mask::MIN_RNR_TIMER;
            send |= mask::TIMEOUT | mask::RETRY_CNT | mask::RNR_RETRY | mask::MAX_QP_RD_ATOMIC;
        }
        self.modify(&mut attributes, state::INIT, init)?;
        self.modify(&mut attributes, state::RTR, receive)?;
        self.modify(&mut attributes, state::RTS, send)
    }

    pub fn post_send(&self, request: &Request<'_>) -> Result<()> {
        let request = ffi::SendWr {
            id: request.id,
            next: null(),
            sg_list: request.local.as_ptr(),
            num_sge: request.local.len() as c_int,
            opcode: request.opcode as u32,
            flags: request.flags,
            immediate: request.immediate,
            remote_address: request.remote.0,
            rkey: request.remote.1,
            other_opcodes: [0; 19],
        };
        // SAFETY: The QP is alive, and the provider copies the request before it returns.
        let errno = unsafe { ((*self.domain.context).post_send)(self.raw, &request, &mut null()) };
        done("ibv_post_send", errno)
    }

    pub fn post_receive(&self, id: u64, buffers: &[Sge]) -> Result<()> {
        let request = ffi::RecvWr {
            id,
            next: null(),
            sg_list: buffers.as_ptr(),
            num_sge: buffers.len() as c_int,
        };
        // SAFETY: The QP is alive, and the provider copies the request before it returns.
        let errno = unsafe { ((*self.domain.context).post_recv)(self.raw, &request, &mut null()) };
        done("ibv_post_recv", errno)
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        let destroy = self.domain.library.ibv_destroy_qp;
        // SAFETY: The QP is alive, and is not used again.
        destroyed("QP", unsafe { destroy(self.raw) });
    }
}
