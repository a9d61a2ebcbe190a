// SPDX-License-Identifier: GPL-2.0

//! Memory that the device may still reach stays pinned, and comes back when it no longer can.

use mana_selftests::ktap::Test;
use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::Session;
use mana_selftests::{ensure, kernel, system, tests, Context, Device, Result};
use mana_verbs::uverbs::{event, page_size, Buffer, Errno};

use crate::inject::{FailNth, Reach};
use crate::rig::{undisturbed, Network, Rig};
use crate::subjects::{self, with_pd, Kind, Subject, VERBS};

/// The page allocator hands out the most recently freed pages first, so this reaches them.
const REUSED_BYTES: usize = 8 << 20;
const OUR_BYTE: u8 = 0x3c;

pub fn tests() -> Vec<Test> {
    tests![
        b01_refused_destroy_holds_the_ring,
        b02_explicit_destroy_can_be_retried,
        b02_close_finishes_when_destroys_fail,
        b02_reset_under_open_contexts_returns_every_page,
        b03_timed_out_create_holds_the_memory => 900,
        b04_late_reply_releases_no_memory => 900,
        quarantine_outlives_the_device_and_pins_the_module,
        quarantining_survives_a_failing_allocator,
    ]
}

/// Has the device write to all it can reach of the regions made since command `since`, and fails
/// if the guest has given any of that memory to someone else.
fn expect_held(rig: &Rig, since: u64) -> Result<()> {
    let scribble = || rig.model.ask(&format!("scribble since={since}"));
    let reachable = scribble()?["bytes"].as_u64().context("bytes")?;
    ensure!(reachable > 0, "the device reaches nothing");

    let mut reused = Buffer::new(REUSED_BYTES)?;
    // SAFETY: The range is the buffer's own, and this advice changes no contents.
    unsafe { libc::madvise(reused.as_ptr().cast(), reused.len(), libc::MADV_NOHUGEPAGE) };
    reused.fill(OUR_BYTE);
    let foreign = &rig.model.ask(&format!("checksum since={since}"))?["foreign"];
    ensure!(
        foreign == 0,
        "the guest reused {foreign} bytes that the device can still write"
    );

    let pinned = (kernel::pinned_pages()? - rig.start.pinned_pages) as u64 * page_size() as u64;
    ensure!(
        pinned >= reachable,
        "{pinned} bytes are pinned of the {reachable} that the device can still write"
    );
    // A CQ that only waits for its QP is not counted.
    let cqs = rig.model.ask(&format!("checksum since={since} kind=cq"))?;
    let counted = reachable - cqs["bytes"].as_u64().context("bytes")?;
    let (objects, bytes) = rig.quarantine()?;
    ensure!(
        objects > 0 && bytes >= counted.max(1),
        "the device reaches {reachable} bytes, but the quarantine counts {bytes} in {objects} objects"
    );
    Ok(())
}

/// Makes a subject, and names the command that destroys it.
type Case = (fn() -> Result<Box<dyn Subject>>, &'static str);

/// Runs `undo` on each subject while firmware refuses its command. The memory must be held until
/// the quarantine is drained.
fn for_refused_destroys(
    cases: &[Case],
    undo: impl Fn(&mut dyn Subject) -> Result<()>,
) -> Result<()> {
    Rig::run(Network::Down, |rig| {
        for &(set_up, command) in cases {
            let since = rig.model.next_seq()?;
            let mut subject = set_up()?;
            subject.apply(None)?;
            rig.model
                .fault(&format!("command={command} action=fail count=all"))?;
            undo(&mut *subject).context(command)?;
            drop(subject);
            expect_held(rig, since).context(command)?;
            rig.model.clear()?;
            rig.drain().context(command)?;
            rig.expect_level(&rig.start).context(command)?;
        }
        Ok(())
    })
}

fn b01_refused_destroy_holds_the_ring() -> Result<()> {
    let cases = [
        (subjects::cq as fn() -> _, "destroy_cq"),
        (subjects::rc_qp, "destroy_qp"),
        (subjects::uc_qp, "destroy_qp"),
        (subjects::wq, "destroy_dma_region"),
        (subjects::raw_qp, "destroy_wq_obj"),
        (subjects::rss_qp, "destroy_wq_obj"),
    ];
    for_refused_destroys(&cases, |subject| Ok(subject.undo()?))
}

fn b02_explicit_destroy_can_be_retried() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        for verb in VERBS.iter().filter(|verb| verb.kind == Kind::Refusable) {
            let mut subject = (verb.set_up)()?;
            subject.apply(None)?;
            let level = rig.level()?;
            rig.model
                .fault("command=destroy_pd,destroy_mr,destroy_dm action=fail")?;
            let refused = subject.undo();
            ensure!(refused == Err(Errno::EPROTO), "{}: {refused:?}", verb.name);
            rig.expect_level(&level).context(verb.name)?;
            subject.undo().context(verb.name)?;
        }
        rig.expect_empty_quarantine()
    })
}

fn b02_close_finishes_when_destroys_fail() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let since = rig.model.next_seq()?;
        let session = subjects::full_roce_context()?;
        rig.model.fault("command=any action=fail count=all")?;
        drop(session);
        rig.model.clear()?;
        rig.expect_no_report()?;
        expect_held(rig, since)?;
        rig.drain()
    })
}

fn b02_reset_under_open_contexts_returns_every_page() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let sessions = [
            subjects::full_roce_context()?,
            subjects::full_ethernet_context()?,
        ];
        rig.reset()?;
        rig.expect_no_report()?;
        for session in &sessions {
            session.wait_for_event(&[event::DEVICE_FATAL])?;
            assert_eq!(session.create(plan::pd()).map(drop), Err(Errno::EIO));
        }
        // The pages are back although the files are still open.
        rig.expect_level(&rig.start)?;
        subjects::full_roce_context()?;
        subjects::full_ethernet_context().map(drop)
    })
}

fn b03_timed_out_create_holds_the_memory() -> Result<()> {
    let cases = [
        (subjects::mr as fn() -> _, "create_dma_region"),
        (subjects::mr, "create_mr"),
        (subjects::cq, "create_cq"),
        (subjects::rc_qp, "create_rc_qp"),
        (subjects::raw_qp, "create_wq_obj"),
    ];
    Rig::run(Network::Down, |rig| {
        for (set_up, command) in cases {
            undisturbed(|| {
                let since = rig.model.next_seq()?;
                let mut subject = set_up()?;
                let result = rig.with_silence((command, 1), || subject.apply(None))?;
                ensure!(result == Err(Errno::ETIMEDOUT), "{result:?}");
                drop(subject);
                expect_held(rig, since)
            })
            .context(command)?;
            rig.reestablish()?;
            rig.expect_level(&rig.start).context(command)?;
        }
        Ok(())
    })
}

/// The first region's acknowledgement comes late, and poses as the second one's.
fn b04_late_reply_releases_no_memory() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        undisturbed(|| {
            let (session, pd) = with_pd(Session::roce())?;
            let first = session.create(plan::mr(&pd, plan::buffer(PAGE)))?;
            let since = rig.model.next_seq()?;
            let second = session.create(plan::mr(&pd, plan::buffer(16 * PAGE)))?;
            let late = ["command=destroy_mr action=late".to_owned()];
            let result = rig.with_time_out(&late, || session.destroy(&first))?;
            ensure!(result == Err(Errno::ETIMEDOUT), "{result:?}");
            // Either answer is honest, as long as the memory stays.
            let _ = session.destroy(&second);
            drop((second, session));
            expect_held(rig, since)
        })?;
        rig.reestablish()
    })
}

fn quarantine_outlives_the_device_and_pins_the_module() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let mut subject = subjects::mr()?;
        subject.apply(None)?;
        rig.model
            .fault("command=destroy_mr action=fail count=all")?;
        drop(subject);
        // Only the module can release these pages.
        ensure!(system::run("rmmod mana_ib").is_err(), "the module went");
        Device::roce(0)?.rebind(|| Ok(()))?;
        ensure!(
            rig.level()?.pinned_pages > rig.start.pinned_pages,
            "released"
        );
        rig.model.clear()?;
        // Removal and probe retry by themselves.
        Device::roce(0)?.rebind(|| Ok(()))?;
        rig.expect_empty_quarantine()
    })
}

fn quarantining_survives_a_failing_allocator() -> Result<()> {
    let fail_nth = FailNth::new(Reach::Driver)?;
    let cases = [
        (subjects::cq as fn() -> _, "destroy_cq"),
        (subjects::wq, "destroy_dma_region"),
    ];
    for_refused_destroys(&cases, |subject| {
        let (undone, _) = fail_nth.during(1, || subject.undo())?;
        Ok(undone?)
    })
}
