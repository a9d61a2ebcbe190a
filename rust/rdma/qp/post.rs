// SPDX-License-Identifier: GPL-2.0

//! The lists of work requests that kernel consumers post.
//!
//! A driver looks at the first request of a list and either accepts it, which moves the list on, or
//! returns an error. The consumer is then told which request was the first not to be accepted.

use super::{
    resolve,
    Handle,
    RequestId,
    Side,
    Type,
    Verbs, //
};
use crate::{
    ah::Ah,
    sys, //
};
use core::{
    marker::PhantomData,
    slice, //
};
use kernel::prelude::*;

/// One buffer of a work request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sge {
    /// Its address within the region.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The region's local key.
    pub key: u32,
}

static_assert!(size_of::<Sge>() == size_of::<sys::ib_sge>());
static_assert!(core::mem::offset_of!(Sge, key) == core::mem::offset_of!(sys::ib_sge, lkey));

/// # Safety
///
/// If `count` is positive, `list` must point to that many SGEs that do not change during `'a`.
#[inline]
unsafe fn sges<'a>(list: *const sys::ib_sge, count: c_int) -> Result<&'a [Sge]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the caller's promise; `Sge` has the layout of `ib_sge`.
        count => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
    }
}

/// The sends that have not been accepted yet.
///
/// # Invariants
///
/// `next` is null or starts a list that was posted to the QP of `handle`, on a device of `T`. The
/// list and its address handles stay as they are during `'a`.
pub struct Sends<'a, T> {
    next: *const sys::ib_send_wr,
    handle: &'a Handle,
    kind: Type,
    local_dma_key: u32,
    _provider: PhantomData<fn(T) -> T>,
}

impl<'a, T: Verbs> Sends<'a, T> {
    /// The first of them.
    #[inline]
    pub fn first(&mut self) -> Option<Send<'_, 'a, T>> {
        // SAFETY: By the type invariant.
        let raw = unsafe { self.next.as_ref() }?;
        Some(Send { raw, list: self })
    }

    /// The key under which the QP's protection domain reaches bus addresses.
    #[inline]
    pub fn local_dma_key(&self) -> u32 {
        self.local_dma_key
    }
}

/// Where a datagram goes.
pub struct Datagram<'a, T: Verbs> {
    /// The path.
    pub ah: &'a T::Ah,
    /// The peer's QP number.
    pub remote_qp: u32,
    /// The peer's Q_Key.
    pub remote_qkey: u32,
}

/// The first send of a list.
///
/// # Invariants
///
/// `raw` is what `list.next` points to.
pub struct Send<'l, 'a, T> {
    raw: &'l sys::ib_send_wr,
    list: &'l mut Sends<'a, T>,
}

impl<T: Verbs> Send<'_, '_, T> {
    /// The buffers.
    #[inline]
    pub fn sges(&self) -> Result<&[Sge]> {
        // SAFETY: A request's SGEs are part of the list, which stays as it is.
        unsafe { sges(self.raw.sg_list, self.raw.num_sge) }
    }

    #[inline]
    fn has(&self, flag: sys::ib_send_flags) -> bool {
        self.raw.send_flags & flag != 0
    }

    /// Whether success should be reported too.
    #[inline]
    pub fn is_signalled(&self) -> bool {
        self.has(sys::IB_SEND_SIGNALED)
    }

    /// Whether the peer should get an event.
    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.has(sys::IB_SEND_SOLICITED)
    }

    /// Whether earlier reads must finish first.
    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.has(sys::IB_SEND_FENCE)
    }

    /// The destination, if this is a plain send of registered memory on a datagram QP.
    #[inline]
    pub fn datagram(&self) -> Option<Datagram<'_, T>> {
        if !matches!(self.list.kind, Type::Ud | Type::Gsi)
            || self.raw.opcode != sys::IB_WR_SEND
            || self.has(sys::IB_SEND_INLINE)
        {
            return None;
        }
        // SAFETY: A send on such a QP is the start of an `ib_ud_wr`, whose address handle belongs
        // to the QP's device and outlives the call.
        unsafe {
            let request = self.list.next.cast::<sys::ib_ud_wr>();
            let ah = (*request).ah;
            (!ah.is_null()).then(|| Datagram {
                ah: Ah::<T>::data(ah),
                remote_qp: (*request).remote_qpn,
                remote_qkey: (*request).remote_qkey,
            })
        }
    }

    /// Takes on the duty to complete the request.
    #[inline]
    pub fn accept(self) -> RequestId {
        self.list.next = self.raw.next;
        // SAFETY: The union is eight bytes that are handed back as they are.
        let wr_id = unsafe { self.raw.__bindgen_anon_1.wr_id };
        self.list.handle.request_id(Side::Send, wr_id)
    }
}

/// The receives that have not been accepted yet.
///
/// # Invariants
///
/// `next` is null or starts a list that was posted to the QP of `handle`, and that stays as it is
/// during `'a`.
pub struct Receives<'a> {
    next: *const sys::ib_recv_wr,
    handle: &'a Handle,
}

impl<'a> Receives<'a> {
    /// The first of them.
    #[inline]
    pub fn first(&mut self) -> Option<Receive<'_, 'a>> {
        // SAFETY: By the type invariant.
        let raw = unsafe { self.next.as_ref() }?;
        Some(Receive { raw, list: self })
    }
}

/// The first receive of a list.
pub struct Receive<'l, 'a> {
    raw: &'l sys::ib_recv_wr,
    list: &'l mut Receives<'a>,
}

impl Receive<'_, '_> {
    /// The buffers.
    #[inline]
    pub fn sges(&self) -> Result<&[Sge]> {
        // SAFETY: A request's SGEs are part of the list, which stays as it is.
        unsafe { sges(self.raw.sg_list, self.raw.num_sge) }
    }

    /// Takes on the duty to complete the request.
    #[inline]
    pub fn accept(self) -> RequestId {
        self.list.next = self.raw.next;
        // SAFETY: The union is eight bytes that are handed back as they are.
        let wr_id = unsafe { self.raw.__bindgen_anon_1.wr_id };
        self.list.handle.request_id(Side::Receive, wr_id)
    }
}

/// Reports an error exactly if a request is left, since the consumer frees that one and the rest.
///
/// # Safety
///
/// `bad` must be writable.
#[inline]
unsafe fn finish<R>(result: Result, left: *const R, bad: *mut *const R) -> c_int {
    if left.is_null() {
        return 0;
    }
    // SAFETY: By the caller's promise.
    unsafe { bad.write(left) };
    result.err().unwrap_or(EINVAL).to_errno()
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
pub(super) unsafe extern "C" fn post_send<T: Verbs>(
    qp: *mut sys::ib_qp,
    first: *const sys::ib_send_wr,
    bad: *mut *const sys::ib_send_wr,
) -> c_int {
    // SAFETY: The caller of `ib_post_send` keeps the QP, which holds its domain, and the list for
    // the call. `ib_post_send` never passes a null `bad`.
    unsafe {
        let (provider, inner) = resolve::<T>(qp);
        let mut list = Sends {
            next: first,
            handle: &inner.handle,
            kind: inner.kind,
            local_dma_key: (*(*qp).pd).local_dma_lkey,
            _provider: PhantomData,
        };
        let result = provider.post_send(&inner.data, &mut list);
        finish(result, list.next, bad)
    }
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
pub(super) unsafe extern "C" fn post_recv<T: Verbs>(
    qp: *mut sys::ib_qp,
    first: *const sys::ib_recv_wr,
    bad: *mut *const sys::ib_recv_wr,
) -> c_int {
    // SAFETY: The caller of `ib_post_recv` keeps the QP and the list for the call. `ib_post_recv`
    // never passes a null `bad`.
    unsafe {
        let (provider, inner) = resolve::<T>(qp);
        let mut list = Receives {
            next: first,
            handle: &inner.handle,
        };
        let result = provider.post_recv(&inner.data, &mut list);
        finish(result, list.next, bad)
    }
}
