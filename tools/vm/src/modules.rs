// SPDX-License-Identifier: MIT OR Apache-2.0

//! Kernel modules: our driver, the C driver and the test module.
//!
//! Each is built in a directory that lasts, so that a small change is a small build, and the
//! result is cached under the hash of its sources.

use crate::cache::{self, Key};
use crate::files::{self, FileSet};
use crate::kernel::{self, Kernel, Tree};
use crate::workspace::{DRIVER, SELFTESTS, Workspace};
use crate::{overlay, process};
use anyhow::Result;
use std::path::{Path, PathBuf};

/// The sources of an external build of the driver in `checkout`.
pub fn driver_sources(checkout: &Path) -> Result<FileSet> {
    let mut set = FileSet::new();
    for name in overlay::SHARED_SOURCES.into_iter().chain([DRIVER]) {
        set.extend(files::collect(&checkout.join(name), name)?);
    }
    Ok(set)
}

/// Our `mana_ib.ko`, from `checkout`, which may be a changed copy of the workspace's.
pub fn rust_driver(workspace: &Workspace, kernel: Kernel, checkout: &Path) -> Result<PathBuf> {
    let tree = kernel.tree(workspace)?;
    let sources = driver_sources(checkout)?;
    if kernel == Kernel::Stock {
        return external(workspace, &tree, "rust", &sources, &[]).map(|built| built.join(MANA_IB));
    }
    let key = Key::default().entry(&tree.entry).files(&sources)?;
    let entry = workspace.cache.entry("module-in-tree", key, |entry| {
        let _lock = cache::lock(&tree.entry)?;
        overlay::driver(checkout, &tree.directory())?;
        tree.configure("CONFIG_MANA_INFINIBAND_RUST=m")?;
        let target = Path::new(DRIVER).join(MANA_IB);
        let title = "Building the driver in the debug kernel's tree";
        process::step(title, tree.make(&tree.sandbox()).arg(&target))?;
        files::copy(&tree.directory().join(target), &entry.join(MANA_IB))
    })?;
    Ok(entry.join(MANA_IB))
}

const MANA_IB: &str = "mana_ib.ko";

/// The kernel's own `mana_ib.ko`.
pub fn c_driver(workspace: &Workspace, kernel: Kernel) -> Result<PathBuf> {
    const SOURCE: &str = "drivers/infiniband/hw/mana";
    if kernel == Kernel::Stock {
        let image = kernel.image(workspace)?;
        let modules = image.kernel.with_file_name("kernel");
        return Ok(modules.join(SOURCE).join(MANA_IB));
    }
    let sources = files::collect(&kernel::source(workspace)?.join(SOURCE), "")?;
    let option = ["CONFIG_MANA_INFINIBAND=m"];
    Ok(external(workspace, &kernel.tree(workspace)?, "c", &sources, &option)?.join(MANA_IB))
}

/// The modules that the selftests load.
pub fn test_modules(workspace: &Workspace, kernel: Kernel) -> Result<Vec<PathBuf>> {
    let sources = files::collect(&workspace.path(SELFTESTS).join("module"), "")?;
    let built = external(workspace, &kernel.tree(workspace)?, "test", &sources, &[])?;
    files::with_suffix(&built, ".ko")
}

/// Builds `sources` against `tree`. Returns a directory with the modules, and with `doc` if the
/// build made that.
pub fn external(
    workspace: &Workspace,
    tree: &Tree,
    name: &str,
    sources: &FileSet,
    arguments: &[&str],
) -> Result<PathBuf> {
    let key = Key::default().entry(&tree.entry).text(arguments.join(" "));
    let kind = format!("module-{name}");
    workspace.cache.entry(&kind, key.files(sources)?, |entry| {
        let _lock = cache::lock(&tree.entry)?;
        let work = tree.entry.join(&kind);
        files::mirror(sources, &work)?;
        let mut make = tree.make(&tree.sandbox().mount(&work, "/module"));
        make.arg("M=/module").args(arguments);
        process::step(&format!("Building the {name} module"), &mut make)?;
        for module in files::with_suffix(&work, ".ko")? {
            files::copy(&module, &entry.join(files::name(&module)))?;
        }
        if work.join("doc").exists() {
            files::mirror(&files::collect(&work.join("doc"), "doc")?, entry)?;
        }
        Ok(())
    })
}
