// SPDX-License-Identifier: MIT OR Apache-2.0

//! Faults and the other control verbs.

use crate::guest::*;
use crate::le;

fn create_pd(guest: &mut Guest) -> Option<Vec<u8>> {
    guest.send(CREATE_PD, &le![0u64])
}

/// The reply to a PD's creation under `action`, and whether the PD was made.
fn spoiled(action: &str) -> (Option<Vec<u8>>, bool) {
    let mut guest = Guest::new("");
    guest.ask(&format!("fault command=create_pd action={action}"));
    (
        create_pd(&mut guest),
        guest.ask("stats")["objects"]["pd"] == 2,
    )
}

#[test]
fn each_action_spoils_the_reply_as_described() {
    let good = spoiled("event").0.unwrap();
    assert_eq!(spoiled("drop"), (None, false));
    assert_eq!(spoiled("drop execute=on"), (None, true));
    let (reply, made) = spoiled("fail status=0x105");
    assert_eq!((word(&reply.unwrap(), 6), made), (0x105, false));
    assert_eq!(spoiled("truncate").0.unwrap().len(), 32);
    assert_eq!(
        word(&spoiled("override field=pd_id value=9").0.unwrap(), 10),
        9
    );
    let duplicate = spoiled("override field=pd_id value=previous").0.unwrap();
    assert_eq!(word(&duplicate, 10), word(&good, 10) - 1);
    let garbled = spoiled("garble part=header").0.unwrap();
    assert!(
        word(&garbled, 1) != CREATE_PD.0 && word(&garbled, 6) == 0 && garbled[32..] == good[32..]
    );
}

#[test]
fn the_nth_command_is_counted_without_the_statistics_poll() {
    let mut guest = Guest::new("");
    guest.ask("fault command=any action=fail nth=2 count=2 every=3");
    let failed = [(); 9].map(|()| {
        guest.ok(QUERY_GF_STAT, &le![0u64]);
        word(&create_pd(&mut guest).unwrap(), 6)
    });
    assert_eq!(failed, [0, 1, 0, 0, 1, 0, 0, 0, 0]);
    assert_eq!(guest.ask("clear")["faults"][0]["fired"], 2);
}

#[test]
fn delayed_late_and_silent_replies() {
    let mut guest = Guest::new("");
    guest.ask("fault command=create_pd action=delay ms=50");
    assert_eq!(create_pd(&mut guest), None);
    guest.wait(49);
    assert_eq!(guest.reply(), None);
    guest.wait(1);
    let pd = quad(&guest.reply().unwrap(), 4);

    guest.ask("fault command=create_pd action=late");
    assert_eq!(create_pd(&mut guest), None);
    assert_eq!(
        word(&guest.send(DESTROY_PD, &le![pd]).unwrap(), 1),
        CREATE_PD.0
    );

    guest.ask("fault command=create_pd action=drop silence=on");
    assert_eq!(
        (create_pd(&mut guest), guest.send(DESTROY_PD, &le![pd])),
        (None, None)
    );
    guest.ask("clear");
    guest.ok(DESTROY_PD, &le![pd]);
}

#[test]
fn ids_are_reused_at_once_only_when_asked() {
    for (settings, reused) in [("", false), ("ids=lowest", true)] {
        let mut guest = Guest::new(settings);
        let first = guest.cq();
        guest.ok(DESTROY_CQ, &le![guest.adapter, first.handle]);
        assert_eq!(guest.cq().id == first.id, reused);
    }
}

#[test]
fn scribbling_reaches_exactly_the_live_regions() {
    let mut guest = Guest::new("");
    let since = guest.ask("stats")["next_seq"].clone();
    let (live, dead) = (guest.cq(), guest.cq());
    guest.ok(DESTROY_CQ, &le![guest.adapter, dead.handle]);
    assert_eq!(
        guest.ask(&format!("scribble since={since} repeat=on"))["bytes"],
        PAGE
    );
    assert_eq!(
        guest.read(live.ring, 8192),
        [[0xa5; 4096], [0; 4096]].concat()
    );
    assert_eq!(
        guest.ask(&format!("reachable since={since}"))["pages"][0],
        live.ring / PAGE
    );
    guest.write(live.ring + 9, b"new");
    assert_eq!(guest.ask(&format!("checksum since={since}"))["foreign"], 3);
    guest.wait(10);
    assert_eq!(guest.ask(&format!("checksum since={since}"))["foreign"], 0);
}

#[test]
fn a_storm_keeps_pace_with_the_driver() {
    let mut guest = Guest::new("");
    let (cq, mut eq) = (guest.cq(), guest.eq);
    guest.ask("storm count=12");
    (0..5).for_each(|_| guest.wait(1));
    assert_eq!(guest.events(&mut eq), [(3, cq.id); 8]);
    guest.ring_doorbell(3 * PAGE + 0xff8, eq.id, 256 + 8);
    guest.wait(1);
    assert_eq!(guest.events(&mut eq), [(3, cq.id); 4]);
    assert_eq!(guest.model.next_deadline(), None);
}

#[test]
fn service_events_reach_their_queues() {
    let mut guest = Guest::new("");
    let (qp, mut eq, mut channel) = (guest.ud_qp(), guest.eq, guest.channel_eq);
    guest.events(&mut channel);
    for request in ["set timeout_ms=9", "link state=down", "suspend", "resume"] {
        guest.ask(request);
    }
    let expected = [
        (133, 1 << 24 | 9),
        (133, 3 << 24),
        (134, 1 << 28),
        (134, 2 << 28),
    ];
    assert_eq!(guest.events(&mut channel), expected);
    guest.ask("stall queue=events");
    guest.ask(&format!("qp-fatal qpn={}", qp.rq.id));
    assert_eq!(guest.events(&mut eq), []);
    guest.ask("clear");
    assert_eq!(guest.events(&mut eq), [(176, qp.rq.id)]);
    assert_eq!(guest.ask("objects")["qps"][0]["state"], "err");
}

#[test]
fn a_bad_request_names_its_cause_and_changes_nothing() {
    let mut guest = Guest::new("");
    for (request, cause) in [
        ("frobnicate", "frobnicate"),
        ("stats adapter=1", "no adapter 1"),
        ("fault command=create_pq action=fail", "create_pq"),
        ("fault command=create_pd action=fail nht=1", "nht"),
        ("fault command=create_pd action=fail nth=0", "nth"),
        (
            "fault command=create_pd action=override field=cq_id value=1",
            "cq_id",
        ),
        ("set max_pd=0 max_qp=lots", "lots"),
    ] {
        let reply = guest.model.control(&format!("9 {request}"));
        assert!(reply["error"].as_str().unwrap().contains(cause), "{reply}");
        assert_eq!(reply["tag"], "9");
    }
    guest.ok(CREATE_PD, &le![0u64]);
}
