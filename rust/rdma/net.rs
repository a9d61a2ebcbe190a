// SPDX-License-Identifier: GPL-2.0

//! The little that an RDMA driver needs to know about a network device.

use crate::sys;
use kernel::types::Opaque;

/// A `struct net_device`.
#[repr(transparent)]
pub struct NetDevice(Opaque<sys::net_device>);

impl NetDevice {
    /// Borrows a network device.
    ///
    /// # Safety
    ///
    /// `raw` must point to a network device that is not freed during `'a`.
    pub unsafe fn from_raw<'a>(raw: *mut sys::net_device) -> &'a Self {
        // SAFETY: `Self` is a transparent wrapper, and the caller vouches for the lifetime.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    pub fn as_raw(&self) -> *mut sys::net_device {
        self.0.get()
    }

    /// The largest IP packet, in bytes.
    pub fn mtu(&self) -> u32 {
        // SAFETY: The device is valid, and its MTU may be read without a lock.
        unsafe { sys::rdma_rs_netdev_mtu(self.as_raw()) }
    }

    /// Whether the device is up and has a carrier.
    pub fn is_up(&self) -> bool {
        // SAFETY: The device is valid, and both states are atomic bits.
        unsafe { sys::rdma_rs_netdev_is_up(self.as_raw()) }
    }

    /// The link's speed in Mb/s, or zero if it is unknown. Takes the RTNL lock.
    pub fn speed(&self) -> u32 {
        // SAFETY: The device is valid; the helper checks under the lock that it is registered.
        unsafe { sys::rdma_rs_netdev_speed(self.as_raw()) }
    }
}
