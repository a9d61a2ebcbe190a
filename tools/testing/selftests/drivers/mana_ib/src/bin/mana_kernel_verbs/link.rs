// SPDX-License-Identifier: GPL-2.0

//! The pair of QPs that most of these tests use, and a watch on the kernel's log.

use std::ops::Range;

use mana_selftests::kverbs::{self, Endpoint, Peer, Shape};
use mana_selftests::{bail, kernel, Model, Result};

/// The length of a message whose length does not matter.
pub const SHORT: u32 = 48;

/// A QP that sends to a QP of the second adapter.
pub struct Link {
    pub from: Endpoint,
    pub to: Endpoint,
    pub peer: Peer,
    /// The sender's adapter.
    pub model: Model,
}

impl Link {
    pub fn new(shape: Shape) -> Result<Self> {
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

    pub fn transfer(&self, ids: Range<u32>) -> Result<()> {
        let transferred = self.from.transfer(&self.to, &self.peer, ids, SHORT);
        transferred.map(drop)
    }

    pub fn post(&self, ids: Range<u32>) -> Result<()> {
        let sends = self.from.sends(ids, SHORT, &self.peer)?;
        self.from.qp.post_send(&sends)?;
        Ok(())
    }

    pub fn wait_until_sent(&self) -> Result<()> {
        kverbs::wait_until_idle(&self.from.device)
    }

    /// Keeps the device from reading the sender's queue, until [`Link::release`].
    pub fn stall(&self) -> Result<()> {
        let request = format!("stall qpn={}", self.from.qp.number);
        self.model.ask(&request).map(drop)
    }

    pub fn release(&self) -> Result<()> {
        self.model.ask("stall state=off").map(drop)
    }
}

/// Runs `action` and fails if the kernel warns meanwhile, as it does with the C driver.
pub fn without_warning<T>(action: impl FnOnce() -> T) -> Result<T> {
    const WARNINGS: [&str; 2] = ["WARNING", "UBSAN"];
    if !kernel::is_rust_driver() {
        kernel::expect_report(&WARNINGS.join("|"));
    }
    let mut log = kernel::Log::watch()?;
    let result = action();
    let is_warning = |line: &String| WARNINGS.iter().any(|word| line.contains(word));
    match log.take()?.into_iter().find(is_warning) {
        Some(warning) => bail!(warning),
        None => Ok(result),
    }
}
