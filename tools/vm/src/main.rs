// SPDX-License-Identifier: MIT OR Apache-2.0

//! The harness behind the Makefile: builds roots, kernels and modules, and boots guests.

#![forbid(unsafe_code)]

mod bench;
mod builds;
mod cache;
mod compare;
mod console;
mod files;
mod guards;
mod guest;
mod in_tree;
mod kernel;
mod ktap;
mod lint;
mod machine;
mod modules;
mod overlay;
mod package;
mod process;
mod programs;
mod root;
mod rows;
mod suite;
mod test;
mod workspace;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
use guest::{Driver, Echo, Guest};
use kernel::Kernel;
use root::Root;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use suite::{Selection, Target};
use workspace::Workspace;

/// Builds and tests the MANA RDMA driver under QEMU. Run it through make, from the checkout.
#[derive(Parser)]
struct Options {
    /// The kernel series, which the Makefile sets.
    #[arg(long, env = "KERNEL_SERIES")]
    series: String,
    /// A kernel source tree, to overlay or to build the debug kernel from.
    #[arg(long)]
    kdir: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Boots a guest, and runs a command or opens a shell.
    Boot(Boot),
    /// Adds the driver, its manual and its selftests to a kernel tree.
    Overlay,
    /// Runs the linters, the host's tests, the suites and the comparison.
    Test(Selection),
    /// Runs the long suites.
    Stress(Selection),
    /// Runs one workload on both drivers, and fails on a difference that the manual lacks.
    Compare,
    /// Runs the formatters and linters, and builds the documentation.
    Lint,
    /// Builds the package for Debian's cloud kernel.
    Deb,
    /// Installs and removes the package in a guest.
    TestInstall,
    /// Tries `make modules` and `make install`, and their error messages.
    CheckModules,
    /// Cross-builds the module for arm64.
    CheckArm64,
    /// Builds the driver and its selftests in a kernel tree, and runs them.
    CheckInTree,
    /// Removes each of the driver's guards from a copy, and expects a test to fail.
    Guards {
        /// A part of a guard's name.
        #[arg(long, default_value = "")]
        only: String,
    },
    /// Runs the test of each known fault on both drivers, and updates the manual's table.
    Rows(rows::Options),
    /// Times both drivers side by side.
    Bench(bench::Options),
    /// Rewrites the manual's performance figures.
    BenchDocs(bench::DocsOptions),
}

#[derive(Args)]
struct Boot {
    /// A bash command.
    #[arg(long)]
    cmd: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    driver: Driver,
    #[arg(long, value_enum, default_value_t)]
    kernel: Kernel,
    #[arg(long, value_enum, default_value_t)]
    root: Root,
    /// A directory to show at /mnt.
    #[arg(long)]
    share: Option<PathBuf>,
    /// The model's settings for each adapter, with semicolons between adapters, or "none".
    #[arg(long, default_value = ";")]
    adapters: String,
    /// More arguments for the model, quoted as in a shell.
    #[arg(long, default_value = "")]
    model: String,
    /// More arguments for the kernel.
    #[arg(long)]
    append: Option<String>,
    /// In MiB.
    #[arg(long, default_value_t = Guest::default().memory_mib)]
    memory: u32,
    /// In seconds.
    #[arg(long, default_value_t = Guest::default().timeout.as_secs())]
    timeout: u64,
}

impl Boot {
    fn run(self, workspace: &Workspace) -> Result<()> {
        let guest = Guest {
            kernel: self.kernel,
            driver: self.driver,
            root: self.root,
            adapters: guest::parse_adapters(&self.adapters),
            model_arguments: shlex::split(&self.model).context("MODEL has an open quote")?,
            kernel_arguments: self.append.into_iter().collect(),
            memory_mib: self.memory,
            timeout: Duration::from_secs(self.timeout),
            commands: self.cmd.into_iter().collect(),
            share: self.share,
            echo: Echo::Stdout,
            ..Guest::default()
        };
        guest.run(workspace)?.check()
    }
}

fn run(options: Options) -> Result<()> {
    let workspace = &Workspace::open(options.series, options.kdir.clone())?;
    match options.action {
        Action::Boot(boot) => boot.run(workspace),
        Action::Test(selection) => conclude(&test::run(workspace, &selection, Target::Test)?),
        Action::Stress(selection) => conclude(&test::run(workspace, &selection, Target::Stress)?),
        Action::Compare => compare::run(workspace),
        Action::Lint => conclude(&lint::run(workspace)),
        Action::Deb => package::build(workspace).map(|deb| println!("{}", deb.display())),
        Action::TestInstall => conclude(&package::test(workspace)?),
        Action::CheckModules => conclude(&builds::external(workspace)?),
        Action::CheckArm64 => conclude(&builds::arm64(workspace)),
        Action::CheckInTree => conclude(&in_tree::check(workspace)),
        Action::Guards { only } => guards::run(workspace, &only),
        Action::Rows(options) => rows::run(workspace, &options),
        Action::Bench(options) => bench::run(workspace, &options),
        Action::BenchDocs(options) => bench::update_manual(workspace, &options),
        Action::Overlay => {
            let tree = options
                .kdir
                .context("say which tree: make overlay KDIR=...")?;
            overlay::all(&workspace.checkout, &tree)
        }
    }
}

/// Exits with the totals as the last line.
fn conclude(tally: &ktap::Tally) -> ! {
    std::process::exit(i32::from(!tally.conclude()))
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
