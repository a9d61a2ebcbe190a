// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for drivers of RoCE and raw Ethernet RDMA hardware.
//!
//! A driver has one *provider* type, which holds the state of one device and implements a `Verbs`
//! trait from each module here. [`Provider`] names the traits that every device needs; [`mw`],
//! [`dm`], [`wq`] and [`counters`] are switched on per device through [`device::Builder`].
//!
//! # Objects
//!
//! Each `Verbs` trait names the driver's data for one kind of object. The verb that creates the
//! object returns an initialiser for that data, and destroying the object drops it. Parents are
//! lent for the duration of a verb; what a child needs later, it copies or shares.
//!
//! # Concurrency
//!
//! The RDMA core serialises no verbs, so each takes `&self`. Only destruction is exclusive.
//!
//! # What safety covers
//!
//! Rust cannot see what a device does with an address that it is given. The addresses of user
//! memory therefore come only from the unsafe [`umem::Pages::addresses`], which leaves it to a bus
//! abstraction to keep the pages pinned while the device can reach them. Kernel consumers of the
//! verbs are C code, and are trusted to follow the core's rules.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

pub mod ah;
pub mod context;
pub mod counters;
pub mod cq;
pub mod details;
pub mod device;
pub mod dm;
pub mod fifo;
pub mod log;
pub mod mr;
pub mod mw;
pub mod net;
mod object;
pub mod pd;
pub mod port;
pub mod qp;
pub mod udata;
pub mod umem;
pub mod wq;

pub use object::Destroy;

use rdma_sys as sys;

/// A driver's state for one device, with the verbs that every device has.
pub trait Provider: device::Verbs + port::Verbs + mr::Verbs + qp::Verbs {}

impl<T: device::Verbs + port::Verbs + mr::Verbs + qp::Verbs> Provider for T {}

/// [`kernel::error::to_result`], but with no call for success.
#[inline]
pub fn to_result(status: kernel::ffi::c_int) -> kernel::error::Result {
    match status {
        0 => Ok(()),
        _ => kernel::error::to_result(status),
    }
}

/// Declares a Rust enum for some values of a C enum, with a conversion that refuses the others.
macro_rules! c_enum {
    (
        $(#[$meta:meta])*
        pub enum $name:ident else $error:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $value:ident,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $crate::sys::$value,)+
        }

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            fn try_from(value: u32) -> kernel::error::Result<Self> {
                match value {
                    $($crate::sys::$value => Ok(Self::$variant),)+
                    _ => Err(kernel::error::code::$error),
                }
            }
        }
    };
}
use c_enum;
