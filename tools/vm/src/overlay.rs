// SPDX-License-Identifier: MIT OR Apache-2.0

//! Adds the driver, its manual and its selftests to a kernel tree.

use crate::files::{self, FileSet};
use crate::workspace::{DRIVER, MANUAL, SELFTESTS};
use anyhow::{Context, Result, ensure};
use std::path::Path;

/// What a build of the driver needs besides its own directory.
pub const SHARED_SOURCES: [&str; 4] = ["Kbuild", "Kconfig", "rust", "include"];

/// A line for one of the kernel's own files, and the line that it follows.
struct Addition {
    file: &'static str,
    after: &'static str,
    line: &'static str,
}

const DRIVER_LINES: [Addition; 2] = [
    Addition {
        file: "drivers/infiniband/Kconfig",
        after: "drivers/infiniband/hw/mana/Kconfig",
        line: "source \"drivers/infiniband/hw/mana_rs/Kconfig\"",
    },
    Addition {
        file: "drivers/infiniband/hw/Makefile",
        after: "CONFIG_MANA_INFINIBAND)",
        line: "obj-$(CONFIG_MANA_INFINIBAND_RUST)\t+= mana_rs/",
    },
];

const OTHER_LINES: [Addition; 2] = [
    Addition {
        file: "Documentation/infiniband/index.rst",
        after: "   ipoib",
        line: "   mana_rs/index",
    },
    Addition {
        file: "tools/testing/selftests/Makefile",
        after: "TARGETS += drivers/dma-buf",
        line: "TARGETS += drivers/mana_ib",
    },
];

/// Adds everything. A tree that cannot take it is left as it was.
pub fn all(checkout: &Path, tree: &Path) -> Result<()> {
    let mut selftests = files::collect(&checkout.join(SELFTESTS), "")?;
    selftests.extend(files::collect(&checkout.join("Cargo.lock"), "Cargo.lock")?);
    let parts = [
        (DRIVER, driver_files(checkout)?),
        (MANUAL, files::collect(&checkout.join(MANUAL), "")?),
        (SELFTESTS, selftests),
        (
            "tools/mana-verbs",
            files::collect(&checkout.join("tools/mana-verbs"), "")?,
        ),
    ];
    apply(tree, &parts, DRIVER_LINES.iter().chain(&OTHER_LINES))
}

/// Adds only what the module's build needs.
pub fn driver(checkout: &Path, tree: &Path) -> Result<()> {
    apply(tree, &[(DRIVER, driver_files(checkout)?)], &DRIVER_LINES)
}

fn driver_files(checkout: &Path) -> Result<FileSet> {
    let mut set = files::collect(&checkout.join(DRIVER), "")?;
    for name in SHARED_SOURCES {
        set.extend(files::collect(&checkout.join(name), name)?);
    }
    Ok(set)
}

fn apply<'a>(
    tree: &Path,
    parts: &[(&str, FileSet)],
    additions: impl IntoIterator<Item = &'a Addition>,
) -> Result<()> {
    let mut edits = Vec::new();
    for addition in additions {
        let path = tree.join(addition.file);
        let text = files::read(&path).context("KDIR must be a whole kernel source tree")?;
        edits.extend(addition.applied_to(&text)?.map(|text| (path, text)));
    }
    for (directory, _) in parts {
        let directory = tree.join(directory);
        ensure!(
            !directory.exists() || files::is_mirror(&directory),
            "{} exists and is not from an earlier overlay; move it away first",
            directory.display()
        );
    }
    for (directory, set) in parts {
        files::mirror(set, &tree.join(directory))?;
    }
    edits
        .iter()
        .try_for_each(|(path, text)| files::write(path, text))
}

impl Addition {
    /// `text` with the line, or `None` if it has the line already.
    fn applied_to(&self, text: &str) -> Result<Option<String>> {
        let mut lines: Vec<_> = text.lines().collect();
        if lines.contains(&self.line) {
            return Ok(None);
        }
        let anchor = lines.iter().position(|line| line.contains(self.after));
        let anchor = anchor.with_context(|| {
            let Self { file, after, .. } = self;
            format!("{file} has no line with `{after}`; is this the right kernel series?")
        })?;
        lines.insert(anchor + 1, self.line);
        Ok(Some(lines.join("\n") + "\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_added_once() {
        let addition = &OTHER_LINES[0];
        let once = addition.applied_to("a\n   ipoib\nb\n").unwrap().unwrap();
        assert_eq!(once, "a\n   ipoib\n   mana_rs/index\nb\n");
        assert_eq!(addition.applied_to(&once).unwrap(), None);
        assert!(addition.applied_to("a\nb\n").is_err());
    }

    #[test]
    fn a_directory_of_the_users_is_not_overwritten() {
        let tree = tempfile::tempdir().unwrap();
        let theirs = tree.path().join("part/file");
        files::write(&theirs, "theirs").unwrap();
        let ours = tree.path().join("ours");
        files::write(&ours, "ours").unwrap();

        let parts = [("part", FileSet::from([("file".into(), ours)]))];
        assert!(apply(tree.path(), &parts, []).is_err());
        assert_eq!(files::read(&theirs).unwrap(), "theirs");
    }
}
