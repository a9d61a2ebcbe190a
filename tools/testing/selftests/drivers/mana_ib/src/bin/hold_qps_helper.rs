// SPDX-License-Identifier: GPL-2.0

//! Creates as many CQs and RC QPs as each line of input says, and exits with them all alive.

use mana_selftests::{plan, Result, Session};

fn main() -> Result<()> {
    let session = Session::roce()?;
    let pd = session.create(plan::pd())?;
    let mut objects = Vec::new();
    for line in std::io::stdin().lines() {
        for _ in 0..line?.parse::<u32>()? {
            let cq = session.create(plan::cq(64))?;
            objects.push((session.create(plan::rc_qp(&pd, &cq))?, cq));
        }
        println!("{}", objects.len());
    }
    // No destructor runs, so the kernel does all the work.
    std::process::exit(0)
}
