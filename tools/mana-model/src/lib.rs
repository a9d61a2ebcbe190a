// SPDX-License-Identifier: MIT OR Apache-2.0

//! A model of the Microsoft Azure Network Adapter (MANA), for testing its drivers.
//!
//! [`Model`] is the whole device side, with no threads or sockets: adapters on a wire, driven by
//! register accesses, control requests and the clock. [`Server`] connects it to QEMU.
//!
//! From the bottom up, the layers are guest memory and keys, queues, the Ethernet and RoCE
//! engines, commands and their channel, the adapter, and the wire.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod adapter;
mod args;
mod bytes;
mod channel;
mod command;
mod control;
mod doorbell;
mod engine;
mod ethernet;
mod fault;
mod findings;
mod ids;
mod keys;
mod memory;
mod net;
mod pcap;
mod pci;
mod queue;
mod roce;
mod schema;
mod server;
mod settings;
mod trace;
mod wire;

pub use server::Server;
pub use settings::AdapterSpec;
pub use wire::Model;
