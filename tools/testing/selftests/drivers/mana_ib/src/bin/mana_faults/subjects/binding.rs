// SPDX-License-Identifier: GPL-2.0

//! Probe and removal.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use mana_selftests::{system, Context, Device, Result};
use mana_verbs::uverbs::{self, Fault};

use super::{errno_of, Boxed, Subject};

/// Binding the driver to an auxiliary device, and unbinding it. It is bound again when dropped.
pub struct Binding {
    auxiliary: String,
    bind: File,
    unbind: File,
}

impl Binding {
    /// Takes the auxiliary device of an adapter whose name starts with `prefix`, still bound.
    pub fn new(adapter: u32, prefix: &str) -> Result<Self> {
        let function = Device::ethernet(adapter)?.function;
        let mut children = system::list(&function).into_iter();
        let auxiliary = children.find(|name| name.starts_with(prefix));
        let auxiliary = auxiliary.context("no auxiliary device")?;
        let driver = fs::canonicalize(function.join(&auxiliary).join("driver"))?;
        let open = |file| File::options().write(true).open(driver.join(file));
        Ok(Self {
            bind: open("bind")?,
            unbind: open("unbind")?,
            auxiliary,
        })
    }

    fn write(&self, file: &File) -> uverbs::Result<()> {
        let written = file.write_at(self.auxiliary.as_bytes(), 0);
        written.map(drop).map_err(errno_of)
    }

    fn unbound(prefix: &str) -> Boxed {
        let mut binding = Self::new(0, prefix)?;
        binding.undo()?;
        Ok(Box::new(binding))
    }
}

pub fn probe_roce() -> Boxed {
    Binding::unbound("mana.rdma.")
}

pub fn probe_ethernet() -> Boxed {
    Binding::unbound("mana.eth.")
}

impl Subject for Binding {
    fn apply(&mut self, _: Option<Fault>) -> uverbs::Result<()> {
        self.write(&self.bind)
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        self.write(&self.unbind)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // This fails if it is bound already. Any other failure shows in the object counts.
        let _ = self.apply(None);
    }
}
