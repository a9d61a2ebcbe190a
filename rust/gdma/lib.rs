// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for the GDMA transport that `mana.ko` offers to its auxiliary drivers.
//!
//! A [`Driver`] is given a [`Device`], through which it sends [`Command`]s, creates firmware
//! [`Object`]s and uses the adapter's queues, interrupts and ports.
//!
//! # Memory that the device can reach
//!
//! The device learns of memory only through a [`Region`] or a [`Ring`]. Every [`Object`] holds the
//! memory and the other objects that it was created from, and lets go of them only once firmware
//! has acknowledged its destruction. After any other outcome they go to the [`Quarantine`], which
//! is emptied when `mana.ko` tears the command channel down, as that stops all DMA.
//!
//! # What safety covers
//!
//! No use of this crate lets the processor touch freed memory, even if values are leaked or kept
//! past unbinding; such values only return [`ENODEV`]. What firmware makes of a command's bytes is
//! beyond Rust's sight, as with any bus address: a driver must name in [`Uses`] what a command
//! refers to, and give each [`Create`] command its true opposite.
//!
//! C header: [`include/net/mana/gdma.h`](srctree/include/net/mana/gdma.h)
//!
//! [`ENODEV`]: kernel::error::code::ENODEV

mod channel;
mod command;
mod cq;
mod cq_table;
mod device;
mod doorbell;
mod driver;
mod eq;
mod function;
mod mailbox;
mod object;
mod port;
mod quarantine;
mod record;
mod region;
mod ring;
mod wq;

pub use command::{
    Command,
    Failure,
    Recipient, //
};
pub use cq::{
    CompletionEntry,
    CompletionQueue, //
};
pub use cq_table::CqEvents;
pub use device::{
    Device,
    Kind,
    QueueId, //
};
pub use doorbell::UserDoorbell;
pub use driver::{
    Driver,
    Registration, //
};
pub use eq::EventHandler;
pub use object::{
    Create,
    Object,
    Uses, //
};
pub use port::{
    default_rss_key,
    Port,
    PortWatcher,
    Vport, //
};
pub use quarantine::Quarantine;
pub use region::{
    Region,
    UserMemory, //
};
pub use ring::Ring;
pub use wq::{
    WorkQueue,
    Wqe, //
};

use rdma_sys as sys;

/// The device's smallest page, whatever the kernel's page size.
pub const DEVICE_PAGE_SIZE: usize = 4096;

/// The bytes that precede the body of a [`Command`].
pub const REQUEST_HEADER_SIZE: usize = size_of::<command::RequestHeader>();

const __LOG_PREFIX: &[u8] = b"mana_ib\0";
