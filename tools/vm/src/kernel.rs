// SPDX-License-Identifier: MIT OR Apache-2.0

//! Kernel trees: Debian's cloud kernel made ready for Rust modules, and kernels of our own.

use crate::cache::{self, Key};
use crate::root::{self, Sandbox};
use crate::workspace::Workspace;
use crate::{files, process};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const BASE_CONFIG: &str = include_str!("../config/base.config");
const DEBUG_CONFIG: &str = include_str!("../config/debug.config");

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kernel {
    /// Debian's cloud kernel. The driver is an external module.
    #[default]
    Stock,
    /// A kernel with KASAN, lockdep and fault injection. The driver is built in its tree.
    Debug,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::Debug => "debug",
        }
    }

    /// A tree that modules for this kernel can be built against.
    pub fn tree(self, workspace: &Workspace) -> Result<Tree> {
        match self {
            Self::Stock => prepare_stock(workspace),
            Self::Debug => {
                let config = [BASE_CONFIG, DEBUG_CONFIG].concat();
                let title = "Building the debug kernel (10 to 25 minutes on two cores)";
                Tree::build(workspace, "debug", &["LLVM=1"], &config, |tree| {
                    tree.install(title)
                })
            }
        }
    }

    pub fn image(self, workspace: &Workspace) -> Result<Image> {
        match self {
            Self::Stock => {
                let debian = Debian::fetch(workspace)?;
                let modules = debian.directory.join("cloud/usr/lib/modules");
                Ok(Image {
                    kernel: modules.join(debian.release).join("vmlinuz"),
                    modules,
                })
            }
            Self::Debug => Ok(self.tree(workspace)?.image()),
        }
    }
}

/// A kernel that can be booted.
#[derive(Clone, Debug)]
pub struct Image {
    pub kernel: PathBuf,
    /// The guest's `/usr/lib/modules`.
    pub modules: PathBuf,
}

/// Debian's kernel packages, unpacked.
pub struct Debian {
    pub directory: PathBuf,
    /// The cloud kernel's `uname -r`.
    pub release: String,
}

impl Debian {
    pub fn fetch(workspace: &Workspace) -> Result<Self> {
        let series = &workspace.series;
        let key = Key::default().text(series);
        let directory = workspace.cache.entry("linux", key, |directory| {
            let mut command = Sandbox::new(root::build_root(workspace)?)
                .with_network()
                .work_in(directory, "/linux")
                .script(include_str!("../scripts/fetch-linux.sh"));
            process::step(&format!("Fetching Linux {series}"), command.arg(series)).map(drop)
        })?;
        let release = files::read(&directory.join("release"))?;
        Ok(Self { directory, release })
    }
}

/// The source that our own kernels are built from.
pub fn source(workspace: &Workspace) -> Result<PathBuf> {
    let Some(given) = &workspace.kernel_source else {
        return Ok(Debian::fetch(workspace)?.directory.join("source"));
    };
    let makefile = files::read(&given.join("Makefile")).context("KDIR is not a kernel tree")?;
    let key = Key::default()
        .text(given.canonicalize()?.as_os_str().as_encoded_bytes())
        .text(makefile);
    workspace.cache.entry("linux-given", key, |directory| {
        let mut command = Sandbox::new(root::build_root(workspace)?)
            .mount(given, "/src")
            .work_in(directory, "/linux")
            .script("rsync -a --exclude=/.git /src/ . && make mrproper");
        process::step("Copying KDIR", &mut command).map(drop)
    })
}

/// Debian ships no Rust metadata with its headers, so it is made again from the source.
fn prepare_stock(workspace: &Workspace) -> Result<Tree> {
    let Debian { directory, release } = Debian::fetch(workspace)?;
    let source = directory.join("source");
    let headers = directory.join(format!("cloud/usr/src/linux-headers-{release}"));
    let root = root::build_root(workspace)?;
    let key = Key::default().text(&release).entry(&root);
    let tree = |entry: &Path| Tree {
        entry: entry.into(),
        root: root.clone(),
        variables: vec![format!("KERNELRELEASE={release}")],
    };
    let entry = workspace.cache.entry("kernel-stock", key, |entry| {
        let tree = tree(entry);
        link_tree(&source, &tree.directory())?;
        for name in [".config", "Module.symvers"] {
            files::copy(&headers.join(name), &tree.directory().join(name))?;
        }
        let mut make = tree.make(&tree.sandbox());
        make.args(["olddefconfig", "modules_prepare"]);
        process::step("Preparing the stock kernel's tree", &mut make).map(drop)
    })?;
    Ok(tree(&entry))
}

/// Copies a tree as hard links, which takes seconds and no space.
pub fn link_tree(source: &Path, target: &Path) -> Result<()> {
    let partial = target.with_extension("partial");
    files::remove(&partial)?;
    process::run(Command::new("cp").arg("-al").arg(source).arg(&partial))?;
    Ok(fs::rename(partial, target)?)
}

/// A configured kernel tree in the cache. In the build root it is always `/linux`.
pub struct Tree {
    /// The cache entry. Hold its lock while changing the tree or building against it.
    pub entry: PathBuf,
    pub root: PathBuf,
    /// What every call of make needs, such as `LLVM=1`.
    pub variables: Vec<String>,
}

impl Tree {
    /// Configures a tree as `tinyconfig` plus `config`, and has `finish` build in it.
    pub fn build(
        workspace: &Workspace,
        name: &str,
        variables: &[&str],
        config: &str,
        finish: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let source = source(workspace)?;
        let root = root::build_root(workspace)?;
        let key = Key::default()
            .text(source.as_os_str().as_encoded_bytes())
            .entry(&root)
            .text(variables.join(" "))
            .text(settings(config).collect::<String>());
        let tree = |entry: &Path| Self {
            entry: entry.into(),
            root: root.clone(),
            variables: variables.iter().map(ToString::to_string).collect(),
        };
        let kind = format!("kernel-{name}");
        let entry = workspace.cache.resumable_entry(&kind, key, |entry| {
            let tree = tree(entry);
            if !tree.directory().exists() {
                link_tree(&source, &tree.directory())?;
            }
            let title = format!("Configuring the {name} kernel");
            process::step(&title, tree.make(&tree.sandbox()).arg("tinyconfig"))?;
            tree.configure(config)?;
            finish(&tree)
        })?;
        Ok(tree(&entry))
    }

    /// A copy of this tree in `entry`, to change freely. Only files from `source` are shared.
    pub fn duplicate(&self, source: &Path, entry: &Path) -> Result<Self> {
        let _lock = cache::lock(&self.entry)?;
        let sandbox = self.sandbox().mount(entry, "/out");
        link_tree(source, &entry.join("linux"))?;
        let mut rsync = sandbox.command("rsync");
        rsync.args(["-a", "./", "/out/linux/"]);
        process::step("Copying the kernel tree", &mut rsync)?;
        Ok(Self {
            entry: entry.into(),
            root: self.root.clone(),
            variables: self.variables.clone(),
        })
    }

    pub fn directory(&self) -> PathBuf {
        self.entry.join("linux")
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox::new(self.root.clone()).work_in(self.directory(), "/linux")
    }

    /// A call of the kernel's make in `sandbox`, which comes from [`Self::sandbox`].
    pub fn make(&self, sandbox: &Sandbox) -> Command {
        let mut make = sandbox.command("make");
        make.arg(format!("-j{}", process::jobs()));
        make.args(&self.variables);
        make
    }

    /// Applies `config`, and fails if Kconfig overrules any of it.
    pub fn configure(&self, config: &str) -> Result<()> {
        let path = self.directory().join(".config");
        let old = files::read(&path)?;
        if unmet(config, &old).is_empty() {
            return Ok(());
        }
        files::write(&path, format!("{old}{config}\n"))?;
        let mut make = self.make(&self.sandbox());
        process::step("Setting kernel options", make.arg("olddefconfig"))?;
        let unmet = unmet(config, &files::read(&path)?);
        ensure!(unmet.is_empty(), "Kconfig overruled {}", unmet.join(", "));
        Ok(())
    }

    /// Builds the kernel and its modules, for [`Self::image`].
    pub fn install(&self, title: &str) -> Result<()> {
        let sandbox = self.sandbox().mount(&self.entry, "/out");
        process::step(title, self.make(&sandbox).args(["bzImage", "modules"]))?;
        let mut make = self.make(&sandbox);
        make.args(["INSTALL_MOD_PATH=/out", "modules_install"]);
        process::step("Installing the kernel's modules", &mut make)?;
        let built = self.directory().join("arch/x86/boot/bzImage");
        files::copy(&built, &self.image().kernel)
    }

    pub fn image(&self) -> Image {
        Image {
            kernel: self.entry.join("vmlinuz"),
            modules: self.entry.join("lib/modules"),
        }
    }
}

/// The lines of `config` that are not comments.
fn settings(config: &str) -> impl Iterator<Item = &str> {
    let is_setting = |line: &&str| line.trim_start_matches("# ").starts_with("CONFIG_");
    config.lines().filter(is_setting)
}

/// The settings of `wanted` that `actual` contradicts.
fn unmet<'a>(wanted: &'a str, actual: &str) -> Vec<&'a str> {
    let is_met = |setting: &str| match setting.strip_suffix(" is not set") {
        Some(option) => !actual.contains(&format!("\n{}=", &option[2..])),
        None => actual.lines().any(|line| line == setting),
    };
    settings(wanted).filter(|line| !is_met(line)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overruled_options_are_named() {
        let wanted = "# Why\nCONFIG_A=y\nCONFIG_B=y\n# CONFIG_C is not set\n# CONFIG_D is not set";
        let actual = "#\nCONFIG_A=y\nCONFIG_B=m\nCONFIG_C=y\nCONFIG_DD=y\n";
        let overruled = ["CONFIG_B=y", "# CONFIG_C is not set"];
        assert_eq!(unmet(wanted, actual), overruled);
    }
}
