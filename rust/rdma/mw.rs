// SPDX-License-Identifier: GPL-2.0

//! Memory windows.

use crate::{
    c_enum,
    mr::Keys,
    object::{
        status,
        Object, //
    },
    pd,
    sys,
    udata,
    Destroy, //
};
use kernel::prelude::*;

c_enum! {
    /// How a window is bound.
    pub enum Type else EINVAL {
        /// By a verb.
        One = IB_MW_TYPE_1,
        /// By a work request.
        Two = IB_MW_TYPE_2,
    }
}

/// The verbs of memory windows.
pub trait Verbs: pd::Verbs {
    /// The driver's data for a window. Only its remote key is used.
    type Mw: Keys + Destroy + Send + Sync + 'static;

    /// Creates an unbound window.
    fn alloc_mw(&self, pd: &Self::Pd, kind: Type) -> impl PinInit<Self::Mw, Error>;
}

type Mw<T> = Object<sys::ib_mw, <T as Verbs>::Mw>;

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_mw = Mw::<T>::SIZE;
    ops.alloc_mw = Some(alloc_mw::<T>);
    ops.dealloc_mw = Some(dealloc_mw::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn alloc_mw<T: Verbs>(mw: *mut sys::ib_mw, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: `ib_uverbs_alloc_mw` allocated `size_ib_mw` bytes, set the type and the domain, and
    // holds the latter. It publishes the window only after success, and it is then freed only after
    // `dealloc_mw` has succeeded.
    status(|| unsafe {
        udata::expect_none(udata)?;
        let (provider, pd) = pd::parent::<T>((*mw).pd);
        Mw::<T>::init(mw, provider.alloc_mw(pd, (*mw).type_.try_into()?))?;
        (*mw).rkey = Mw::<T>::data(mw).rkey();
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn dealloc_mw<T: Verbs>(mw: *mut sys::ib_mw) -> c_int {
    // SAFETY: Uverbs locks the window exclusively, and `uverbs_dealloc_mw` frees it after success.
    status(|| unsafe {
        Mw::<T>::try_destroy::<T>(mw, (*mw).uobject)?;
        Mw::<T>::drop_data(mw);
        Ok(())
    })
}
