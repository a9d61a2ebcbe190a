// SPDX-License-Identifier: MIT OR Apache-2.0

//! RDMA verbs for the Microsoft Azure Network Adapter, without libibverbs.
//!
//! Objects are made through the kernel's uverbs file. Requests and completions then go straight
//! between the process and the adapter.
//!
//! ```no_run
//! use mana_verbs::*;
//!
//! # fn exchange(_: Endpoint) -> Endpoint { unimplemented!() }
//! # fn main() -> Result<()> {
//! let context = Context::open("mana_0")?;
//! let pd = context.alloc_pd()?;
//! let cq = context.create_cq(16, None)?;
//! let mut qp = pd.create_qp(&cq, &cq, &QpConfig::default())?;
//! qp.init(1, Access::empty())?;
//!
//! // Tell the peer who we are, by any other means, and learn who it is.
//! let gid = context.gid(1, 1)?;
//! let peer = exchange(Endpoint { gid: gid.address, qp_number: qp.number(), psn: 0 });
//! qp.connect(&Connection::new(gid.index, 0, peer))?;
//!
//! let mut message = pd.register(Buffer::new(5)?, Access::empty())?.into_slice();
//! message.write(0, b"hello");
//! qp.post_send([SendRequest::new(7, Operation::Send, [message])])?;
//!
//! let completion = loop {
//!     if let Some(completion) = cq.poll()? {
//!         break completion;
//!     }
//! };
//! assert_eq!((completion.id, completion.status), (7, Status::Success));
//! assert_eq!(completion.buffers[0].to_vec(), b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! # Ownership
//!
//! - An object borrows its parents, so it cannot outlive them. Dropping it destroys it.
//! - Posting a request moves its [`Slice`]s into the queue, and its [`Completion`] hands them back.
//!   In between, nothing can touch or free them.
//! - A [`CompletionQueue`] holds the slices of requests in flight, so their [`ProtectionDomain`]
//!   must outlive it: allocate the domain first.
//!
//! Memory safety rests on none of these destructors, so [`std::mem::forget`] only leaks. All memory
//! that the adapter can reach is a [`Buffer`], which is never lent out as a reference and never
//! goes back to the allocator. That also covers peers, which may write to a region at any time.
//!
//! Every object is [`Send`] and [`Sync`]. Posting and polling take the lock of the completion
//! queue concerned, so threads with queues of their own do not contend.

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod connection;
mod context;
mod cq;
mod error;
mod hw;
#[cfg(doctest)]
mod lifetime_rules;
mod memory;
mod qp;
mod queue;
pub mod uverbs;
mod work;

pub use connection::{Connection, Endpoint, Mtu, QpAttributes, QpState};
pub use context::{Context, DeviceAttributes, Event, Gid, ObjectId, PortAttributes, devices};
pub use cq::{CompletionChannel, CompletionQueue};
pub use error::{Error, PostError, Refusal, Result};
pub use memory::{Access, MemoryRegion, MemoryWindow, ProtectionDomain, Slice, WindowType};
pub use qp::{QpConfig, QueuePair, Transport, WqeLayout};
pub use uverbs::{Buffer, Errno};
pub use work::{
    Completion, CompletionKind, Operation, ReceiveRequest, RemoteAddress, SendRequest, Status,
};
