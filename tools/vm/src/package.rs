// SPDX-License-Identifier: MIT OR Apache-2.0

//! The Debian package, and its test in an installed system.

use crate::guest::{Driver, Guest, System};
use crate::kernel::{Debian, Kernel};
use crate::ktap::Tally;
use crate::root::{self, Sandbox};
use crate::workspace::Workspace;
use crate::{files, modules, process, suite};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::Command;

/// Builds the package, and returns its path.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let Debian { directory, release } = Debian::fetch(workspace)?;
    let module = modules::rust_driver(workspace, Kernel::Stock, &workspace.checkout)?;
    let output = workspace.path("target/deb");
    files::empty(&output)?;
    let mut command = Sandbox::new(root::build_root(workspace)?)
        .mount(module.with_file_name(""), "/module")
        .mount(&directory, "/linux")
        .work_in(&output, "/out")
        .script(include_str!("../scripts/make-deb.sh"));
    let packages = files::with_suffix(&directory, ".deb")?;
    let kernel_package = packages.first().context("the kernel's packages are gone")?;
    command.args(["/module/mana_ib.ko", &release]);
    command.arg(format!("/linux/{}", files::name(kernel_package)));
    process::step("Packaging", command.arg(env!("CARGO_PKG_VERSION")))?;
    let built = files::with_suffix(&output, ".deb")?.pop();
    built.context("no package was made")
}

/// Boots one system three times: to install, to use and remove, and to see the C driver again.
pub fn test(workspace: &Workspace) -> Result<Tally> {
    let package = build(workspace)?;
    let debian = Debian::fetch(workspace)?;
    let root = workspace.output("system");
    files::empty(&root)?;
    let mut copy = Command::new("cp");
    copy.arg("-aT").arg(root::system_root(workspace)?);
    process::run(copy.arg(&root))?;
    let mut install_kernel = Sandbox::new(root.clone())
        .work_in(&debian.directory, "/mnt")
        .script(r#"dpkg --force-not-root --install ./*.deb; depmod "$1""#);
    process::step("Installing the kernel", install_kernel.arg(&debian.release))?;
    files::copy(&package, &root.join("srv/driver.deb"))?;

    let system = System {
        image: Kernel::Stock.image(workspace)?,
        writable_root: Some(root.clone()),
    };
    let check = |name: &str, command: &str| format!("mana-check {name} {command}");
    let rping = || "modprobe rdma_ucm && mana_clients rping_ipv4".to_owned();
    let boots = [
        (
            "before",
            Driver::C,
            vec![check("package_installs", "dpkg --install /srv/driver.deb")],
        ),
        (
            "installed",
            Driver::Rust,
            vec![
                rping(),
                check("module_unloads", "rmmod mana_ib"),
                check("modprobe_works", "modprobe mana_ib"),
                check("modprobe_chose_ours", "mana-driver-is rust"),
                check("package_goes", "dpkg --remove mana-ib-rust-$(uname -r)"),
            ],
        ),
        ("removed", Driver::C, vec![rping()]),
    ];
    let mut tally = Tally::default();
    for (stage, driver, mut commands) in boots {
        let is_loaded = format!("mana-driver-is {}", driver.name());
        commands.insert(0, check("boot_loads_the_right_driver", &is_loaded));
        let guest = Guest {
            name: format!("package-{stage}"),
            driver,
            commands,
            system: Some(system.clone()),
            ..Guest::default()
        };
        tally.absorb(&format!("{stage}: "), suite::boot(workspace, &guest));
    }
    files::remove(&root)?;
    Ok(tally)
}
