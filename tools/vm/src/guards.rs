// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows that the driver's guards are tested: without each, a named test must fail.

use crate::guest::Guest;
use crate::kernel::Kernel;
use crate::workspace::Workspace;
use crate::{files, modules};
use anyhow::{Result, bail, ensure};
use std::path::Path;

/// A guard, and the change to the sources that removes it.
struct Guard {
    name: &'static str,
    file: &'static str,
    present: &'static str,
    absent: &'static str,
    test: &'static str,
    /// What the test or the kernel says, so that a failure for another reason does not count.
    evidence: &'static str,
}

const GUARDS: [Guard; 3] = [
    Guard {
        name: "quarantine",
        file: "rust/gdma/quarantine.rs",
        present: "drop(inner);\n        self.keep(held);",
        absent: "drop(inner);\n        self.free(held);",
        test: "mana_faults b01_refused_destroy_holds_the_ring",
        evidence: "that the device can still write",
    },
    Guard {
        name: "grace-period",
        file: "rust/gdma/cq_table.rs",
        present: "Ok((group.clone(), place))",
        absent: "Ok((group.clone(), place)).inspect(|_| self.groups[index] = None)",
        test: "mana_faults b09_destroy_is_safe_under_an_event_storm",
        evidence: "KASAN: slab-use-after-free",
    },
    Guard {
        name: "key-length",
        file: "drivers/infiniband/hw/mana_rs/qp/rss.rs",
        present: "KEY_SIZE => Ok(request.rx_hash_key),",
        absent: "KEY_SIZE.. => Ok(request.rx_hash_key),",
        test: "mana_ops a23_long_hash_key_is_refused",
        evidence: "not ok 1 a23_",
    },
];

impl Guard {
    /// The text of its file in `checkout`, without it.
    fn removed_from(&self, checkout: &Path) -> Result<String> {
        let text = files::read(&checkout.join(self.file))?;
        let places = text.matches(self.present).count();
        let Self { name, file, .. } = self;
        ensure!(places == 1, "{file} has the {name} guard {places} times");
        Ok(text.replace(self.present, self.absent))
    }

    fn check(&self, workspace: &Workspace) -> Result<()> {
        let copy = workspace.output("unguarded");
        files::mirror(&modules::driver_sources(&workspace.checkout)?, &copy)?;
        let text = self.removed_from(&workspace.checkout)?;
        files::write(&copy.join(self.file), text)?;
        let guest = Guest {
            name: format!("guard-{}", self.name),
            kernel: Kernel::Debug,
            commands: vec![self.test.into()],
            rust_module: Some(modules::rust_driver(workspace, Kernel::Debug, &copy)?),
            ..Guest::default()
        };
        let run = guest.run(workspace)?;
        let said = [run.commands[0].output.clone(), run.problems.join("\n")].join("\n");
        let evidence = said.lines().find(|line| line.contains(self.evidence));
        let Self { name, test, .. } = self;
        let (Some(evidence), Err(_)) = (evidence, run.check()) else {
            bail!("without the {name} guard, `{test}` did not fail as it should:\n{said}");
        };
        println!("Without the {name} guard, `{test}` fails:\n    {evidence}");
        Ok(())
    }
}

/// Checks the guards whose names contain `only`.
pub fn run(workspace: &Workspace, only: &str) -> Result<()> {
    let chosen = || GUARDS.iter().filter(|guard| guard.name.contains(only));
    ensure!(chosen().count() > 0, "no guard's name contains {only}");
    chosen().try_for_each(|guard| guard.check(workspace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_guard_is_where_its_mutation_looks() {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        for guard in GUARDS {
            guard.removed_from(&checkout).unwrap();
        }
    }
}
