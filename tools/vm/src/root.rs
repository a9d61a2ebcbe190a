// SPDX-License-Identifier: MIT OR Apache-2.0

//! Debian roots, and running programs inside them.
//!
//! Every file of a root belongs to the user, who needs privilege only to mount. That comes from
//! being root, from a user namespace or from sudo, whichever is there first.

use crate::cache::Key;
use crate::process;
use crate::workspace::Workspace;
use anyhow::Result;
use nix::unistd::{getegid, geteuid};
use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

const BUILD_PACKAGES: &str = "make,gcc,libc6-dev,clang,lld,llvm,rustc,rust-src,rust-clippy,\
    rustfmt,bindgen,bc,bison,flex,libelf-dev,libssl-dev,libdw-dev,pahole,kmod,cpio,xz-utils,zstd,\
    perl,python3,rsync,shellcheck,python3-sphinx";
const CLIENT_PACKAGES: &str = "ibverbs-utils,ibverbs-providers,rdmacm-utils,perftest,iproute2,\
    iputils-ping,kmod,procps,ethtool,jq,mount";
const FORKY_PACKAGES: &str = "rdma-core,python3-pyverbs,qemu-system-x86,virtiofsd";

/// The user space of a guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Root {
    /// Debian 14: a current rdma-core, pyverbs and DPDK. It also supplies QEMU.
    #[default]
    Forky,
    /// Debian 13: rdma-core 56.
    Trixie,
}

impl Root {
    pub fn directory(self, workspace: &Workspace) -> Result<PathBuf> {
        match self {
            Self::Forky => {
                let packages = format!("{CLIENT_PACKAGES},{FORKY_PACKAGES}");
                let hook = include_str!("../scripts/testpmd.sh");
                bootstrap(workspace, "forky", "forky", &packages, hook)
            }
            Self::Trixie => bootstrap(workspace, "trixie", "trixie", CLIENT_PACKAGES, ""),
        }
    }
}

/// The root with the compilers that built Debian's kernel.
pub fn build_root(workspace: &Workspace) -> Result<PathBuf> {
    bootstrap(workspace, "build", "trixie", BUILD_PACKAGES, "")
}

/// A root like an installed system's, in which udev loads the modules.
pub fn system_root(workspace: &Workspace) -> Result<PathBuf> {
    let packages = format!("{CLIENT_PACKAGES},udev");
    bootstrap(workspace, "system", "trixie", &packages, "")
}

/// A root of Debian's `suite` with `packages`, in which the script `hook` has run.
fn bootstrap(
    workspace: &Workspace,
    name: &str,
    suite: &str,
    packages: &str,
    hook: &str,
) -> Result<PathBuf> {
    let key = Key::default().text(suite).text(packages).text(hook);
    let kind = format!("root-{name}");
    workspace.cache.entry(&kind, key, |directory| {
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        install_on_host(
            &["mmdebstrap", "debian-archive-keyring", "gnupg", "uidmap"],
            &["/usr/bin/mmdebstrap", keyring],
        )?;
        let mut command = Command::new("bash");
        command.args(["-o", "pipefail", "-c"]).arg(
            r#""$@" | tar -x -C "$0" --no-same-owner --no-same-permissions --exclude='./dev/*'"#,
        );
        command.arg(directory);
        match *PRIVILEGE {
            Privilege::Root => command.args(["mmdebstrap", "--mode=root"]),
            Privilege::Namespace if has_subordinate_ids() => {
                command.args(["mmdebstrap", "--mode=unshare"])
            }
            _ => command.args(SUDO).args(["mmdebstrap", "--mode=root"]),
        };
        command
            .args(["--variant=apt", "--format=tar"])
            // A mirror's snapshot may be older than its release files allow.
            .arg(r#"--aptopt=Acquire::Check-Valid-Until "false""#)
            .arg(r#"--aptopt=Acquire::Retries "3""#)
            .arg(format!("--include={packages}"))
            .arg(format!(
                r#"--customize-hook=chroot "$1" sh -c {}"#,
                process::quote(hook)
            ))
            .args([suite, "-"]);
        process::step(&format!("Making the {name} root"), &mut command).map(drop)
    })
}

/// Installs Debian `packages` on the host, unless all the files in `evidence` are there.
pub fn install_on_host(packages: &[&str], evidence: &[&str]) -> Result<()> {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    if evidence.iter().all(|file| Path::new(file).exists()) {
        return Ok(());
    }
    // One broken source among the host's own must not stop the installation.
    let script = r#"apt-get -q update; apt-get -q install -y --no-install-recommends "$@""#;
    let mut command = Command::new("env");
    if *PRIVILEGE != Privilege::Root {
        command.args(SUDO);
    }
    command.args(["DEBIAN_FRONTEND=noninteractive", "sh", "-c", script, "sh"]);
    let title = format!("Installing {} on the host", packages.join(", "));
    process::step(&title, command.args(packages)).map(drop)
}

const SUDO: [&str; 2] = ["sudo", "--preserve-env=http_proxy,https_proxy,no_proxy"];

#[derive(Clone, Copy, PartialEq)]
enum Privilege {
    Root,
    Namespace,
    Sudo,
}

static PRIVILEGE: LazyLock<Privilege> = LazyLock::new(|| {
    let mount = ["-r", "-m", "mount", "-t", "tmpfs", "tmpfs", "/tmp"];
    if geteuid().is_root() {
        Privilege::Root
    } else if succeeds("unshare", &mount) {
        Privilege::Namespace
    } else {
        Privilege::Sudo
    }
});

fn has_subordinate_ids() -> bool {
    succeeds("unshare", &["--map-auto", "--map-root-user", "true"])
}

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    let output = Command::new(program).args(arguments).output();
    output.is_ok_and(|output| output.status.success())
}

/// The user and group ids of programs in a [`Sandbox`].
pub fn sandbox_ids() -> (u32, u32) {
    match *PRIVILEGE {
        Privilege::Namespace => (0, 0),
        _ => (geteuid().as_raw(), getegid().as_raw()),
    }
}

/// A root, with parts of the host mounted in it.
#[derive(Clone)]
pub struct Sandbox {
    root: PathBuf,
    mounts: Vec<OsString>,
    directory: &'static str,
}

impl Sandbox {
    pub fn new(root: PathBuf) -> Self {
        Self {
            root,
            mounts: Vec::new(),
            directory: "/",
        }
    }

    /// Shows `host` at `inside`. A file needs one to be there already.
    pub fn mount(mut self, host: impl AsRef<Path>, inside: &str) -> Self {
        self.mounts.extend([host.as_ref().into(), inside.into()]);
        self
    }

    /// Mounts `host` at `inside`, and starts programs there.
    pub fn work_in(mut self, host: impl AsRef<Path>, inside: &'static str) -> Self {
        self.directory = inside;
        self.mount(host, inside)
    }

    /// Lets programs resolve names as the host does.
    pub fn with_network(self) -> Self {
        let files = ["/etc/resolv.conf", "/etc/hosts"].into_iter();
        files.fold(self, |sandbox, file| {
            let placeholder = sandbox.root.join(&file[1..]);
            let usable = Path::new(file).exists() && fs::write(placeholder, "").is_ok();
            if usable {
                sandbox.mount(file, file)
            } else {
                sandbox
            }
        })
    }

    /// A command for `program` that has a clean environment and ends if this process does.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("env");
        match *PRIVILEGE {
            Privilege::Root => command.arg("unshare"),
            Privilege::Namespace => command.args(["unshare", "--map-root-user"]),
            Privilege::Sudo => command.args(["sudo", "unshare"]),
        };
        command
            .args(["--mount", "sh", "-c", include_str!("../scripts/enter.sh")])
            .arg("enter.sh")
            .arg(&self.root)
            .args(&self.mounts)
            .args(["--", "setpriv", "--pdeathsig=TERM"]);
        if *PRIVILEGE == Privilege::Sudo {
            let (user, group) = sandbox_ids();
            command.args([format!("--reuid={user}"), format!("--regid={group}")]);
            command.arg("--keep-groups");
        }
        command.args(["env", "-i", "-C", self.directory]);
        command.args(["PATH=/usr/sbin:/usr/bin", "HOME=/tmp", "LC_ALL=C.UTF-8"]);
        for name in ["http_proxy", "https_proxy", "no_proxy"] {
            command.args(env::var(name).map(|value| format!("{name}={value}")));
        }
        command.arg(program);
        command
    }

    /// Runs a shell script that stops at its first failure. Arguments may follow.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", script, "sh"]);
        command
    }
}
