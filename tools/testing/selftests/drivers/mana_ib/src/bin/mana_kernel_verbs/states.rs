// SPDX-License-Identifier: GPL-2.0

//! What a change of state does to the requests on a kernel QP.

use mana_selftests::ktap::Test;
use mana_selftests::kverbs::{ib, Endpoint, Poller, Shape, FIRST_PSN, QKEY};
use mana_selftests::{system, tests, Result};
use mana_verbs::uverbs::qp_state;

use crate::link::{without_warning, Link, SHORT};

pub fn tests() -> Vec<Test> {
    tests![
        fatal_event_reaches_the_owner,
        b20_kernel_qp_can_be_queried,
        b27_error_state_flushes_each_request_once,
        b27_flush_notifies_an_armed_cq,
        b27_fatal_event_flushes,
        b27_reset_restarts_the_rings,
        b27_send_psn_is_applied,
        b27_drain_waits_for_every_request,
    ]
}

/// Leaves the sends and the receives `0..4` outstanding on the sender.
fn stalled_with_requests(poller: Poller) -> Result<Link> {
    let link = Link::new(Shape {
        poller,
        ..Shape::of(8)
    })?;
    link.stall()?;
    link.post(0..4)?;
    link.from.post_receives(0..4)?;
    Ok(link)
}

/// Checks, without waiting, that both CQs hold exactly the flushed requests `ids`.
fn assert_flushed(end: &Endpoint, ids: std::ops::Range<u64>) -> Result<()> {
    let wanted = Vec::from_iter(ids.map(|id| (id, ib::WC_WR_FLUSH_ERR)));
    for cq in [&end.send_cq, &end.recv_cq] {
        let found = Vec::from_iter(cq.poll(16)?.iter().map(|wc| (wc.id, wc.status)));
        assert_eq!(found, wanted);
    }
    Ok(())
}

fn raise_fatal_event(link: &Link) -> Result<()> {
    let qp = &link.from.qp;
    link.model.ask(&format!("qp-fatal qpn={}", qp.number))?;
    system::wait_for("the event", || Ok(qp.events()?.errors > 0))
}

fn fatal_event_reaches_the_owner() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let bystander = Endpoint::new(0, Shape::of(4))?;
    raise_fatal_event(&link)?;
    assert_eq!(link.from.qp.events()?.errors, 1);
    assert_eq!(bystander.qp.events()?.errors, 0);
    Ok(())
}

fn b20_kernel_qp_can_be_queried() -> Result<()> {
    let end = Endpoint::new(0, Shape::of(4))?;
    let found = end.qp.query()?;
    let wanted = (qp_state::RTS.into(), QKEY, FIRST_PSN);
    assert_eq!((found.state, found.qkey, found.sq_psn), wanted);
    Ok(())
}

fn b27_error_state_flushes_each_request_once() -> Result<()> {
    let link = Link::new(Shape::of(8))?;
    let from = &link.from;
    link.post(0..2)?;
    link.wait_until_sent()?;
    link.stall()?;
    link.post(2..5)?;
    from.post_receives(2..5)?;

    from.qp.move_to(qp_state::ERR)?;
    link.release()?;
    from.send_cq.expect(0..2, ib::WC_SUCCESS)?;
    assert_flushed(from, 2..5)?;

    link.post(5..7)?;
    from.post_receives(5..7)?;
    from.qp.move_to(qp_state::ERR)?;
    assert_flushed(from, 5..7)?;
    assert_flushed(from, 0..0)
}

fn b27_flush_notifies_an_armed_cq() -> Result<()> {
    let link = stalled_with_requests(Poller::Test)?;
    let (from, cq) = (&link.from, &link.from.recv_cq);
    let notified = |count| system::wait_for("an event", || Ok(cq.events()?.completions >= count));
    cq.arm(ib::CQ_NEXT_COMP)?;
    from.qp.move_to(qp_state::ERR)?;
    assert_flushed(from, 0..4)?;
    notified(1)?;

    cq.arm(ib::CQ_NEXT_COMP)?;
    from.post_receives(4..5)?;
    notified(2)?;
    assert_eq!(cq.events()?.misplaced, 0, "notified inside a verb");
    cq.expect(4..5, ib::WC_WR_FLUSH_ERR)
}

fn b27_fatal_event_flushes() -> Result<()> {
    let link = stalled_with_requests(Poller::Test)?;
    raise_fatal_event(&link)?;
    assert_flushed(&link.from, 0..4)
}

fn b27_reset_restarts_the_rings() -> Result<()> {
    let link = Link::new(Shape::of(8))?;
    let (from, to) = (&link.from, &link.to);
    link.transfer(0..3)?;
    // Neither the unpolled completions nor the unused receive may survive.
    to.post_receives(3..6)?;
    link.post(3..5)?;
    link.wait_until_sent()?;
    for end in [from, to] {
        end.qp.move_to(qp_state::RESET)?;
        end.qp.make_ready()?;
    }
    to.post_receives(10..18)?;
    link.post(10..18)?;
    from.send_cq.expect(10..18, ib::WC_SUCCESS)?;
    to.expect_messages(10..18, SHORT)?;
    assert_flushed(from, 0..0)
}

fn b27_send_psn_is_applied() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    for psn in [FIRST_PSN, FIRST_PSN + 1, 0] {
        link.transfer(0..1)?;
        assert_eq!(link.from.in_model()?["last_psn"], psn);
    }
    Ok(())
}

fn b27_drain_waits_for_every_request() -> Result<()> {
    for poller in [Poller::SoftIrq, Poller::WorkQueue] {
        let link = stalled_with_requests(poller)?;
        without_warning(|| link.from.qp.drain())??;
        assert_flushed(&link.from, 0..4)?;
    }
    Ok(())
}
