// SPDX-License-Identifier: GPL-2.0

//! What the `mana_ib` selftests share.
//!
//! A test is a function that returns [`Result`]. It fails by returning an error or by panicking,
//! and skips through [`skip!`]. Fixtures skip by themselves when what they need is missing.
//!
//! ```text
//! fn main() -> ExitCode {
//!     ktap::run(tests![quick_test, slow_test => 600])
//! }
//! ```

pub mod device;
pub mod kernel;
pub mod ktap;
pub mod kverbs;
pub mod memory;
pub mod model;
pub mod plan;
pub mod session;
pub mod stock;
pub mod system;
pub mod workloads;

pub use anyhow::{bail, ensure, Context, Result};
pub use device::Device;
pub use mana_verbs::uverbs::{self, Errno};
pub use model::{Model, Snapshot, Trace};
pub use serde_json::{json, Value};
pub use session::Session;
