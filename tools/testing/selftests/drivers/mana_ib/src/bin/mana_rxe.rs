// SPDX-License-Identifier: GPL-2.0

//! `rping` against the kernel's soft-RoCE, which shares no code with the driver or the model.
//!
//! It checks every frame's addresses, headers and ICRC.

use std::process::ExitCode;

use mana_selftests::ktap::{self, Test};
use mana_selftests::stock::{self, clients, Family, Host};
use mana_selftests::system::{self, Undo};
use mana_selftests::{device, note, skip, Device, Model, Result};

const RXE: &str = "rxe_peer";

fn rping(family: Family, mana_is_client: bool) -> Result<()> {
    Model::adapter(0)?;
    let Some(function) = device::pci_functions().into_iter().nth(1) else {
        skip!("needs a second adapter");
    };
    let is_roce = |name: &String| name.starts_with("mana.rdma.");
    if system::list(&function).iter().any(is_roce) {
        skip!("needs a second adapter with no RDMA function");
    }
    if system::run("modprobe rdma_rxe").is_err() {
        skip!("the kernel has no soft-RoCE");
    }

    let (beside, netdev) = (stock::beside(1), stock::netdev(1, 1)?);
    system::run(&format!(
        "{beside} rdma link add {RXE} type rxe netdev {netdev}"
    ))?;
    let _remove = Undo(|| {
        if let Err(error) = system::run(&format!("{beside} rdma link delete {RXE}")) {
            note!("{error:#}");
        }
    });
    let rxe = Device {
        name: RXE.into(),
        adapter: 1,
        function,
    };
    let (mana, rxe) = (Host::new(0, family)?, Host::on(rxe, family)?);
    match mana_is_client {
        true => clients::rping(&mana, &rxe).map(drop),
        false => clients::rping(&rxe, &mana).map(drop),
    }
}

fn main() -> ExitCode {
    ktap::run(vec![
        Test::new("rping_to_rxe_ipv4", || rping(Family::Ipv4, true)),
        Test::new("rping_from_rxe_ipv4", || rping(Family::Ipv4, false)),
        Test::new("rping_to_rxe_ipv6", || rping(Family::Ipv6, true)),
        Test::new("rping_from_rxe_ipv6", || rping(Family::Ipv6, false)),
    ])
}
