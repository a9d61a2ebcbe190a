// SPDX-License-Identifier: MIT OR Apache-2.0

//! RC, UC and UD, through the wire and back to the same adapter.

use crate::guest::*;
use crate::le;

const SEND: u32 = 2;
const WRITE: u32 = 5;
const READ: u32 = 7;
const FAR: u64 = BUFFER_SIZE / 2;

fn rc_pair() -> (Guest, Qp, Qp) {
    let mut guest = Guest::new("");
    let (a, b) = guest.connect(|guest| guest.rc_qp(0));
    guest.arm_psn(&a, FIRST_PSN);
    (guest, a, b)
}

fn fill(guest: &Guest, offset: u64, len: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    guest.write(guest.buffer + offset, &data);
    data
}

/// The type and vendor code of each completion.
fn outcomes(guest: &Guest, qp: &mut Qp) -> Vec<(u8, u32)> {
    let entries = guest.poll(&mut qp.cq);
    entries
        .iter()
        .map(|cqe| (cqe[0], word(cqe, 0) >> 8))
        .collect()
}

#[test]
fn every_rc_operation_survives_a_bad_wire() {
    let wires = [
        "duplicate every=3",
        "drop every=7",
        "reorder every=5",
        "corrupt every=11",
    ];
    for (wire, kind) in wires
        .iter()
        .flat_map(|wire| [2, 3, 5, 6, 7].map(|kind| (wire, kind)))
    {
        let (mut guest, mut a, mut b) = rc_pair();
        guest.ask(&format!("fault packet=roce count=all nth=2 action={wire}"));
        let (from, to) = if kind == READ { (FAR, 3) } else { (3, FAR) };
        let data = fill(&guest, from, 30_001, kind.into());
        guest.post_receive(
            &mut b.rq,
            &[guest.local(FAR, 5), guest.local(FAR + 5, 40_000)],
        );
        guest.post_send(
            &mut a,
            kind,
            &[guest.local(3, 1001), guest.local(1004, 29_000)],
            FAR,
        );
        (0..100).for_each(|_| guest.wait(101));

        assert!(
            guest.read(guest.buffer + to, data.len()) == data,
            "{wire} {kind}"
        );
        let sent = guest.poll(&mut a.cq);
        assert_eq!(
            (sent.len(), sent[0][0], word(&sent[0], 2)),
            (1, 7, a.psn - 1)
        );
        let received = guest.poll(&mut b.cq);
        let received: Vec<_> = received
            .iter()
            .map(|c| (c[0], word(c, 1), word(c, 3)))
            .collect();
        let expected = match kind {
            2 => vec![(3, 30_001, 0)],
            3 => vec![(4, 30_001, 0xfeed)],
            6 => vec![(6, 30_001, 0xfeed)],
            _ => vec![],
        };
        assert_eq!(received, expected, "{wire} {kind}");
        assert!(guest.ask("stats")["faults_fired"].as_u64() > Some(0));
        assert!(guest.findings().is_empty());
        assert_eq!(guest.model.next_deadline(), None);
    }
}

#[test]
fn receive_positions_run_on_past_the_ring() {
    let (mut guest, mut a, mut b) = rc_pair();
    for _ in 0..300 {
        let position = b.rq.position;
        guest.post_receive(&mut b.rq, &[guest.local(FAR, 8); 4]);
        guest.post_send(&mut a, SEND, &[guest.local(0, 8); 3], 0);
        assert_eq!(word(&guest.poll(&mut b.cq)[0], 4), position);
    }
}

#[test]
fn sends_complete_only_when_armed_and_only_once() {
    let (mut guest, mut a, _) = rc_pair();
    for _ in 0..3 {
        guest.post_send(&mut a, WRITE, &[guest.local(0, 8)], FAR);
    }
    assert_eq!(word(&guest.poll(&mut a.cq).concat(), 2), FIRST_PSN);
    guest.arm_psn(&a, FIRST_PSN + 1);
    assert_eq!(word(&guest.poll(&mut a.cq).concat(), 2), FIRST_PSN + 2);
    guest.arm_psn(&a, FIRST_PSN + 1);
    assert_eq!(outcomes(&guest, &mut a), []);
}

#[test]
fn a_send_waits_for_a_buffer_until_its_retries_run_out() {
    let (mut guest, mut a, mut b) = rc_pair();
    guest.post_send(&mut a, SEND, &[guest.local(0, 600)], 0);
    guest.wait(2);
    guest.post_receive(&mut b.rq, &[guest.local(FAR, 600)]);
    guest.wait(2);
    assert_eq!(outcomes(&guest, &mut a), [(7, 0)]);

    guest.post_send(&mut a, SEND, &[guest.local(0, 1)], 0);
    (0..2).for_each(|_| guest.wait(2));
    assert_eq!(outcomes(&guest, &mut a), []);
    guest.wait(2);
    assert_eq!(outcomes(&guest, &mut a), [(34, 0x164)]);
}

#[test]
fn a_silent_peer_uses_up_the_retries() {
    let (mut guest, mut a, _) = rc_pair();
    guest.ask("fault packet=roce action=drop count=all");
    guest.post_send(&mut a, WRITE, &[guest.local(0, 1)], FAR);
    (0..4).for_each(|_| guest.wait(101));
    assert_eq!(outcomes(&guest, &mut a), [(34, 0x1c6)]);
    assert_eq!(guest.ask("stats")["frames"]["roce_out"], 4);
}

#[test]
fn keys_guard_local_and_remote_memory() {
    type Case = fn(&mut Guest, &mut Qp);
    let cases: [(Case, u32); 5] = [
        (
            |g, qp| g.post_send(qp, WRITE, &[(g.buffer, g.rkey, 1)], FAR),
            0x208,
        ),
        (
            |g, qp| g.post_send(qp, WRITE, &[g.local(BUFFER_SIZE - 1, 2)], 0),
            0x207,
        ),
        (
            |g, qp| g.post_send(qp, WRITE, &[g.local(0, 2)], BUFFER_SIZE - 1),
            0x162,
        ),
        (
            |g, qp| {
                g.rkey = g.lkey;
                g.post_send(qp, READ, &[g.local(0, 1)], FAR);
            },
            0x162,
        ),
        (
            |g, qp| {
                g.rkey = word(&g.register(g.buffer, BUFFER_SIZE, 0x7).unwrap(), 3);
                g.post_send(qp, WRITE, &[g.local(0, 1)], FAR);
            },
            0x162,
        ),
    ];
    for (case, code) in cases {
        let (mut guest, mut a, _) = rc_pair();
        guest.write(guest.buffer, &[1; 2]);
        case(&mut guest, &mut a);
        assert_eq!(outcomes(&guest, &mut a), [(34, code)]);
        assert_eq!(
            guest.read(guest.buffer + FAR, FAR as usize),
            [0; FAR as usize]
        );
        assert!(guest.findings().is_empty());
    }
}

#[test]
fn the_error_state_flushes_each_busy_side_once() {
    let (mut guest, mut a, mut b) = rc_pair();
    guest.post_receive(&mut a.rq, &[guest.local(0, 1)]);
    guest.post_receive(&mut b.rq, &[guest.local(FAR, 1)]);
    guest.post_send(&mut a, SEND, &[guest.local(0, 2)], 0);
    guest.modify(&a, 6, 0).unwrap();
    assert_eq!(outcomes(&guest, &mut a), [(34, 0x161), (34, 0x1c7)]);
    assert_eq!(outcomes(&guest, &mut b), [(34, 0x102)]);
}

#[test]
fn a_fixed_size_wqe_must_be_padded_to_its_size() {
    let mut guest = Guest::new("");
    let (mut a, _) = guest.connect(|guest| guest.rc_qp(4));
    let data = fill(&guest, 0, 9, 1);
    let mut wqe = guest.request(&mut a, WRITE, &[guest.local(0, 9)], FAR);
    (wqe[0], wqe[4]) = (5, 6);
    wqe.resize(128, 0);
    guest.post(&mut a.sq, &wqe);
    assert_eq!(guest.read(guest.buffer + FAR, 9), data);
    guest.post_send(&mut a, WRITE, &[guest.local(0, 9)], FAR);
    assert_eq!(outcomes(&guest, &mut a), [(34, 0x210)]);
    assert_eq!(guest.findings(), ["bad_wqe"]);
}

#[test]
fn device_memory_is_zero_based() {
    let (mut guest, mut a, _) = rc_pair();
    let block = quad(&guest.ok(ALLOC_DM, &le![1024u128]), 0);
    let mr = guest.ok(
        CREATE_MR,
        &le![guest.pd, 5u64, block, 24u64, 15u64, 1000u64],
    );
    let data = fill(&guest, 0, 1000, 2);
    guest.post_send(&mut a, READ, &[(0, word(&mr, 2), 1000)], 0);
    guest.post_send(&mut a, WRITE, &[(0, word(&mr, 2), 1000)], FAR);
    assert_eq!(guest.read(guest.buffer + FAR, 1000), data);
    assert_eq!(guest.command(DESTROY_DM, &le![block]), Err(1));
    assert_eq!(guest.findings(), ["busy"]);
}

#[test]
fn uc_loses_a_damaged_message_but_not_its_buffer() {
    let mut guest = Guest::new("");
    let (mut a, mut b) = guest.connect(Guest::uc_qp);
    let data = fill(&guest, 0, 20_000, 3);
    guest.post_receive(&mut b.rq, &[guest.local(FAR, 20_000)]);
    guest.ask("fault packet=roce action=drop nth=2");
    guest.post_send(&mut a, SEND, &[guest.local(1, 1000)], 0);
    assert_eq!(outcomes(&guest, &mut b), []);
    guest.post_send(&mut a, SEND, &[guest.local(0, 20_000)], 0);
    assert_eq!(outcomes(&guest, &mut b), [(3, 0)]);
    assert_eq!(outcomes(&guest, &mut a), [(1, 0), (1, 0)]);
    assert!(guest.read(guest.buffer + FAR, 20_000) == data);
}

#[test]
fn a_datagram_needs_the_qkey_and_follows_its_ip_header() {
    let mut guest = Guest::new("");
    let (mut a, mut b) = (guest.ud_qp(), guest.ud_qp());
    let data = fill(&guest, 0, 101, 4);
    guest.post_receive(&mut b.rq, &[guest.local(FAR, 141)]);
    guest.post_receive(&mut b.rq, &[guest.local(FAR, 141)]);
    guest.ask("stall queue=ud");
    for qkey in [QKEY + 1, QKEY] {
        let wqe = guest.datagram(b.rq.id, qkey, guest.local(0, 101));
        guest.post(&mut a.sq, &wqe);
    }
    assert_eq!(outcomes(&guest, &mut a), []);
    guest.ask("stall state=off");
    assert_eq!(outcomes(&guest, &mut a), [(1, 0), (1, 0)]);
    let received = guest.poll(&mut b.cq).concat();
    assert_eq!(
        (received.len(), word(&received, 1), word(&received, 2)),
        (64, 141, a.rq.id)
    );
    let stored = guest.read(guest.buffer + FAR, 141);
    assert_eq!(
        (stored[20], &stored[32..36], &stored[40..]),
        (0x45, &IP[..], &data[..])
    );
}

#[test]
fn arming_a_cq_is_one_shot_and_fires_at_once_behind_the_producer() {
    let mut guest = Guest::new("");
    let (qp, mut eq) = (guest.ud_qp(), guest.eq);
    let complete = format!("cqe qpn={} side=send type=1", qp.rq.id);
    let arm = |guest: &mut Guest, read: u32| {
        guest.ring_doorbell(3 * PAGE + 0x800, qp.cq.id, 1 << 31 | (64 + read));
    };
    guest.ask(&complete);
    assert_eq!(guest.events(&mut eq), []);
    arm(&mut guest, 0);
    assert_eq!(guest.events(&mut eq), [(3, qp.cq.id)]);
    arm(&mut guest, 1);
    assert_eq!(guest.events(&mut eq), []);
    guest.ask(&complete);
    guest.ask(&complete);
    assert_eq!(guest.events(&mut eq), [(3, qp.cq.id)]);

    guest.ask("set strict_arming=on strict_laps=on");
    arm(&mut guest, 1);
    assert_eq!(guest.events(&mut eq), []);
    (0..8 * 64).for_each(|_| _ = guest.ask(&complete));
    assert_eq!(guest.findings(), ["overflow"]);
}
