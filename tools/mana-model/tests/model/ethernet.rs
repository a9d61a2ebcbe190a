// SPDX-License-Identifier: MIT OR Apache-2.0

//! Frames from one port to the other.

use crate::guest::*;
use crate::le;

const KEY: &str =
    "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa";
const CHECKSUMS: u64 = 0x30;
const SUPPRESS_COMPLETION: u64 = 0x80;

/// From port 2794 to 1766 with FIN and PSH: the first flow of the RSS verification suite.
fn tcp_frame(payload: usize) -> Vec<u8> {
    let mut segment = vec![0x0a, 0xea, 0x06, 0xe6, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x09];
    segment.resize(20, 0);
    segment.extend((0..payload).map(|at| at as u8));
    frame(6, &segment)
}

#[test]
fn a_flow_lands_where_its_hash_says() {
    let mut guest = Guest::new("");
    let (mut tx, mut tx_cq) = guest.ethernet_queue(0, false);
    let mut queues = [(); 2].map(|()| guest.ethernet_queue(1, true));
    let mut table = [queues[0].1.handle; 64];
    table[0x51cc_c178 % 64] = queues[1].1.handle;
    guest.steer(1, &hex::decode(KEY).unwrap(), &table);
    for (queue, _) in &mut queues {
        guest.post_receive(queue, &[physical(guest.buffer + PAGE, 2048)]);
    }
    let frame = tcp_frame(11);
    guest.write(guest.buffer, &frame);
    let sges = [physical(guest.buffer, frame.len())];
    guest.post(&mut tx, &wqe(0, &le![SUPPRESS_COMPLETION], &sges));

    assert!(guest.poll(&mut queues[0].1).is_empty() && guest.poll(&mut tx_cq).is_empty());
    let cqe = guest.poll(&mut queues[1].1).concat();
    let tcp_hash_and_bad_checksums = 2 << 16 | 1 << 26 | 1 << 28;
    assert_eq!(
        [1, 2, 4].map(|at| word(&cqe, at)),
        [tcp_hash_and_bad_checksums, 65, 0x51cc_c178]
    );
    assert_eq!(guest.read(guest.buffer + PAGE, frame.len()), frame);

    guest.ok(DESTROY_WQ_OBJ, &le![2u64, queues[1].1.handle]);
    assert_eq!(guest.findings(), ["dangling"]);
}

#[test]
fn a_large_send_is_segmented_checksummed_and_tagged() {
    let mut guest = Guest::new("");
    let (mut tx, mut tx_cq) = guest.ethernet_queue(0, false);
    let (mut rx, mut rx_cq) = guest.ethernet_queue(1, true);
    guest.steer(1, &[0; 40], &[rx_cq.handle]);
    for page in 1..4 {
        guest.post_receive(&mut rx, &[physical(guest.buffer + page * PAGE, 2048)]);
    }
    let frame = tcp_frame(2001);
    guest.write(guest.buffer, &frame);
    let sges = [
        physical(guest.buffer, 54),
        physical(guest.buffer + 54, 2001),
    ];
    let long_oob_with_vlan_7 = le![CHECKSUMS | 1, 7u128 << 20 | 8];
    guest.post(
        &mut tx,
        &wqe(1000 << 16 | 1 << 11, &long_oob_with_vlan_7, &sges),
    );

    assert_eq!(guest.poll(&mut tx_cq).concat()[0], 0x40 | 32);
    let mut payload = Vec::new();
    for (page, cqe) in (1..).zip(guest.poll(&mut rx_cq)) {
        assert_eq!(word(&cqe, 1), 7 | 1 << 12 | 2 << 16 | 1 << 25 | 1 << 27);
        let segment = guest.read(guest.buffer + page * PAGE, word(&cqe, 2) as usize);
        assert_eq!(segment[38..42], (1 + payload.len() as u32).to_be_bytes());
        assert_eq!(segment[47], if page == 3 { 0x09 } else { 0 });
        payload.extend_from_slice(&segment[54..]);
    }
    assert_eq!(payload, frame[54..]);
}
