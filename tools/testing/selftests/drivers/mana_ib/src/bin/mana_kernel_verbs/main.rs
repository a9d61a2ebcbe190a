// SPDX-License-Identifier: GPL-2.0

//! The verbs that only kernel users reach: DMA MRs, kernel CQs, UD QPs and address handles.

mod completions;
mod posting;
mod removal;
mod states;
mod traffic;

use std::process::ExitCode;

use mana_selftests::kverbs::{self, Endpoint, Peer, Shape};
use mana_selftests::{kernel, ktap, Model, Result};

/// The length of a message whose length does not matter.
const SHORT: u32 = 48;

/// A QP that sends to a QP of the second adapter.
struct Link {
    from: Endpoint,
    to: Endpoint,
    peer: Peer,
    /// The sender's adapter.
    model: Model,
}

impl Link {
    fn new(shape: Shape) -> Result<Self> {
        let model = Model::adapter(0)?;
        let (from, to) = (Endpoint::new(0, shape)?, Endpoint::new(1, shape)?);
        let peer = from.reach(&to, true)?;
        Ok(Self {
            from,
            to,
            peer,
            model,
        })
    }

    fn transfer(&self, ids: std::ops::Range<u32>) -> Result<()> {
        let transferred = self.from.transfer(&self.to, &self.peer, ids, SHORT);
        transferred.map(drop)
    }

    fn post(&self, ids: std::ops::Range<u32>) -> Result<()> {
        let sends = self.from.sends(ids, SHORT, &self.peer)?;
        self.from.qp.post_send(&sends)?;
        Ok(())
    }

    fn wait_until_sent(&self) -> Result<()> {
        kverbs::wait_until_idle(&self.from.device)
    }

    /// Keeps the device from reading the sender's queue, until [`Link::release`].
    fn stall(&self) -> Result<()> {
        let request = format!("stall qpn={}", self.from.qp.number);
        self.model.ask(&request).map(drop)
    }

    fn release(&self) -> Result<()> {
        self.model.ask("stall state=off").map(drop)
    }
}

/// Runs `action` and fails if the kernel warns meanwhile, as it does with the C driver.
fn without_warning<T>(action: impl FnOnce() -> T) -> Result<T> {
    if !kernel::is_rust_driver() {
        kernel::expect_report("WARNING|UBSAN");
    }
    let mut log = kernel::Log::watch()?;
    let result = action();
    let warning = log
        .take()?
        .into_iter()
        .find(|line| line.contains("WARNING"));
    warning.map_or(Ok(result), |line| Err(anyhow::anyhow!(line)))
}

fn main() -> ExitCode {
    let topics = [
        traffic::tests(),
        posting::tests(),
        completions::tests(),
        states::tests(),
        removal::tests(),
    ];
    ktap::run(topics.into_iter().flatten().collect())
}
