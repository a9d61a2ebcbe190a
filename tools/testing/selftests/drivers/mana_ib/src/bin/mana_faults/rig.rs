// SPDX-License-Identifier: GPL-2.0

//! The first adapter under test: what it held at the start, and the ways to bring it back there.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use mana_selftests::kernel::{self, Log};
use mana_selftests::{bail, ensure, note, system, Context, Device, Model, Result};

const PCI_DRIVER: &str = "/sys/bus/pci/drivers/mana";
const USUAL_TIMEOUT_MS: u32 = 30_000;
const SHORT_TIMEOUT_MS: u32 = 250;
/// How long after one of `mana.ko`'s statistics polls a time-out surely ends before the next.
const POLL_GAP: Duration = Duration::from_millis(1200);
const POLL_TIMED_OUT: &str = "gf stats query timed out";
/// On removal and on reset, `mana.ko` closes and reopens a netdev without the netdev's lock.
const UNLOCKED_CLOSE: &str = "netdev_lock.h";
/// A driver may release memory in the background, a grace period later.
const RELEASE_TIME: Duration = Duration::from_secs(20);

/// Whether the adapter's netdevs are up. Raw QPs need them down, GIDs need them up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Up,
    Down,
}

/// The device's objects and the system's pinned pages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Level {
    objects: BTreeMap<String, u64>,
    pub pinned_pages: i64,
}

pub struct Rig {
    pub model: Model,
    pub start: Level,
    function: PathBuf,
    network: Network,
    log: Log,
    messages: Vec<String>,
    last_poll: Option<Instant>,
}

impl Rig {
    /// Runs `test`, which must leave the adapter as it found it and the log free of reports.
    ///
    /// The network stays as the test wanted it, since the next one is likely to want the same.
    pub fn run(network: Network, test: impl FnOnce(&mut Rig) -> Result<()>) -> Result<()> {
        let device = Device::ethernet(0)?;
        let model = device.model()?;
        let mut rig = Rig {
            start: Level::default(),
            model,
            function: device.function,
            network,
            log: Log::watch()?,
            messages: Vec::new(),
            last_poll: None,
        };
        if network == Network::Up {
            let callers = "mana_detach.*mana_remove|mana_attach.*mana_gd_resume";
            kernel::expect_report(&format!("(?s){UNLOCKED_CLOSE}.*({callers})"));
        }
        rig.set_network()?;
        rig.start = rig.level()?;
        let result = test(&mut rig)
            .and_then(|()| rig.expect_level(&rig.start))
            .and_then(|()| rig.expect_no_report());
        if result.is_err() && kernel::is_rust_driver() {
            // Spare the tests that follow. The C driver's guest is thrown away instead.
            if let Err(error) = rig.reestablish() {
                note!("recovering: {error:#}");
            }
        }
        result
    }

    pub fn level(&self) -> Result<Level> {
        let mut objects = self.model.object_counts()?;
        // The core adds and removes GIDs in the background.
        objects.remove("gid");
        Ok(Level {
            objects,
            pinned_pages: kernel::pinned_pages()?,
        })
    }

    /// Fails unless the device's objects and the pinned pages come back to `expected`.
    pub fn expect_level(&self, expected: &Level) -> Result<()> {
        let deadline = Instant::now() + RELEASE_TIME;
        loop {
            let now = self.level()?;
            if now == *expected {
                return Ok(());
            }
            if Instant::now() > deadline {
                bail!("left behind: {}", difference(expected, &now));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// The objects and bytes in the function's quarantine. The C driver has none.
    pub fn quarantine(&self) -> Result<(u64, u64)> {
        let Some(device) = self.device_with_quarantine() else {
            ensure!(!kernel::is_rust_driver(), "no device shows the quarantine");
            return Ok((0, 0));
        };
        let count = |file| Ok::<u64, anyhow::Error>(system::read(device.join(file))?.parse()?);
        Ok((count("quarantine_objects")?, count("quarantine_bytes")?))
    }

    /// Has the driver retry the destroys that were refused, which must empty the quarantine.
    pub fn drain(&self) -> Result<()> {
        if let Some(device) = self.device_with_quarantine() {
            system::write(device.join("quarantine_retry"), "1")?;
        }
        self.expect_empty_quarantine()?;
        // A port's EQs and the adapter cannot wait for the objects in the quarantine.
        self.take_findings(&["busy", "dangling"])
    }

    pub fn expect_empty_quarantine(&self) -> Result<()> {
        let held = self.quarantine()?;
        ensure!(held == (0, 0), "objects and bytes in quarantine: {held:?}");
        Ok(())
    }

    fn device_with_quarantine(&self) -> Option<PathBuf> {
        let names = system::list(self.function.join("infiniband"));
        let mut devices = names.iter().map(|name| system::device_path(name));
        devices.find(|device| device.join("quarantine_retry").exists())
    }

    /// Takes the model's findings, which must all be of the `expected` kinds.
    pub fn take_findings(&self, expected: &[&str]) -> Result<()> {
        for finding in self.model.take_findings()? {
            let is_expected = expected.iter().any(|kind| finding["kind"] == *kind);
            ensure!(is_expected, "finding: {finding}");
        }
        Ok(())
    }

    /// Runs `action` with a short command time-out and with `faults` that make it expire.
    ///
    /// After a time-out `mana.ko` waits only 1 ms for any reply, and resets the adapter if its
    /// statistics poll misses that. So this keeps between two polls and then restores the time-out.
    pub fn with_time_out<T>(&mut self, faults: &[String], action: impl FnOnce() -> T) -> Result<T> {
        for fault in faults {
            self.model.fault(fault)?;
        }
        if self.last_poll.is_none_or(|poll| poll.elapsed() > POLL_GAP) {
            let polls = self.counter("periodic")?;
            system::wait_for("a poll", || Ok(self.counter("periodic")? > polls))?;
            self.last_poll = Some(Instant::now());
        }
        let established = self.counter("established")?;
        self.set_timeout(SHORT_TIMEOUT_MS)?;
        let result = action();
        self.set_timeout(USUAL_TIMEOUT_MS)?;
        if self.logged(POLL_TIMED_OUT)? {
            self.await_reset(established)?;
            return Err(Overtaken.into());
        }
        Ok(result)
    }

    /// Runs `action` on a device that executes the `nth` `command` and from then on is silent.
    pub fn with_silence<T>(
        &mut self,
        (command, nth): (&str, usize),
        action: impl FnOnce() -> T,
    ) -> Result<T> {
        let fault = format!("command={command} nth={nth} action=drop execute=on silence=on");
        let result = self.with_time_out(&[fault], action)?;
        self.expect_struck(command)?;
        Ok(result)
    }

    /// Disarms the one fault on `command`, which must have fired.
    pub fn expect_struck(&self, command: &str) -> Result<()> {
        let fired = self.model.clear()?;
        // The core configures some GIDs in the background, so their number in a step varies.
        ensure!(fired > 0 || command == "config_ip_addr", "it was not sent");
        Ok(())
    }

    fn set_timeout(&self, milliseconds: u32) -> Result<()> {
        let request = format!("set timeout_ms={milliseconds}");
        self.model.ask(&request).map(drop)
    }

    pub fn counter(&self, name: &str) -> Result<u64> {
        self.model.ask("stats")?[name].as_u64().context("stats")
    }

    /// Establishes the command channel anew by binding the PCI driver again, which takes no pause.
    pub fn reestablish(&mut self) -> Result<()> {
        let address = self.function.file_name().context("no PCI address")?;
        let address = address.to_string_lossy().into_owned();
        self.model.clear()?;
        self.set_timeout(USUAL_TIMEOUT_MS)?;
        system::write(format!("{PCI_DRIVER}/unbind"), &address)?;
        system::write(format!("{PCI_DRIVER}/bind"), &address)?;
        self.settle()
    }

    /// Has the device ask for a reset, as it does when the host is serviced.
    pub fn reset(&mut self) -> Result<()> {
        self.reset_while(|| Ok(()))
    }

    /// Does as [`Self::reset`], and calls `meanwhile` once the device has asked.
    pub fn reset_while(&mut self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let established = self.counter("established")?;
        self.model.ask("reset")?;
        meanwhile()?;
        self.await_reset(established)
    }

    fn await_reset(&mut self, established: u64) -> Result<()> {
        system::wait_for("the channel", || {
            std::thread::sleep(Duration::from_millis(200));
            self.model.clear()?;
            Ok(self.counter("established")? > established)
        })?;
        system::wait_for("the reset's end", || self.logged("reset cycle completed"))?;
        self.messages.retain(|line| is_report(line));
        self.settle()
    }

    fn settle(&mut self) -> Result<()> {
        self.last_poll = None;
        system::wait_for("both devices", || {
            Ok(Device::roce(0).is_ok() && Device::ethernet(0).is_ok())
        })?;
        // Whatever the device did not acknowledge ended with the old channel, whose EQ `mana.ko`
        // may arm once more as it closes.
        self.take_findings(&["leak", "busy", "dangling", "bad_handle", "bad_doorbell"])?;
        self.set_network()?;
        self.expect_empty_quarantine()
    }

    /// Puts the netdevs in the state that the test began with.
    pub fn set_network(&self) -> Result<()> {
        if self.network == Network::Up {
            return restore_network();
        }
        for netdev in system::list(self.function.join("net")) {
            if system::read(format!("/sys/class/net/{netdev}/operstate"))? != "down" {
                system::run(&format!("ip link set {netdev} down"))?;
            }
        }
        Ok(())
    }

    fn logged(&mut self, text: &str) -> Result<bool> {
        self.messages.extend(self.log.take()?);
        Ok(self.messages.iter().any(|line| line.contains(text)))
    }

    pub fn expect_no_report(&mut self) -> Result<()> {
        self.messages.extend(self.log.take()?);
        match self.messages.drain(..).find(|line| is_report(line)) {
            Some(report) => bail!("the kernel reported: {report}"),
            None => Ok(()),
        }
    }
}

/// Brings the model's network up, unless it is.
pub fn restore_network() -> Result<()> {
    if !Model::is_present() {
        return Ok(());
    }
    let gids = Device::roce(0).map_or(Vec::new(), |device| device.gids(1));
    let is_up = || {
        Device::roce(0)?
            .read("ports/1/state")
            .map(|state| state.ends_with("ACTIVE"))
    };
    if !gids.iter().any(|(_, address)| address.is_ipv4()) || !is_up()? {
        system::run("mana-net")?;
    }
    Ok(())
}

/// `mana.ko` reset the adapter by itself, so a time-out case has lost its objects.
#[derive(Debug)]
pub struct Overtaken;

impl std::fmt::Display for Overtaken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the statistics poll timed out and reset the adapter")
    }
}

impl std::error::Error for Overtaken {}

/// Runs a time-out case, and again if a busy machine let it be [`Overtaken`].
pub fn undisturbed<T>(mut case: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..4 {
        match case() {
            Err(error) if error.is::<Overtaken>() => note!("again, because {error}"),
            result => return result,
        }
    }
    case()
}

fn is_report(line: &str) -> bool {
    line.starts_with("BUG:") || (line.starts_with("WARNING:") && !line.contains(UNLOCKED_CLOSE))
}

fn difference(before: &Level, after: &Level) -> String {
    let counts = after.objects.iter().zip(before.objects.values());
    let changes = counts.map(|((kind, &now), &then)| (kind.as_str(), now as i64 - then as i64));
    let pinned = ("pinned pages", after.pinned_pages - before.pinned_pages);
    let changes = changes.chain([pinned]).filter(|(_, change)| *change != 0);
    let texts: Vec<String> = changes.map(|(kind, n)| format!("{n} {kind}")).collect();
    texts.join(", ")
}
