// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    context,
    device::provider,
    object::{
        status,
        Object, //
    },
    sys,
    udata::{
        self,
        User, //
    },
    Destroy, //
};
use kernel::prelude::*;

/// The verbs of protection domains.
pub trait Verbs: context::Verbs {
    /// The driver's data for a protection domain.
    type Pd: Destroy + Send + Sync + 'static;

    /// Creates a protection domain, for the kernel if there is no `user`.
    fn alloc_pd(&self, user: Option<User<'_, Self>>) -> impl PinInit<Self::Pd, Error>;
}

pub(crate) type Pd<T> = Object<sys::ib_pd, <T as Verbs>::Pd>;

/// Borrows the provider of a protection domain, and the domain's data.
///
/// # Safety
///
/// `pd` must be a protection domain on a device of `T` that the running verb holds for `'a`.
pub(crate) unsafe fn parent<'a, T: Verbs>(pd: *mut sys::ib_pd) -> (&'a T, &'a T::Pd) {
    // SAFETY: By the caller's promise.
    unsafe { (provider::<T>((*pd).device), Pd::<T>::data(pd)) }
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_pd = Pd::<T>::SIZE;
    ops.alloc_pd = Some(alloc_pd::<T>);
    ops.dealloc_pd = Some(dealloc_pd::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn alloc_pd<T: Verbs>(pd: *mut sys::ib_pd, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: The core allocated `size_ib_pd` bytes and set the device. It publishes them only
    // after success, and frees them only after `dealloc_pd` has succeeded.
    status(|| unsafe {
        let device = (*pd).device;
        Pd::<T>::init(pd, provider::<T>(device).alloc_pd(User::new(device, udata)))
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn dealloc_pd<T: Verbs>(pd: *mut sys::ib_pd, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: Uverbs locks the object exclusively, as a kernel owner must too, and
    // `ib_dealloc_pd_user` frees it after success.
    status(|| unsafe {
        udata::expect_none(udata)?;
        Pd::<T>::try_destroy::<T>(pd, (*pd).uobject)?;
        Pd::<T>::drop_data(pd);
        Ok(())
    })
}
