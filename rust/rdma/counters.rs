// SPDX-License-Identifier: GPL-2.0

//! Hardware counters, as shown in sysfs and by `rdma statistic`.

use crate::{
    device::provider,
    sys, //
};
use core::{
    ptr,
    slice, //
};
use kernel::{
    error::from_result,
    prelude::*, //
};

/// The name of a counter.
#[repr(transparent)]
pub struct Counter(sys::rdma_stat_desc);

impl Counter {
    /// Names a counter.
    pub const fn new(name: &'static CStr) -> Self {
        Self(sys::rdma_stat_desc {
            name: name.to_bytes_with_nul().as_ptr(),
            flags: 0,
            priv_: ptr::null(),
        })
    }
}

/// The verbs of counters.
pub trait Verbs: Send + Sync + Sized + 'static {
    /// The counters of each port.
    const PORT_COUNTERS: &'static [Counter];
    /// The counters of the whole device.
    const DEVICE_COUNTERS: &'static [Counter];

    /// Reads a port's counters, in the order of [`Self::PORT_COUNTERS`].
    fn read_port_counters(&self, port: u32, values: &mut [u64]) -> Result;
    /// Reads the device's counters, in the order of [`Self::DEVICE_COUNTERS`].
    fn read_device_counters(&self, values: &mut [u64]) -> Result;
}

pub(crate) fn install_port<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.alloc_hw_port_stats = Some(alloc_hw_port_stats::<T>);
    ops.get_hw_stats = Some(get_hw_stats::<T>);
}

pub(crate) fn install_device<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.alloc_hw_device_stats = Some(alloc_hw_device_stats::<T>);
    ops.get_hw_stats = Some(get_hw_stats::<T>);
}

fn allocate(counters: &'static [Counter]) -> *mut sys::rdma_hw_stats {
    let Ok(count) = c_int::try_from(counters.len()) else {
        return ptr::null_mut();
    };
    let lifespan = sys::RDMA_HW_STATS_DEFAULT_LIFESPAN as c_ulong;
    // SAFETY: `Counter` is a transparent wrapper, and the core keeps a pointer to a static array.
    unsafe { sys::rdma_alloc_hw_stats_struct(counters.as_ptr().cast(), count, lifespan) }
}

extern "C" fn alloc_hw_port_stats<T: Verbs>(
    _device: *mut sys::ib_device,
    _port: u32,
) -> *mut sys::rdma_hw_stats {
    allocate(T::PORT_COUNTERS)
}

extern "C" fn alloc_hw_device_stats<T: Verbs>(
    _device: *mut sys::ib_device,
) -> *mut sys::rdma_hw_stats {
    allocate(T::DEVICE_COUNTERS)
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn get_hw_stats<T: Verbs>(
    device: *mut sys::ib_device,
    stats: *mut sys::rdma_hw_stats,
    port: u32,
    _index: c_int,
) -> c_int {
    from_result(|| {
        // SAFETY: `stats` comes from `allocate`, so it ends in that many zeroed values. The core
        // holds `stats->lock`, or has not yet published the structure.
        let (provider, count, values) = unsafe {
            let count = (*stats).num_counters;
            let values = (&raw mut (*stats).value).cast::<u64>();
            let values = slice::from_raw_parts_mut(values, count as usize);
            (provider::<T>(device), count, values)
        };
        match port {
            0 => provider.read_device_counters(values),
            _ => provider.read_port_counters(port, values),
        }?;
        Ok(count)
    })
}
