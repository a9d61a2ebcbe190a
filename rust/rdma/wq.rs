// SPDX-License-Identifier: GPL-2.0

//! Receive work queues, and the tables that spread packets over them.

use crate::{
    cq,
    object::{
        pointer,
        status,
        Object, //
    },
    pd, sys,
    udata::{
        self,
        User, //
    },
};
use core::{
    marker::PhantomData,
    slice, //
};
use kernel::prelude::*;

/// The verbs of work queues. They cannot be modified, and tables need nothing from the driver.
pub trait Verbs: pd::Verbs + cq::Verbs {
    /// The driver's data for a work queue.
    type Wq: Send + Sync + 'static;

    /// Creates a receive queue.
    fn create_wq(
        &self,
        request: Request<'_, Self>,
        user: User<'_, Self>,
    ) -> impl PinInit<Self::Wq, Error>;
}

/// What a new queue should be like.
pub struct Request<'a, T: Verbs> {
    /// Its protection domain.
    pub pd: &'a T::Pd,
    /// Where its completions go. Other queues may use the same one.
    pub cq: &'a T::Cq,
    /// The most outstanding requests.
    pub max_wr: u32,
    /// The most SGEs in a request.
    pub max_sge: u32,
}

/// An indirection table. One queue may fill several of its slots.
///
/// # Invariants
///
/// Each pointer is a work queue on a device of `T` that lives for `'a`.
pub struct Table<'a, T> {
    slots: &'a [*mut sys::ib_wq],
    _provider: PhantomData<fn(T) -> T>,
}

impl<T> Table<'_, T> {
    /// # Safety
    ///
    /// `table` must be null, or a table on a device of `T` that outlives the result.
    pub(crate) unsafe fn new(table: *mut sys::ib_rwq_ind_table) -> Option<Self> {
        (!table.is_null()).then(|| Self {
            // SAFETY: Uverbs bounds the size and fills every slot, and none of it changes later.
            // INVARIANT: A table holds a use count on each of its queues.
            slots: unsafe {
                slice::from_raw_parts((*table).ind_tbl, 1 << (*table).log_ind_tbl_size)
            },
            _provider: PhantomData,
        })
    }
}

impl<'a, T: Verbs> Table<'a, T> {
    /// The queue in each slot. The number of slots is a power of two.
    pub fn slots(&self) -> impl ExactSizeIterator<Item = &'a T::Wq> + Clone + use<'a, T> {
        // SAFETY: By the type invariant; every queue on the device comes from `create_wq::<T>`.
        self.slots.iter().map(|&wq| unsafe { Wq::<T>::data(wq) })
    }
}

type Wq<T> = Object<sys::ib_wq, <T as Verbs>::Wq>;

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.create_wq = Some(create_wq::<T>);
    ops.modify_wq = Some(modify_wq);
    ops.destroy_wq = Some(destroy_wq::<T>);
    ops.size_ib_rwq_ind_table = size_of::<sys::ib_rwq_ind_table>();
    ops.create_rwq_ind_table = Some(create_rwq_ind_table);
    ops.destroy_rwq_ind_table = Some(destroy_rwq_ind_table);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn create_wq<T: Verbs>(
    pd: *mut sys::ib_pd,
    attr: *mut sys::ib_wq_init_attr,
    udata: *mut sys::ib_udata,
) -> *mut sys::ib_wq {
    pointer(|| {
        // SAFETY: Uverbs holds the domain and the CQ for reading until the verb returns. They
        // belong to one file, and so to one device.
        let (attr, (provider, pd), cq, user) = unsafe {
            let attr = *attr;
            let cq = (!attr.cq.is_null()).then(|| cq::data::<T>(attr.cq));
            (
                attr,
                pd::parent::<T>(pd),
                cq,
                User::new((*pd).device, udata),
            )
        };
        if attr.wq_type != sys::IB_WQT_RQ || attr.create_flags != 0 {
            return Err(EOPNOTSUPP);
        }
        let request = Request {
            pd,
            cq: cq.ok_or(EINVAL)?,
            max_wr: attr.max_wr,
            max_sge: attr.max_sge,
        };
        Wq::<T>::allocate(provider.create_wq(request, user.ok_or(EOPNOTSUPP)?))
    })
}

extern "C" fn modify_wq(
    _wq: *mut sys::ib_wq,
    _attr: *mut sys::ib_wq_attr,
    _mask: u32,
    _udata: *mut sys::ib_udata,
) -> c_int {
    EOPNOTSUPP.to_errno()
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn destroy_wq<T: Verbs>(wq: *mut sys::ib_wq, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: The queue comes from `create_wq`. Uverbs locks it exclusively, no table holds it, and
    // `ib_destroy_wq_user` does not touch it after success.
    status(|| unsafe {
        udata::expect_none(udata)?;
        Wq::<T>::free(wq);
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call.
unsafe extern "C" fn create_rwq_ind_table(
    _table: *mut sys::ib_rwq_ind_table,
    _attr: *mut sys::ib_rwq_ind_table_init_attr,
    udata: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: Uverbs passes the verb's udata.
    status(|| unsafe { udata::expect_none(udata) })
}

extern "C" fn destroy_rwq_ind_table(_table: *mut sys::ib_rwq_ind_table) -> c_int {
    0
}
