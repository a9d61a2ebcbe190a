// SPDX-License-Identifier: GPL-2.0

//! Replies that are wrong, and responses that cannot be delivered.

use mana_selftests::ktap::Test;
use mana_selftests::session::Session;
use mana_selftests::{ensure, plan, tests, Context, Result};
use mana_verbs::uverbs::{event, Errno, Fault};

use crate::rig::{Network, Rig};
use crate::subjects::{self, with_pd, Kind, Subject, Verb, VERBS};

const MORE_ENTRIES: &str = "action=override field=status value=0x105";

pub fn tests() -> Vec<Test> {
    tests![
        a30_duplicate_qp_number_is_refused,
        b04_reply_of_another_type_is_refused,
        b05_region_with_an_unexpected_status_is_destroyed,
        b05_malformed_success_is_refused,
        b06_faulting_response_leaves_no_object,
        garbled_replies_harm_nothing,
    ]
}

fn a30_duplicate_qp_number_is_refused() -> Result<()> {
    const OWNER: u64 = 0x600d;
    Rig::run(Network::Down, |rig| {
        let (session, pd) = with_pd(Session::roce())?;
        let cq = session.create(plan::cq(64))?;
        let owner = plan::rc_qp(&pd, &cq).with(|plan| plan.request.user_handle = OWNER);
        let qpn = session.create(owner)?.core.qpn;
        let level = rig.level()?;

        // Meanwhile events look the number up.
        rig.model
            .ask(&format!("storm qpn={qpn} count=all burst=1"))?;
        for (command, field) in [("create_rc_qp", "queue_id4"), ("create_uc_qp", "queue_id1")] {
            let fault = format!("command={command} action=override field={field} value={qpn}");
            rig.model.fault(&fault)?;
        }
        let rc = session.create(plan::rc_qp(&pd, &cq)).map(drop);
        let uc = session.create(plan::uc_qp(&pd, &cq)).map(drop);
        rig.model.clear()?;
        ensure!(rc.is_err() && uc.is_err(), "RC: {rc:?}, UC: {uc:?}");
        rig.expect_level(&level)?;

        session.take_events();
        rig.model.ask(&format!("qp-fatal qpn={qpn}"))?;
        let fatal = session.wait_for_event(&[event::QP_FATAL])?;
        ensure!(fatal.element == OWNER, "the event went to {fatal:?}");
        Ok(())
    })
}

fn expect_protocol_error(rig: &Rig, subject: &mut dyn Subject, fault: &str) -> Result<()> {
    subject.prepare()?;
    rig.model.fault(fault)?;
    let result = subject.apply(None);
    ensure!(rig.model.clear()? == 1, "{fault}: never struck");
    ensure!(result == Err(Errno::EPROTO), "{fault}: {result:?}");
    Ok(())
}

fn b04_reply_of_another_type_is_refused() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let fault = "command=create_cq action=override field=type value=0x3000a";
        expect_protocol_error(rig, &mut *subjects::cq()?, fault)?;
        rig.reestablish()
    })
}

fn b05_region_with_an_unexpected_status_is_destroyed() -> Result<()> {
    let complete = "action=override field=status value=0";
    let cases = [
        (subjects::mr as fn() -> _, "create_dma_region", MORE_ENTRIES),
        (subjects::long_mr, "create_dma_region", complete),
        (subjects::long_mr, "dma_region_add_pages", complete),
        (
            subjects::long_mr,
            "dma_region_add_pages nth=2",
            MORE_ENTRIES,
        ),
    ];
    Rig::run(Network::Down, |rig| {
        for (set_up, command, action) in cases {
            let fault = format!("command={command} {action}");
            expect_protocol_error(rig, &mut *set_up()?, &fault)?;
            rig.expect_level(&rig.start).context(fault)?;
        }
        Ok(())
    })
}

fn b05_malformed_success_is_refused() -> Result<()> {
    let invalid = |field: &str| format!("action=override field={field} value={}", u64::MAX);
    let cases = [
        (subjects::mr as fn() -> _, "create_mr", "mr_handle"),
        (subjects::cq, "create_cq", "cq_handle"),
        (subjects::rc_qp, "create_rc_qp", "qp_handle"),
        (subjects::raw_qp, "create_wq_obj", "wq_handle"),
    ];
    Rig::run(Network::Down, |rig| {
        // Each may leave the driver distrusting the channel, which must hide none of the others.
        for (set_up, command, handle) in cases {
            for action in [&invalid(handle), MORE_ENTRIES, "action=truncate"] {
                let fault = format!("command={command} {action}");
                expect_protocol_error(rig, &mut *set_up()?, &fault)?;
            }
        }
        let no_region = "command=create_dma_region action=override field=region value=0";
        expect_protocol_error(rig, &mut *subjects::mr()?, no_region)?;
        rig.reestablish()
    })
}

/// The verbs that create an object and that both drivers have.
fn creations() -> impl Iterator<Item = &'static Verb> {
    let creates = |verb: &&Verb| matches!(verb.kind, Kind::Object | Kind::Refusable);
    let verbs = VERBS.iter().filter(creates);
    verbs.filter(|verb| verb.name != "extended_rc_qp")
}

fn b06_faulting_response_leaves_no_object() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        for verb in creations() {
            for fault in [Fault::DriverOutput, Fault::Response, Fault::DriverInput] {
                let mut subject = (verb.set_up)()?;
                subject.prepare()?;
                // Its response is the handle alone, which travels in the request.
                if (verb.name, fault) != ("dm", Fault::Response) {
                    let result = subject.apply(Some(fault));
                    ensure!(result.is_err(), "{}: {fault:?} went unnoticed", verb.name);
                }
            }
            rig.expect_level(&rig.start).context(verb.name)?;
        }
        Ok(())
    })
}

/// Noise can be a plausible reply, so the verb may succeed. The kernel must survive either way.
fn garbled_replies_harm_nothing() -> Result<()> {
    // `mana.ko` takes the ids of its EQs on trust.
    let commands = "allocate_resource_range,create_pd,create_dma_region,create_mr,alloc_dm,\
                    create_cq,create_rc_qp,create_uc_qp,create_wq_obj";
    Rig::run(Network::Down, |rig| {
        for (seed, verb) in creations().enumerate() {
            let mut subject = (verb.set_up)()?;
            let mut garbled = 0;
            for part in ["body", "header", "all"] {
                let noise = format!("action=garble part={part} seed={seed}");
                let nth = if verb.name == "raw_qp" { 3 } else { 1 };
                subject.prepare()?;
                rig.model
                    .fault(&format!("command={commands} nth={nth} count=all {noise}"))?;
                let result = subject.apply(None);
                garbled += rig.model.clear()?;
                if result.is_ok() {
                    // The device does not know the handle that the driver was given.
                    let _ = subject.undo();
                }
            }
            // Creating a table takes no command.
            ensure!(garbled > 0 || verb.name == "table", "{} escaped", verb.name);
        }
        rig.reestablish()
    })
}
