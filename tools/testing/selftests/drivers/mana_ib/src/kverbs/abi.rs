// SPDX-License-Identifier: GPL-2.0

//! The ioctls of the test module, as `module/abi.h` defines them.

use std::fs::File;
use std::os::fd::AsRawFd;

use mana_verbs::uverbs::{Errno, Result};

const MAGIC: u32 = b'k' as u32;

/// The requests that take no pointer: an object's handle by value, or nothing.
#[derive(Clone, Copy)]
pub enum ByValue {
    Destroy = 12,
    DrainQp = 13,
    SendMad = 14,
    IsRemoving = 15,
}

impl ByValue {
    pub fn send(self, file: &File, handle: u32) -> Result<i32> {
        let code = libc::_IO(MAGIC, self as u32);
        // SAFETY: None of these requests takes a pointer.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), code, libc::c_ulong::from(handle)) })
    }
}

/// The argument of one ioctl. The size in its code keeps the two definitions in step.
///
/// # Safety
///
/// `CODE` must name an ioctl that writes only to `Self`, which must hold only integers, and to
/// memory that `Self` borrows mutably.
pub unsafe trait Request: Sized {
    const CODE: libc::Ioctl;

    /// Sends the request and returns it with the outputs filled in.
    fn send(mut self, file: &File) -> Result<Self> {
        // SAFETY: By the trait's contract, and `self` outlives the call.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), Self::CODE, &mut self) })?;
        Ok(self)
    }
}

macro_rules! requests {
    ($($type:ty = $direction:ident($number:literal);)*) => {$(
        // SAFETY: The module copies back no more than the size in the code. Only `Poll` has it
        // write elsewhere, to the slice that it borrows.
        unsafe impl Request for $type {
            const CODE: libc::Ioctl = libc::$direction::<Self>(MAGIC, $number);
        }
    )*};
}

requests! {
    Attach = _IOW(0);
    CreatePd = _IOWR(1);
    CreateCq = _IOWR(2);
    CreateQp = _IOWR(3);
    CreateAh = _IOW(4);
    CreateMadAgent = _IOW(5);
    ModifyQp = _IOW(6);
    QueryQp = _IOWR(7);
    Post<'_> = _IOWR(8);
    Poll<'_> = _IOWR(9);
    Arm = _IOWR(10);
    ReadEvents = _IOWR(11);
}

#[repr(C)]
pub struct Attach {
    pub device: [u8; 64],
    pub buffer_size: u32,
    pub hold_removal_ms: u32,
}

#[repr(C)]
pub struct CreatePd {
    pub handle: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct CreateCq {
    pub handle: u32,
    pub kind: u32,
    pub entries: u32,
}

/// The capacities of a QP.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caps {
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_sges: u32,
    pub recv_sges: u32,
}

#[repr(C)]
pub struct CreateQp {
    pub handle: u32,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub qp_type: u32,
    pub signal_all: u32,
    pub caps: Caps,
    pub number: u32,
}

/// The attributes of a UD QP. `mask` holds `qp_attr` bits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QpState {
    pub mask: u32,
    pub state: u32,
    pub qkey: u32,
    pub sq_psn: u32,
}

#[repr(C)]
pub struct ModifyQp(pub u32, pub QpState);

#[repr(C)]
pub struct QueryQp(pub u32, pub QpState);

/// What an address handle holds.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub gid: [u8; 16],
    pub mac: [u8; 6],
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub source_gid_index: u32,
}

#[repr(C)]
pub struct CreateAh {
    pub handle: u32,
    pub pd: u32,
    pub route: Route,
}

#[repr(C)]
pub struct CreateMadAgent {
    pub handle: u32,
    pub route: Route,
}

/// A part of the session's DMA buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    pub offset: u32,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Wr {
    pub id: u32,
    pub num_sge: u32,
    pub opcode: u32,
    pub flags: u32,
    pub ah: u32,
    pub remote_qp: u32,
    pub remote_qkey: u32,
}

#[repr(C)]
pub struct Post<'a> {
    wrs: u64,
    sges: u64,
    pub elapsed_ns: u64,
    qp: u32,
    num_wrs: u32,
    num_sges: u32,
    is_send: u32,
    pub result: i32,
    pub bad_wr: i32,
    lists: std::marker::PhantomData<&'a Wr>,
}

impl<'a> Post<'a> {
    pub fn new(qp: u32, is_send: bool, wrs: &'a [Wr], sges: &'a [Sge]) -> Self {
        Self {
            wrs: wrs.as_ptr() as u64,
            sges: sges.as_ptr() as u64,
            elapsed_ns: 0,
            qp,
            num_wrs: wrs.len() as u32,
            num_sges: sges.len() as u32,
            is_send: is_send.into(),
            result: 0,
            bad_wr: -1,
            lists: std::marker::PhantomData,
        }
    }
}

/// A work completion. A field that the driver did not set is full of 0xa5.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub qp: u32,
    pub src_qp: u32,
    pub flags: u32,
    pub pkey_index: u32,
    pub port: u32,
    pub sl: u32,
}

#[repr(C)]
pub struct Poll<'a> {
    wcs: u64,
    pub elapsed_ns: u64,
    cq: u32,
    count: u32,
    batch: u32,
    calls: u32,
    output: std::marker::PhantomData<&'a mut Completion>,
}

impl<'a> Poll<'a> {
    pub fn new(cq: u32, output: &'a mut [Completion], batch: u32, calls: u32) -> Self {
        Self {
            wcs: output.as_mut_ptr() as u64,
            elapsed_ns: 0,
            cq,
            count: output.len() as u32,
            batch,
            calls,
            output: std::marker::PhantomData,
        }
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }
}

#[repr(C)]
pub struct Arm {
    pub cq: u32,
    pub flags: u32,
    pub result: i32,
}

/// How often an object's callbacks have run.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// Notifications of a CQ, or MADs sent.
    pub completions: u32,
    /// Asynchronous events, or MADs that failed.
    pub errors: u32,
    /// Notifications that came inside a verb or inside one another.
    pub misplaced: u32,
}

#[repr(C)]
pub struct ReadEvents(pub u32, pub Events);
