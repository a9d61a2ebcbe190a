// SPDX-License-Identifier: GPL-2.0

//! The `mana_verbs` library and `mana-pingpong`, moving data through the driver.

mod link;
mod pingpong;
mod queues;
mod traffic;

use std::process::ExitCode;

use mana_selftests::ktap;

fn main() -> ExitCode {
    let groups = [traffic::tests(), queues::tests(), pingpong::tests()];
    ktap::run(groups.into_iter().flatten().collect())
}
