// SPDX-License-Identifier: GPL-2.0

//! RDMA driver for the Microsoft Azure Network Adapter.
//!
//! Each PCI function gives two RDMA devices: `mana_N` for RoCE v2, and `manae_N` for raw Ethernet.
//! User space drives its own queues, so the work here is to create objects in firmware, and to run
//! the datagram queues of the kernel's connection manager.
//!
//! See `Documentation/infiniband/mana_rs/architecture.rst`.

#![forbid(unsafe_code)]
// A panic is a kernel bug, and most values here come from user space or from the device.
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

mod adapter;
mod ah;
mod context;
mod counters;
mod cq;
mod device;
mod dm;
mod fw;
mod mr;
mod mw;
mod pd;
mod port;
mod qp;
mod user_ring;
mod vport;
mod wq;

use device::ManaIb;
use kernel::{
    auxiliary,
    device::{
        Bound,
        Device, //
    },
    prelude::*,
    sync::Arc,
    InPlaceModule, //
};

kernel::auxiliary_device_table!(
    DEVICES,
    (),
    [
        (auxiliary::DeviceId::new(c"mana", c"rdma"), ()),
        (auxiliary::DeviceId::new(c"mana", c"eth"), ()),
    ]
);

impl gdma::Driver for ManaIb {
    const ID_TABLE: auxiliary::IdTable<()> = &DEVICES;

    fn probe(gdma: &Arc<gdma::Device>, parent: &Device<Bound>) -> Result {
        Self::register(gdma, parent)
    }
}

#[pin_data]
struct Module {
    #[pin]
    _driver: gdma::Registration<ManaIb>,
}

impl InPlaceModule for Module {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _driver <- gdma::Registration::new(<Self as kernel::ModuleMetadata>::NAME, module),
        })
    }
}

module! {
    type: Module,
    name: "mana_ib",
    description: "Microsoft Azure Network Adapter RDMA driver (Rust)",
    license: "GPL",
    imports_ns: ["NET_MANA"],
}
