// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their registration.

mod capabilities;
mod registration;
mod sysfs;

pub use capabilities::Capabilities;
pub use registration::{
    Builder,
    Config,
    Ports,
    Registration, //
};
pub use sysfs::Attribute;

use crate::sys;
use kernel::{
    prelude::*,
    sync::{
        Arc,
        ArcBorrow, //
    },
    types::Opaque, //
};

/// What concerns a device as a whole.
#[vtable]
pub trait Verbs: Send + Sync + Sized + 'static {
    /// The driver's entry in `enum rdma_driver_id`, by which user space picks its library.
    const DRIVER_ID: u32;
    /// The version of the driver's user ABI.
    const ABI_VERSION: u32;
    /// Files to add to the device's sysfs folder.
    const ATTRIBUTES: &'static [Attribute<Self>] = &[];

    /// The device's identity and limits.
    fn query_device(&self) -> Capabilities;

    /// Called before the device is unregistered.
    ///
    /// Unregistering waits for the core's own sends, so a driver whose hardware may be gone must
    /// complete them here, and those posted later.
    fn quiesce(&self) {}
}

/// An RDMA device, as lent to a verb on the thread that runs it.
///
/// # Invariants
///
/// `ib_register_device` has set the DMA device, and unregistering has not finished.
#[repr(transparent)]
pub struct Device(Opaque<sys::ib_device>);

impl Device {
    /// # Safety
    ///
    /// A verb of the device must be running on this thread for all of `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *mut sys::ib_device) -> &'a Self {
        // SAFETY: `Self` is a transparent wrapper, and unregistering waits for running verbs.
        unsafe { &*raw.cast() }
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ib_device {
        self.0.get()
    }

    pub(crate) fn ports(&self) -> Arc<Ports> {
        // SAFETY: `Builder::register` stores the pointer before the core can call a verb, and the
        // `Allocation` that it came from is dropped only after `ib_unregister_device` has waited
        // for the last one.
        let ports: ArcBorrow<'_, Ports> = unsafe {
            ArcBorrow::from_raw((*self.as_raw().cast::<sys::rdma_rs_device>()).ports.cast())
        };
        ports.into()
    }
}

/// Borrows the provider of a device.
///
/// # Safety
///
/// `device` must have been registered with a `T`, and one of its callbacks must be running for all
/// of `'a`.
pub(crate) unsafe fn provider<'a, T>(device: *mut sys::ib_device) -> &'a T {
    // SAFETY: `Builder::register` stores the provider before the core can call back, and keeps it
    // until the device's `Allocation` is dropped, after which there are no callbacks.
    unsafe { &*(*device.cast::<sys::rdma_rs_device>()).provider.cast() }
}
