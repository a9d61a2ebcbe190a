// SPDX-License-Identifier: MIT OR Apache-2.0

//! Ownership rules, limits, findings and the trace.

use crate::guest::*;
use crate::le;

#[test]
fn a_region_asks_for_more_pages_until_it_is_whole() {
    let mut guest = Guest::new("");
    let first = guest
        .send(CREATE_DMA_REGION, &le![2 * PAGE, 1u64, 3u32, 1u32, PAGE])
        .unwrap();
    assert_eq!(word(&first, 6), 0x105);
    let region = quad(&first, 4);
    assert_eq!(
        guest.command(DMA_REGION_ADD_PAGES, &le![region, 1u64, RAM]),
        Err(1)
    );
    assert_eq!(
        guest.command(DMA_REGION_ADD_PAGES, &le![region, 1u64, PAGE]),
        Err(0x105)
    );
    assert_eq!(
        guest.command(CREATE_MR, &le![guest.pd, 2u64, region, 1u64, 0u128]),
        Err(1)
    );
    guest.ok(DMA_REGION_ADD_PAGES, &le![region, 1u64, PAGE]);
    assert_eq!(
        guest.command(CREATE_MR, &le![guest.pd, 2u64, region, 2u64, 0u128]),
        Err(1)
    );
    guest.ok(CREATE_MR, &le![guest.pd, 2u64, region, 1u64, 0u128]);
    assert_eq!(guest.command(DESTROY_DMA_REGION, &le![region]), Err(1));
    assert_eq!(
        guest.findings(),
        ["bad_dma", "bad_request", "bad_request", "bad_handle"]
    );
}

#[test]
fn parents_outlive_their_children_and_nothing_dies_twice() {
    let mut guest = Guest::new("");
    let before = guest.ask("stats")["objects"].clone();
    let qp = guest.rc_qp(0);
    let (cq, qp) = (
        le![guest.adapter, qp.cq.handle],
        le![guest.adapter, qp.handle],
    );
    assert_eq!(guest.command(DESTROY_CQ, &cq), Err(1));
    guest.ok(DESTROY_QP, &qp);
    assert_eq!(guest.command(DESTROY_QP, &qp), Err(1));
    guest.ok(DESTROY_CQ, &cq);
    assert_eq!(guest.findings(), ["busy", "bad_handle"]);
    assert_eq!(guest.ask("stats")["objects"], before);
}

#[test]
fn what_a_user_can_cause_is_refused_without_a_finding() {
    let mut guest = Guest::new("max_mr=1");
    assert_eq!(guest.register(guest.buffer, PAGE, 1), Err(1));
    let qp = guest.rc_qp(0);
    assert_eq!(guest.modify(&qp, 3, 0), Err(1));
    assert_eq!(guest.command((0x12345, 0), &[]), Err(u32::MAX));
    assert!(guest.findings().is_empty());
    assert_eq!(guest.ask("stats")["objects"]["region"], 1);
}

#[test]
fn a_doorbell_must_come_from_its_own_page() {
    let mut guest = Guest::new("");
    let qp = guest.rc_qp(0);
    guest.ring_doorbell(2 * PAGE + 0x400, qp.rq.id, 32);
    guest.ring_doorbell(qp.rq.doorbell, qp.rq.id, 8192);
    assert_eq!(guest.findings(), ["bad_doorbell"; 2]);
    assert_eq!(guest.ask("objects")["qps"][0]["rq_pending"], 0);
}

#[test]
fn closing_the_channel_on_live_objects_is_a_leak_unless_a_reset_was_asked_for() {
    for (request, expected) in [("stats", &["leak"][..]), ("reset", &[])] {
        let mut guest = Guest::new("");
        guest.ask(request);
        assert_eq!(
            guest.send(CREATE_PD, &le![0u64]).is_none(),
            request == "reset"
        );
        guest.model.write_bar0(0, 0x101c, &le![2u32]);
        assert_eq!(guest.findings(), expected);
        assert_eq!(guest.ask("stats")["objects"]["pd"], 0);
    }
}

#[test]
fn the_trace_names_fields_and_leaves_out_the_statistics_poll() {
    let mut guest = Guest::new("");
    let before = guest.ask("stats");
    guest.ok(QUERY_GF_STAT, &le![0u64]);
    let cq = guest.cq();
    let trace = guest.ask(&format!("trace since={}", before["next_seq"]));
    let [region, create] = &trace["commands"].as_array().unwrap()[..] else {
        panic!("{trace}");
    };
    assert_eq!(region["request"]["pages"][0], cq.ring);
    assert_eq!(region["kinds"]["pages"], "address");
    assert_eq!(create["request"]["region"], region["reply"]["region"]);
    assert_eq!(create["reply"]["cq_id"], cq.id);
    let total = guest.ask("stats")["command_total"].as_u64();
    assert_eq!(total, before["command_total"].as_u64().map(|n| n + 2));
}

#[test]
fn a_zero_based_mr_may_start_inside_a_page() {
    let mut guest = Guest::new("");
    let (mut qp, _) = guest.connect(Guest::uc_qp);
    let region = quad(
        &guest.ok(
            CREATE_DMA_REGION,
            &le![5u64, 77u64, 1u32, 1u32, guest.buffer],
        ),
        0,
    );
    let mr = guest.ok(CREATE_MR, &le![guest.pd, 4u64, region, 1u64, 0u128]);
    guest.write(guest.buffer + 77, b"hello");
    guest.post_send(&mut qp, 5, &[(1, word(&mr, 2), 4)], PAGE);
    assert_eq!(guest.read(guest.buffer + PAGE, 4), b"ello");
}
