// SPDX-License-Identifier: GPL-2.0

//! The verbs that only kernel users reach: DMA MRs, kernel CQs, UD QPs and address handles.

mod completions;
mod link;
mod posting;
mod removal;
mod states;
mod traffic;

use std::process::ExitCode;

use mana_selftests::ktap;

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
