// SPDX-License-Identifier: GPL-2.0

//! The set-up and the checks that these tests share.

use std::ops::Deref;

use mana_selftests::session::{Cq, Pd, Qp, Table, Wq};
use mana_selftests::system::{self, Undo};
use mana_selftests::uverbs::{self, mana, Errno};
use mana_selftests::{kernel, note, plan, skip};
use mana_selftests::{Device, Model, Result, Session, Snapshot, Trace, Value};

/// Commands that the kernel sends at moments of its own choosing.
const BACKGROUND: [&str; 2] = ["config_ip_addr", "query_link_config"];

pub const PING_PEER: &str = "ping -c 1 -w 60 192.0.2.2";
pub const CQ_DOORBELL: usize = 0x800;
pub const RQ_DOORBELL: usize = 0x400;
pub const RING_ENTRIES: u32 = 64;

/// A context with a PD and a CQ.
pub struct Rig {
    session: Session,
    pub pd: Pd,
    pub cq: Cq,
}

/// What an RSS QP is made from.
pub struct Receivers {
    pub cqs: Vec<Cq>,
    pub wqs: Vec<Wq>,
    pub table: Table,
}

impl Rig {
    pub fn roce() -> Result<Self> {
        Self::on(Session::roce()?)
    }

    pub fn ethernet() -> Result<Self> {
        Self::on(Session::ethernet()?)
    }

    fn on(session: Session) -> Result<Self> {
        Ok(Self {
            pd: session.create(plan::pd())?,
            cq: session.create(plan::cq(RING_ENTRIES))?,
            session,
        })
    }

    pub fn new_cq(&self) -> uverbs::Result<Cq> {
        self.create(plan::cq(RING_ENTRIES))
    }

    pub fn rc_qp(&self) -> uverbs::Result<Qp<mana::CreateRcQpResp>> {
        self.create(plan::rc_qp(&self.pd, &self.cq))
    }

    pub fn raw_qp(&self) -> uverbs::Result<Qp<mana::CreateQpResp>> {
        self.create(plan::raw_qp(&self.pd, &self.cq))
    }

    /// A table of `count` work queues, each with its own CQ.
    pub fn receivers(&self, count: usize) -> uverbs::Result<Receivers> {
        let cqs: uverbs::Result<Vec<Cq>> = (0..count).map(|_| self.new_cq()).collect();
        let cqs = cqs?;
        let wqs = cqs.iter().map(|cq| self.create(plan::wq(&self.pd, cq)));
        let wqs = wqs.collect::<uverbs::Result<Vec<Wq>>>()?;
        let table = self.create(plan::table(&wqs))?;
        Ok(Receivers { cqs, wqs, table })
    }
}

impl Deref for Rig {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

/// The model of the adapter under test.
pub fn model() -> Result<Model> {
    Model::adapter(0)
}

/// Takes the netdevs down, so that raw QPs can have the ports, until the guard is dropped.
///
/// Many tests need this, so it starts no program and restores only the netdevs' flags.
pub fn free_ports() -> Result<Undo<impl FnMut()>> {
    if !Model::is_present() {
        skip!("would disturb the network");
    }
    let netdevs = Device::ethernet(0)?.function.join("net");
    let mut saved = Vec::new();
    for netdev in system::list(&netdevs) {
        system::write(
            format!("/proc/sys/net/ipv6/conf/{netdev}/keep_addr_on_down"),
            "1",
        )?;
        let path = netdevs.join(netdev).join("flags");
        let flags = i32::from_str_radix(system::read(&path)?.trim_start_matches("0x"), 16)?;
        system::write(&path, &(flags & !libc::IFF_UP).to_string())?;
        saved.push((path, flags));
    }
    Ok(Undo(move || {
        for (path, flags) in &saved {
            system::write(path, &flags.to_string()).unwrap();
        }
    }))
}

pub fn need_second_port(device: &Device) -> Result<()> {
    if device.port_count() < 2 {
        skip!("{} has one port", device.name);
    }
    Ok(())
}

/// Calls `action`, which must succeed, and returns its result and the commands that it caused.
pub fn traced<T>(action: impl FnOnce() -> uverbs::Result<T>) -> Result<(T, Trace)> {
    let (result, mut trace) = model()?.watch(action)?;
    trace.0.retain(|c| !BACKGROUND.contains(&c.name()));
    Ok((result?, trace))
}

/// Checks that `action` fails with `errno`, pins nothing and, on the model, sends no command.
#[track_caller]
pub fn refused<T>(errno: Errno, action: impl FnOnce() -> uverbs::Result<T>) -> Result<()> {
    let pinned = kernel::own_pinned_kib()?;
    if Model::is_present() {
        let (error, trace) = traced(|| Ok(action().err()))?;
        assert_eq!(error, Some(errno));
        assert_eq!(trace.names(), [""; 0], "commands for a refused request");
    } else {
        assert_eq!(action().err(), Some(errno));
    }
    assert_eq!(kernel::own_pinned_kib()?, pinned, "KiB pinned");
    Ok(())
}

/// The counts that a test must restore. GIDs come and go in the background, and are left out.
pub fn snapshot() -> Result<Snapshot> {
    let mut snapshot = Snapshot::take(&model()?)?;
    snapshot.objects.remove("gid");
    Ok(snapshot)
}

/// The live object in the model's `list` whose `key` is `value`.
pub fn live(list: &str, key: &str, value: impl Into<Value>) -> Result<Value> {
    model()?.object(list, key, value)
}

/// The doorbell that arms an unused CQ of [`RING_ENTRIES`]. Its index starts at one lap.
pub fn arm(cq_id: u32) -> u64 {
    1 << 63 | u64::from(RING_ENTRIES) << 32 | u64::from(cq_id)
}

/// Probes `device` again when the guard is dropped, to forget what a test made it learn.
pub fn reprobe_at_end(device: &Device) -> Undo<impl FnMut() + '_> {
    Undo(|| {
        if let Err(error) = device.rebind(|| Ok(())) {
            note!("{error:#}");
        }
    })
}

/// Calls `check` on an adapter with another setting, which `mana.ko` learns only when it probes.
///
/// The adapter's netdevs are down meanwhile.
pub fn with_setting(key: &str, value: u32, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let device = Device::ethernet(0)?;
    // With lockdep, `mana.ko` warns if it is unbound while a netdev is up.
    let _network = device.take_netdevs_down()?;
    let address = device.function.file_name().unwrap().to_string_lossy();
    let reprobe = || {
        system::write("/sys/bus/pci/drivers/mana/unbind", &address)?;
        system::write("/sys/bus/pci/drivers/mana/bind", &address)
    };
    let _reprobe = Undo(|| reprobe().unwrap());
    let _setting = model()?.set(key, value)?;
    reprobe()?;
    check()
}

/// The hexadecimal form in which the model's trace shows bytes.
pub fn hex(bytes: impl IntoIterator<Item = u8>) -> String {
    let digits = bytes.into_iter().map(|byte| format!("{byte:02x}"));
    digits.collect::<Vec<_>>().concat()
}

/// The MAC address of a netdev.
pub fn mac_of(netdev: &str) -> Result<Vec<u8>> {
    let text = system::read(format!("/sys/class/net/{netdev}/address"))?;
    let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16));
    Ok(bytes.collect::<Result<_, _>>()?)
}
