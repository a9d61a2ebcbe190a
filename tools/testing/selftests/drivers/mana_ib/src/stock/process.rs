// SPDX-License-Identifier: GPL-2.0

//! A program running in the background.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{bail, ensure, Context, Result};

use crate::{memory, skip, system};

/// A running program whose output is kept. It is killed when dropped.
#[derive(Debug)]
pub struct Process {
    command: String,
    child: Child,
    output: File,
}

impl Process {
    /// Starts a command, split at white space, in the namespace of an adapter's netdevs.
    ///
    /// Skips the test if the program is not installed.
    pub fn start(adapter: u32, command: &str) -> Result<Self> {
        let program = command.split_whitespace().next().context("no command")?;
        let path = std::env::var_os("PATH").unwrap_or_default();
        if !std::env::split_paths(&path).any(|directory| directory.join(program).exists()) {
            skip!("{program} is not installed");
        }

        let output = memory::memfd(0)?;
        // Threads of the program would otherwise overwrite each other's lines.
        let appender = File::options().append(true).open(path_of(&output))?;

        // Line buffering shows how far a program came before it hung.
        let line = format!("{} stdbuf -oL {command}", super::beside(adapter));
        let words: Vec<&str> = line.split_whitespace().collect();
        let child = Command::new(words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(appender.try_clone()?)
            .stderr(appender)
            .spawn()
            .with_context(|| format!("starting {line}"))?;
        Ok(Self {
            command: command.to_owned(),
            child,
            output,
        })
    }

    /// All that it has printed, on both streams.
    pub fn output(&self) -> String {
        let bytes = std::fs::read(path_of(&self.output)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The command and its output, for a failure message.
    pub fn transcript(&self) -> String {
        format!("$ {}\n{}", self.command, self.output())
    }

    /// Types a line.
    pub fn type_line(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("no standard input")?;
        let typed = input.write_all(format!("{line}\n").as_bytes());
        typed.with_context(|| self.transcript())
    }

    /// Its exit status, if it has ended.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Waits for it to end, for as long as the test may run.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    /// Whether it has ended. Fails if it ended badly.
    pub fn has_finished(&mut self) -> Result<bool> {
        match self.status()? {
            Some(status) if !status.success() => bail!("{}: {status}", self.command),
            status => Ok(status.is_some()),
        }
    }

    /// Waits until `reached` holds, and fails if the program ends first.
    pub fn wait_until(
        &mut self,
        what: &str,
        mut reached: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<()> {
        let waited = system::wait_for(what, || {
            ensure!(!self.has_finished()?, "it ended before {what}");
            reached(self)
        });
        waited.with_context(|| self.transcript())
    }

    /// Waits until it listens on a TCP port.
    pub fn wait_for_tcp_listener(&mut self, port: u16) -> Result<()> {
        const LISTEN: &str = "0A";
        let local_end = format!(":{port:04X}");
        let listens = |socket: &str| {
            let fields: Vec<&str> = socket.split_whitespace().collect();
            matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&local_end))
        };
        self.wait_until("a TCP listener", |process| {
            let tables = Path::new("/proc").join(format!("{}/net", process.child.id()));
            let read = |table| system::read(tables.join(table)).unwrap_or_default();
            Ok(["tcp", "tcp6"].map(read).join("\n").lines().any(listens))
        })
    }

    /// Waits until it listens for RDMA CM connections.
    pub fn wait_for_cm_listener(&mut self) -> Result<()> {
        self.wait_until("an RDMA CM listener", |process| {
            let query = format!("rdma resource show cm_id pid {}", process.child.id());
            Ok(system::run(&query)?.contains("LISTEN"))
        })
    }

    /// Waits for it to succeed, and returns its output.
    pub fn finish(mut self) -> Result<String> {
        let waited = system::wait_for("the program to end", || self.has_finished());
        waited.with_context(|| self.transcript())?;
        Ok(self.output())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the program has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A path that opens `file` anew, with an offset of its own.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
