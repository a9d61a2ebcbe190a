// SPDX-License-Identifier: GPL-2.0

//! The RC and UC data paths, byte for byte, through the system's libibverbs.
//!
//! The stock provider writes every request and reads every completion here, so these tests
//! check the model as well as the driver.

mod failures;
mod ffi;
mod link;
mod memory;
mod payloads;
mod regions;
mod verbs;

use std::process::ExitCode;

fn main() -> ExitCode {
    let tests = [payloads::tests(), regions::tests(), failures::tests()];
    mana_selftests::ktap::run(tests.into_iter().flatten().collect())
}
