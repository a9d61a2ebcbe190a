// SPDX-License-Identifier: GPL-2.0

//! A lossy wire is survived, and a request that cannot succeed ends with the right status.

use mana_selftests::ktap::Test;
use mana_selftests::stock::{Family, Frames};
use mana_selftests::{ensure, system, tests, Model, Result};

use crate::ffi::{self, access, state, status, Sge};
use crate::link::{connect, connect_rc, transfer, transfer_everything, End, Layout};
use crate::memory::Region;
use crate::verbs::{Domain, Opcode, Path, Request, Transport};

fn model(end: &End) -> Result<Model> {
    end.qp.domain.host.device.model()
}

fn post(end: &End, id: u64, opcode: Opcode, local: Sge, remote: (u64, u32)) -> Result<()> {
    end.qp
        .post_send(&Request::new(id, opcode, &[local], remote))
}

fn post_message(end: &End, id: u64, length: usize) -> Result<()> {
    post(end, id, Opcode::Send, end.region.mr.sge(0, length), (0, 0))
}

/// Spoils data, requests and acknowledgements in both directions.
fn rc_survives(action: &str) -> Result<()> {
    let ends = connect_rc()?;
    let models = [model(&ends[0])?, model(&ends[1])?];
    for (model, every) in models.iter().zip([41, 53]) {
        model.fault(&format!(
            "packet=roce action={action} nth=3 every={every} count=all"
        ))?;
    }
    transfer_everything(&ends)?;
    for model in models {
        let spoiled = model.clear()?;
        ensure!(spoiled >= 5, "only {spoiled} frames were spoiled");
    }
    Ok(())
}

/// No later packet reveals the loss, so only the requester's timer can.
fn rc_resends_after_a_time_out() -> Result<()> {
    let [near, far] = &connect_rc()?;
    for loser in [model(near)?, model(far)?] {
        for &opcode in Transport::Rc.opcodes() {
            loser.fault("packet=roce action=drop")?;
            transfer(near, far, opcode, &Layout::plain(1, 2, 100))?;
            assert_eq!(loser.clear()?, 1);
        }
    }
    Ok(())
}

fn rc_gives_up_on_a_dead_wire() -> Result<()> {
    let path = Path {
        retries: 2,
        ..Path::default()
    };
    let [near, _far] = &connect(Transport::Rc, Family::Ipv4, path)?;
    model(near)?.fault("packet=roce action=drop count=all")?;
    post_message(near, 1, 100)?;
    near.qp.sends.expect(1, status::RETRIES_EXCEEDED)?;
    assert_eq!(model(near)?.clear()?, 1 + u64::from(path.retries));
    Ok(())
}

fn uc_loses_only_the_damaged_message() -> Result<()> {
    let [near, far] = &connect(Transport::Uc, Family::Ipv4, Path::default())?;
    let source = near.region.memory.fill(1);
    let mut expected = far.region.memory.fill(2);
    let message = far.region.margin..far.region.margin + 2500;
    expected[message.clone()].copy_from_slice(&source[message]);

    far.qp.post_receive(1, &[far.region.mr.sge(0, 4000)])?;
    model(near)?.fault("packet=roce action=drop nth=2")?;
    let damaged = near.region.mr.sge(9000, 3000);
    post(near, 1, Opcode::Send, damaged, (0, 0))?;
    post_message(near, 2, 2500)?;
    near.qp.sends.expect(1, status::SUCCESS)?;
    near.qp.sends.expect(2, status::SUCCESS)?;
    assert_eq!(far.qp.receives.expect(1, status::SUCCESS)?.length, 2500);
    far.region.memory.expect(&expected)
}

fn rc_waits_for_a_receiver_that_is_not_ready() -> Result<()> {
    const LENGTH: usize = 3000;
    let [near, far] = &connect_rc()?;
    let source = near.region.memory.fill(1);
    let mut expected = far.region.memory.fill(2);
    let message = far.region.margin..far.region.margin + LENGTH;
    expected[message.clone()].copy_from_slice(&source[message]);

    let refuser = model(far)?;
    let before = Frames::count(&refuser)?.sent;
    post_message(near, 1, LENGTH)?;
    system::wait_for("more refusals than any finite retry count", || {
        Ok(Frames::count(&refuser)?.sent > before + 8)
    })?;
    near.qp.sends.expect_empty()?;

    far.qp.post_receive(2, &[far.region.mr.sge(0, LENGTH)])?;
    near.qp.sends.expect(1, status::SUCCESS)?;
    far.qp.receives.expect(2, status::SUCCESS)?;
    far.region.memory.expect(&expected)
}

fn rc_gives_up_on_a_receiver_that_is_not_ready() -> Result<()> {
    let path = Path {
        rnr_retries: 2,
        ..Path::default()
    };
    let [near, far] = &connect(Transport::Rc, Family::Ipv4, path)?;
    let frames = Frames::during(&model(far)?, || {
        post_message(near, 1, 100)?;
        let refused = near.qp.sends.expect(1, status::RNR_RETRIES_EXCEEDED);
        refused.map(drop)
    })?;
    assert_eq!(frames.sent, 1 + u64::from(path.rnr_retries));
    Ok(())
}

/// Posts a bad request between two good ones. The first must succeed, the last must be flushed,
/// and no byte may change.
fn expect_refusal(
    [near, far]: &[End; 2],
    opcode: Opcode,
    local: Sge,
    remote: (u64, u32),
    status: u32,
) -> Result<()> {
    let images = [near.region.memory.fill(1), far.region.memory.fill(2)];
    let (nothing, target) = (near.region.mr.sge(0, 0), far.region.mr.remote(0));
    post(near, 1, Opcode::Write, nothing, target)?;
    // The provider refuses new requests once it has seen the error, so nothing polls yet.
    post(near, 2, opcode, local, remote)?;
    post(near, 3, Opcode::Write, near.region.mr.sge(0, 100), target)?;
    near.qp.sends.expect(1, status::SUCCESS)?;
    near.qp.sends.expect(2, status)?;
    near.qp.sends.expect(3, status::FLUSHED)?;
    near.region.memory.expect(&images[0])?;
    far.region.memory.expect(&images[1])
}

/// Checks that a write and a read are each refused at the target that `choose` prepares.
fn remote_access_is_refused(choose: impl Fn(&mut End, Opcode) -> Result<(u64, u32)>) -> Result<()> {
    for opcode in [Opcode::Write, Opcode::Read] {
        let mut ends = connect_rc()?;
        let target = choose(&mut ends[1], opcode)?;
        let buffer = ends[0].region.mr.sge(0, 100);
        expect_refusal(&ends, opcode, buffer, target, status::REMOTE_ACCESS)?;
    }
    Ok(())
}

fn remote_key_dies_with_its_mr() -> Result<()> {
    remote_access_is_refused(|far, _| Ok(Region::small(&far.qp.domain)?.mr.remote(0)))
}

fn remote_access_past_the_end() -> Result<()> {
    remote_access_is_refused(|far, _| Ok(far.region.mr.remote(far.region.length() - 99)))
}

fn remote_access_before_the_start() -> Result<()> {
    remote_access_is_refused(|far, _| {
        let (address, key) = far.region.mr.remote(0);
        Ok((address - 1, key))
    })
}

fn remote_access_without_the_right() -> Result<()> {
    remote_access_is_refused(|far, opcode| {
        let needed = match opcode {
            Opcode::Read => access::REMOTE_READ,
            _ => access::REMOTE_WRITE,
        };
        far.region = Region::with_access(&far.qp.domain, access::ALL & !needed)?;
        Ok(far.region.mr.remote(0))
    })
}

fn remote_key_of_another_pd() -> Result<()> {
    remote_access_is_refused(|far, _| {
        let stranger = Region::small(&Domain::open(far.qp.domain.host.clone())?)?;
        let target = stranger.mr.remote(0);
        // It must stay registered until the test ends.
        std::mem::forget(stranger);
        Ok(target)
    })
}

fn local_key_dies_with_its_mr() -> Result<()> {
    let ends = connect_rc()?;
    let stale = Region::small(&ends[0].qp.domain)?.mr.sge(0, 100);
    let target = ends[1].region.mr.remote(0);
    expect_refusal(
        &ends,
        Opcode::Write,
        stale,
        target,
        status::LOCAL_PROTECTION,
    )
}

fn local_access_past_the_end() -> Result<()> {
    let ends = connect_rc()?;
    let buffer = ends[0].region.mr.sge(ends[0].region.length() - 99, 100);
    let target = ends[1].region.mr.remote(0);
    expect_refusal(
        &ends,
        Opcode::Write,
        buffer,
        target,
        status::LOCAL_PROTECTION,
    )
}

/// Sends 101 bytes to a receive that cannot take them.
fn receive_is_refused(access: u32, room: usize, status: u32) -> Result<()> {
    let [near, mut far] = connect_rc()?;
    far.region = Region::with_access(&far.qp.domain, access)?;
    let image = far.region.memory.fill(1);
    far.qp.post_receive(1, &[far.region.mr.sge(0, room)])?;
    far.qp.post_receive(2, &[far.region.mr.sge(0, 1000)])?;
    post_message(&near, 3, 101)?;
    far.qp.receives.expect(1, status)?;
    far.qp.receives.expect(2, status::FLUSHED)?;
    // The provider reports an invalid request and an operational error alike.
    near.qp.sends.expect(3, status::REMOTE_OPERATION)?;
    far.region.memory.expect(&image)
}

fn receive_too_short() -> Result<()> {
    receive_is_refused(access::ALL, 100, status::LOCAL_LENGTH)
}

fn receive_into_a_read_only_mr() -> Result<()> {
    receive_is_refused(0, 1000, status::LOCAL_ACCESS)
}

/// Leaves work on both queues of a QP, has `stop` end it, and expects every request back.
fn work_is_flushed(transport: Transport, stop: impl Fn(&End) -> Result<()>) -> Result<()> {
    let [near, _far] = &connect(transport, Family::Ipv4, Path::default())?;
    model(near)?.ask(&format!("stall qpn={}", near.qp.number()))?;
    for id in 0..3 {
        near.qp.post_receive(id, &[near.region.mr.sge(0, 100)])?;
        post_message(near, id, 100)?;
    }
    near.qp.receives.arm()?;
    stop(near)?;
    let woken = near.qp.receives.take_event(system::PATIENCE)?;
    ensure!(woken, "the flush raised no completion event");
    for cq in [&near.qp.sends, &near.qp.receives] {
        (0..3).try_for_each(|id| cq.expect(id, status::FLUSHED).map(drop))?;
        cq.expect_empty()?;
    }
    Ok(())
}

fn enter_error_state(end: &End) -> Result<()> {
    end.qp.enter(state::ERROR)
}

fn fail_in_the_device(end: &End) -> Result<()> {
    model(end)?.ask(&format!("qp-fatal qpn={}", end.qp.number()))?;
    let event = end.qp.domain.next_event()?;
    assert_eq!(event, (ffi::EVENT_QP_FATAL, end.qp.raw.cast()));
    Ok(())
}

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        rc_resends_after_a_time_out,
        rc_gives_up_on_a_dead_wire,
        uc_loses_only_the_damaged_message,
        rc_waits_for_a_receiver_that_is_not_ready,
        rc_gives_up_on_a_receiver_that_is_not_ready,
        remote_key_dies_with_its_mr,
        remote_access_past_the_end,
        remote_access_before_the_start,
        remote_access_without_the_right,
        remote_key_of_another_pd,
        local_key_dies_with_its_mr,
        local_access_past_the_end,
        receive_too_short,
        receive_into_a_read_only_mr,
    ];
    for action in ["drop", "reorder", "duplicate", "corrupt"] {
        let name = format!("rc_survives_packet_{action}");
        tests.push(Test::new(name, move || rc_survives(action)));
    }
    for (transport, prefix) in [(Transport::Rc, "rc"), (Transport::Uc, "uc")] {
        tests.push(Test::new(
            format!("{prefix}_error_state_flushes"),
            move || work_is_flushed(transport, enter_error_state),
        ));
        tests.push(Test::new(format!("{prefix}_fatal_event"), move || {
            work_is_flushed(transport, fail_in_the_device)
        }));
    }
    tests
}
