// SPDX-License-Identifier: MIT OR Apache-2.0

//! One boot of a guest: what to put in it, and what came of it.

use crate::kernel::{Image, Kernel};
use crate::machine::{Ending, Machine};
use crate::programs::{self, Programs};
use crate::root::Root;
use crate::workspace::Workspace;
use crate::{console, files, modules, process};
use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Starts the line that the guest's init prints after each command, before its status.
pub const STATUS_MARK: &str = "\x1emana-vm status ";

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// This project's driver.
    #[default]
    Rust,
    /// The kernel's own.
    C,
    /// Neither is loaded.
    None,
}

impl Driver {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::C => "c",
            Self::None => "none",
        }
    }
}

/// Where the commands' output is shown while they run. It is recorded in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Echo {
    #[default]
    Nowhere,
    Stdout,
    Stderr,
}

/// A guest to boot.
#[derive(Clone, Debug)]
pub struct Guest {
    /// Names the directory of its logs, under `target/vm`.
    pub name: String,
    pub kernel: Kernel,
    /// The driver that is loaded before the first command, or that a [`System`] should load.
    pub driver: Driver,
    pub root: Root,
    /// The model's settings for each adapter, such as `ports=2,rdma=off`.
    pub adapters: Vec<String>,
    /// More arguments for the model.
    pub model_arguments: Vec<String>,
    pub kernel_arguments: Vec<String>,
    pub memory_mib: u32,
    /// For the whole boot. A shell has none.
    pub timeout: Duration,
    /// Bash commands. All are run, whatever their status. With none, a shell opens.
    pub commands: Vec<String>,
    /// A directory of the host that appears at `/mnt`.
    pub share: Option<PathBuf>,
    /// Whether the model writes `trace.jsonl`.
    pub trace: bool,
    pub echo: Echo,
    /// A build of the Rust driver to use in place of the checkout's.
    pub rust_module: Option<PathBuf>,
    /// A kernel and a root to boot as they are, with none of our modules.
    pub system: Option<System>,
}

/// An installed system.
#[derive(Clone, Debug)]
pub struct System {
    pub image: Image,
    /// A root with udev and its own modules, in place of [`Guest::root`]. The guest may write it.
    pub writable_root: Option<PathBuf>,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            name: "guest".into(),
            kernel: Kernel::default(),
            driver: Driver::default(),
            root: Root::default(),
            adapters: vec![String::new(); 2],
            model_arguments: Vec::new(),
            kernel_arguments: Vec::new(),
            memory_mib: 2048,
            timeout: Duration::from_secs(1800),
            commands: Vec::new(),
            share: None,
            trace: true,
            echo: Echo::default(),
            rust_module: None,
            system: None,
        }
    }
}

/// Reads [`Guest::adapters`] from `settings;settings` or `none`.
pub fn parse_adapters(text: &str) -> Vec<String> {
    match text.trim() {
        "none" => Vec::new(),
        text => text.split(';').map(|part| part.trim().into()).collect(),
    }
}

/// What one command printed, and its exit status if it finished.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub command: String,
    pub output: String,
    pub status: Option<i32>,
}

/// A finished boot.
#[derive(Debug)]
pub struct Run {
    /// One for each of [`Guest::commands`].
    pub commands: Vec<Outcome>,
    /// Unexpected kernel reports, the model's findings, a time-out or a crash.
    pub problems: Vec<String>,
    /// Holds `console.log`, `output.log`, `model.log` and the trace.
    pub directory: PathBuf,
    /// Keeps other boots out of the directory.
    _lock: File,
}

impl Run {
    /// Fails unless every command succeeded and there was no problem.
    pub fn check(&self) -> Result<()> {
        let mut faults = self.problems.clone();
        for outcome in &self.commands {
            if let Some(status @ 1..) = outcome.status {
                faults.push(format!("`{}` exited with {status}", outcome.command));
            }
        }
        let (text, logs) = (faults.join("\n"), self.directory.display());
        ensure!(faults.is_empty(), "{text}\nThe logs are in {logs}");
        Ok(())
    }

    /// The kernel's log.
    pub fn console(&self) -> Result<String> {
        files::read(&self.directory.join("console.log"))
    }
}

impl Guest {
    /// Builds what is missing and boots. An error means that the guest could not be started;
    /// what went wrong inside it is in the [`Run`].
    pub fn run(&self, workspace: &Workspace) -> Result<Run> {
        if let Some(share) = &self.share {
            ensure!(share.is_dir(), "SHARE: no directory {}", share.display());
        }
        let mut programs = programs::build(workspace)?;
        let model = programs
            .remove("mana-model")
            .context("no model was built")?;
        let image = match &self.system {
            Some(system) => system.image.clone(),
            None => self.kernel.image(workspace)?,
        };
        let (directory, lock) = claim_directory(workspace, &self.name)?;
        let payload = directory.join("payload");
        self.write_payload(workspace, &programs, &payload)?;

        let machine = Machine {
            guest: self,
            directory: &directory,
            payload: &payload,
            image: &image,
            model: &model,
        };
        let ending = machine.run(workspace)?;
        files::remove(&payload)?;

        let output = files::read(&directory.join("output.log"))?;
        let mut run = Run {
            commands: outcomes(&self.commands, &output),
            problems: Vec::new(),
            directory,
            _lock: lock,
        };
        run.problems = problems(&run.console()?, &output, ending);
        Ok(run)
    }

    /// Fills the directory that the guest sees as `/opt/mana`.
    fn write_payload(&self, workspace: &Workspace, programs: &Programs, to: &Path) -> Result<()> {
        let bin = to.join("bin");
        files::mirror(
            &files::collect(&workspace.path("tools/vm/guest"), "")?,
            &bin,
        )?;
        for (name, program) in programs {
            files::copy(program, &bin.join(name))?;
        }
        for (index, command) in self.commands.iter().enumerate() {
            files::write(&to.join(format!("commands/{index:04}")), command)?;
        }
        let installed = self.system.as_ref().map(|system| &system.writable_root);
        let environment = format!(
            "MANA_DRIVER={}\nMANA_KERNEL={}\nhas_share={}\nhas_udev={}\n",
            self.driver.name(),
            self.kernel.name(),
            self.share.is_some(),
            installed.is_some_and(Option::is_some),
        );
        files::write(&to.join("environment"), environment)?;
        if self.system.is_some() {
            return Ok(());
        }

        let add = |kind: &str, module: &Path| {
            files::copy(module, &to.join(kind).join(files::name(module)))
        };
        add("c", &modules::c_driver(workspace, self.kernel)?)?;
        let rust_module = match &self.rust_module {
            Some(module) => module.clone(),
            None => modules::rust_driver(workspace, self.kernel, &workspace.checkout)?,
        };
        add("rust", &rust_module)?;
        let test_modules = modules::test_modules(workspace, self.kernel)?;
        test_modules
            .iter()
            .try_for_each(|module| add("test", module))
    }
}

/// An empty directory for a boot's files: `name`, or `name-2` and so on while that is in use.
fn claim_directory(workspace: &Workspace, name: &str) -> Result<(PathBuf, File)> {
    fs::create_dir_all(workspace.output("locks"))?;
    let others = (2..).map(|number| format!("{name}-{number}"));
    for name in std::iter::once(name.to_owned()).chain(others).take(1000) {
        let lock = File::create(workspace.output("locks").join(&name))?;
        if lock.try_lock().is_ok() {
            let directory = workspace.output(&name);
            files::empty(&directory)?;
            return Ok((directory, lock));
        }
    }
    bail!("cannot lock a directory for the guest's logs")
}

/// Splits the guest's output at init's marks. The first mark ends the guest's set-up.
fn outcomes(commands: &[String], output: &str) -> Vec<Outcome> {
    let mut pieces = output.split(STATUS_MARK).skip(1).map(|piece| {
        let (status, following) = piece.split_once('\n').unwrap_or((piece, ""));
        (status.trim().parse().ok(), following)
    });
    let mut next_output = pieces.next().map_or("", |(_, following)| following);
    let outcome = |command: &String| {
        let (status, following) = pieces.next().unwrap_or((None, ""));
        Outcome {
            command: command.clone(),
            output: std::mem::replace(&mut next_output, following).into(),
            status,
        }
    };
    commands.iter().map(outcome).collect()
}

fn problems(console: &str, output: &str, ending: Ending) -> Vec<String> {
    let reports = console::unexpected_reports(console);
    let mut problems: Vec<_> = reports.iter().map(ToString::to_string).collect();
    if let Some(cause) = ending.cut_short {
        problems.push(format!(
            "the guest {cause}. Its last output:\n{}\nIts console:\n{}",
            process::tail(&output.replace(STATUS_MARK, "exit status "), 10),
            process::tail(console, 60),
        ));
    }
    problems.extend(ending.model_failure);
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_split_by_command_and_an_unfinished_one_has_no_status() {
        let commands = ["a", "b", "c", "d"].map(String::from);
        let mark = STATUS_MARK;
        let output = format!("set-up\n{mark}0\none\n{mark}0\nno newline{mark}3\nhung\n");
        let outcomes = outcomes(&commands, &output);
        let seen: Vec<_> = outcomes.iter().map(|o| (&*o.output, o.status)).collect();
        let expected = [
            ("one\n", Some(0)),
            ("no newline", Some(3)),
            ("hung\n", None),
            ("", None),
        ];
        assert_eq!(seen, expected);
    }

    #[test]
    fn a_guest_that_stops_early_or_leaves_findings_is_a_problem() {
        let finished = "[ 9.0] mana-vm: finished\n";
        assert!(problems(finished, "", Ending::default()).is_empty());
        let stopped = Ending {
            cut_short: Some("stopped".into()),
            ..Ending::default()
        };
        assert!(problems("[ 1.0] last words\n", "", stopped)[0].contains("last words"));
        let findings = Ending {
            model_failure: Some("leak".into()),
            ..Ending::default()
        };
        assert_eq!(problems(finished, "", findings), ["leak"]);
    }
}
