// SPDX-License-Identifier: GPL-2.0

//! Every opcode delivers exactly the bytes that it was given.

use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::stock::{Family, Frames, Host};
use mana_selftests::system::PATIENCE;
use mana_selftests::{ensure, tests, Result};

use crate::ffi::{self, state, status};
use crate::link::{self, connect, connect_rc, transfer, transfer_everything, Layout};
use crate::verbs::{Opcode, Path, Request, Transport, QUEUE_DEPTH};

/// Around each boundary of padding, packets and pages.
const LENGTHS: [usize; 9] = [0, 1, 3, 1023, 1024, 1025, 4097, 20_000, 60_001];

fn opcode_delivers(transport: Transport, family: Family, opcode: Opcode) -> Result<()> {
    let path = Path::default();
    let [first, second] = &connect(transport, family, path)?;
    let frames = Frames::during(&first.qp.domain.host.device.model()?, || {
        for (near, far) in [(first, second), (second, first)] {
            for length in LENGTHS {
                transfer(near, far, opcode, &Layout::plain(77, 3001, length))?;
            }
            let remote = match opcode.is_send() {
                true => vec![30_001..30_004, 11..6000, 40_000..50_000],
                false => Layout::plain(0, 5, 9001).remote,
            };
            let local = vec![50_001..54_001, 3..4, 9000..12_000, 20_475..22_475];
            transfer(near, far, opcode, &Layout { local, remote })?;
        }
        Ok(())
    })?;
    let packets = |length: &usize| length.div_ceil(path.mtu_bytes as usize).max(1) as u64;
    let least = LENGTHS.iter().map(packets).sum();
    frames.expect_at_least(Frames {
        sent: least,
        received: least,
    })
}

fn rc_within_one_adapter() -> Result<()> {
    let host = Host::new(0, Family::Ipv4)?;
    let ends = link::connect_hosts([host.clone(), host], Transport::Rc, Path::default())?;
    transfer_everything(&ends)
}

fn rc_smallest_mtu() -> Result<()> {
    let path = Path {
        mtu_bytes: 256,
        ..Path::default()
    };
    let [near, far] = &connect(Transport::Rc, Family::Ipv4, path)?;
    let frames = Frames::during(&near.qp.domain.host.device.model()?, || {
        transfer(near, far, Opcode::Write, &Layout::plain(0, 0, 100 * 256))
    })?;
    frames.expect_at_least(Frames {
        sent: 100,
        received: 1,
    })
}

fn rc_sequence_numbers_wrap() -> Result<()> {
    let path = Path {
        first_psn: 0xff_fffd,
        ..Path::default()
    };
    for &opcode in Transport::Rc.opcodes() {
        let [near, far] = &connect(Transport::Rc, Family::Ipv4, path)?;
        transfer(near, far, opcode, &Layout::plain(0, 0, 9000))?;
        transfer(near, far, opcode, &Layout::plain(0, 0, 9000))?;
    }
    Ok(())
}

/// Keeps both queues full, with only the last send signalled, for more laps than a CQ's owner
/// bits can count.
fn rings_wrap(transport: Transport) -> Result<()> {
    const SLOT: usize = 1500;
    let [near, far] = &connect(transport, Family::Ipv4, Path::default())?;
    let slots = 0..QUEUE_DEPTH as usize;
    for round in 0..20 {
        let source = near.region.memory.fill(2 * round);
        let mut expected = far.region.memory.fill(2 * round + 1);
        let filled = far.region.margin..far.region.margin + slots.end * SLOT;
        expected[filled.clone()].copy_from_slice(&source[filled]);

        for slot in slots.clone() {
            let buffer = far.region.mr.sge(slot * SLOT, SLOT);
            far.qp.post_receive(slot as u64, &[buffer])?;
        }
        for slot in slots.clone() {
            // Requests of two sizes make some of them straddle the end of the ring.
            let whole = [near.region.mr.sge(slot * SLOT, SLOT)];
            let thirds = [0, 500, 1000].map(|at| near.region.mr.sge(slot * SLOT + at, 500));
            let buffers = if slot % 3 == 0 { &whole[..] } else { &thirds };
            let mut request = Request::new(slot as u64, Opcode::Send, buffers, (0, 0));
            if slot + 1 < slots.end {
                request.flags = 0;
            }
            near.qp.post_send(&request)?;
        }
        let last = slots.end as u64 - 1;
        near.qp.sends.expect(last, status::SUCCESS)?;
        for slot in slots.clone() {
            far.qp.receives.expect(slot as u64, status::SUCCESS)?;
        }
        far.region.memory.expect(&expected)?;
    }
    Ok(())
}

fn rc_fence_waits_for_a_read() -> Result<()> {
    const LENGTH: usize = 30_000;
    let [near, far] = &connect_rc()?;
    near.region.memory.fill(1);
    let mut expected = far.region.memory.fill(2);
    let margin = far.region.margin;
    expected.copy_within(margin..margin + LENGTH, margin + LENGTH);

    // The write sends back what the read fetches.
    let buffer = [near.region.mr.sge(0, LENGTH)];
    let read = Request::new(1, Opcode::Read, &buffer, far.region.mr.remote(0));
    let mut write = Request::new(2, Opcode::Write, &buffer, far.region.mr.remote(LENGTH));
    write.flags |= ffi::SEND_FENCE;
    let model = near.qp.domain.host.device.model()?;
    model.ask("stall queue=rc")?;
    near.qp.post_send(&read)?;
    near.qp.post_send(&write)?;
    model.ask("stall state=off")?;
    near.qp.sends.expect(1, status::SUCCESS)?;
    near.qp.sends.expect(2, status::SUCCESS)?;
    far.region.memory.expect(&expected)
}

fn rc_works_again_after_reset() -> Result<()> {
    let ends = connect_rc()?;
    transfer_everything(&ends)?;
    let path = Path {
        first_psn: 7,
        ..Path::default()
    };
    ends.iter().try_for_each(|end| end.qp.enter(state::RESET))?;
    ends[0].qp.connect(&ends[1].qp, path)?;
    ends[1].qp.connect(&ends[0].qp, path)?;
    transfer_everything(&ends)
}

fn one_event_for_each_arming() -> Result<()> {
    let [near, far] = &connect_rc()?;
    let queues = [&near.qp.sends, &far.qp.receives];
    for round in 0..3 {
        queues.iter().try_for_each(|cq| cq.arm())?;
        link::transfer_nothing(near, far, round)?;
        for cq in queues {
            ensure!(cq.take_event(PATIENCE)?, "no event from an armed CQ");
        }
        link::transfer_nothing(near, far, round)?;
        for cq in queues {
            let spurious = cq.take_event(Duration::from_millis(50))?;
            ensure!(!spurious, "an event from a CQ that is not armed");
        }
    }
    Ok(())
}

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::new();
    for (transport, prefix) in [(Transport::Rc, "rc"), (Transport::Uc, "uc")] {
        for (family, suffix) in [(Family::Ipv4, "ipv4"), (Family::Ipv6, "ipv6")] {
            for &opcode in transport.opcodes() {
                let name = format!("{prefix}_{}_{suffix}", opcode.name());
                let body = move || opcode_delivers(transport, family, opcode);
                tests.push(Test::new(name, body));
            }
        }
        let name = format!("{prefix}_rings_wrap");
        tests.push(Test::new(name, move || rings_wrap(transport)));
    }
    tests.extend(tests![
        rc_within_one_adapter,
        rc_smallest_mtu,
        rc_sequence_numbers_wrap,
        rc_fence_waits_for_a_read,
        rc_works_again_after_reset,
        one_event_for_each_arming,
    ]);
    tests
}
