// SPDX-License-Identifier: GPL-2.0

//! Checks the effect of each device operation that user space can reach.

mod context;
mod counters;
mod cq;
mod device;
mod mr;
mod netdev;
mod operator;
mod port;
mod qp;
mod race;
mod raw;
mod rig;
mod rss;
mod udata;

use std::process::ExitCode;

fn main() -> ExitCode {
    let topics = [
        context::tests(),
        mr::tests(),
        cq::tests(),
        qp::tests(),
        udata::tests(),
        counters::tests(),
        raw::tests(),
        rss::tests(),
        race::tests(),
        operator::tests(),
        port::tests(),
        netdev::tests(),
        device::tests(),
    ];
    mana_selftests::ktap::run(topics.into_iter().flatten().collect())
}
