// SPDX-License-Identifier: GPL-2.0

//! Tests named after the C driver's known faults, which the manual's page on faults lists.

mod completions;
mod doorbells;
mod held_memory;
mod probe;
mod replies;
mod steering;

use mana_selftests::ktap::Test;

pub fn tests() -> Vec<Test> {
    let groups = [
        doorbells::tests(),
        completions::tests(),
        steering::tests(),
        replies::tests(),
        held_memory::tests(),
        probe::tests(),
    ];
    groups.into_iter().flatten().collect()
}
