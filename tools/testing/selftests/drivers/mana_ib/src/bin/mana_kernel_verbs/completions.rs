// SPDX-License-Identifier: GPL-2.0

//! Polling and arming kernel CQs.

use mana_selftests::ktap::Test;
use mana_selftests::kverbs::{ib, Completion, Cq, Endpoint, Poller, Qp, Session, Shape, GRH_LEN};
use mana_selftests::{kernel, system, tests, Device, Result};
use mana_verbs::uverbs::{qp_state, Errno};

use crate::link::{Link, SHORT};

/// The entries in the smallest ring, which is one page.
const SMALLEST_CQ: u32 = 64;

pub fn tests() -> Vec<Test> {
    tests![
        arming_gives_one_notification,
        short_polls_keep_the_order,
        qps_share_a_cq,
        qps_of_one_cq_are_flushed_singly,
        cq_reports_room_for_what_was_asked,
        a20_cq_whose_size_overflows_is_refused,
        b25_send_error_becomes_a_verbs_status,
        b25_receive_error_is_not_a_success,
        b25_every_field_is_set,
        b26_unsignalled_sends_are_hidden,
        b26_signal_all_reports_every_send,
        b26_stale_entry_misses_the_next_qp,
        b29_arming_reports_missed_events,
        b29_polling_rings_within_eight_laps,
        b29_overflow_is_reported,
    ]
}

fn wait_for_notifications(cq: &Cq, count: u32) -> Result<()> {
    system::wait_for("a notification", || Ok(cq.events()?.completions >= count))
}

fn arming_gives_one_notification() -> Result<()> {
    let link = Link::new(Shape::of(8))?;
    let cq = &link.to.recv_cq;
    link.transfer(0..1)?;
    for round in 1..=3 {
        cq.arm(ib::CQ_NEXT_COMP)?;
        link.transfer(0..4)?;
        wait_for_notifications(cq, round)?;
        link.transfer(0..1)?;
    }

    // Both CQs are on one EQ, so no earlier event can come after this one.
    let back = link.to.reach(&link.from, true)?;
    link.to.send_cq.arm(ib::CQ_NEXT_COMP)?;
    link.to.transfer(&link.from, &back, 0..1, SHORT)?;
    wait_for_notifications(&link.to.send_cq, 1)?;
    let events = cq.events()?;
    assert_eq!((events.completions, events.misplaced), (3, 0));
    Ok(())
}

fn short_polls_keep_the_order() -> Result<()> {
    let link = Link::new(Shape::of(16))?;
    link.post(0..10)?;
    link.wait_until_sent()?;
    let mut ids = Vec::new();
    for (asked, left) in [(0, 0), (1, 1), (4, 4), (16, 5), (16, 0)] {
        let found = link.from.send_cq.poll(asked)?;
        assert_eq!(found.len(), left);
        ids.extend(found.iter().map(|wc| wc.id));
    }
    assert_eq!(ids, Vec::from_iter(0..10));
    Ok(())
}

/// Puts on an endpoint's send CQ as many ready QPs as it has room for, at one request each way.
fn crowded_cq() -> Result<(Endpoint, Vec<Qp>)> {
    let end = Endpoint::new(0, Shape::of(SMALLEST_CQ / 2))?;
    let create = |_| {
        let qp = end.pd.create_qp([&end.send_cq; 2], end.qp.caps, false)?;
        qp.make_ready().map(|()| qp)
    };
    let qps = (1..SMALLEST_CQ / 2).map(create).collect::<Result<_, _>>()?;
    Ok((end, qps))
}

fn qps_share_a_cq() -> Result<()> {
    let (end, qps) = crowded_cq()?;
    let (cq, mut peer) = (&end.send_cq, end.reach(&end, true)?);
    let mut wanted = Vec::new();
    for (id, qp) in (0..).zip(&qps) {
        peer.qp = qp.number;
        qp.post_recv(&end.receives(id..id + 1))?;
        qp.post_send(&end.sends(id..id + 1, SHORT, &peer)?)?;
        wanted.extend([ib::WC_SEND, ib::WC_RECV].map(|opcode| (id.into(), opcode, qp.number)));
    }
    let found = cq.wait(wanted.len() as u32)?;
    let mut found = Vec::from_iter(found.iter().map(|wc| (wc.id, wc.opcode, wc.qp)));
    found.sort();
    assert_eq!(found, wanted);
    Ok(())
}

/// Every other QP fails, and each poll has room for one completion.
fn qps_of_one_cq_are_flushed_singly() -> Result<()> {
    let (end, qps) = crowded_cq()?;
    let mut wanted = Vec::new();
    for (id, qp) in (0..).zip(&qps) {
        qp.post_recv(&end.receives(id..id + 1))?;
        if id % 2 == 0 {
            qp.move_to(qp_state::ERR)?;
            wanted.push((id.into(), ib::WC_WR_FLUSH_ERR, qp.number));
        }
    }
    let mut found = Vec::new();
    for _ in 0..wanted.len() {
        let polled = end.send_cq.poll(1)?;
        found.extend(polled.iter().map(|wc| (wc.id, wc.status, wc.qp)));
    }
    found.sort();
    assert_eq!(found, wanted);
    end.send_cq.expect_empty()
}

fn cq_reports_room_for_what_was_asked() -> Result<()> {
    let session = Session::open(&Device::roce(0)?, 4096)?;
    for asked in [1, SMALLEST_CQ, SMALLEST_CQ + 1] {
        let granted = session.create_cq(asked, Poller::Test)?.entries;
        assert!(granted >= asked, "{granted} of {asked} entries");
    }
    Ok(())
}

fn a20_cq_whose_size_overflows_is_refused() -> Result<()> {
    let device = Device::roce(0)?;
    let session = Session::open(&device, 4096)?;
    for entries in [(1 << 25) + 1, 1 << 26, (1 << 26) + 64, 1 << 31, u32::MAX] {
        let create = || session.create_cq(entries, Poller::Test).err();
        let (errno, trace) = device.model()?.watch(create)?;
        assert_eq!(errno, Some(Errno::EINVAL), "{entries} entries");
        assert!(trace.0.is_empty(), "{:?}", trace.names());
    }
    Ok(())
}

fn b25_send_error_becomes_a_verbs_status() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let mut sends = link.from.sends(0..1, SHORT, &link.peer)?;
    sends[0].sges[0].lkey ^= 0x00ff_ff00;
    // An error is reported even for a send that asked for no completion.
    sends[0].flags = 0;
    link.from.qp.post_send(&sends)?;
    let completion = link.from.send_cq.wait(1)?[0];
    assert_eq!(completion.status, ib::WC_LOC_PROT_ERR, "{completion:?}");
    assert_ne!(completion.vendor_err, 0);
    Ok(())
}

fn b25_receive_error_is_not_a_success() -> Result<()> {
    const ERROR_ENTRY: u32 = 34;
    const BUFFER_TOO_SMALL: u32 = 0x102;
    let Link { from, model, .. } = Link::new(Shape::of(4))?;
    from.post_receives(0..1)?;
    model.stats()?;
    let entry = format!("type={ERROR_ENTRY} vendor={BUFFER_TOO_SMALL} consume=on");
    model.ask(&format!("cqe qpn={} side=recv {entry}", from.qp.number))?;
    let completion = from.recv_cq.wait(1)?[0];
    let outcome = (completion.id, completion.status, completion.vendor_err);
    assert_eq!(outcome, (0, ib::WC_LOC_LEN_ERR, BUFFER_TOO_SMALL));
    Ok(())
}

fn b25_every_field_is_set() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    link.to.post_receives(3..4)?;
    link.post(3..4)?;
    let (sent, received) = (link.from.send_cq.wait(1)?[0], link.to.recv_cq.wait(1)?[0]);
    let both = Completion {
        id: 3,
        port: 1,
        ..Completion::default()
    };
    let receive = Completion {
        opcode: ib::WC_RECV,
        byte_len: GRH_LEN + SHORT,
        qp: link.to.qp.number,
        src_qp: link.from.qp.number,
        flags: ib::WC_GRH,
        ..both
    };
    assert_eq!(received, receive);
    let send = Completion {
        opcode: ib::WC_SEND,
        qp: link.from.qp.number,
        ..both
    };
    assert_eq!(sent, send);
    Ok(())
}

/// Sends several queues' worth, asking for every fourth completion, and returns the ids seen.
fn signal_every_fourth(signal_all: bool) -> Result<Vec<u64>> {
    let link = Link::new(Shape {
        signal_all,
        ..Shape::of(8)
    })?;
    let mut ids = Vec::new();
    for first in [0, 8, 16] {
        let mut sends = link.from.sends(first..first + 8, SHORT, &link.peer)?;
        for send in sends.iter_mut().filter(|send| send.id % 4 != 3) {
            send.flags = 0;
        }
        link.from.qp.post_send(&sends)?;
        link.wait_until_sent()?;
        ids.extend(link.from.send_cq.poll(16)?.iter().map(|wc| wc.id));
    }
    Ok(ids)
}

fn b26_unsignalled_sends_are_hidden() -> Result<()> {
    assert_eq!(signal_every_fourth(false)?, [3, 7, 11, 15, 19, 23]);
    Ok(())
}

fn b26_signal_all_reports_every_send() -> Result<()> {
    assert_eq!(signal_every_fourth(true)?, Vec::from_iter(0..24));
    Ok(())
}

fn b26_stale_entry_misses_the_next_qp() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let _reuse_at_once = link.model.set("ids", "lowest")?;
    let (from, cq) = (&link.from, &link.from.send_cq);
    let create = || from.pd.create_qp([cq, cq], from.qp.caps, false);

    let old = create()?;
    old.make_ready()?;
    old.post_send(&from.sends(0..1, SHORT, &link.peer)?)?;
    link.wait_until_sent()?;
    let number = old.number;
    drop(old);

    let new = create()?;
    assert_eq!(new.number, number);
    new.make_ready()?;
    link.model.ask("stall queue=ud")?;
    new.post_send(&from.sends(1..2, SHORT, &link.peer)?)?;
    cq.expect_empty()?;
    link.release()?;
    cq.expect(1..2, ib::WC_SUCCESS)
}

fn b29_arming_reports_missed_events() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let cq = &link.from.send_cq;
    let arm = || cq.arm(ib::CQ_NEXT_COMP | ib::CQ_REPORT_MISSED_EVENTS);
    link.post(0..1)?;
    link.wait_until_sent()?;
    assert!(arm()?, "an entry is waiting");
    assert!(!cq.arm(ib::CQ_NEXT_COMP)?, "nobody asked");
    cq.expect(0..1, ib::WC_SUCCESS)?;
    assert!(!arm()?, "the CQ is empty");
    Ok(())
}

fn with_smallest_cq(depth: u32) -> Result<Link> {
    Link::new(Shape {
        cq_entries: Some(SMALLEST_CQ),
        ..Shape::of(depth)
    })
}

/// The size of the ring behind the sender's send CQ.
fn ring_entries(link: &Link) -> Result<u32> {
    let id = link.from.in_model()?["send_cq"].take();
    let mut cq = link.model.object("cqs", "id", id)?;
    Ok(serde_json::from_value(cq["entries"].take())?)
}

fn b29_polling_rings_within_eight_laps() -> Result<()> {
    const LAPS: u32 = 17;
    let link = with_smallest_cq(2 * SMALLEST_CQ)?;
    let _strict = link.model.set("strict_laps", "on")?;
    let sends = link.from.sends(0..32, SHORT, &link.peer)?;
    let before = link.model.doorbells("cq")?;
    for _ in 0..LAPS * ring_entries(&link)? / 32 {
        link.from.qp.post_send(&sends)?;
        link.from.send_cq.expect(0..32, ib::WC_SUCCESS)?;
    }
    let rung = link.model.doorbells("cq")? - before;
    assert!(link.model.take_findings()?.is_empty());
    assert!((4..=LAPS.into()).contains(&rung), "{rung} doorbells");
    // The doorbells must not have armed it.
    assert_eq!(link.from.send_cq.events()?.completions, 0);
    Ok(())
}

fn b29_overflow_is_reported() -> Result<()> {
    let link = with_smallest_cq(8 * SMALLEST_CQ)?;
    if !kernel::is_rust_driver() {
        kernel::expect_report("WARNING");
    }
    link.post(0..ring_entries(&link)? + 1)?;
    link.wait_until_sent()?;
    let polled = link.from.send_cq.poll(16);
    assert!(polled.is_err(), "{polled:?}");
    Ok(())
}
