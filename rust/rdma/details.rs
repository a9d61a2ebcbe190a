// SPDX-License-Identifier: GPL-2.0

//! Driver-specific fields in the output of `rdma res show -dd`.

use crate::{
    object::status,
    sys, //
};
use kernel::{
    error::to_result,
    prelude::*, //
};

/// A table of named values that describes one object.
///
/// # Invariants
///
/// The pointer is a netlink message that this thread is filling.
pub struct Details(*mut sys::sk_buff);

impl Details {
    /// Adds a value.
    pub fn put(&mut self, name: &CStr, value: u32) -> Result {
        // SAFETY: The message is valid by the type invariant, and the name is copied into it.
        to_result(unsafe { sys::rdma_nl_put_driver_u32(self.0, name.as_char_ptr(), value) })
    }

    /// Adds to `message` the table that `fill` writes, or nothing if it fails.
    ///
    /// # Safety
    ///
    /// `message` must be the argument of a running `fill_res_*` callback.
    pub(crate) unsafe fn add(
        message: *mut sys::sk_buff,
        fill: impl FnOnce(&mut Self) -> Result,
    ) -> c_int {
        status(|| {
            // SAFETY: The core lends the message to the callback.
            let table = unsafe { sys::rdma_rs_details_start(message) };
            if table.is_null() {
                return Err(EMSGSIZE);
            }
            let filled = fill(&mut Self(message));
            // SAFETY: `table` is the attribute that was opened last in this message.
            unsafe { sys::rdma_rs_details_end(message, table, filled.is_ok()) };
            filled
        })
    }
}
