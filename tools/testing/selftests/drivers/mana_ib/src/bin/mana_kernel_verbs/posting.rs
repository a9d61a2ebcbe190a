// SPDX-License-Identifier: GPL-2.0

//! Sizing the queues and posting to them.

use std::collections::BTreeSet;
use std::sync::{mpsc, Barrier};
use std::thread;

use mana_selftests::ktap::Test;
use mana_selftests::kverbs::{ib, payload, Caps, Endpoint, Refusal, Shape, GRH_LEN};
use mana_selftests::{tests, Result};
use mana_verbs::uverbs::{qp_state, Errno};

use crate::link::{without_warning, Link, SHORT};

pub fn tests() -> Vec<Test> {
    tests![
        a14_huge_ud_depth_is_refused_before_allocating,
        a29_empty_list_succeeds_with_no_doorbell,
        b23_send_ring_holds_every_request,
        b24_parallel_posters_lose_nothing,
        a_completion_makes_room_for_another_thread,
        b28_full_queue_gives_enomem,
        b28_bad_request_is_named_and_ends_the_list,
        b28_send_with_no_sge_does_not_warn,
        b28_posting_checks_the_state,
    ]
}

fn refused(errno: Errno, index: usize) -> Option<Refusal> {
    let bad_wr = Some(index);
    Some(Refusal { errno, bad_wr })
}

fn a14_huge_ud_depth_is_refused_before_allocating() -> Result<()> {
    let end = Endpoint::new(0, Shape::of(4))?;
    let model = end.device.model()?;
    // At 64 bytes a request, the first ring size wraps to 4 KiB in 32 bits.
    for huge in [(1 << 26) + 64, 1 << 31, u32::MAX] {
        for (send_depth, recv_depth) in [(huge, 4), (4, huge)] {
            let caps = Caps {
                send_depth,
                recv_depth,
                ..end.qp.caps
            };
            let create = || end.pd.create_qp([&end.send_cq; 2], caps, false).err();
            let (errno, trace) = without_warning(|| model.watch(create))??;
            assert_eq!(errno, Some(Errno::EINVAL), "{caps:?}");
            assert!(trace.0.is_empty(), "{caps:?}: {:?}", trace.names());
        }
    }
    Ok(())
}

fn a29_empty_list_succeeds_with_no_doorbell() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let rung = || anyhow::Ok((link.model.doorbells("sq")?, link.model.doorbells("rq")?));
    let before = rung()?;
    link.from.qp.post_send(&[])?;
    link.from.qp.post_recv(&[])?;
    assert_eq!(rung()?, before);
    link.transfer(0..1)?;
    assert_eq!(rung()?.0, before.0 + 1);
    Ok(())
}

/// The queue that the MAD layer asks for, filled while the device reads nothing.
fn b23_send_ring_holds_every_request() -> Result<()> {
    let link = Link::new(Shape::of(128))?;
    link.to.post_receives(0..128)?;
    link.stall()?;
    link.post(0..128)?;
    link.release()?;
    link.wait_until_sent()?;
    assert!(link.model.take_findings()?.is_empty());
    link.from.send_cq.expect(0..128, ib::WC_SUCCESS)?;
    link.to.expect_messages(0..128, SHORT).map(drop)
}

/// Posts half of `list` from each of two threads, a few requests at a time, beside `poller`.
fn race<T: Sync, R>(
    list: &[T],
    post: impl Fn(&[T]) -> Result<()> + Sync,
    poller: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let start = Barrier::new(2);
    let post_all = |half: &[T]| {
        start.wait();
        half.chunks(32).try_for_each(&post)
    };
    let (first, second) = list.split_at(list.len() / 2);
    thread::scope(|scope| {
        let posters = [first, second].map(|half| scope.spawn(|| post_all(half)));
        let polled = poller();
        for poster in posters {
            poster.join().expect("a poster panicked")?;
        }
        polled
    })
}

fn b24_parallel_posters_lose_nothing() -> Result<()> {
    const COUNT: u32 = 512;
    let Link { from, to, peer, .. } = Link::new(Shape::of(2 * COUNT))?;
    let all: BTreeSet<u64> = (0..COUNT.into()).collect();
    let messages: BTreeSet<_> = (0..COUNT).map(|id| payload(id, SHORT)).collect();
    let (receives, sends) = (to.receives(0..COUNT), from.sends(0..COUNT, SHORT, &peer)?);

    for _ in 0..4 {
        let post = |list: &_| Ok(to.qp.post_recv(list).map(drop)?);
        race(&receives, post, || to.recv_cq.expect_empty())?;
        let post = |list: &_| Ok(from.qp.post_send(list).map(drop)?);
        let sent = race(&sends, post, || from.send_cq.wait(COUNT))?;
        let received = to.recv_cq.wait(COUNT)?;

        for completions in [&sent, &received] {
            assert!(completions.iter().all(|wc| wc.status == ib::WC_SUCCESS));
            let ids: BTreeSet<_> = completions.iter().map(|wc| wc.id).collect();
            assert!(ids == all, "{} distinct ids", ids.len());
        }
        let arrived = received.iter().map(|wc| Ok(to.received(wc)?.1));
        let arrived: BTreeSet<_> = arrived.collect::<Result<_>>()?;
        assert!(arrived == messages, "{} distinct messages", arrived.len());
    }
    Ok(())
}

/// One thread keeps a short queue full, posting a send for each completion that the other polls.
fn a_completion_makes_room_for_another_thread() -> Result<()> {
    const DEPTH: u32 = 3;
    const COUNT: u32 = 600;
    let link = &Link::new(Shape::of(DEPTH))?;
    link.post(0..DEPTH)?;
    thread::scope(|scope| {
        let (room_for, ids) = mpsc::channel();
        let poster = scope.spawn(|| ids.into_iter().try_for_each(|id| link.post(id..id + 1)));
        let polled = (0..COUNT).try_for_each(|id| {
            link.from.send_cq.expect(id..id + 1, ib::WC_SUCCESS)?;
            if id + DEPTH < COUNT {
                room_for.send(id + DEPTH)?;
            }
            Ok(())
        });
        drop(room_for);
        poster.join().expect("the poster panicked").and(polled)
    })
}

fn b28_full_queue_gives_enomem() -> Result<()> {
    let link = Link::new(Shape::of(8))?;
    let (from, to) = (&link.from, &link.to);
    let (sends, receives) = (from.qp.caps.send_depth, to.qp.caps.recv_depth);
    let refusal = to.qp.post_recv(&to.receives(0..receives + 1)).err();
    assert_eq!(refusal, refused(Errno::ENOMEM, receives as usize));

    link.stall()?;
    let list = from.sends(0..sends + 1, SHORT, &link.peer)?;
    let refusal = from.qp.post_send(&list).err();
    assert_eq!(refusal, refused(Errno::ENOMEM, sends as usize));
    link.release()?;
    from.send_cq.expect(0..sends, ib::WC_SUCCESS)?;
    from.qp.post_send(&list[..1])?;
    from.send_cq.expect(0..1, ib::WC_SUCCESS)
}

fn b28_bad_request_is_named_and_ends_the_list() -> Result<()> {
    let link = Link::new(Shape::of(8))?;
    let (from, to) = (&link.from, &link.to);

    let mut receives = to.receives(0..5);
    receives[3].sges = vec![receives[3].sges[0]; to.qp.caps.recv_sges as usize + 1];
    assert_eq!(to.qp.post_recv(&receives).err(), refused(Errno::EINVAL, 3));

    let mut sends = from.sends(0..4, SHORT, &link.peer)?;
    sends[2].opcode = ib::WR_RDMA_WRITE;
    assert_eq!(from.qp.post_send(&sends).err(), refused(Errno::EINVAL, 2));
    let mut sends = from.sends(2..5, SHORT, &link.peer)?;
    sends[1].sges = vec![sends[1].sges[0]; from.qp.caps.send_sges as usize + 1];
    assert_eq!(from.qp.post_send(&sends).err(), refused(Errno::EINVAL, 1));

    // What came before each bad request was rung in, and nothing after it.
    from.send_cq.expect(0..3, ib::WC_SUCCESS)?;
    to.expect_messages(0..3, SHORT)?;
    link.wait_until_sent()?;
    from.send_cq.expect_empty()
}

fn b28_send_with_no_sge_does_not_warn() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    link.to.post_receives(0..1)?;
    let empty = link.from.sends(0..1, 0, &link.peer)?;
    assert!(empty[0].sges.is_empty());
    match without_warning(|| link.from.qp.post_send(&empty))? {
        Ok(_) => assert_eq!(link.to.recv_cq.wait(1)?[0].byte_len, GRH_LEN),
        Err(refusal) => assert_eq!(Some(refusal), refused(Errno::EINVAL, 0)),
    }
    Ok(())
}

fn b28_posting_checks_the_state() -> Result<()> {
    let Link { from, peer, .. } = Link::new(Shape::of(4))?;
    let (send, receive) = (from.sends(0..1, SHORT, &peer)?, from.receives(0..1));
    from.qp.move_to(qp_state::RESET)?;
    assert_eq!(from.qp.post_recv(&receive).err(), refused(Errno::EINVAL, 0));
    assert_eq!(from.qp.post_send(&send).err(), refused(Errno::EINVAL, 0));
    for state in [qp_state::INIT, qp_state::RTR] {
        from.qp.move_to(state)?;
        from.qp.post_recv(&receive)?;
        assert_eq!(from.qp.post_send(&send).err(), refused(Errno::EINVAL, 0));
    }
    from.qp.move_to(qp_state::RTS)?;
    from.qp.post_send(&send)?;
    from.send_cq.expect(0..1, ib::WC_SUCCESS)
}
