// SPDX-License-Identifier: GPL-2.0

//! Work completions for kernel consumers.

use crate::{
    c_enum,
    qp::{
        Handle,
        Owner,
        RequestId,
        Side, //
    },
    sys, //
};
use core::{
    marker::PhantomData,
    mem, //
};

c_enum! {
    /// Why a work request failed.
    pub enum Status else EINVAL {
        /// The message did not fit the request's buffers.
        LocalLength = IB_WC_LOC_LEN_ERR,
        /// The device could not execute the request.
        LocalQpOperation = IB_WC_LOC_QP_OP_ERR,
        /// A buffer is not in a region that the QP may use.
        LocalProtection = IB_WC_LOC_PROT_ERR,
        /// A buffer's region does not allow the access.
        LocalAccess = IB_WC_LOC_ACCESS_ERR,
        /// The QP was in the error state.
        Flushed = IB_WC_WR_FLUSH_ERR,
        /// The QP cannot go on.
        Fatal = IB_WC_FATAL_ERR,
        /// Anything else.
        General = IB_WC_GENERAL_ERR,
    }
}

/// How a work request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A send succeeded.
    Sent,
    /// A datagram arrived, behind its 40-byte network header.
    Datagram {
        /// The bytes written, with that header.
        length: u32,
        /// The sender's QP number.
        source_qp: u32,
        /// Immediate data, as a number.
        immediate: Option<u32>,
    },
    /// The request failed.
    Failed {
        /// The reason, for the consumer.
        status: Status,
        /// The device's own code for it.
        vendor_error: u32,
    },
}

/// The end of one work request.
pub struct Completion {
    /// The request.
    pub request: RequestId,
    /// How it ended.
    pub outcome: Outcome,
}

/// A consumer's array of completions.
///
/// # Invariants
///
/// `array` is writable for `capacity` entries during `'a`, and the first `len` are written.
pub struct Completions<'a> {
    cq: *mut sys::ib_cq,
    array: *mut sys::ib_wc,
    capacity: usize,
    len: usize,
    /// Completions come in runs from one queue, which need only one look-up.
    last_owner: Option<Owner>,
    _array: PhantomData<&'a mut [sys::ib_wc]>,
}

impl Completions<'_> {
    /// # Safety
    ///
    /// `array` must be writable for `capacity` entries while the result lives.
    #[inline]
    pub(super) unsafe fn new(cq: *mut sys::ib_cq, array: *mut sys::ib_wc, capacity: usize) -> Self {
        Self {
            cq,
            array,
            capacity,
            len: 0,
            last_owner: None,
            _array: PhantomData,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no room for another completion.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Adds the completion of a request that was posted to `qp`.
    ///
    /// Consumers call through the request's identifier and the QP's pointer. So the completion is
    /// dropped if the request is another QP's, belongs on another CQ or has outlived its QP, as it
    /// is if there is no room.
    #[inline]
    pub fn push(&mut self, qp: &Handle, completion: Completion) {
        let Completion { request, outcome } = completion;
        let known = self.last_owner.filter(|owner| owner.also_owns(&request));
        self.last_owner = known.or_else(|| qp.owner_of(&request, self.cq));
        let Some(qp) = self.last_owner.filter(|_| !self.is_full()) else {
            return;
        };
        // SAFETY: The structure holds only integers and nullable pointers.
        let mut wc: sys::ib_wc = unsafe { mem::zeroed() };
        wc.__bindgen_anon_1.wr_id = request.wr_id();
        wc.qp = qp.raw;
        wc.port_num = qp.port;
        wc.opcode = match request.side() {
            Side::Send => sys::IB_WC_SEND,
            Side::Receive => sys::IB_WC_RECV,
        };
        match outcome {
            Outcome::Sent => {}
            Outcome::Datagram {
                length,
                source_qp,
                immediate,
            } => {
                wc.byte_len = length;
                wc.src_qp = source_qp;
                wc.wc_flags = sys::IB_WC_GRH as i32;
                if let Some(immediate) = immediate {
                    wc.wc_flags |= sys::IB_WC_WITH_IMM as i32;
                    wc.ex.imm_data = immediate.to_be();
                }
            }
            Outcome::Failed {
                status,
                vendor_error,
            } => {
                wc.status = status as u32;
                wc.vendor_err = vendor_error;
            }
        }
        // SAFETY: The array is not full, so this entry is within it.
        unsafe { self.array.add(self.len).write(wc) };
        self.len += 1;
    }
}
