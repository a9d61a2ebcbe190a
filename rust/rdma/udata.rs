// SPDX-License-Identifier: GPL-2.0

//! The driver's own part of a request from user space, and of the response.
//!
//! Every verb follows the core's rules for extensible structures. A short request is
//! zero-extended, and a long one is refused unless its tail is zero. A response is cut or
//! zero-padded to the caller's buffer. Verbs that are not given a [`Request`] accept only zeroes,
//! and those not given a [`Response`] clear the buffer.

use crate::{
    context,
    device::Device,
    sys,
    to_result, //
};
use core::marker::PhantomData;
use kernel::prelude::*;
use zerocopy::Immutable;

/// What comes with a verb that user space has called.
pub struct User<'a, T: context::Verbs> {
    /// The device, for pinning memory.
    pub device: &'a Device,
    /// The caller's context.
    pub context: &'a T::Context,
    /// The driver's part of the request.
    pub request: Request<'a>,
    /// The driver's part of the response.
    pub response: Response<'a>,
}

impl<'a, T: context::Verbs> User<'a, T> {
    /// Returns `None` for a kernel caller.
    ///
    /// # Safety
    ///
    /// `device` must be a device of `T`. `udata` must be null, or belong to a verb that creates an
    /// object on that device and runs for all of `'a`.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        udata: *mut sys::ib_udata,
    ) -> Option<Self> {
        (!udata.is_null()).then(|| Self {
            // SAFETY: The device is registered while one of its verbs runs.
            device: unsafe { Device::from_raw(device) },
            // SAFETY: Allocating the user object has put the context in the verb's bundle, and
            // holds `hw_destroy_rwsem`, which keeps the context alive, until the verb returns.
            context: unsafe { context::data::<T>(sys::rdma_rs_udata_context(udata)) },
            request: Request(udata, PhantomData),
            response: Response(udata, PhantomData),
        })
    }
}

/// A request that can be read once, so that user space cannot change it after it was checked.
///
/// # Invariants
///
/// The pointer is the udata of a verb that runs on this thread for all of `'a`.
pub struct Request<'a>(*mut sys::ib_udata, PhantomData<&'a ()>);

impl Request<'_> {
    /// Whether the caller sent nothing, as a library from before the request existed does.
    pub fn is_empty(&self) -> bool {
        // SAFETY: Valid by the type invariant.
        unsafe { (*self.0).inlen == 0 }
    }

    /// Reads an `R`, whose oldest version had `min_size` bytes.
    pub fn read<R: FromBytes + IntoBytes>(self, min_size: usize) -> Result<R> {
        let mut request = R::new_zeroed();
        let bytes = request.as_mut_bytes();
        // SAFETY: The udata is valid by the type invariant, and the core writes no more than the
        // length that it is given.
        to_result(unsafe {
            sys::_ib_copy_validate_udata_in(
                self.0,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                min_size,
            )
        })?;
        Ok(request)
    }
}

/// A response that has yet to be sent.
///
/// # Invariants
///
/// The pointer is the udata of a verb that runs on this thread for all of `'a`.
#[must_use]
pub struct Response<'a>(*mut sys::ib_udata, PhantomData<&'a ()>);

impl Response<'_> {
    /// Wraps the udata of a verb that has no context yet.
    ///
    /// # Safety
    ///
    /// The type invariant must hold.
    pub(crate) unsafe fn new(udata: *mut sys::ib_udata) -> Self {
        Self(udata, PhantomData)
    }

    /// Copies `response` out. This can fault, so call it while dropping still undoes the verb.
    pub fn send<R: IntoBytes + Immutable + ?Sized>(self, response: &R) -> Result {
        let bytes = response.as_bytes();
        // SAFETY: The udata is valid by the type invariant, and the core reads no more than the
        // length that it is given.
        to_result(unsafe { sys::_ib_respond_udata(self.0, bytes.as_ptr().cast(), bytes.len()) })
    }
}

/// Applies the rules for a verb that has neither request nor response.
///
/// # Safety
///
/// `udata` must be null or belong to the running verb.
#[inline]
pub(crate) unsafe fn expect_none(udata: *mut sys::ib_udata) -> Result {
    // SAFETY: The core's checks take null or a valid udata.
    to_result(unsafe { sys::rdma_rs_udata_both_empty(udata) })
}
