// SPDX-License-Identifier: GPL-2.0

//! The verbs that only a kernel client can call. Its UD QP sends a datagram to itself.

use mana_selftests::kverbs::{self, ib, Caps, Completion, Peer, Poller, Recv, Send, Sge};
use mana_selftests::uverbs::{self, qp_state};
use mana_selftests::{Device, Result};

use crate::record::Recorder;

const MESSAGE_BYTES: u32 = 48;
const RECEIVE_OFFSET: u32 = 256;
/// Small enough that both drivers' send rings are one page.
const CAPS: Caps = Caps {
    send_depth: 8,
    recv_depth: 12,
    send_sges: 2,
    recv_sges: 3,
};

pub fn run(recorder: &Recorder, device: &Device) -> Result<()> {
    let session = kverbs::Session::open(device, 2 * RECEIVE_OFFSET)?;
    let pd = recorder.with_result("create kernel pd", || session.create_pd())?;
    let create_cq = || session.create_cq(64, Poller::Test);
    let send_cq = recorder.with_result("create kernel send cq", create_cq)?;
    let recv_cq = recorder.with_result("create kernel receive cq", create_cq)?;
    let create_qp = || pd.create_qp([&send_cq, &recv_cq], CAPS, false);
    let qp = recorder.with_result("create kernel qp", create_qp)?;
    for (name, state) in [
        ("init", qp_state::INIT),
        ("rtr", qp_state::RTR),
        ("rts", qp_state::RTS),
    ] {
        recorder.step(&format!("modify kernel qp to {name}"), || qp.move_to(state))?;
    }
    let route = kverbs::route(device, device, true)?;
    let ah = recorder.with_result("create kernel ah", || pd.create_ah(route))?;
    recorder.step("arm kernel cq", || recv_cq.arm(ib::CQ_NEXT_COMP))?;

    let sges = |offset, length| {
        let lkey = pd.lkey;
        vec![Sge {
            offset,
            length,
            lkey,
        }]
    };
    let receive = Recv {
        id: 1,
        sges: sges(RECEIVE_OFFSET, RECEIVE_OFFSET),
    };
    let send = Send {
        id: 2,
        sges: sges(0, MESSAGE_BYTES),
        opcode: ib::WR_SEND,
        flags: ib::SEND_SIGNALED,
        to: Peer {
            ah,
            qp: qp.number,
            qkey: kverbs::QKEY,
        },
    };
    session.write(0, &kverbs::payload(send.id, MESSAGE_BYTES))?;
    recorder.step("post kernel receive", || outcome(qp.post_recv(&[receive])))?;
    let list = [send];
    recorder.step("post kernel send", || outcome(qp.post_send(&list)))?;

    let [sent, received]: [Completion; 2] = [send_cq.wait(1)?[0], recv_cq.wait(1)?[0]];
    // The other fields of a send's completion are undefined.
    let defined = [sent.id, sent.status.into(), sent.opcode.into()];
    recorder.step("poll kernel send", || Ok(defined))?;
    recorder.step("poll kernel receive", || Ok(received))?;
    let bytes = session.read(RECEIVE_OFFSET, received.byte_len)?;
    recorder.step("read kernel datagram", || Ok(bytes))?;

    recorder.destroy("kernel ah", list)?;
    recorder.destroy("kernel qp", qp)?;
    recorder.destroy("kernel cqs", [send_cq, recv_cq])?;
    recorder.destroy("kernel pd", pd)
}

fn outcome(posted: kverbs::Posted) -> uverbs::Result<()> {
    posted.map(drop).map_err(|refusal| refusal.errno)
}
