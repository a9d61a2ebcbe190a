// SPDX-License-Identifier: GPL-2.0

//! The table of CQs that the interrupt handler reads, which the netdev shares.

use std::os::fd::AsRawFd;
use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::session::{Cq, Session};
use mana_selftests::system::PATIENCE;
use mana_selftests::{ensure, plan, tests, Context, Device, Result};
use mana_verbs::uverbs::{self, CompEvent, EventFile};

use crate::rig::{Network, Rig};
use crate::subjects::{with_pd, with_port, Receivers};
use crate::traffic::expect_ping;

pub fn tests() -> Vec<Test> {
    tests![
        a06_cq_id_outside_the_table_is_refused,
        b09_destroy_is_safe_under_an_event_storm,
        b09_removal_is_safe_under_an_event_storm,
        b10_event_in_flight_outlives_its_cq,
        b11_cq_id_goes_with_its_wq_object,
    ]
}

/// A context whose CQs report to one channel.
struct Listener {
    session: Session,
    channel: EventFile<CompEvent>,
}

impl Listener {
    fn new() -> Result<Self> {
        let session = Session::roce()?;
        let channel = session.create_comp_channel()?;
        Ok(Self { session, channel })
    }

    fn create_cq(&self, tag: u64) -> uverbs::Result<Cq> {
        self.session.create(plan::cq(64).with(|plan| {
            plan.request.comp_channel = self.channel.as_raw_fd();
            plan.request.user_handle = tag;
        }))
    }

    /// Waits for an event of the CQ made with `tag`.
    fn hear(&self, tag: u64) -> Result<()> {
        let event = self.channel.next(PATIENCE)?.context("no event")?;
        ensure!(event.cq_handle == tag, "{event:?} is not for CQ {tag}");
        Ok(())
    }
}

fn send_events(rig: &Rig, cq: &Cq, count: &str) -> Result<()> {
    let request = format!("storm cq={} count={count} burst=1", cq.driver.cqid);
    rig.model.ask(&request).map(drop)
}

fn a06_cq_id_outside_the_table_is_refused() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let listener = Listener::new()?;
        let bystander = listener.create_cq(1)?;
        let level = rig.level()?;
        for id in [0xff_ffff, u32::MAX] {
            let fault = format!("command=create_cq action=override field=cq_id value={id}");
            rig.model.fault(&fault)?;
            let (result, trace) = rig.model.watch(|| listener.create_cq(2))?;
            ensure!(result.is_err(), "id {id:#x} was accepted");
            let handle = trace.only("create_cq").reply("cq_handle");
            assert_eq!(trace.only("destroy_cq").request("cq_handle"), handle);
            rig.expect_level(&level)?;
        }
        send_events(rig, &bystander, "1")?;
        listener.hear(1)
    })
}

fn b09_destroy_is_safe_under_an_event_storm() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let listener = Listener::new()?;
        for tag in 0..20 {
            let cq = listener.create_cq(tag)?;
            rig.model.ask("storm count=all")?;
            listener.hear(tag)?;
            // The last event comes as the device is told, whatever the storm's timing.
            rig.model.fault("command=destroy_cq action=event")?;
            listener.session.destroy(&cq)?;
            rig.model.clear()?;
            let late = listener.channel.next(Duration::ZERO)?;
            ensure!(late.is_none(), "{late:?} came after its CQ was destroyed");
        }
        Ok(())
    })
}

fn b09_removal_is_safe_under_an_event_storm() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let listener = Listener::new()?;
        let _cqs = [listener.create_cq(1)?, listener.create_cq(1)?];
        rig.model.ask("storm count=all")?;
        listener.hear(1)?;
        let ethernet = Device::ethernet(0)?;
        let calm = || rig.model.clear().map(drop);
        ethernet.rebind(|| listener.session.device.rebind(calm))
    })
}

fn b10_event_in_flight_outlives_its_cq() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let _ids = rig.model.set("ids", "lowest")?;
        let listener = Listener::new()?;
        let old = listener.create_cq(1)?;
        rig.model.ask("stall queue=events")?;
        send_events(rig, &old, "1")?;
        // The model sends its events each millisecond.
        std::thread::sleep(Duration::from_millis(200));
        listener.session.destroy(&old)?;
        rig.model.clear()?;
        std::thread::sleep(Duration::from_millis(200));

        let new = listener.create_cq(2).context("reusing the id")?;
        assert_eq!(new.driver.cqid, old.driver.cqid);
        send_events(rig, &new, "1")?;
        listener.hear(2)
    })
}

fn b11_cq_id_goes_with_its_wq_object() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let _ids = rig.model.set("ids", "lowest")?;
        let (session, pd) = with_port()?;
        let receivers = [(); 2].map(|()| Receivers::new(&session, &pd, 1));
        let mut ids = Vec::new();
        for receivers in receivers {
            let qp = session.create(plan::rss_qp(&pd, &receivers?.table));
            let qp = qp.context("an RSS QP that is given a released CQ id")?;
            ids.push(qp.driver.entries[0].cqid);
            session.destroy(&qp)?;
        }
        assert_eq!(ids[0], ids[1]);
        drop(session);

        // Now the netdev is given the id, and the CQ that had it must leave its entry alone.
        let (session, pd) = with_pd(Session::ethernet())?;
        let cq = session.create(plan::cq(64))?;
        let qp = session.create(plan::raw_qp(&pd, &cq))?;
        session.destroy(&qp)?;
        expect_ping()?;
        let objects = rig.model.ask("objects")?;
        let mut wqs = objects["wqs"].as_array().into_iter().flatten();
        ensure!(wqs.any(|wq| wq["cq"] == qp.driver.cqid), "the id is unused");
        session.destroy(&cq)?;
        expect_ping()?;
        rig.set_network()
    })
}
