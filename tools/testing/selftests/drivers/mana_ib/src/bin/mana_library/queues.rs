// SPDX-License-Identifier: GPL-2.0

//! Posting, completions, events and teardown.

use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::system::{self, PATIENCE};
use mana_selftests::{kernel, skip, tests, Device, Model, Result, Snapshot};
use mana_verbs::Status::{Flushed, Success};
use mana_verbs::*;

use crate::link::{self, expect};

pub fn tests() -> Vec<Test> {
    tests![
        devices_and_ports_can_be_queried,
        a_query_returns_the_connection,
        a_list_rings_one_doorbell,
        a_refusal_names_the_request_and_returns_the_rest,
        impossible_queue_pairs_are_refused,
        unsignaled_buffers_return_with_the_next_completion,
        a_bad_remote_key_fails_one_request_and_flushes_the_rest,
        a_short_receive_fails_on_both_ends,
        a_fatal_event_names_its_queue_pair,
        an_armed_cq_gives_one_event,
        a_reset_removes_old_completions_and_returns_buffers,
        destroying_a_qp_removes_only_its_completions,
        threads_share_a_queue_pair,
        dropped_objects_leave_nothing,
        a_forgotten_qp_keeps_its_buffers,
    ]
}

/// Sends with these ids and no buffers.
fn sends<'pd>(ids: impl IntoIterator<Item = u64>) -> Vec<SendRequest<'pd>> {
    ids.into_iter()
        .map(|id| SendRequest::new(id, Operation::Send, []))
        .collect()
}

fn receives<'pd>(ids: impl IntoIterator<Item = u64>) -> Vec<ReceiveRequest<'pd>> {
    ids.into_iter()
        .map(|id| ReceiveRequest::new(id, []))
        .collect()
}

fn devices_and_ports_can_be_queried() -> Result<()> {
    let (roce, ethernet) = (Device::roce(0)?, Device::ethernet(0)?);
    assert_eq!(devices()?, system::mana_devices());
    assert_eq!(
        Context::open("mana_x").err(),
        Some(Error::NoDevice("mana_x".into()))
    );
    assert_eq!(
        Context::open(&ethernet.name)?.create_cq(1, None).err(),
        Some(Error::NotRdma)
    );

    let (index, address) = roce.gid(true)?;
    let context = Context::open(&roce.name)?;
    let guid = format!("{:016x}", context.attributes().node_guid);
    assert_eq!(guid, roce.read("node_guid")?.replace(':', ""));
    assert_eq!(context.attributes().ports, roce.port_count());
    assert!(context.port(1)?.active && context.port(0).is_err());
    let gids = context.gids(1)?;
    assert_eq!(gids.len(), roce.gids(1).len());
    assert!(gids
        .iter()
        .any(|gid| (gid.index, gid.address.to_canonical()) == (index, address)));
    Ok(())
}

fn a_query_returns_the_connection() -> Result<()> {
    link::run(QpConfig::default(), |mut a, b| {
        if !kernel::is_rust_driver() {
            skip!("the C driver has no query_qp");
        }
        let qp = a.qp.query()?;
        assert_eq!(
            (qp.state, qp.port, qp.access),
            (QpState::ReadyToSend, 1, link::FULL_ACCESS)
        );
        assert_eq!(qp.connection, Some(a.connection_to(&b)));
        a.qp.reset()?;
        let qp = a.qp.query()?;
        assert_eq!((qp.state, qp.connection), (QpState::Reset, None));
        Ok(())
    })
}

fn a_list_rings_one_doorbell() -> Result<()> {
    let model = Model::adapter(0)?;
    let rung = || -> Result<[u64; 3]> {
        let [sq, rq, psn] = ["sq", "rq", "psn"].map(|kind| model.doorbells(kind));
        Ok([sq?, rq?, psn?])
    };
    let config = QpConfig {
        max_sends: 32,
        max_receives: 16,
        ..QpConfig::default()
    };
    link::run(config, |a, b| {
        b.receive(receives(0..16))?;
        let (mut here, there) = (a.memory(16)?, b.memory(1)?);
        let read = |id| SendRequest::new(id, Operation::Read(there.remote()), [here.split_to(1)]);
        let [sq, rq, psn] = rung()?;
        a.receive(receives(0..16))?;
        assert_eq!(rung()?, [sq, rq + 1, psn]);
        a.send(sends(0..16))?;
        assert_eq!(rung()?, [sq + 1, rq + 1, psn]);
        a.send((16..32).map(read).collect::<Vec<_>>())?;
        assert_eq!(rung()?, [sq + 2, rq + 2, psn]);
        (0..32).try_for_each(|id| expect(a.sends, id, Success).map(drop))
    })
}

fn a_refusal_names_the_request_and_returns_the_rest() -> Result<()> {
    link::run(QpConfig::default(), |mut a, b| {
        let full = b.qp.post_receive(receives(10..16)).unwrap_err();
        assert_eq!(
            (full.index, full.id, full.reason),
            (4, 14, Refusal::QueueFull)
        );
        assert_eq!(
            full.unposted.iter().map(|r| r.id).collect::<Vec<_>>(),
            [14, 15]
        );

        let mut list = sends(1..4);
        list[1].buffers = vec![a.memory(1)?, a.memory(1)?];
        let error = a.qp.post_send(list).unwrap_err();
        let text =
            "request 2, at index 1 of its list, was not posted: it has 2 SGEs, and the limit is 1";
        assert_eq!(error.to_string(), text);
        assert_eq!(error.unposted[0].buffers.len(), 2);
        expect(a.sends, 1, Success)?;
        expect(b.receives, 10, Success)?;

        let foreign =
            a.qp.post_send([SendRequest::new(0, Operation::Send, [b.memory(1)?])]);
        assert_eq!(foreign.unwrap_err().reason, Refusal::ForeignBuffer);
        let full = a.qp.post_send(sends(20..25)).unwrap_err();
        assert_eq!((full.id, full.reason), (24, Refusal::QueueFull));
        a.qp.reset()?;
        assert_eq!(
            a.qp.post_send(sends([0])).unwrap_err().reason,
            Refusal::WrongState
        );
        assert_eq!(
            a.qp.post_receive(receives([0])).unwrap_err().reason,
            Refusal::WrongState
        );
        Ok(())
    })
}

fn impossible_queue_pairs_are_refused() -> Result<()> {
    link::run(QpConfig::default(), |a, b| {
        let limit = |change: fn(&mut QpConfig)| {
            let mut config = QpConfig::default();
            change(&mut config);
            match a.pd.create_qp(a.sends, a.sends, &config) {
                Err(Error::Limit { limit, .. }) => Ok(limit),
                other => Err(other.err()),
            }
        };
        assert_eq!(limit(|c| c.max_send_sges = 31), Ok(30));
        assert_eq!(limit(|c| c.max_receive_sges = 16), Ok(15));
        assert_eq!(
            limit(|c| c.max_sends = u32::MAX),
            Ok(a.context.attributes().max_requests)
        );
        assert_eq!(
            limit(|c| (c.layout, c.max_send_sges) = (WqeLayout::Fixed, 30)),
            if a.context.has_fixed_wqes() {
                Ok(29)
            } else {
                Err(Some(Error::NoFixedWqes))
            }
        );
        let foreign = a.pd.create_qp(a.sends, b.receives, &QpConfig::default());
        assert!(matches!(foreign, Err(Error::Invalid(_))));
        Ok(())
    })
}

fn unsignaled_buffers_return_with_the_next_completion() -> Result<()> {
    for transport in [Transport::Rc, Transport::Uc] {
        let config = QpConfig {
            transport,
            ..QpConfig::default()
        };
        link::run(config, |a, b| {
            let (mut here, there) = (a.memory(6)?, b.memory(3)?);
            let list = [1, 2, 3].map(|id| SendRequest {
                signaled: id == 3,
                ..SendRequest::new(
                    id,
                    Operation::Write(there.remote()),
                    [here.split_to(id as usize)],
                )
            });
            a.send(list)?;
            let done = expect(a.sends, 3, Success)?;
            let mut parts = done.unsignaled.into_iter().chain(done.buffers);
            let mut whole = parts.next().unwrap();
            parts.for_each(|part| whole.join(part).unwrap());
            assert_eq!(whole.len(), 6);
            assert!(a.sends.poll()?.is_none());
            Ok(())
        })?;
    }
    Ok(())
}

fn a_bad_remote_key_fails_one_request_and_flushes_the_rest() -> Result<()> {
    link::run(QpConfig::default(), |a, b| {
        let there = b.memory(8)?;
        let window = b.pd.alloc_window(WindowType::One)?;
        let unbound = RemoteAddress {
            key: window.remote_key(),
            ..there.remote()
        };
        let mut here = a.memory(24)?;
        let list = [(1, there.remote()), (2, unbound), (3, there.remote())]
            .map(|(id, at)| SendRequest::new(id, Operation::Write(at), [here.split_to(8)]));
        a.receive(receives([9]))?;
        a.send(list)?;
        for (id, status) in [(1, Success), (2, Status::RemoteAccess), (3, Flushed)] {
            assert_eq!(expect(a.sends, id, status)?.buffers.len(), 1);
        }
        expect(a.receives, 9, Flushed)?;
        assert_eq!(a.qp.state(), QpState::Error);
        assert_eq!(
            a.qp.post_send(sends([4])).unwrap_err().reason,
            Refusal::WrongState
        );
        Ok(())
    })
}

fn a_short_receive_fails_on_both_ends() -> Result<()> {
    link::run(QpConfig::default(), |a, b| {
        b.receive([
            ReceiveRequest::new(1, [b.memory(7)?]),
            ReceiveRequest::new(2, []),
        ])?;
        a.send([SendRequest::new(3, Operation::Send, [a.memory(8)?])])?;
        assert_eq!(
            expect(b.receives, 1, Status::LocalLength)?.vendor_error,
            0x102
        );
        expect(b.receives, 2, Flushed)?;
        expect(a.sends, 3, Status::RemoteOperation).map(drop)
    })
}

fn a_fatal_event_names_its_queue_pair() -> Result<()> {
    let model = Model::adapter(0)?;
    link::run(QpConfig::default(), |a, _b| {
        a.receive(receives([1]))?;
        a.send(sends([2]))?;
        model.ask(&format!("qp-fatal qpn={}", a.qp.number()))?;
        assert_eq!(
            a.context.next_event(PATIENCE)?,
            Some(Event::QpFatal(a.qp.id()))
        );
        a.qp.fail()?;
        expect(a.receives, 1, Flushed)?;
        expect(a.sends, 2, Flushed).map(drop)
    })
}

fn an_armed_cq_gives_one_event() -> Result<()> {
    link::run(QpConfig::default(), |a, b| {
        for id in [0, 2, 4] {
            b.receive(receives([id, id + 1]))?;
            assert!(!b.receives.arm());
            assert_eq!(b.channel.wait(Duration::ZERO)?, None);
            a.send(sends([id, id + 1]))?;
            assert_eq!(b.channel.wait(PATIENCE)?, Some(b.receives.id()));
            for id in [id, id + 1] {
                expect(a.sends, id, Success)?;
                expect(b.receives, id, Success)?;
            }
        }
        b.receive(receives([6]))?;
        a.send(sends([6]))?;
        system::wait_for("arming to report the completion", || Ok(b.receives.arm()))
    })
}

fn a_reset_removes_old_completions_and_returns_buffers() -> Result<()> {
    link::run(QpConfig::default(), |mut a, mut b| {
        // The first receive is completed and collected, the second completed, the third waiting.
        for id in 1..=3 {
            b.receive([ReceiveRequest::new(id, [b.memory(id as usize)?])])?;
        }
        a.send(sends([1]))?;
        system::wait_for("a completion", || Ok(b.receives.arm()))?;
        a.send(sends([2]))?;
        expect(a.sends, 1, Success)?;
        expect(a.sends, 2, Success)?;
        assert_eq!(
            b.qp.reset()?.iter().map(Slice::len).collect::<Vec<_>>(),
            [1, 2, 3]
        );
        assert!(a.qp.reset()?.is_empty());
        assert!(b.receives.poll()?.is_none());

        link::connect(&mut a, &mut b)?;
        b.receive(receives([4]))?;
        a.send(sends([5]))?;
        expect(b.receives, 4, Success)?;
        expect(a.sends, 5, Success).map(drop)
    })
}

fn destroying_a_qp_removes_only_its_completions() -> Result<()> {
    // The next QP then gets the ids of the last one.
    let _reuse = Model::adapter(1)?.set("ids", "lowest")?;
    link::run(QpConfig::default(), |a, b| {
        let create = || b.pd.create_qp(b.receives, b.receives, &QpConfig::default());
        b.receive(receives([1]))?;
        a.send(sends([1]))?;
        expect(a.sends, 1, Success)?;

        let mut last_number = None;
        for collected in [true, false, false] {
            let mut qp = create()?;
            assert_eq!(*last_number.get_or_insert(qp.number()), qp.number());
            qp.init(1, Access::empty())?;
            qp.post_receive(receives([2])).map_err(Error::from)?;
            qp.fail()?;
            assert!(!collected || b.receives.arm());
        }
        let mut heir = create()?;
        heir.init(1, Access::empty())?;
        heir.post_receive(receives([3])).map_err(Error::from)?;
        expect(b.receives, 1, Success)?;
        assert!(b.receives.poll()?.is_none());
        assert_eq!(heir.state(), QpState::Init);
        Ok(())
    })
}

fn threads_share_a_queue_pair() -> Result<()> {
    const EACH: u64 = 32;
    let config = QpConfig {
        max_sends: 3 * EACH as u32,
        ..QpConfig::default()
    };
    link::run(config, |a, b| {
        let there = b.memory(3 * EACH as usize)?;
        let write = |thread: u64| -> Result<()> {
            let mut here = a.memory(EACH as usize)?;
            for offset in thread * EACH..(thread + 1) * EACH {
                let mut byte = here.split_to(1);
                byte.write(0, &[offset as u8]);
                let start = there.remote();
                let at = RemoteAddress {
                    address: start.address + offset,
                    ..start
                };
                a.send([SendRequest::new(0, Operation::Write(at), [byte])])?;
            }
            (0..EACH).try_for_each(|_| expect(a.sends, 0, Success).map(drop))
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|thread| scope.spawn(move || write(thread)));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })?;
        assert!(there.to_vec().into_iter().eq(0..3 * EACH as u8));
        Ok(())
    })
}

fn dropped_objects_leave_nothing() -> Result<()> {
    let device = Device::roce(0)?;
    let (model, context) = (device.model()?, Context::open(&device.name)?);
    let before = Snapshot::take(&model)?;
    {
        let pd = context.alloc_pd()?;
        let cq = context.create_cq(8, None)?;
        let _windows = [
            pd.alloc_window(WindowType::One)?,
            pd.alloc_window(WindowType::Two)?,
        ];
        let mut qp = pd.create_qp(&cq, &cq, &QpConfig::default())?;
        qp.init(1, Access::empty())?;
        let slice = pd
            .register(Buffer::new(1)?, Access::LOCAL_WRITE)?
            .into_slice();
        qp.post_receive([ReceiveRequest::new(0, [slice])])
            .map_err(Error::from)?;
        let during = model.object_counts()?;
        let added = ["pd", "cq", "mw", "qp", "mr"].map(|kind| during[kind] - before.objects[kind]);
        assert_eq!(added, [1, 1, 2, 1, 1]);
    }
    before.expect_again(&model)
}

fn a_forgotten_qp_keeps_its_buffers() -> Result<()> {
    link::run(QpConfig::default(), |a, mut b| {
        // Forgetting the only owner of a posted buffer must not free it for reuse.
        let slice = b.memory(4096)?;
        b.receive([ReceiveRequest::new(1, [slice])])?;
        let spare = b.pd.create_qp(b.sends, b.receives, &QpConfig::default())?;
        std::mem::forget(std::mem::replace(&mut b.qp, spare));
        let bystander = b.memory(4096)?;

        let mut message = a.memory(4096)?;
        message.write(0, &[7; 4096]);
        a.send([SendRequest::new(2, Operation::Send, [message])])?;
        assert!(expect(b.receives, 1, Success)?.buffers[0].to_vec() == [7; 4096]);
        assert!(bystander.to_vec() == [0; 4096]);
        Ok(())
    })
}
