// SPDX-License-Identifier: GPL-2.0

//! Receive steering, when an RSS QP goes or fails to come.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::model::{Command, Trace};
use mana_selftests::plan::{self, PAGE};
use mana_selftests::stock::in_peer_namespace;
use mana_selftests::system::{self, Undo};
use mana_selftests::{bail, ensure, kernel, tests, Context, Result};
use mana_verbs::uverbs::{Errno, Fault, IntoBytes};

use crate::rig::{undisturbed, Network, Rig};
use crate::subjects::{self, with_port, Receivers};
use crate::traffic::expect_ping;

const RECEIVE_DOORBELL: usize = 0x400;
const RECEIVE_WQE_SIZE: usize = 32;

pub fn tests() -> Vec<Test> {
    tests![
        a22_receive_is_off_before_a_wq_goes,
        a25_each_wq_object_is_destroyed_once,
        a26_faulting_response_turns_steering_off,
        b08_failed_disable_holds_the_rings,
        b08_timed_out_steering_is_disabled => 900,
    ]
}

fn is_disable(command: &Command) -> bool {
    command.name() == "config_vport_rx" && command.request("rx_enable") == 0
}

fn expect_disable_first(trace: &Trace) -> Result<()> {
    let commands = trace.0.iter();
    let mut before = commands.take_while(|command| command.name() != "destroy_wq_obj");
    ensure!(before.any(is_disable), "sent {:?}", trace.names());
    Ok(())
}

/// Broadcasts from the peer until `stop` is set.
fn broadcast(stop: &AtomicBool) -> Result<()> {
    let socket = in_peer_namespace(|| Ok(UdpSocket::bind("192.0.2.2:0")?))?;
    socket.set_broadcast(true)?;
    while !stop.load(Ordering::Relaxed) {
        socket.send_to(b"steering", "192.0.2.255:9")?;
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn a22_receive_is_off_before_a_wq_goes() -> Result<()> {
    let stop = AtomicBool::new(false);
    Rig::run(Network::Down, |rig| {
        let _ids = rig.model.set("ids", "lowest")?;
        let (session, pd) = with_port()?;
        let mut receivers = Receivers::new(&session, &pd, 1)?;
        let qp = session.create(plan::rss_qp(&pd, &receivers.table))?;
        let frames = session.create(plan::mr(&pd, plan::buffer(PAGE)))?;

        // The header (one element, 8 bytes of out-of-band data), that data, and the element.
        let key_and_size = u64::from(frames.core.lkey) | (PAGE as u64) << 32;
        let wqe = [0x201 << 32, 0, frames.rings[0].addr(), key_and_size];
        for offset in (0..PAGE / 2).step_by(RECEIVE_WQE_SIZE) {
            receivers.wqs[0].rings[0].write(offset, wqe.as_bytes());
        }
        let posted = u64::from(qp.driver.entries[0].wqid) | (PAGE as u64 / 2) << 32;
        session.map_doorbell()?.write(RECEIVE_DOORBELL, posted);
        let completions = || receivers.cqs[0].rings[0].to_vec();

        std::thread::scope(|scope| {
            let _stop = Undo(|| stop.store(true, Ordering::Relaxed));
            scope.spawn(|| broadcast(&stop).expect("broadcasting"));
            system::wait_for("a frame", || Ok(completions() != [0; PAGE]))?;
            let (result, trace) = rig.model.watch(|| session.destroy(&qp))?;
            result?;
            expect_disable_first(&trace)?;
            let last = completions();
            drop(session);
            expect_ping()?;
            ensure!(completions() == last, "a completion came after the QP went");
            Ok(())
        })?;
        rig.set_network()
    })
}

fn a25_each_wq_object_is_destroyed_once() -> Result<()> {
    const QUEUES: usize = 4;
    Rig::run(Network::Down, |rig| {
        let (session, pd) = with_port()?;
        let level = rig.level()?;
        for action in ["fail", "override field=cq_id value=0xffffff"] {
            for nth in 1..=QUEUES {
                let fault = format!("command=create_wq_obj nth={nth} action={action}");
                let receivers = Receivers::new(&session, &pd, QUEUES)?;
                let plan = plan::rss_qp(&pd, &receivers.table);
                rig.model.fault(&fault)?;
                let (result, trace) = rig.model.watch(|| session.create(plan))?;
                ensure!(result.is_err(), "{fault}: the QP was created");

                let created = trace.named("create_wq_obj").into_iter();
                let created = created.filter(|command| command.0["status"] == 0);
                let mut made: Vec<u64> = created.map(|c| c.reply("wq_handle")).collect();
                let destroyed = trace.named("destroy_wq_obj").into_iter();
                let mut gone: Vec<u64> = destroyed.map(|c| c.request("wq_handle")).collect();
                made.sort_unstable();
                gone.sort_unstable();
                ensure!(made == gone, "{fault}: made {made:?}, destroyed {gone:?}");
                receivers.destroy(&session)?;
                rig.expect_level(&level).context(fault)?;
            }
        }
        Ok(())
    })
}

fn a26_faulting_response_turns_steering_off() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let mut subject = subjects::rss_qp()?;
        let (result, trace) = rig
            .model
            .watch(|| subject.apply(Some(Fault::DriverOutput)))?;
        assert_eq!(result, Err(Errno::EFAULT));
        expect_disable_first(&trace)?;
        assert_eq!(rig.model.ask("objects")?["ports"][0]["rx_enabled"], false);
        Ok(())
    })
}

fn b08_failed_disable_holds_the_rings() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let (session, pd) = with_port()?;
        let without_rings = kernel::pinned_pages()?;
        let receivers = Receivers::new(&session, &pd, 2)?;
        let rings = kernel::pinned_pages()? - without_rings;
        let qp = session.create(plan::rss_qp(&pd, &receivers.table))?;
        rig.model
            .fault("command=config_vport_rx action=fail count=all")?;
        session.destroy(&qp)?;
        receivers.destroy(&session)?;
        ensure!(rig.model.clear()? > 0, "no attempt to turn receive off");
        let held = kernel::pinned_pages()? - without_rings;
        ensure!(
            held == rings,
            "receive is on, and {held} of {rings} pages are pinned"
        );
        drop(session);
        rig.reestablish()
    })
}

fn b08_timed_out_steering_is_disabled() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        // `mana.ko` now waits 1 ms before it reuses its one request buffer, so on a busy machine
        // the model can miss a command.
        for _ in 0..5 {
            let trace = undisturbed(|| {
                let mut subject = subjects::rss_qp()?;
                let since = rig.model.next_seq()?;
                let result = rig.with_silence(("config_vport_rx", 1), || subject.apply(None))?;
                ensure!(result == Err(Errno::ETIMEDOUT), "{result:?}");
                rig.model.commands_since(since)
            })?;
            rig.reestablish()?;
            if trace.0.iter().any(is_disable) {
                return Ok(());
            }
        }
        bail!("steering timed out, and no disable followed")
    })
}
