// SPDX-License-Identifier: GPL-2.0

//! A client of the device model's control port.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{bail, ensure, Context, Result};
use serde_json::Value;

use crate::system::{self, Undo};
use crate::{device, kernel};

const PORTS: &str = "/sys/class/virtio-ports";
const PORT_NAME: &str = "mana-model";

/// The `mr_type` of a traced `create_mr`.
pub mod mr_type {
    pub const PHYSICAL: u64 = 1;
    pub const VIRTUAL: u64 = 2;
    pub const ZERO_BASED: u64 = 4;
    pub const DEVICE_MEMORY: u64 = 5;
    pub const WINDOW_1: u64 = 6;
    pub const WINDOW_2: u64 = 7;
}

/// The `wq_type` of a traced `create_wq_obj`.
pub mod wq_type {
    pub const SEND: u64 = 1;
    pub const RECEIVE: u64 = 2;
}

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

    /// The adapter's counters.
    pub fn stats(&self) -> Result<Value> {
        self.ask("stats")
    }

    /// The number of live objects of each kind.
    pub fn object_counts(&self) -> Result<BTreeMap<String, u64>> {
        Ok(serde_json::from_value(self.stats()?["objects"].take())?)
    }

    /// How many doorbells of a kind, such as `sq`, the adapter has had.
    pub fn doorbells(&self, kind: &str) -> Result<u64> {
        let count = self.stats()?["doorbells"][kind].as_u64();
        count.with_context(|| format!("the model counts no {kind} doorbells"))
    }

    /// One of the lists of live objects, such as `qps`.
    pub fn objects(&self, list: &str) -> Result<Vec<Value>> {
        let objects = self.ask("objects")?[list].take();
        serde_json::from_value(objects).with_context(|| format!("the model's {list}"))
    }

    /// The first live object in `list` whose `key` is `value`.
    pub fn object(&self, list: &str, key: &str, value: impl Into<Value>) -> Result<Value> {
        let (objects, value) = (self.objects(list)?, value.into());
        match objects.iter().find(|object| object[key] == value) {
            Some(object) => Ok(object.clone()),
            None => bail!("none of {} has {key} {value}", Value::from(objects)),
        }
    }

    /// The sequence number that the next command will get.
    pub fn next_seq(&self) -> Result<u64> {
        self.stats()?["next_seq"].as_u64().context("next_seq")
    }

    /// The commands from number `seq` on, without the Ethernet driver's statistics poll.
    pub fn commands_since(&self, seq: u64) -> Result<Trace> {
        let mut reply = self.ask(&format!("trace since={seq}"))?;
        let commands: Vec<Value> = serde_json::from_value(reply["commands"].take())?;
        Ok(Trace(commands.into_iter().map(Command).collect()))
    }

    /// Calls `action` and returns its result with the commands that it caused.
    pub fn watch<T>(&self, action: impl FnOnce() -> T) -> Result<(T, Trace)> {
        let seq = self.next_seq()?;
        let result = action();
        Ok((result, self.commands_since(seq)?))
    }

    /// Arms a fault, such as `command=destroy_cq action=fail`. The runner disarms it.
    pub fn fault(&self, spec: &str) -> Result<()> {
        self.ask(&format!("fault {spec}")).map(drop)
    }

    /// Waits until the first armed fault has fired.
    pub fn wait_for_fault(&self) -> Result<()> {
        system::wait_for("the fault to fire", || {
            let fired = self.ask("faults")?["faults"][0]["fired"].as_u64();
            Ok(fired.context("no fault is armed")? > 0)
        })
    }

    /// Disarms every fault and returns how often they fired.
    pub fn clear(&self) -> Result<u64> {
        let reply = self.ask("clear")?;
        let faults = reply["faults"].as_array().context("faults")?;
        Ok(faults.iter().filter_map(|f| f["fired"].as_u64()).sum())
    }

    /// Changes a setting until the returned guard is dropped.
    pub fn set(&self, key: &str, value: impl Display) -> Result<Undo<impl FnMut()>> {
        let old = match self.ask("set")?[key].take() {
            Value::String(text) => text,
            Value::Bool(on) => if on { "on" } else { "off" }.to_owned(),
            other => other.to_string(),
        };
        self.ask(&format!("set {key}={value}"))?;
        let (model, restore) = (self.clone(), format!("set {key}={old}"));
        Ok(Undo(move || {
            if let Err(error) = model.ask(&restore) {
                crate::note!("{error:#}");
            }
        }))
    }

    /// Takes the adapter's findings, so that they do not fail the test.
    pub fn take_findings(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            self.ask("findings")?["findings"].take(),
        )?)
    }

    /// Disarms what a test armed, and fails if the model has findings that the test did not take.
    pub(crate) fn settle() -> Result<()> {
        let Some(port) = find_port() else {
            return Ok(());
        };
        let mut findings = Vec::new();
        for adapter in 0..device::pci_functions().len() as u32 {
            let port = port.clone();
            let model = Self { port, adapter };
            model.clear()?;
            findings.extend(model.take_findings()?);
        }
        ensure!(findings.is_empty(), "findings: {}", Value::from(findings));
        Ok(())
    }
}

/// A command in the model's trace. The manual's page on the model gives its keys.
#[derive(Clone, Debug)]
pub struct Command(pub Value);

impl Command {
    /// The command's name, such as `create_cq`.
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// A numeric field of the request. Panics if there is none.
    #[track_caller]
    pub fn request(&self, field: &str) -> u64 {
        self.number("request", field)
    }

    /// A numeric field of the reply. Panics if there is none.
    #[track_caller]
    pub fn reply(&self, field: &str) -> u64 {
        self.number("reply", field)
    }

    #[track_caller]
    fn number(&self, part: &str, field: &str) -> u64 {
        match self.0[part][field].as_u64() {
            Some(number) => number,
            None => panic!("no number {part}.{field} in {}", self.0),
        }
    }
}

/// Commands in the order sent.
#[derive(Clone, Debug)]
pub struct Trace(pub Vec<Command>);

impl Trace {
    /// The name of each command.
    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(Command::name).collect()
    }

    /// The commands called `name`.
    pub fn named(&self, name: &str) -> Vec<&Command> {
        self.0.iter().filter(|c| c.name() == name).collect()
    }

    /// The only command called `name`. Panics if there are none or several.
    #[track_caller]
    pub fn only(&self, name: &str) -> &Command {
        match self.named(name)[..] {
            [command] => command,
            _ => panic!("expected one {name} among {:?}", self.names()),
        }
    }
}

/// What a test must leave as it found it: the device's objects and the pinned pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Live objects by kind. A kind that the test removes is not compared.
    pub objects: BTreeMap<String, u64>,
    /// Pages pinned in the whole system.
    pub pinned_pages: i64,
}

impl Snapshot {
    /// Counts now.
    pub fn take(model: &Model) -> Result<Self> {
        Ok(Self {
            objects: model.object_counts()?,
            pinned_pages: kernel::pinned_pages()?,
        })
    }

    /// Runs `action`, after which the counts of each of `models` must return to what they were.
    pub fn around(models: &[Model], action: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = models.iter().map(Self::take).collect::<Result<Vec<_>>>()?;
        action()?;
        let mut each = before.iter().zip(models);
        each.try_for_each(|(before, model)| before.expect_again(model))
    }

    /// Fails unless the counts return to these. A driver may release memory in the background.
    pub fn expect_again(&self, model: &Model) -> Result<()> {
        let mut now = self.clone();
        system::wait_for("the counts to return", || {
            now = Self::take(model)?;
            now.objects
                .retain(|kind, _| self.objects.contains_key(kind));
            Ok(now == *self)
        })
        .with_context(|| format!("before: {self:?}\nafter:  {now:?}\n"))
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
