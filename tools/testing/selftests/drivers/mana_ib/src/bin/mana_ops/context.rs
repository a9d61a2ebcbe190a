// SPDX-License-Identifier: GPL-2.0

//! Contexts, their doorbell page, and protection domains.

use std::os::fd::{AsFd, AsRawFd};

use mana_selftests::ktap::Test;
use mana_selftests::uverbs::*;
use mana_selftests::{plan, session, tests, Device, Result, Session};

use crate::rig::{self, model, refused, traced, Rig};

const PD_FLAG_SHORT_NUMBER: u64 = 1 << 2;

pub fn tests() -> Vec<Test> {
    tests![
        context_holds_a_doorbell_page_until_closed,
        mapping_rings_the_contexts_own_doorbell,
        mapping_of_the_wrong_shape_is_refused,
        closing_destroys_every_object,
        removal_tells_open_contexts_and_revokes_them,
        pd_is_created_and_destroyed,
        pd_can_ask_for_a_short_number,
        pd_in_use_is_kept,
    ]
}

fn context_holds_a_doorbell_page_until_closed() -> Result<()> {
    for device in [Device::roce(0)?, Device::ethernet(0)?] {
        let (session, opened) = traced(|| Session::open(&device))?;
        assert_eq!(opened.names(), ["allocate_resource_range"]);
        assert_eq!(opened.0[0].request("count"), 1);
        assert_ne!(session.info.comp_mask & mana::UCNTX_ALLOC_PDN_SUPPORT, 0);
        assert!(session.info.num_comp_vectors > 0);

        let ((), closed) = traced(|| {
            drop(session);
            Ok(())
        })?;
        assert_eq!(closed.names(), ["destroy_resource_range"]);
        assert_eq!(
            closed.0[0].request("doorbell"),
            opened.0[0].reply("doorbell")
        );
    }
    Ok(())
}

/// The model also has a finding if the doorbell arrives on another context's page.
fn mapping_rings_the_contexts_own_doorbell() -> Result<()> {
    for rig in &[Rig::roce()?, Rig::roce()?] {
        let id = rig.cq.driver.cqid;
        assert_eq!(rig::live("cqs", "id", id)?["armed"], false);
        rig.map_doorbell()?.write(rig::CQ_DOORBELL, rig::arm(id));
        assert_eq!(rig::live("cqs", "id", id)?["armed"], true);
    }
    Ok(())
}

fn mapping_of_the_wrong_shape_is_refused() -> Result<()> {
    let page = page_size();
    for session in [Session::roce()?, Session::ethernet()?] {
        session.mmap(page, 0)?;
        refused(Errno::EINVAL, || session.mmap(2 * page, 0))?;
        refused(Errno::EINVAL, || session.mmap(page, page as i64))?;
        refused(Errno::EINVAL, || {
            let (anywhere, fd) = (std::ptr::null_mut(), session.as_fd().as_raw_fd());
            // SAFETY: The kernel picks the address, so no mapping is replaced.
            let private =
                unsafe { libc::mmap(anywhere, page, libc::PROT_WRITE, libc::MAP_PRIVATE, fd, 0) };
            Errno::result(private)
        })?;
        let no_context = session::open_file(&session.device)?;
        refused(Errno::EINVAL, || no_context.map_doorbell())?;
    }
    Ok(())
}

fn one_of_each() -> Result<Rig> {
    let rig = Rig::roce()?;
    rig.create(plan::mr(&rig.pd, plan::buffer(plan::PAGE)))?;
    rig.create(plan::mw(&rig.pd, 1))?;
    let dm = rig.create(plan::dm(4096))?;
    rig.create(plan::dm_mr(&rig.pd, &dm, 4096))?;
    rig.create(plan::uc_qp(&rig.pd, &rig.cq))?;
    rig.rc_qp()?;
    Ok(rig)
}

fn closing_destroys_every_object() -> Result<()> {
    let before = rig::snapshot()?;
    let rig = one_of_each()?;
    assert_ne!(rig::snapshot()?, before);
    drop(rig);
    before.expect_again(&model()?)
}

fn removal_tells_open_contexts_and_revokes_them() -> Result<()> {
    let model = model()?;
    let before = rig::snapshot()?;
    let rig = one_of_each()?;
    let doorbell = rig.map_doorbell()?;
    let ring = || doorbell.write(rig::CQ_DOORBELL, rig::arm(rig.cq.driver.cqid));
    let unrung = model.doorbells("cq")?;
    ring();
    assert!(model.doorbells("cq")? > unrung);

    rig.device.rebind(|| {
        rig.wait_for_event(&[event::DEVICE_FATAL])?;
        refused(Errno::EIO, || rig.create(plan::pd()))?;
        let rung = model.doorbells("cq")?;
        ring();
        assert_eq!(model.doorbells("cq")?, rung);
        Ok(())
    })?;
    before.expect_again(&model)
}

fn pd_is_created_and_destroyed() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        let (pd, created) = traced(|| session.create(plan::pd()))?;
        assert_eq!(created.names(), ["create_pd"]);
        let create = created.only("create_pd");
        // In particular, a user's PD must not allow regions of physical addresses.
        assert_eq!(create.request("flags"), 0);
        assert_eq!(create.reply("pd_id"), u64::from(pd.driver.pdn));

        let ((), destroyed) = traced(|| session.destroy(&pd))?;
        let handle = destroyed.only("destroy_pd").request("pd_handle");
        assert_eq!(handle, create.reply("pd_handle"));
    }
    Ok(())
}

fn pd_can_ask_for_a_short_number() -> Result<()> {
    let session = Session::roce()?;
    let short = plan::pd().with(|p| p.input.comp_mask = mana::PD_SHORT_PDN);
    let (pd, trace) = traced(|| session.create(short))?;
    let create = trace.only("create_pd");
    assert_eq!(create.request("flags"), PD_FLAG_SHORT_NUMBER);
    assert_eq!(create.reply("pd_id"), u64::from(pd.driver.pdn));
    assert!(u16::try_from(pd.driver.pdn).is_ok());
    Ok(())
}

fn pd_in_use_is_kept() -> Result<()> {
    let rig = Rig::roce()?;
    let qp = rig.rc_qp()?;
    refused(Errno::EBUSY, || rig.destroy(&rig.pd))?;
    refused(Errno::EBUSY, || rig.destroy(&rig.cq))?;
    rig.destroy(&qp)?;
    rig.destroy(&rig.cq)?;
    Ok(rig.destroy(&rig.pd)?)
}
