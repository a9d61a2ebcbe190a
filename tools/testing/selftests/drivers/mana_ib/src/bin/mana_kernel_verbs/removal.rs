// SPDX-License-Identifier: GPL-2.0

//! Removing the device under kernel users whose sends it will never complete.

use std::thread;

use mana_selftests::ktap::Test;
use mana_selftests::kverbs::{self, MadAgent, Session};
use mana_selftests::stock::Frames;
use mana_selftests::system::{self, Undo, PATIENCE};
use mana_selftests::{device, tests, Device, Result};

/// More than the GSI QP holds, so that the MAD layer has to post some later.
const BACKLOG: u32 = 130;

pub fn tests() -> Vec<Test> {
    tests![
        gsi_sends_complete,
        a18_pending_gsi_sends_fail_once_at_removal,
        b07_gsi_send_during_removal_does_not_wait,
        b07_gsi_backlog_does_not_wait,
    ]
}

fn agent(device: &Device, session: &Session) -> Result<MadAgent> {
    let route = kverbs::route(device, &Device::roce(1)?, true)?;
    Ok(session.create_mad_agent(route)?)
}

fn wait_for_outcomes(agent: &MadAgent, sent: u32, failed: u32) -> Result<()> {
    system::wait_for("the MADs to complete", || {
        let events = agent.events()?;
        Ok(events.completions + events.errors >= sent + failed)
    })?;
    let events = agent.events()?;
    assert_eq!((events.completions, events.errors), (sent, failed));
    Ok(())
}

fn gsi_sends_complete() -> Result<()> {
    let device = Device::roce(0)?;
    let model = device.model()?;
    let agent = agent(&device, &Session::open(&device, 4096)?)?;
    let frames = Frames::during(&model, || {
        (0..8).try_for_each(|_| agent.send())?;
        wait_for_outcomes(&agent, 8, 0)
    })?;
    assert_eq!(frames.sent, 8);
    Ok(())
}

/// Stalls the GSI QP with `pending` sends, and calls `check` in the middle of the removal.
fn remove_under(pending: u32, check: impl FnOnce(&MadAgent) -> Result<()>) -> Result<()> {
    let device = Device::roce(0)?;
    let model = device.model()?;
    let _network = device::borrow_network()?;
    let session = Session::holding_removal(&device, 4096, 3 * PATIENCE)?;
    let agent = agent(&device, &session)?;
    model.ask("stall queue=ud")?;
    (0..pending).try_for_each(|_| agent.send())?;

    thread::scope(|scope| {
        let removal = scope.spawn(|| device.rebind(|| Ok(())));
        {
            let (session, agent) = (session, agent);
            // If the driver leaves a send waiting, only this lets the agent and the removal end.
            let _release = Undo(|| drop(model.ask("stall state=off")));
            system::wait_for("the removal", || Ok(session.is_removing()?))?;
            check(&agent)?;
        }
        removal.join().expect("the removal panicked")
    })
}

fn a18_pending_gsi_sends_fail_once_at_removal() -> Result<()> {
    remove_under(8, |agent| wait_for_outcomes(agent, 0, 8))
}

fn b07_gsi_send_during_removal_does_not_wait() -> Result<()> {
    remove_under(0, |agent| match agent.send() {
        Ok(()) => wait_for_outcomes(agent, 0, 1),
        Err(_) => wait_for_outcomes(agent, 0, 0),
    })
}

fn b07_gsi_backlog_does_not_wait() -> Result<()> {
    remove_under(BACKLOG, |agent| wait_for_outcomes(agent, 0, BACKLOG))
}
