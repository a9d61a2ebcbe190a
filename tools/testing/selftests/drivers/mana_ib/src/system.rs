// SPDX-License-Identifier: GPL-2.0

//! Programs, sysfs files and waiting.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure, Context, Result};

const CLASS: &str = "/sys/class/infiniband";

/// How long to wait for something that must happen. No passing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The names of the RDMA devices whose PCI function is bound to `mana`, sorted.
pub fn mana_devices() -> Vec<String> {
    let is_mana = |name: &String| {
        fs::read_link(device_path(name).join("device/driver")).is_ok_and(|to| to.ends_with("mana"))
    };
    let mut names = list(CLASS);
    names.retain(is_mana);
    names
}

/// The sysfs directory of an RDMA device.
pub fn device_path(name: &str) -> PathBuf {
    Path::new(CLASS).join(name)
}

/// The sorted names in a directory; none if it does not exist.
pub fn list(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

/// Reads a small text file, without surrounding white space.
pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    Ok(text.trim().to_owned())
}

/// Writes a sysfs or procfs file.
pub fn write(path: impl AsRef<Path>, text: &str) -> Result<()> {
    let path = path.as_ref();
    fs::write(path, text).with_context(|| format!("writing {text} to {}", path.display()))
}

/// Runs a command, split at white space with no shell, and returns its output.
///
/// Fails if the command fails, and skips the test if the program is not installed.
pub fn run(command: &str) -> Result<String> {
    let mut words = command.split_whitespace();
    let program = words.next().context("empty command")?;
    let output = match Command::new(program).args(words).output() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            crate::skip!("{program} is not installed")
        }
        other => other.with_context(|| format!("starting {program}"))?,
    };
    let [out, err] = [output.stdout, output.stderr].map(String::from_utf8);
    let (out, err) = (out?, err?);
    ensure!(output.status.success(), "{command}: {out}{err}");
    Ok(out)
}

/// Polls until `done` holds, for at most [`PATIENCE`].
pub fn wait_for(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !done()? {
        if Instant::now() > deadline {
            bail!("gave up waiting for {what}");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Whether `file` has something to read within `timeout`.
pub fn readable(file: impl AsFd, timeout: Duration) -> bool {
    let mut request = libc::pollfd {
        fd: file.as_fd().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    let milliseconds = timeout.as_millis().try_into().unwrap_or(i32::MAX);
    // SAFETY: `request` is one valid entry.
    unsafe { libc::poll(&mut request, 1, milliseconds) == 1 }
}

/// Runs a closure when it goes out of scope, to undo a change however the test ends.
pub struct Undo<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
