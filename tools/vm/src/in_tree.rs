// SPDX-License-Identifier: MIT OR Apache-2.0

//! `make check-in-tree`: what a kernel developer does after `make overlay`.
//!
//! Both builds start from a copy of a tree that is in the cache, so neither compiles a kernel.

use crate::guest::{Guest, System};
use crate::kernel::{self, Debian, Image, Kernel, Tree};
use crate::ktap::Tally;
use crate::workspace::{DRIVER, Workspace};
use crate::{files, overlay, process, root, suite};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;

const IS_OURS: &str = "mana-check driver_is_ours mana-driver-is rust";
const RPING: &str = "mana_clients rping_ipv4";
const RUN_KSELFTEST: &str = "/mnt/run_kselftest.sh";

pub fn check(workspace: &Workspace) -> Tally {
    type Check = fn(&Workspace, &Path) -> Result<Tally>;
    let checks: [(&str, Check); 2] = [("=m with gcc", as_module), ("=y with clang", built_in)];
    let mut tally = Tally::default();
    for (name, check) in checks {
        let result = workspace
            .cache
            .with_scratch(|place| check(workspace, place));
        let result = result.map(|booted| tally.absorb(&format!("{name}: "), booted));
        tally.record(&format!("{name} builds"), result);
    }
    tally
}

/// Copies `kernel`'s tree and overlays it twice. The second time must change nothing.
fn overlaid(workspace: &Workspace, kernel: Kernel, source: &Path, place: &Path) -> Result<Tree> {
    let tree = kernel.tree(workspace)?.duplicate(source, place)?;
    let snapshot = || {
        let mut list = tree.sandbox().script(
            "find drivers/infiniband Documentation/infiniband tools/mana-verbs \
                tools/testing/selftests/Makefile tools/testing/selftests/drivers \
                -type f -exec cksum {} + | sort",
        );
        process::step("Overlaying", &mut list)
    };
    overlay::all(&workspace.checkout, &tree.directory())?;
    let first = snapshot()?;
    overlay::all(&workspace.checkout, &tree.directory())?;
    ensure!(snapshot()? == first, "a second overlay changed the tree");
    Ok(tree)
}

fn guest(name: &str, image: &Image, commands: &[&str]) -> Guest {
    Guest {
        name: format!("in-tree-{name}"),
        commands: commands.iter().map(ToString::to_string).collect(),
        system: Some(System {
            image: image.clone(),
            writable_root: None,
        }),
        ..Guest::default()
    }
}

/// Builds the module in Debian's configuration, and loads it into Debian's kernel.
fn as_module(workspace: &Workspace, place: &Path) -> Result<Tally> {
    let Debian { directory, release } = Debian::fetch(workspace)?;
    let tree = overlaid(workspace, Kernel::Stock, &directory.join("source"), place)?;
    tree.configure("# CONFIG_MANA_INFINIBAND is not set\nCONFIG_MANA_INFINIBAND_RUST=m")?;
    let module = Path::new(DRIVER).join("mana_ib.ko");
    let mut make = tree.make(&tree.sandbox());
    // This tree has no vmlinux, so there is no BTF, and symbols are resolved only on loading.
    make.args(["KBUILD_MODPOST_WARN=1", "CONFIG_DEBUG_INFO_BTF_MODULES="]);
    make.arg(&module);
    process::step("Building the module with gcc", &mut make)?;

    let mut image = Kernel::Stock.image(workspace)?;
    let modules = place.join("lib/modules");
    files::empty(&modules)?;
    let installed = modules.join(&release).join("kernel");
    kernel::link_tree(&image.modules.join(&release), &modules.join(&release))?;
    files::remove(&installed.join("drivers/infiniband/hw/mana"))?;
    files::copy(&tree.directory().join(&module), &installed.join(&module))?;
    let mut depmod = tree.sandbox().mount(place, "/out").command("depmod");
    process::step("Indexing", depmod.args(["--basedir=/out", &release]))?;
    image.modules = modules;

    let load = "mana-check modprobe_works modprobe mana_ib && mana-net";
    let mut tally = suite::boot(workspace, &guest("m", &image, &[load, IS_OURS, RPING]));

    let selftests = Some(install_selftests(workspace, &tree)?);
    let without_device = Guest {
        adapters: Vec::new(),
        share: selftests.clone(),
        ..guest("no-device", &image, &[RUN_KSELFTEST])
    };
    tally.record(
        "run_kselftest.sh skips everything with no device",
        skips_everything(workspace, &without_device),
    );
    // With the model's port hidden, the tests see what they would on a real adapter.
    let hide_model = "mana-check model_is_hidden mount -t tmpfs tmpfs /sys/class/virtio-ports";
    let without_model = Guest {
        share: selftests,
        ..guest("no-model", &image, &[load, hide_model, RUN_KSELFTEST])
    };
    tally.absorb("no model: ", suite::boot(workspace, &without_model));
    Ok(tally)
}

/// Builds the selftests the kselftest way. That happens on the host, for its cargo.
fn install_selftests(workspace: &Workspace, tree: &Tree) -> Result<PathBuf> {
    root::install_on_host(&["rsync"], &["/usr/bin/rsync"])?;
    let installed = tree.entry.join("selftests");
    let mut make = Command::new("make");
    make.current_dir(tree.directory().join("tools/testing/selftests"))
        .args(["TARGETS=drivers/mana_ib", "FORCE_TARGETS=1", "install"])
        .arg(format!("INSTALL_PATH={}", installed.display()))
        .env("CARGO_TARGET_DIR", workspace.output("kselftest"))
        .env_remove("MAKEFLAGS");
    process::step("Building the selftests", &mut make)?;
    Ok(installed)
}

fn skips_everything(workspace: &Workspace, guest: &Guest) -> Result<()> {
    let run = guest.run(workspace)?;
    run.check()?;
    let tally = Tally::of_command(&run.commands[0].output, run.commands[0].status);
    ensure!(tally.passed == 0 && tally.failed.is_empty(), "{tally}");
    Ok(())
}

/// Links the driver into the debug kernel.
fn built_in(workspace: &Workspace, place: &Path) -> Result<Tally> {
    let tree = overlaid(workspace, Kernel::Debug, &kernel::source(workspace)?, place)?;
    tree.configure("CONFIG_MANA_INFINIBAND_RUST=y")?;
    tree.install("Linking the driver into a kernel with clang")?;
    let is_built_in = "mana-check driver_is_built_in test ! -e /sys/module/mana_ib/refcnt";
    let guest = Guest {
        kernel: Kernel::Debug,
        ..guest("y", &tree.image(), &[is_built_in, IS_OURS, RPING])
    };
    Ok(suite::boot(workspace, &guest))
}
