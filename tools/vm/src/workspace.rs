// SPDX-License-Identifier: MIT OR Apache-2.0

//! The checkout being tested, and the cache that serves it.

use crate::cache::Cache;
use anyhow::{Context, Result};
use std::env;
use std::path::{Path, PathBuf};

/// The driver, in the checkout and in a kernel tree alike.
pub const DRIVER: &str = "drivers/infiniband/hw/mana_rs";
/// The selftests, likewise.
pub const SELFTESTS: &str = "tools/testing/selftests/drivers/mana_ib";
/// The manual, likewise.
pub const MANUAL: &str = "Documentation/infiniband/mana_rs";

pub struct Workspace {
    pub checkout: PathBuf,
    pub cache: Cache,
    /// The kernel series, such as `7.3`.
    pub series: String,
    /// A source tree to build kernels from, in place of Debian's.
    pub kernel_source: Option<PathBuf>,
}

impl Workspace {
    /// The checkout is the current directory.
    pub fn open(series: String, kernel_source: Option<PathBuf>) -> Result<Self> {
        let home = env::var_os("XDG_CACHE_HOME")
            .filter(|home| !home.is_empty())
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("set HOME or XDG_CACHE_HOME, to say where the cache goes")?;
        Ok(Self {
            checkout: env::current_dir()?,
            cache: Cache::open(home.join("mana-rs"))?,
            series,
            kernel_source,
        })
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.checkout.join(relative)
    }

    /// A place for this checkout's own logs and products.
    pub fn output(&self, name: &str) -> PathBuf {
        self.checkout.join("target/vm").join(name)
    }
}
