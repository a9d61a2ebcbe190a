// SPDX-License-Identifier: MIT OR Apache-2.0

//! Running programs: long steps with progress, and daemons that end with their owner.

use crate::files;
use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// How often to look at a running program.
pub const POLL: Duration = Duration::from_millis(20);
const PROGRESS_EVERY: Duration = Duration::from_secs(30);

/// Runs `command` on this terminal, and fails if it fails.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command
        .status()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

/// Runs `command` quietly and returns its status and everything that it printed.
/// If it takes long, says so under `title`.
pub fn capture(title: &str, command: &mut Command) -> Result<(ExitStatus, String)> {
    eprintln!("{title}");
    let log = tempfile::NamedTempFile::new()?;
    let mut child = Daemon::spawn(command, log.path())?;
    let start = Instant::now();
    loop {
        let status = child.wait(PROGRESS_EVERY)?;
        let output = files::read(log.path())?;
        if let Some(status) = status {
            return Ok((status, output));
        }
        let seconds = start.elapsed().as_secs();
        let latest = tail(&output, 1);
        eprintln!(
            "  {title} [{}:{:02}] {:.70}",
            seconds / 60,
            seconds % 60,
            latest.trim()
        );
    }
}

/// Like [`capture`], but a failure is an error that shows the end of the output.
pub fn step(title: &str, command: &mut Command) -> Result<String> {
    let (status, output) = capture(title, command)?;
    ensure!(
        status.success(),
        "{title} failed ({status}):\n{}",
        tail(&output, 100)
    );
    Ok(output)
}

/// The last `count` lines of `text`.
pub fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// The number of jobs for make.
pub fn jobs() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Quotes `text` as one word for the shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A running program, ended when this is dropped.
pub struct Daemon(Child);

impl Daemon {
    /// Starts `command` with its output in the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::create(log)?;
        command.stdin(Stdio::null());
        Self::spawn_attached(command.stdout(log.try_clone()?).stderr(log))
    }

    pub fn spawn_attached(command: &mut Command) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let child = command.spawn();
        Ok(Self(
            child.with_context(|| format!("cannot run {program}"))?,
        ))
    }

    /// Returns the status, or `None` if the program still runs after `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let start = Instant::now();
        loop {
            let status = self.0.try_wait()?;
            if status.is_some() || start.elapsed() >= limit {
                return Ok(status);
            }
            thread::sleep(POLL);
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // SIGTERM comes first because sudo passes it on, and QEMU then restores the terminal.
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            if matches!(self.0.try_wait(), Ok(None)) {
                let _ = kill(Pid::from_raw(self.0.id().cast_signed()), signal);
                let _ = self.wait(Duration::from_secs(10));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_reaches_a_program_unchanged() {
        let text = "it's $HOME; `id` \"a  b\"\n\\";
        let script = format!("printf %s {}", quote(text));
        let output = step("", Command::new("sh").args(["-c", &script])).unwrap();
        assert_eq!(output, text);
    }

    #[test]
    fn a_failed_step_shows_its_output() {
        let mut command = Command::new("sh");
        let error = step("Trying", command.args(["-c", "echo why >&2; exit 3"])).unwrap_err();
        assert_eq!(error.to_string(), "Trying failed (exit status: 3):\nwhy");
    }
}
