// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sends any uverbs request, valid or not. This is the layer for tests of the kernel driver.
//!
//! Requests and responses are the kernel's structures, handles are plain numbers, and nothing is
//! checked or released for you, except by closing the file.
//!
//! ```no_run
//! use mana_verbs::uverbs::{mana, *};
//!
//! # fn main() -> Result<()> {
//! // SAFETY: The only memory given to the device is a `Buffer`.
//! let file = unsafe { Uverbs::open("mana_0") }?;
//! let _context = file.get_context()?;
//! let pd_handle = file.send(&AllocPd::default())?.pd_handle;
//!
//! let ring = Buffer::new(4096)?;
//! let request = CreateCq { cqe: 64, ..Default::default() };
//! let input = mana::CreateCq { buf_addr: ring.addr(), ..Default::default() };
//! let mut output = mana::CreateCqResp::default();
//! let cq = file.call(&request).input(&input).output(&mut output).send()?;
//!
//! let faulty = file.call(&request).input(&input).fault(Fault::DriverOutput).send();
//! assert_eq!(faulty, Err(Errno::EFAULT));
//!
//! file.send(&DestroyCq { cq_handle: cq.cq_handle, ..Default::default() })?;
//! file.send(&DeallocPd { pd_handle })?;
//! # Ok(())
//! # }
//! ```

/// Defines kernel structures, each with its size in bytes. Fields default to zero unless given a
/// value.
macro_rules! structs {
    ($(
        $(#[$doc:meta])*
        $name:ident[$size:literal] { $($field:ident: $type:ty $(= $value:expr)?),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[allow(missing_docs, reason = "the fields are those of the kernel's header")]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($($field: $value,)?)* ..zerocopy::FromZeros::new_zeroed() }
            }
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

mod abi;
mod buffer;
mod consts;
mod events;
mod file;
mod ioctl;
pub mod mana;
mod request;
mod sysfs;

pub use abi::*;
pub use buffer::{Buffer, page_size};
pub use consts::*;
pub use events::EventFile;
pub use file::{Call, ContextInfo, DoorbellPage, Uverbs};
pub use ioctl::{Fault, Ioctl};
pub use nix::errno::Errno;
pub use request::*;
pub use sysfs::{Node, nodes};
pub use zerocopy::{FromBytes, IntoBytes};

/// The result of a request: its response, or the kernel's error number.
pub type Result<T> = std::result::Result<T, Errno>;

fn errno_of(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}
