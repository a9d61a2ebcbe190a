// SPDX-License-Identifier: GPL-2.0

//! The part of libibverbs's 64-bit ABI that the tests call.
//!
//! The library is opened at run time, so the selftests build without its
//! headers and one binary serves every release of rdma-core.

use std::ffi::{c_char, c_int, c_uint, c_void, CStr};
use std::mem::{offset_of, size_of, transmute};
use std::sync::OnceLock;

/// An object whose fields the tests do not read.
pub type Handle = *mut c_void;

#[repr(C)]
pub struct Context {
    device: Handle,
    ops_before_poll: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(Handle, c_int, *mut Completion) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Handle, c_int) -> c_int,
    ops_before_post: [usize; 12],
    pub post_send: unsafe extern "C" fn(*mut Qp, *const SendWr, *mut *const SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut Qp, *const RecvWr, *mut *const RecvWr) -> c_int,
    ops_after_post: [usize; 5],
    cmd_fd: c_int,
    pub async_fd: c_int,
}

/// The device-memory operations of `struct verbs_context`, which grows
/// downwards from the context that it ends with.
#[repr(C)]
pub struct DeviceMemoryOps {
    pub reg_dm_mr: unsafe extern "C" fn(Handle, Handle, u64, usize, c_uint) -> *mut Mr,
    pub alloc_dm: unsafe extern "C" fn(*mut Context, *const DeviceMemoryAttr) -> Handle,
    pub free_dm: unsafe extern "C" fn(Handle) -> c_int,
}

/// How far [`DeviceMemoryOps`] lies below the [`Context`].
pub const DEVICE_MEMORY_OPS_OFFSET: usize = 264;

#[repr(C)]
#[derive(Default)]
pub struct DeviceMemoryAttr {
    pub length: usize,
    pub log_align_req: u32,
    pub comp_mask: u32,
}

#[repr(C)]
pub struct Channel {
    context: Handle,
    pub fd: c_int,
}

#[repr(C)]
pub struct Mr {
    owner_and_range: [usize; 4],
    handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Qp {
    owners: [usize; 6],
    handle: u32,
    pub number: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: Handle,
    pub send_cq: Handle,
    pub recv_cq: Handle,
    pub srq: Handle,
    pub cap: QpCap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct AhAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub infiniband_only: [u8; 6],
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct QpAttr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    pub path_mtu: c_uint,
    pub path_mig_state: c_uint,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: c_uint,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct SendWr {
    pub id: u64,
    pub next: *const SendWr,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub flags: c_uint,
    pub immediate: [u8; 4],
    pub remote_address: u64,
    pub rkey: u32,
    pub other_opcodes: [u32; 19],
}

#[repr(C)]
pub struct RecvWr {
    pub id: u64,
    pub next: *const RecvWr,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Debug, Default)]
pub struct Completion {
    pub id: u64,
    pub status: c_uint,
    pub opcode: c_uint,
    pub vendor_error: u32,
    pub length: u32,
    pub immediate: [u8; 4],
    pub qp_number: u32,
    source_qp: u32,
    pub flags: c_uint,
    infiniband_only: [u8; 6],
}

#[repr(C)]
pub struct AsyncEvent {
    pub element: Handle,
    pub kind: c_uint,
}

const _: () = {
    assert!(offset_of!(Context, poll_cq) == 96);
    assert!(offset_of!(Context, post_send) == 208);
    assert!(offset_of!(Context, async_fd) == 268);
    assert!(offset_of!(Qp, number) == 52);
    assert!(offset_of!(AhAttr, port_num) == 30);
    assert!(offset_of!(QpAttr, port_num) == 129);
    assert!(size_of::<QpAttr>() == 144);
    assert!(size_of::<QpInitAttr>() == 64);
    assert!(size_of::<SendWr>() == 128);
    assert!(size_of::<Completion>() == 48);
};

pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 1 << 1;
    pub const REMOTE_READ: u32 = 1 << 2;
    pub const ZERO_BASED: u32 = 1 << 5;
    pub const ALL: u32 = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ;
}

pub mod state {
    pub const RESET: u32 = 0;
    pub const INIT: u32 = 1;
    pub const RTR: u32 = 2;
    pub const RTS: u32 = 3;
    pub const ERROR: u32 = 6;
}

pub mod mask {
    pub const STATE: i32 = 1;
    pub const ACCESS_FLAGS: i32 = 1 << 3;
    pub const PKEY_INDEX: i32 = 1 << 4;
    pub const PORT: i32 = 1 << 5;
    pub const AV: i32 = 1 << 7;
    pub const PATH_MTU: i32 = 1 << 8;
    pub const TIMEOUT: i32 = 1 << 9;
    pub const RETRY_CNT: i32 = 1 << 10;
    pub const RNR_RETRY: i32 = 1 << 11;
    pub const RQ_PSN: i32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: i32 = 1 << 13;
    pub const MIN_RNR_TIMER: i32 = 1 << 15;
    pub const SQ_PSN: i32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: i32 = 1 << 17;
    pub const DEST_QPN: i32 = 1 << 20;
}

pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOCAL_LENGTH: u32 = 1;
    pub const LOCAL_PROTECTION: u32 = 4;
    pub const FLUSHED: u32 = 5;
    pub const LOCAL_ACCESS: u32 = 8;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const REMOTE_OPERATION: u32 = 11;
    pub const RETRIES_EXCEEDED: u32 = 12;
    pub const RNR_RETRIES_EXCEEDED: u32 = 13;
}

pub const SEND_FENCE: u32 = 1;
pub const SEND_SIGNALED: u32 = 1 << 1;
pub const WC_WITH_IMM: u32 = 1 << 1;
pub const EVENT_QP_FATAL: u32 = 1;

macro_rules! library {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn load() -> Option<Library> {
            // SAFETY: The name is a C string, and the library is never unloaded.
            let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
            if library.is_null() {
                return None;
            }
            let find = |name: &str| {
                let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
                // SAFETY: `library` is open and `name` is a C string.
                let symbol = unsafe { libc::dlsym(library, name.as_ptr()) };
                (!symbol.is_null()).then_some(symbol)
            };
            Some(Library {
                $($name: {
                    let symbol = find(concat!(stringify!($name), "\0"))?;
                    // SAFETY: <infiniband/verbs.h> declares the symbol with this type.
                    unsafe {
                        transmute::<Handle, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                            symbol,
                        )
                    }
                },)*
            })
        }
    };
}

library! {
    ibv_get_device_list: fn(*mut c_int) -> *mut Handle;
    ibv_free_device_list: fn(*mut Handle);
    ibv_get_device_name: fn(Handle) -> *const c_char;
    ibv_open_device: fn(Handle) -> *mut Context;
    ibv_close_device: fn(*mut Context) -> c_int;
    ibv_get_async_event: fn(*mut Context, *mut AsyncEvent) -> c_int;
    ibv_ack_async_event: fn(*mut AsyncEvent);
    ibv_alloc_pd: fn(*mut Context) -> Handle;
    ibv_dealloc_pd: fn(Handle) -> c_int;
    ibv_reg_mr_iova2: fn(Handle, *mut u8, usize, u64, c_uint) -> *mut Mr;
    ibv_reg_dmabuf_mr: fn(Handle, u64, usize, u64, c_int, c_uint) -> *mut Mr;
    ibv_dereg_mr: fn(*mut Mr) -> c_int;
    ibv_create_comp_channel: fn(*mut Context) -> *mut Channel;
    ibv_destroy_comp_channel: fn(*mut Channel) -> c_int;
    ibv_create_cq: fn(*mut Context, c_int, Handle, *mut Channel, c_int) -> Handle;
    ibv_destroy_cq: fn(Handle) -> c_int;
    ibv_get_cq_event: fn(*mut Channel, *mut Handle, *mut Handle) -> c_int;
    ibv_ack_cq_events: fn(Handle, c_uint);
    ibv_create_qp: fn(Handle, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp: fn(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp: fn(*mut Qp) -> c_int;
}

/// The system's libibverbs, if it has one.
pub fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref()
}
