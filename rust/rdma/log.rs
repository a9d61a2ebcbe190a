// SPDX-License-Identifier: GPL-2.0

//! Messages that user space can provoke, and that therefore must not flood the log.

use crate::sys;
use core::ptr::from_ref;
use kernel::{
    device::Device,
    fmt::Arguments, //
};

/// The C view of a device, which the `kernel` crate does not hand out.
pub fn raw_device(device: &Device) -> *mut sys::device {
    // CAST: `Device` is a transparent wrapper of an `Opaque<struct device>`.
    from_ref(device).cast_mut().cast()
}

/// Prints a line if dynamic debug is on for this module.
pub fn debug(device: &Device, message: Arguments<'_>) {
    // SAFETY: Both are valid for the call, and `%pA` takes a pointer to `Arguments`.
    unsafe { sys::rdma_rs_debug(raw_device(device), from_ref(&message).cast()) }
}

/// Prints a warning, unless there have been many lately.
pub fn warn_ratelimited(device: &Device, message: Arguments<'_>) {
    // SAFETY: Both are valid for the call, and `%pA` takes a pointer to `Arguments`.
    unsafe { sys::rdma_rs_warn_ratelimited(raw_device(device), from_ref(&message).cast()) }
}
