// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;

use mana_selftests::ktap::Test;
use mana_selftests::session::Object;
use mana_selftests::system::PATIENCE;
use mana_selftests::uverbs::*;
use mana_selftests::{plan, tests, Device, Result, Session};

use crate::rig::{self, model, refused, traced};

const FLAG_TIMESTAMPS: u32 = 1 << 0;

pub fn tests() -> Vec<Test> {
    tests![
        cq_is_created_and_destroyed,
        cq_vectors_have_their_own_event_queues,
        cq_events_reach_the_right_channel,
        a16_huge_cq_is_refused,
        a21_cq_kind_follows_the_device,
        b16_cq_reports_its_size,
        b16_cq_flags_are_refused,
        b16_max_cqe_is_true,
    ]
}

fn cq_is_created_and_destroyed() -> Result<()> {
    let device = Device::roce(0)?;
    let (session, opened) = traced(|| Session::open(&device))?;
    let (cq, trace) = traced(|| session.create(plan::cq(256)))?;
    assert_eq!(trace.names(), ["create_dma_region", "create_cq"]);
    let (region, create) = (&trace.0[0], &trace.0[1]);
    assert_eq!(region.request("length"), 256 * 64);
    assert_eq!(create.request("region"), region.reply("region"));
    assert_eq!(create.request("doorbell"), opened.0[0].reply("doorbell"));
    assert_eq!(create.reply("cq_id"), u64::from(cq.driver.cqid));

    let ((), trace) = traced(|| session.destroy(&cq))?;
    assert_eq!(trace.names(), ["destroy_cq"]);
    assert_eq!(trace.0[0].request("cq_handle"), create.reply("cq_handle"));
    Ok(())
}

fn cq_vectors_have_their_own_event_queues() -> Result<()> {
    let session = Session::roce()?;
    let vectors = session.info.num_comp_vectors;
    let on = |vector| session.create(plan::cq(64).with(|p| p.request.comp_vector = vector));
    let mut queues = BTreeSet::new();
    for vector in 0..vectors {
        queues.insert(traced(|| on(vector))?.1.only("create_cq").request("eq_id"));
    }
    assert_eq!(queues.len(), vectors as usize);
    refused(Errno::EINVAL, || on(vectors))
}

fn cq_events_reach_the_right_channel() -> Result<()> {
    let (model, session) = (model()?, Session::roce()?);
    let mut queues = Vec::new();
    for vector in 0..session.info.num_comp_vectors {
        let channel = session.create_comp_channel()?;
        let cq = session.create(plan::cq(64).with(|p| {
            p.request.comp_channel = channel.as_raw_fd();
            p.request.comp_vector = vector;
            p.request.user_handle = 0x1000 + u64::from(vector);
        }))?;
        queues.push((channel, cq));
    }
    for (tag, (channel, cq)) in (0x1000..).zip(&queues) {
        model.ask(&format!("storm count=1 cq={}", cq.driver.cqid))?;
        assert_eq!(channel.next(PATIENCE)?.map(|e| e.cq_handle), Some(tag));
    }
    for (_, cq) in &queues {
        let request = cq.core.destroyer();
        assert_eq!(session.send(&request)?.comp_events_reported, 1);
    }
    Ok(())
}

fn a16_huge_cq_is_refused() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        // In bytes, the second is one page once it has wrapped.
        for cqe in [1 << 26, (1 << 26) + 64, u32::MAX] {
            let huge = plan::cq(64).with(|p| p.request.cqe = cqe);
            refused(Errno::EINVAL, || session.create(huge))?;
        }
    }
    Ok(())
}

fn a21_cq_kind_follows_the_device() -> Result<()> {
    let (roce, ethernet) = (Session::roce()?, Session::ethernet()?);
    let before = rig::snapshot()?;
    for flag in [0, mana::CREATE_RNIC_CQ] {
        let flagged = || plan::cq(64).with(|p| p.input.comp_mask = flag);
        let (cq, trace) = traced(|| roce.create(flagged()))?;
        assert_eq!(trace.names(), ["create_dma_region", "create_cq"]);
        roce.destroy(&cq)?;
        let (cq, trace) = traced(|| ethernet.create(flagged()))?;
        assert_eq!(trace.names(), ["create_dma_region"]);
        ethernet.destroy(&cq)?;
    }
    before.expect_again(&model()?)
}

fn b16_cq_reports_its_size() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        for cqe in [64, 1024] {
            assert_eq!(session.create(plan::cq(cqe))?.core.cqe, cqe);
        }
    }
    Ok(())
}

fn b16_cq_flags_are_refused() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        let flagged = plan::cq(64).with(|p| p.request.flags = FLAG_TIMESTAMPS);
        refused(Errno::EOPNOTSUPP, || session.create(flagged))?;
    }
    Ok(())
}

fn b16_max_cqe_is_true() -> Result<()> {
    let (roce, ethernet) = (Session::roce()?, Session::ethernet()?);
    // A CQ serves both queues of a QP, so programs go past the depth of one.
    let both_queues = (2 * roce.query_device()?.max_qp_wr).next_power_of_two();
    roce.create(plan::cq(both_queues))?;
    assert!(roce.query_device()?.max_cqe >= both_queues);
    ethernet.create(plan::cq(ethernet.query_device()?.max_cqe))?;

    for session in [roce, ethernet] {
        let too_many = session.query_device()?.max_cqe + 1;
        let oversized = plan::cq(64).with(|p| p.request.cqe = too_many);
        refused(Errno::EINVAL, || session.create(oversized))?;
    }
    Ok(())
}
