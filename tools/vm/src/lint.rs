// SPDX-License-Identifier: MIT OR Apache-2.0

//! Formatters, linters and the documentation builds. A warning is a failure.

use crate::files::{self, FileSet};
use crate::kernel::{self, Kernel};
use crate::ktap::Tally;
use crate::root::{self, Sandbox};
use crate::workspace::{DRIVER, MANUAL, Workspace};
use crate::{modules, process};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;

type Check = fn(&Workspace) -> Result<()>;

const CHECKS: [(&str, Check); 9] = [
    ("SPDX tags", spdx_tags),
    ("rustfmt", |workspace| cargo(workspace, "fmt --all --check")),
    ("clippy", |workspace| {
        cargo(workspace, "clippy --workspace --all-targets -- -Dwarnings")
    }),
    ("shellcheck", shellcheck),
    ("Sphinx", sphinx),
    ("checkpatch", checkpatch),
    ("kernel rustfmt", kernel_rustfmt),
    ("kernel clippy", |workspace| {
        kernel_clippy(workspace, Kernel::Stock)
    }),
    ("kernel rustdoc", kernel_rustdoc),
];

pub fn run(workspace: &Workspace) -> Tally {
    let mut tally = Tally::default();
    for (name, check) in CHECKS {
        tally.record(name, check(workspace));
    }
    tally
}

/// The checkout's files that `wanted` accepts, relative to it.
fn sources(workspace: &Workspace, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let listing = Command::new("git")
        .args([
            "ls-files",
            "-z",
            "--cached",
            "--others",
            "--exclude-standard",
        ])
        .current_dir(&workspace.checkout)
        .output()?;
    ensure!(listing.status.success(), "linting needs a git checkout");
    let listing = String::from_utf8(listing.stdout)?;
    let paths = listing.split_terminator('\0').map(PathBuf::from);
    Ok(paths
        .filter(|path| path.is_file() && wanted(path))
        .collect())
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|wanted| extension == *wanted)
}

fn is_kernel_rust(path: &Path) -> bool {
    has_extension(path, &["rs"]) && (path.starts_with("rust") || path.starts_with(DRIVER))
}

/// The build root, working in the checkout, with the kernel's source at `/linux`.
fn in_checkout(workspace: &Workspace) -> Result<Sandbox> {
    Ok(Sandbox::new(root::build_root(workspace)?)
        .mount(kernel::source(workspace)?, "/linux")
        .work_in(&workspace.checkout, "/src"))
}

/// Runs cargo on each workspace: the main one, and any that stands apart, as fuzz targets do.
fn cargo(workspace: &Workspace, arguments: &str) -> Result<()> {
    for manifest in sources(workspace, |path| path.ends_with("Cargo.toml"))? {
        if files::read(&manifest)?.contains("[workspace]") {
            let mut cargo = Command::new("cargo");
            cargo.current_dir(workspace.path(&manifest).with_file_name(""));
            let title = format!("cargo {arguments} on {}", manifest.display());
            process::step(&title, cargo.args(arguments.split(' ')))?;
        }
    }
    Ok(())
}

fn spdx_tags(workspace: &Workspace) -> Result<()> {
    let can_hold_tag = |path: &Path| {
        !path.starts_with("LICENSES")
            && !has_extension(path, &["lock", "json"])
            // kselftest's runner reads every line of this file as a setting.
            && !path.ends_with("settings")
    };
    let mut untagged = sources(workspace, can_hold_tag)?;
    untagged.retain(|path| {
        let text = files::read(path).unwrap_or_default();
        let mut first_lines = text.lines().take(3);
        !first_lines.any(|line| line.contains("SPDX-License-Identifier: "))
    });
    ensure!(untagged.is_empty(), "no tag in {untagged:?}");
    Ok(())
}

fn shellcheck(workspace: &Workspace) -> Result<()> {
    let is_script = |path: &Path| {
        let text = files::read(path).unwrap_or_default();
        let first = text.lines().next().unwrap_or_default();
        has_extension(path, &["sh"]) || (first.starts_with("#!") && first.ends_with("sh"))
    };
    let mut command = in_checkout(workspace)?.command("shellcheck");
    command.arg("-x").args(sources(workspace, is_script)?);
    process::step("Running shellcheck", &mut command).map(drop)
}

/// Leaves the manual in `target/vm/html`.
fn sphinx(workspace: &Workspace) -> Result<()> {
    let html = workspace.output("html");
    files::empty(&html)?;
    let sandbox = in_checkout(workspace)?.mount(html, "/out");
    let mut command = sandbox.command("sphinx-build");
    command.args(["-q", "-W", "--keep-going", "-C", "-d", "/tmp/doctrees"]);
    command.args(["-Dproject=mana_ib in Rust", "-Dhighlight_language=none"]);
    process::step("Building the manual", command.args([MANUAL, "/out"])).map(drop)
}

fn checkpatch(workspace: &Workspace) -> Result<()> {
    let is_kernel_code = |path: &Path| {
        is_kernel_rust(path) || has_extension(path, &["c", "h"]) || path.ends_with("Kconfig")
    };
    let mut command = in_checkout(workspace)?.command("/linux/scripts/checkpatch.pl");
    command.args(["--no-tree", "--quiet", "--terse", "--no-summary", "--file"]);
    // "%pA" formats Rust arguments, and our helpers print on behalf of Rust code.
    command.args(["--show-types", "--ignore=VSPRINTF_POINTER_EXTENSION"]);
    command.args(sources(workspace, is_kernel_code)?);
    process::step("Running checkpatch", &mut command).map(drop)
}

fn kernel_rustfmt(workspace: &Workspace) -> Result<()> {
    let sources = sources(workspace, is_kernel_rust)?;
    ensure!(!sources.is_empty(), "no kernel code");
    let mut command = in_checkout(workspace)?.command("rustfmt");
    command.args(["--check", "--config-path=/linux/.rustfmt.toml"]);
    process::step("Running the kernel's rustfmt", command.args(sources)).map(drop)
}

/// Only the debug kernel compiles the KUnit tests.
pub fn kernel_clippy(workspace: &Workspace, kernel: Kernel) -> Result<()> {
    let sources = modules::driver_sources(&workspace.checkout)?;
    let arguments = ["CLIPPY=1", "KRUSTFLAGS=-Dwarnings", "KCFLAGS=-Werror"];
    let tree = kernel.tree(workspace)?;
    modules::external(workspace, &tree, "clippy", &sources, &arguments).map(drop)
}

fn kernel_rustdoc(workspace: &Workspace) -> Result<()> {
    let wrapper = workspace.path("tools/vm/scripts/rustc-and-rustdoc.sh");
    let mut sources = modules::driver_sources(&workspace.checkout)?;
    sources.extend(FileSet::from([("rustc.sh".into(), wrapper)]));
    let tree = Kernel::Stock.tree(workspace)?;
    let arguments = ["RUSTC=/module/rustc.sh"];
    let built = modules::external(workspace, &tree, "rustdoc", &sources, &arguments)?;
    let pages = built.join("doc");
    ensure!(pages.join("rdma/index.html").exists(), "no pages were made");
    files::mirror(&files::collect(&pages, "")?, &workspace.output("rustdoc"))
}
