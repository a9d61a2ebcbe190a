// SPDX-License-Identifier: MIT OR Apache-2.0

//! Guests that do what their input says. The fuzz targets run these too.
//!
//! They start from valid messages and change a few bytes, which gets past the first checks.

use crate::guest::*;
use crate::le;

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        (usize::from(self.byte()) << 8 | usize::from(self.byte())) % limit
    }

    fn mutate(&mut self, message: &mut [u8]) {
        for _ in 0..self.byte() % 4 {
            let (at, value) = (self.below(message.len()), self.byte());
            match self.byte() % 4 {
                0 => message[at] = value,
                1 => message[at] = message[at].wrapping_add(value % 8).wrapping_sub(4),
                2 => message[at] ^= 1 << (value % 8),
                _ => message[at & !3..]
                    .iter_mut()
                    .take(8)
                    .for_each(|b| *b = 0xff),
            }
        }
    }
}

pub fn commands(input: &[u8]) {
    let (mut guest, mut input) = (Guest::new(""), Input(input));
    let (qp, _) = guest.connect(|guest| guest.rc_qp(0));
    let (uc, ud) = (guest.uc_qp(), guest.ud_qp());
    let (_, wq) = guest.ethernet_queue(0, true);
    guest.steer(0, &[1; 40], &[wq.handle; 4]);
    let memory = quad(&guest.ok(ALLOC_DM, &le![64u128]), 0);
    let mr = quad(
        &guest.ok(CREATE_MR, &le![guest.pd, 5u64, memory, 0u64, 15u64, 64u64]),
        0,
    );
    let doorbell = word(
        &guest.ok(ALLOCATE_RESOURCE_RANGE, &le![27u32, 1u32, 1u64]),
        0,
    );
    // These are only kept as templates.
    guest.ask("fault command=any action=drop count=all");
    for (opcode, body) in [
        (GENERATE_TEST_EQE, le![guest.eq.id]),
        (DISABLE_QUEUE, le![4u32, guest.eq.id, 1u32]),
        (DESTROY_RESOURCE_RANGE, le![27u32, 1u32, doorbell]),
        (CREATE_DMA_REGION, le![2 * PAGE, 0u64, 2u32, 1u32, PAGE]),
        (DMA_REGION_ADD_PAGES, le![mr + 1, 1u64, PAGE]),
        (DESTROY_DMA_REGION, le![mr + 1]),
        (DESTROY_PD, le![guest.pd]),
        (CREATE_MR, le![guest.pd, 4u64, mr + 1, 15u64, 0u128]),
        (DESTROY_MR, le![mr]),
        (DESTROY_DM, le![memory]),
        (DESTROY_WQ_OBJ, le![2u64, wq.handle]),
        (FENCE_RQ, le![wq.handle]),
        (DESTROY_ADAPTER, le![guest.adapter]),
        (DESTROY_UD_QP, le![guest.adapter, ud.handle]),
        (CREATE_CQ, le![guest.adapter, mr + 1, guest.eq.id, 3u32]),
        (DESTROY_CQ, le![guest.adapter, uc.cq.handle]),
        (DESTROY_QP, le![guest.adapter, qp.handle]),
        (DESTROY_QP, le![guest.adapter, uc.handle]),
        (QUERY_VF_COUNTERS, le![guest.adapter]),
    ] {
        guest.send(opcode, &body);
    }
    guest.ask("clear");

    while !input.0.is_empty() {
        let mut message = guest.sent[input.below(guest.sent.len())].clone();
        input.mutate(&mut message);
        if input.byte() < 8 {
            message.resize(input.below(4097), 0);
        }
        guest.send_message(&message);
    }
    for request in ["stats", "objects", "trace limit=200", "reachable since=0"] {
        guest.ask(request);
    }
}

/// A RoCE packet from the adapter to itself, with a good CRC over whatever `transport` holds.
fn roce_frame(transport: &[u8]) -> Vec<u8> {
    let length = (12 + transport.len() as u16).to_be_bytes();
    let udp = [0xc0, 0, 0x12, 0xb7, length[0], length[1], 0, 0];
    let mut frame = frame(17, &[&udp, transport, &[0; 4]].concat());
    frame[26..34].copy_from_slice(&[IP, IP].concat());
    let end = frame.len() - 4;
    let mut masked = [&[0xff; 8], &frame[14..end]].concat();
    for at in [1, 8, 10, 11, 26, 27, 32] {
        masked[8 + at] = 0xff;
    }
    frame[end..].copy_from_slice(&crc32fast::hash(&masked).to_le_bytes());
    frame
}

pub fn wqes(input: &[u8]) {
    let (mut guest, mut input) = (Guest::new(""), Input(input));
    let (rc_a, rc_b) = guest.connect(|guest| guest.rc_qp(0));
    let (uc_a, uc_b) = guest.connect(Guest::uc_qp);
    let mut qps = [rc_a, rc_b, uc_a, uc_b, guest.ud_qp()];
    let (mut tx, _) = guest.ethernet_queue(0, false);
    let (mut rx, rx_cq) = guest.ethernet_queue(1, true);
    guest.steer(1, &[1; 40], &[rx_cq.handle]);
    let scratch = guest.allocate(PAGE);

    while !input.0.is_empty() {
        let index = input.below(qps.len());
        let peer = qps[[1, 0, 3, 2, 4][index]];
        let (qp, size) = (&mut qps[index], input.below(1200));
        let data = guest.local(0, size as u32);
        let mut send_frame = |guest: &mut Guest, frame: &[u8], wqe: &[u8]| {
            guest.write(scratch, frame);
            guest.post(&mut tx, wqe);
        };
        match input.byte() % 12 {
            0..=2 => {
                let mut wqe = match index {
                    4 => guest.datagram(peer.rq.id, QKEY, data),
                    _ => guest.request(qp, [2, 3, 5, 6, 7][input.below(5)], &[data], PAGE),
                };
                input.mutate(&mut wqe);
                guest.post(&mut qp.sq, &wqe);
            }
            3 | 4 => {
                let mut wqe = wqe(0, &[0; 8], &[guest.local(2 * PAGE, 1024)]);
                input.mutate(&mut wqe);
                guest.post(&mut qp.rq, &wqe);
                guest.post_receive(&mut rx, &[physical(guest.buffer, size)]);
            }
            5 => {
                let mut frame = frame(6, &vec![0x50; 20 + size]);
                let sges = [physical(scratch, 54), physical(scratch + 54, size)];
                let mut wqe = wqe(100 << 16 | 1 << 11, &le![0x31u64, 8u128], &sges);
                input.mutate(&mut frame[..54]);
                input.mutate(&mut wqe);
                send_frame(&mut guest, &frame, &wqe);
            }
            6 | 7 => {
                let opcode = u32::from(input.byte() % 20 + [0, 0, 0x20, 0x20, 0x60][index]);
                let psn = peer.psn.wrapping_sub(input.below(4) as u32) & 0xff_ffff;
                let address = guest.buffer as u32;
                let words = [opcode << 24, qp.rq.id, psn, 0, address, guest.rkey, 600];
                let mut packet = words.map(u32::to_be_bytes).concat();
                input.mutate(&mut packet);
                packet.resize([12, 16, 28, 268, 272, 284][size % 6], 0);
                let frame = roce_frame(&packet);
                send_frame(
                    &mut guest,
                    &frame,
                    &wqe(0, &[0; 8], &[physical(scratch, frame.len())]),
                );
            }
            8 => {
                let offset = [0, 0x400, 0x408, 0x800, 0xff8][input.below(5)];
                let ids = [qp.sq.id, qp.rq.id, qp.reads.id, qp.cq.id, guest.eq.id];
                let mut value = le![qp.psn];
                input.mutate(&mut value);
                guest.ring_doorbell(3 * PAGE + offset, ids[input.below(5)], word(&value, 0));
            }
            9 => guest.wait(size as u64),
            10 => {
                let action = ["drop", "reorder", "duplicate", "corrupt"][size % 4];
                guest.model.control(&format!(
                    "t fault packet=any action={action} nth={}",
                    1 + size / 200
                ));
            }
            _ => {
                for (qp, peer) in [(index, peer.rq.id), ([1, 0, 3, 2, 4][index], qp.rq.id)] {
                    let qp = &mut qps[qp];
                    guest.modify(qp, 0, 0).unwrap();
                    guest.start(qp, peer);
                    (qp.sq.position, qp.rq.position, qp.reads.position) = (0, 0, 0);
                    qp.psn = FIRST_PSN;
                }
            }
        }
    }
}
