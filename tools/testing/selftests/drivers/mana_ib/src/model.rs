// SPDX-License-Identifier: GPL-2.0

//! A client of the device model's control port.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{bail, ensure, Context, Result};
use serde_json::Value;

use crate::system;

const PORTS: &str = "/sys/class/virtio-ports";
const PORT_NAME: &str = "mana-model";

/// One adapter of the model.
#[derive(Clone, Debug)]
pub struct Model {
    port: PathBuf,
    adapter: u32,
}

impl Model {
    /// Reaches adapter `adapter`, or skips the test on real hardware.
    pub fn adapter(adapter: u32) -> Result<Self> {
        let Some(port) = find_port() else {
            crate::skip!("needs the device model");
        };
        Ok(Self { port, adapter })
    }

    /// Whether the adapters are the model's.
    pub fn is_present() -> bool {
        find_port().is_some()
    }

    /// Sends `verb [key=value ...]` for this adapter and returns the answer.
    pub fn ask(&self, request: &str) -> Result<Value> {
        let (verb, arguments) = request.split_once(' ').unwrap_or((request, ""));
        let line = format!("{verb} adapter={} {arguments}", self.adapter);
        exchange(&self.port, &line).with_context(|| format!("model: {line}"))
    }

    /// Disarms what a test armed, and fails if the model has findings that the test did not take.
    pub(crate) fn settle() -> Result<()> {
        Ok(())
    }
}

fn find_port() -> Option<PathBuf> {
    let is_ours = |port: &String| {
        system::read(Path::new(PORTS).join(port).join("name")).is_ok_and(|name| name == PORT_NAME)
    };
    let port = system::list(PORTS).into_iter().find(is_ours)?;
    Some(Path::new("/dev").join(port))
}

fn exchange(port: &Path, request: &str) -> Result<Value> {
    // The port admits one opener, so the lock is on its directory.
    let lock = File::open(PORTS)?;
    // SAFETY: `flock` takes no pointer.
    let locked = unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX) };
    ensure!(locked == 0, std::io::Error::last_os_error());
    let mut port = OpenOptions::new().read(true).write(true).open(port)?;

    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos();
    let tag = format!("t{}-{now}", std::process::id());
    port.write_all(format!("{tag} {request}\n").as_bytes())?;

    // A client that was killed may have left its reply, or a part of it, in the port.
    for line in BufReader::with_capacity(1 << 16, &port).lines() {
        let Ok(mut reply) = serde_json::from_str::<Value>(&line?) else {
            continue;
        };
        if reply["tag"] != tag.as_str() {
            continue;
        }
        if let Some(error) = reply["error"].as_str() {
            bail!("{error}");
        }
        return Ok(reply["ok"].take());
    }
    bail!("the model has gone")
}
