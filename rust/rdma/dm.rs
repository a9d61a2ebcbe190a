// SPDX-License-Identifier: GPL-2.0

//! Memory on the device, and regions of it.

use crate::{
    device::provider,
    mr::{
        self,
        Access, //
    },
    object::{
        pointer,
        status,
        Object, //
    },
    pd,
    sys,
    udata,
    Destroy, //
};
use kernel::prelude::*;

/// The verbs of device memory.
pub trait Verbs: mr::Verbs {
    /// The driver's data for an allocation.
    type Dm: Destroy + Send + Sync + 'static;

    /// Allocates `length` bytes, aligned to two to the power of `log_alignment`.
    fn alloc_dm(&self, length: u64, log_alignment: u32) -> impl PinInit<Self::Dm, Error>;

    /// Registers `length` bytes of `dm` from `offset`, as a zero-based region.
    fn reg_dm_mr(
        &self,
        pd: &Self::Pd,
        dm: &Self::Dm,
        offset: u64,
        length: u64,
        access: Access,
    ) -> impl PinInit<Self::Mr, Error>;
}

type Dm<T> = Object<sys::ib_dm, <T as Verbs>::Dm>;

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.alloc_dm = Some(alloc_dm::<T>);
    ops.dealloc_dm = Some(dealloc_dm::<T>);
    ops.reg_dm_mr = Some(reg_dm_mr::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn alloc_dm<T: Verbs>(
    device: *mut sys::ib_device,
    _context: *mut sys::ib_ucontext,
    request: *mut sys::ib_dm_alloc_attr,
    bundle: *mut sys::uverbs_attr_bundle,
) -> *mut sys::ib_dm {
    pointer(|| {
        // SAFETY: Uverbs passes a registered device, its copy of the request and the verb's bundle.
        let (provider, request) = unsafe {
            udata::expect_none(sys::rdma_rs_bundle_udata(bundle))?;
            (provider::<T>(device), *request)
        };
        Dm::<T>::allocate(provider.alloc_dm(request.length, request.alignment))
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn dealloc_dm<T: Verbs>(
    dm: *mut sys::ib_dm,
    bundle: *mut sys::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The object comes from `alloc_dm`. Uverbs locks it exclusively, and `uverbs_free_dm`
    // does not touch it after success.
    status(|| unsafe {
        udata::expect_none(sys::rdma_rs_bundle_udata(bundle))?;
        Dm::<T>::try_destroy::<T>(dm, (*dm).uobject)?;
        Dm::<T>::free(dm);
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn reg_dm_mr<T: Verbs>(
    pd: *mut sys::ib_pd,
    dm: *mut sys::ib_dm,
    request: *mut sys::ib_dm_mr_attr,
    bundle: *mut sys::uverbs_attr_bundle,
) -> *mut sys::ib_mr {
    pointer(|| {
        // SAFETY: Uverbs holds both parents for reading until the verb returns, and they belong to
        // one file and so to one device.
        let ((provider, pd), dm, request) = unsafe {
            udata::expect_none(sys::rdma_rs_bundle_udata(bundle))?;
            (pd::parent::<T>(pd), Dm::<T>::data(dm), *request)
        };
        let access = Access(request.access_flags);
        mr::allocate::<T>(provider.reg_dm_mr(pd, dm, request.offset, request.length, access))
    })
}
