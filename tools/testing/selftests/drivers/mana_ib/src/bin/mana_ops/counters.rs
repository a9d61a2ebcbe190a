// SPDX-License-Identifier: GPL-2.0

//! The hardware counters in sysfs.

use mana_selftests::ktap::Test;
use mana_selftests::system::{self, Undo};
use mana_selftests::{tests, Device, Result};

use crate::rig::model;

pub fn tests() -> Vec<Test> {
    tests![
        port_counters_show_the_devices_values,
        device_counters_show_the_devices_values,
        counters_that_the_device_refuses_are_an_error,
        ethernet_device_has_no_counters,
    ]
}

/// Makes each read of a counter in `directory` ask the device, until the guard is dropped.
fn uncached(device: &Device, directory: &str) -> Result<Undo<impl FnMut()>> {
    let path = device.path(&format!("{directory}/lifespan"));
    let before = system::read(&path)?;
    system::write(&path, "0")?;
    Ok(Undo(move || drop(system::write(&path, &before))))
}

/// Gives each counter of `command` its own value from `base` on, and looks for that value in the
/// counter's file.
fn check(directory: &str, command: &str, count: usize, base: u64) -> Result<()> {
    let (model, device) = (model()?, Device::roce(0)?);
    let _uncached = uncached(&device, directory)?;
    let mut names = system::list(device.path(directory));
    names.retain(|name| name != "lifespan");
    assert_eq!(names.len(), count);

    let value = |index: usize| base + index as u64;
    for (index, name) in names.iter().enumerate() {
        let value = value(index);
        model.fault(&format!(
            "command={command} action=override field={name} value={value} count=all"
        ))?;
    }
    // The core's cache lasts until the clock's next tick.
    let read = |name| device.read(&format!("{directory}/{name}"));
    system::wait_for("a fresh reading", || {
        Ok(read(&names[0])? == value(0).to_string())
    })?;
    for (index, name) in names.iter().enumerate() {
        assert_eq!(read(name)?, value(index).to_string(), "{name}");
    }
    Ok(())
}

fn port_counters_show_the_devices_values() -> Result<()> {
    check(
        "ports/1/hw_counters",
        "query_vf_counters",
        34,
        0x1234_0000_0000,
    )
}

fn device_counters_show_the_devices_values() -> Result<()> {
    check("hw_counters", "query_device_counters", 6, 0x8765_0000)
}

fn counters_that_the_device_refuses_are_an_error() -> Result<()> {
    let (model, device) = (model()?, Device::roce(0)?);
    let read = || device.read("ports/1/hw_counters/tx_bytes");
    model.fault("command=query_vf_counters action=fail count=all")?;
    system::wait_for("a reading to fail", || Ok(read().is_err()))?;
    model.clear()?;
    read().map(drop)
}

fn ethernet_device_has_no_counters() -> Result<()> {
    let device = Device::ethernet(0)?;
    assert!(!device.path("hw_counters").exists());
    assert!(!device.path("ports/1/hw_counters").exists());
    Ok(())
}
