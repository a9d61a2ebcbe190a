// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use crate::{
    device::Device,
    object::{
        pointer,
        status,
        Object, //
    },
    pd,
    sys,
    udata,
    umem::Source,
    Destroy, //
};
use core::ptr;
use kernel::prelude::*;

/// The verbs of memory regions.
pub trait Verbs: pd::Verbs {
    /// The driver's data for a memory region.
    type Mr: Keys + Destroy + Send + Sync + 'static;

    /// Creates the region through which a kernel consumer uses bus addresses.
    fn get_dma_mr(&self, pd: &Self::Pd, access: Access) -> impl PinInit<Self::Mr, Error>;

    /// Registers a process's memory, or part of a dma-buf.
    fn reg_user_mr(
        &self,
        device: &Device,
        pd: &Self::Pd,
        request: Request,
    ) -> impl PinInit<Self::Mr, Error>;
}

/// The keys by which work requests name a region.
pub trait Keys {
    /// The key for local access.
    fn lkey(&self) -> u32;
    /// The key for remote access.
    fn rkey(&self) -> u32;
}

/// What user space asks to register.
#[derive(Clone, Copy)]
pub struct Request {
    /// Where the memory is.
    pub source: Source,
    /// Its length in bytes.
    pub length: u64,
    /// The address by which work requests will name its first byte.
    pub iova: u64,
    /// What may be done with it.
    pub access: Access,
}

/// Access rights, possibly with bits that have no name here.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Access(pub(crate) u32);

impl Access {
    /// The device may write for local work requests.
    pub const LOCAL_WRITE: Self = Self(sys::IB_ACCESS_LOCAL_WRITE);
    /// Peers may write.
    pub const REMOTE_WRITE: Self = Self(sys::IB_ACCESS_REMOTE_WRITE);
    /// Peers may read.
    pub const REMOTE_READ: Self = Self(sys::IB_ACCESS_REMOTE_READ);
    /// Peers may use atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(sys::IB_ACCESS_REMOTE_ATOMIC);
    /// Windows may be bound to the region.
    pub const MW_BIND: Self = Self(sys::IB_ACCESS_MW_BIND);
    /// Addresses count from the start of the region.
    pub const ZERO_BASED: Self = Self(sys::IB_ZERO_BASED);

    /// The rights in either `self` or `other`.
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether every bit of `other` is in `self`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// These rights without the hints that a driver is free to ignore.
    pub const fn required(self) -> Self {
        Self(self.0 & !sys::IB_ACCESS_OPTIONAL)
    }

    /// The rights as `enum ib_access_flags`.
    pub const fn bits(self) -> u32 {
        self.0
    }
}

type Mr<T> = Object<sys::ib_mr, <T as Verbs>::Mr>;

/// Makes the core's object for a new region.
pub(crate) fn allocate<T: Verbs>(data: impl PinInit<T::Mr, Error>) -> Result<*mut sys::ib_mr> {
    let mr = Mr::<T>::allocate(data)?;
    // SAFETY: The object was just made, and the core has not seen it yet.
    unsafe {
        let data = Mr::<T>::data(mr);
        (*mr).lkey = data.lkey();
        (*mr).rkey = data.rkey();
    }
    Ok(mr)
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.get_dma_mr = Some(get_dma_mr::<T>);
    ops.reg_user_mr = Some(reg_user_mr::<T>);
    ops.reg_user_mr_dmabuf = Some(reg_user_mr_dmabuf::<T>);
    ops.dereg_mr = Some(dereg_mr::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn get_dma_mr<T: Verbs>(pd: *mut sys::ib_pd, access: c_int) -> *mut sys::ib_mr {
    // SAFETY: `__ib_alloc_pd` calls this with the domain that it has just created.
    let (provider, pd) = unsafe { pd::parent::<T>(pd) };
    pointer(|| allocate::<T>(provider.get_dma_mr(pd, Access(access as u32))))
}

/// # Safety
///
/// `pd` must be a domain on a device of `T` that the running verb holds.
unsafe fn register<T: Verbs>(
    pd: *mut sys::ib_pd,
    handle: *mut sys::ib_dmah,
    udata: *mut sys::ib_udata,
    request: Request,
) -> *mut sys::ib_mr {
    pointer(|| {
        if !handle.is_null() {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The verb holds the domain, and with it the device; the udata is its own or null.
        let (device, (provider, pd)) = unsafe {
            udata::expect_none(udata)?;
            (Device::from_raw((*pd).device), pd::parent::<T>(pd))
        };
        allocate::<T>(provider.reg_user_mr(device, pd, request))
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn reg_user_mr<T: Verbs>(
    pd: *mut sys::ib_pd,
    address: u64,
    length: u64,
    iova: u64,
    access: c_int,
    handle: *mut sys::ib_dmah,
    udata: *mut sys::ib_udata,
) -> *mut sys::ib_mr {
    let request = Request {
        source: Source::Virtual { address },
        length,
        iova,
        access: Access(access as u32),
    };
    // SAFETY: Uverbs holds the domain for reading until the verb returns.
    unsafe { register::<T>(pd, handle, udata, request) }
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn reg_user_mr_dmabuf<T: Verbs>(
    pd: *mut sys::ib_pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: c_int,
    handle: *mut sys::ib_dmah,
    bundle: *mut sys::uverbs_attr_bundle,
) -> *mut sys::ib_mr {
    let request = Request {
        source: Source::DmaBuf { fd, offset },
        length,
        iova,
        access: Access(access as u32),
    };
    // SAFETY: Uverbs holds the domain for reading until the verb returns.
    unsafe { register::<T>(pd, handle, sys::rdma_rs_bundle_udata(bundle), request) }
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn dereg_mr<T: Verbs>(mr: *mut sys::ib_mr, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: Every region comes from `allocate`. Uverbs locks it exclusively, as a kernel owner
    // must too, and `ib_dereg_mr_user` does not touch it after success. The union holds the user
    // object exactly when the caller is user space, which always passes a udata.
    status(|| unsafe {
        udata::expect_none(udata)?;
        let uobject = if udata.is_null() {
            ptr::null_mut()
        } else {
            (*mr).__bindgen_anon_1.uobject
        };
        Mr::<T>::try_destroy::<T>(mr, uobject)?;
        Mr::<T>::free(mr);
        Ok(())
    })
}
