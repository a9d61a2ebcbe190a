// SPDX-License-Identifier: GPL-2.0

//! The RC extension of Linux 7.4's ABI: fixed-size send WQEs and the memory-management queue.
//!
//! 7.3's C driver does not have it, so the expected values are those of the published layout.

use std::process::ExitCode;

use mana_selftests::model::Command;
use mana_selftests::session::{Cq, Pd, Plan};
use mana_selftests::uverbs::mana::{self, RC_MMQ_CREATE, RC_QP_FIXED_WQE};
use mana_selftests::uverbs::{Buffer, CreateQp, Fault, IntoBytes};
use mana_selftests::{kernel, ktap, plan, skip, tests};
use mana_selftests::{Device, Errno, Model, Result, Session, Snapshot};

/// Flags of the firmware's create command.
const NO_MMQ: u64 = 0x2;
const FIXED_SIZE_WQE: u64 = 0x8;
const MSN_IN_WQE: u64 = 0x10;

/// The adapter's feature bit for sequence numbers in WQEs.
const FEATURE_MSN_IN_WQE: u64 = 1 << 7;

/// No other ring of these QPs has this size.
const MMQ_BYTES: u32 = 5 * plan::PAGE as u32;

type ExtendedPlan = Plan<CreateQp, mana::CreateRcQpEx, mana::CreateRcQpExResp>;

struct Fixture {
    session: Session,
    model: Model,
    pd: Pd,
    cq: Cq,
}

impl Fixture {
    fn new() -> Result<Self> {
        let session = Session::roce()?;
        if session.info.comp_mask & mana::UCNTX_RC_EXT_SUPPORT == 0 && !kernel::is_rust_driver() {
            skip!("the driver lacks the RC extension");
        }
        Ok(Self {
            model: session.device.model()?,
            pd: session.create(plan::pd())?,
            cq: session.create(plan::cq(64))?,
            session,
        })
    }

    /// An extended request. It names an MMQ buffer whatever `comp_mask` says.
    fn plan(&self, comp_mask: u32, max_send_sge: u32) -> ExtendedPlan {
        let Plan {
            request,
            input,
            mut rings,
            ..
        } = plan::rc_qp_sized(&self.pd, &self.cq, 4, 15);
        let mmq = Buffer::new(MMQ_BYTES as usize).unwrap();
        let input = mana::CreateRcQpEx {
            queue_buf: input.queue_buf,
            queue_size: input.queue_size,
            mmq_buf: mmq.addr(),
            mmq_size: MMQ_BYTES,
            comp_mask,
        };
        rings.push(mmq);
        Plan::new(
            CreateQp {
                max_send_sge,
                ..request
            },
            input,
            rings,
        )
    }

    /// Creates and destroys a QP, and returns the command that created it.
    fn command(&self, plan: ExtendedPlan) -> Result<Command> {
        let (qp, trace) = self.model.watch(|| self.session.create(plan))?;
        self.session.destroy(&qp?)?;
        Ok(trace.only("create_rc_qp").clone())
    }

    /// Checks that a request is refused before anything is pinned or sent.
    #[track_caller]
    fn expect_refusal(&self, plan: ExtendedPlan, errno: Errno) -> Result<()> {
        // Pinning these would fail with another error.
        let plan = plan.with(|p| (p.input.queue_buf, p.input.mmq_buf) = ([4096; 4], 4096));
        let (result, trace) = self.model.watch(|| self.session.create(plan))?;
        assert_eq!(result.err(), Some(errno));
        assert_eq!(trace.names(), [""; 0]);
        Ok(())
    }
}

fn only_the_rust_driver_advertises_the_extension() -> Result<()> {
    let comp_mask = Session::roce()?.info.comp_mask;
    if !kernel::is_rust_driver() && comp_mask & mana::UCNTX_RC_EXT_SUPPORT != 0 {
        skip!("this C driver is from Linux 7.4 or later");
    }
    assert_eq!(comp_mask, if kernel::is_rust_driver() { 0x3 } else { 0x1 });
    Ok(())
}

fn each_combination_of_flags_reaches_firmware() -> Result<()> {
    let f = Fixture::new()?;
    for (comp_mask, flags, units) in [
        (0, NO_MMQ, 0),
        (RC_QP_FIXED_WQE, NO_MMQ | FIXED_SIZE_WQE, 4),
        (RC_MMQ_CREATE, 0, 0),
        (RC_QP_FIXED_WQE | RC_MMQ_CREATE, FIXED_SIZE_WQE, 4),
    ] {
        let before = Snapshot::take(&f.model)?;
        let (qp, trace) = f.model.watch(|| f.session.create(f.plan(comp_mask, 2)))?;
        let (qp, create) = (qp?, trace.only("create_rc_qp"));
        assert_eq!(create.request("size"), 160);
        assert_eq!(create.request("flags"), flags, "comp_mask {comp_mask}");
        assert_eq!(
            create.request("wqe_size_in_bu"),
            units,
            "comp_mask {comp_mask}"
        );

        // Firmware's third queue is the MMQ, which the user's arrays skip.
        let id = |slot| create.reply(&format!("queue_id{slot}")) as u32;
        assert_eq!(qp.driver.queue_id, [0, 1, 3, 4].map(id));
        assert_eq!(qp.driver.reserved, 0);
        let regions = trace.named("create_dma_region");
        let mmq = regions
            .iter()
            .find(|region| region.request("length") == u64::from(MMQ_BYTES));
        if comp_mask & RC_MMQ_CREATE != 0 {
            assert_eq!(
                mmq.map(|mmq| mmq.reply("region")),
                Some(create.request("region2"))
            );
            assert_eq!(qp.driver.mmq_id, id(2));
            assert_eq!(qp.driver.mmq_id, qp.driver.queue_id[0] | 2);
        } else {
            assert_eq!((regions.len(), create.request("region2")), (4, 0));
            assert_eq!(qp.driver.mmq_id, 0);
        }
        f.session.destroy(&qp)?;
        before.expect_again(&f.model)?;
    }
    Ok(())
}

fn the_wqe_size_follows_the_sge_count() -> Result<()> {
    let f = Fixture::new()?;
    for (sges, units) in [
        (0, 2),
        (1, 2),
        (2, 4),
        (5, 4),
        (6, 8),
        (13, 8),
        (14, 16),
        (29, 16),
    ] {
        let create = f.command(f.plan(RC_QP_FIXED_WQE, sges))?;
        assert_eq!(create.request("wqe_size_in_bu"), units, "{sges} SGEs");
    }
    Ok(())
}

fn the_sequence_flag_needs_fixed_wqes_and_the_feature() -> Result<()> {
    let device = Device::roce(0)?;
    let model = Fixture::new()?.model;
    let features = model.ask("set")?["features"].as_u64().unwrap();
    assert_eq!(features & FEATURE_MSN_IN_WQE, 0);
    // The driver reads the features when it probes.
    let flags_after_probe = || -> Result<Vec<u64>> {
        device.rebind(|| Ok(()))?;
        let f = Fixture::new()?;
        let flag = |comp_mask| Ok(f.command(f.plan(comp_mask, 1))?.request("flags") & MSN_IN_WQE);
        (0..4).map(flag).collect()
    };
    let setting = model.set("features", features | FEATURE_MSN_IN_WQE)?;
    let with_feature = flags_after_probe();
    drop(setting);
    assert_eq!(flags_after_probe()?, [0; 4]);
    assert_eq!(with_feature?, [0, MSN_IN_WQE, 0, MSN_IN_WQE]);
    Ok(())
}

fn unknown_bits_are_refused() -> Result<()> {
    let f = Fixture::new()?;
    for bit in [2, 3, 15, 31] {
        f.expect_refusal(f.plan(1 << bit, 1), Errno::EOPNOTSUPP)?;
        f.expect_refusal(f.plan(1 << bit | RC_QP_FIXED_WQE, 1), Errno::EOPNOTSUPP)?;
    }
    Ok(())
}

fn thirty_sges_are_too_many_for_fixed_wqes_only() -> Result<()> {
    let f = Fixture::new()?;
    // The last three make the size wrap, in 8 bits of units or in 32 bits of bytes.
    for sges in [30, 31, 500, 1 << 28, u32::MAX] {
        f.expect_refusal(f.plan(RC_QP_FIXED_WQE, sges), Errno::EINVAL)?;
    }
    assert_eq!(f.command(f.plan(0, 30))?.request("max_send_sge"), 30);
    Ok(())
}

fn the_48_byte_request_sends_the_same_command() -> Result<()> {
    let f = Fixture::new()?;
    let extended = f.plan(0, 1);
    let old_input: [u8; 48] = *extended.input.as_bytes().first_chunk().unwrap();
    let mut output = [0xa5u8; 24];
    let call = f
        .session
        .call(&extended.request)
        .input(&old_input)
        .output(&mut output[..16]);
    let (qp, trace) = f.model.watch(|| call.send())?;
    let old = trace.only("create_rc_qp");
    assert_eq!(output[12..16], qp?.qpn.to_ne_bytes());
    assert_eq!(output[16..], [0xa5; 8], "written past the response");
    assert_eq!(
        [old.request("flags"), old.request("wqe_size_in_bu")],
        [NO_MMQ, 0]
    );

    // Each QP has regions of its own.
    let comparable = |command: &Command| {
        let mut fields = command.0["request"].as_object().unwrap().clone();
        fields.retain(|name, _| {
            let kind = &command.0["kinds"][name];
            kind != "volatile" && kind != "region"
        });
        fields
    };
    assert_eq!(comparable(old), comparable(&f.command(extended)?));
    Ok(())
}

fn a_failure_leaves_no_mmq_behind() -> Result<()> {
    let f = Fixture::new()?;
    let before = Snapshot::take(&f.model)?;
    let error = |spoil: fn(&mut ExtendedPlan)| {
        f.session
            .create(f.plan(RC_QP_FIXED_WQE | RC_MMQ_CREATE, 1).with(spoil))
            .err()
    };
    assert_eq!(error(|p| p.input.mmq_buf = 4096), Some(Errno::EFAULT));
    assert_eq!(error(|p| p.input.mmq_size = 0), Some(Errno::EINVAL));
    assert_eq!(
        error(|p| p.fault = Some(Fault::DriverOutput)),
        Some(Errno::EFAULT)
    );
    f.model.fault("command=create_rc_qp action=fail")?;
    assert_eq!(error(|_| ()), Some(Errno::EPROTO));
    before.expect_again(&f.model)
}

fn main() -> ExitCode {
    ktap::run(tests![
        only_the_rust_driver_advertises_the_extension,
        each_combination_of_flags_reaches_firmware,
        the_wqe_size_follows_the_sge_count,
        the_sequence_flag_needs_fixed_wqes_and_the_feature,
        unknown_bits_are_refused,
        thirty_sges_are_too_many_for_fixed_wqes_only,
        the_48_byte_request_sends_the_same_command,
        a_failure_leaves_no_mmq_behind,
    ])
}
