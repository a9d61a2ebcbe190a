// SPDX-License-Identifier: GPL-2.0

//! The kernel's log, its count of pinned pages, and which driver it runs.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{bail, ensure, Context, Result};

use crate::system;

const MARK: &str = "mana_test: ";

/// Writes a line for the harness to the kernel log, if we may.
pub(crate) fn mark(text: &str) {
    let _ = fs::write("/dev/kmsg", format!("{MARK}{text}\n"));
}

/// Announces a kernel report that this test provokes in `mana.ko` or the C driver.
///
/// The harness accepts reports that match `regex` until the test ends.
pub fn expect_report(regex: &str) {
    mark(&format!("expect {regex}"));
}

/// Whether the Rust driver, rather than the C one, has registered a device.
pub fn is_rust_driver() -> bool {
    system::mana_devices().iter().any(|name| {
        system::device_path(name)
            .join("quarantine_objects")
            .exists()
    })
}

/// The loaded driver, as `mana-load` and `MANA_DRIVER` name it.
pub fn driver_name() -> &'static str {
    match is_rust_driver() {
        true => "rust",
        false => "c",
    }
}

/// Replaces the loaded driver with the one of that [`driver_name`]. Needs the harness's guest.
pub fn load_driver(name: &str) -> Result<()> {
    system::run(&format!("mana-load {name}"))?;
    ensure!(driver_name() == name, "the {name} driver did not load");
    Ok(())
}

/// The pages that are pinned for DMA in the whole system.
pub fn pinned_pages() -> Result<i64> {
    // The counters are kept per CPU until they are folded.
    fs::write("/proc/sys/vm/stat_refresh", "1").context("folding the VM counters")?;
    let counter = |name| field("/proc/vmstat", name);
    Ok(counter("nr_foll_pin_acquired")? - counter("nr_foll_pin_released")?)
}

/// The memory that is charged to this process as pinned, in KiB.
pub fn own_pinned_kib() -> Result<i64> {
    field("/proc/self/status", "VmPin:")
}

fn field(path: &str, name: &str) -> Result<i64> {
    let text = system::read(path)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    let value = words.nth(1).with_context(|| format!("{path}: no {name}"))?;
    Ok(value.parse()?)
}

/// A position in the kernel log.
pub struct Log(File);

impl Log {
    /// Starts at the end of the log.
    pub fn watch() -> Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut file = options.open("/dev/kmsg").context("/dev/kmsg")?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self(file))
    }

    /// Returns the messages logged since the last call, without the tests' own marks.
    pub fn take(&mut self) -> Result<Vec<String>> {
        let mut messages = Vec::new();
        let mut record = [0; 8192];
        loop {
            let length = match self.0.read(&mut record) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(messages),
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    bail!("the kernel log has overflowed; boot with a larger log_buf_len")
                }
                other => other.context("reading the kernel log")?,
            };
            let record = String::from_utf8_lossy(&record[..length]);
            let text = record.split_once(';').map_or("", |(_, text)| text);
            let message = text.lines().next().unwrap_or_default();
            if !message.starts_with(MARK) {
                messages.push(message.to_owned());
            }
        }
    }
}
