// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks of the external build: `make modules` and `make install`, and the build for arm64.

use crate::kernel::{Kernel, Tree};
use crate::ktap::Tally;
use crate::root::Sandbox;
use crate::workspace::Workspace;
use crate::{files, modules, process};
use anyhow::{Result, ensure};

/// For each mistake: a script that makes it in `$K`, and words that the one message must have.
const MISTAKES: [(&str, &str, [&str; 2]); 4] = [
    (
        "another kernel series",
        "echo 6.12.9 > $K/include/config/kernel.release",
        ["is Linux 6.12.9", "Set KDIR"],
    ),
    (
        "another rustc",
        r"sed -i 's/^\(CONFIG_RUSTC_VERSION_TEXT=rustc\) [^ ]*/\1 1.2.3/' $K/include/config/auto.conf",
        ["built with rustc 1.2.3", "RUSTC="],
    ),
    (
        "CONFIG_RUST off",
        "sed -i /^CONFIG_RUST=/d $K/include/config/auto.conf",
        ["CONFIG_RUST is off", "built with it"],
    ),
    (
        "no Rust metadata",
        "rm -r $K/rust",
        ["no Rust metadata", "make modules_prepare"],
    ),
];

/// Runs the Makefile as a user would, on a copy of the checkout, against the stock tree.
pub fn external(workspace: &Workspace) -> Result<Tally> {
    let tree = Kernel::Stock.tree(workspace)?;
    let copy = workspace.output("external");
    let mut sources = modules::driver_sources(&workspace.checkout)?;
    for name in ["Makefile", "scripts"] {
        sources.extend(files::collect(&workspace.path(name), name)?);
    }
    files::mirror(&sources, &copy)?;
    let sandbox = tree.sandbox().work_in(copy, "/src");

    let mut tally = Tally::default();
    for (name, mistake, words) in MISTAKES {
        let result = is_refused(&sandbox, mistake, words);
        tally.record(&format!("make modules explains {name}"), result);
    }
    let mut install = sandbox.script(
        r#"make -j"$1" modules KDIR=/linux
        make install KDIR=/linux INSTALL_MOD_PATH=/tmp/root
        modinfo -F alias /tmp/root/lib/modules/*/updates/mana_ib.ko* | grep mana.rdma"#,
    );
    install.arg(process::jobs().to_string());
    let result = process::step("Running make modules and make install", &mut install);
    tally.record("make modules and make install", result.map(drop));
    Ok(tally)
}

fn is_refused(sandbox: &Sandbox, mistake: &str, words: [&str; 2]) -> Result<()> {
    let script = format!(
        "K=/tmp/kdir; mkdir $K
        (cd /linux; cp --parents include/config/auto.conf include/config/kernel.release \
            rust/libkernel.rmeta $K)
        {mistake}
        make modules KDIR=$K"
    );
    let output = sandbox.script(&script).output()?;
    let text = String::from_utf8_lossy(&output.stderr);
    let is_ours = |line: &&str| !line.starts_with("make: ***");
    let messages: Vec<_> = text.lines().filter(is_ours).collect();
    let is_clear = messages.len() == 1 && words.iter().all(|word| messages[0].contains(word));
    ensure!(!output.status.success() && is_clear, "it said:\n{text}");
    Ok(())
}

/// Builds the module for both page sizes that Arm distributions use.
pub fn arm64(workspace: &Workspace) -> Tally {
    let mut tally = Tally::default();
    for pages in ["4K", "64K"] {
        tally.record(&format!("arm64, {pages} pages"), cross(workspace, pages));
    }
    tally
}

fn cross(workspace: &Workspace, pages: &str) -> Result<()> {
    let base = include_str!("../config/arm64.config");
    let config = format!("{base}CONFIG_ARM64_{pages}_PAGES=y\n");
    let name = format!("arm64-{pages}");
    let variables = ["ARCH=arm64", "LLVM=1"];
    let tree = Tree::build(workspace, &name, &variables, &config, |tree| {
        let mut make = tree.make(&tree.sandbox());
        process::step(&format!("Preparing {name}"), make.arg("modules_prepare")).map(drop)
    })?;
    let sources = modules::driver_sources(&workspace.checkout)?;
    // No arm64 kernel is built, so there is no list of its symbols to resolve against.
    let arguments = ["KBUILD_MODPOST_WARN=1", "KRUSTFLAGS=-Dwarnings"];
    let built = modules::external(workspace, &tree, &name, &sources, &arguments)?;

    const MACHINE_AARCH64: [u8; 2] = 183u16.to_le_bytes();
    let elf = files::read_bytes(&built.join("mana_ib.ko"))?;
    ensure!(
        elf.get(18..20) == Some(&MACHINE_AARCH64),
        "not an arm64 module"
    );
    Ok(())
}
