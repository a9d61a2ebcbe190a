// SPDX-License-Identifier: GPL-2.0

//! The rules for driver data, which let old and new user space meet any kernel.
//!
//! Longer input is accepted if the rest is zero. Longer output is filled with zeros, and shorter
//! output is cut.

use mana_selftests::ktap::Test;
use mana_selftests::session::{self, Object, Plan};
use mana_selftests::uverbs::*;
use mana_selftests::{plan, tests, Device, Result, Session};
use zerocopy::Immutable;

use crate::rig::{free_ports, refused, Rig};

/// More than any later version of the ABI is known to add.
const TAIL: usize = 64;
const DIRTY: u8 = 0xee;

pub fn tests() -> Vec<Test> {
    tests![
        udata_rules_hold_for_contexts,
        udata_rules_hold_for_queries_and_changes,
        udata_rules_hold_for_roce_objects,
        udata_rules_hold_for_ethernet_objects,
        unknown_mask_bits_are_refused,
    ]
}

/// `input` with a tail, whose last byte is `last`.
fn lengthened(input: &[u8], last: u8) -> Vec<u8> {
    [input, &[0; TAIL - 1], &[last]].concat()
}

/// Checks a verb that has no driver data, and carries it out once.
fn check_plain<R: Request>(file: &Uverbs, request: &R) -> Result<R::Response> {
    let call = || file.call(request);
    let (unknown, zeros) = (lengthened(&[], 1), lengthened(&[], 0));
    refused(Errno::EOPNOTSUPP, || call().input(&unknown[..]).send())?;
    let mut output = [DIRTY; TAIL];
    let response = call().input(&zeros[..]).output(&mut output).send()?;
    assert_eq!(output, [0; TAIL]);
    Ok(response)
}

/// Checks a creation whose input had `oldest` bytes in its first version.
///
/// `destroy` is given each object that is made.
fn check_creation<R: Request, I: IntoBytes + Immutable, O>(
    file: &Uverbs,
    oldest: usize,
    make: impl Fn() -> Result<Plan<R, I, O>>,
    destroy: impl Fn(R::Response) -> Result<()>,
) -> Result<()> {
    let create = |plan: Plan<R, I, O>, input: &[u8], output: &mut [u8]| {
        file.call(&plan.request).input(input).output(output).send()
    };
    let plan = make()?;
    let unknown = lengthened(plan.input.as_bytes(), 1);
    refused(Errno::EOPNOTSUPP, || create(plan, &unknown, &mut []))?;

    if oldest > 0 {
        let plan = make()?;
        let short = plan.input.as_bytes()[..oldest - 1].to_vec();
        refused(Errno::EINVAL, || create(plan, &short, &mut []))?;
    }

    let plan = make()?;
    let long = lengthened(plan.input.as_bytes(), 0);
    let mut output = vec![DIRTY; size_of::<O>() + TAIL];
    destroy(create(plan, &long, &mut output)?)?;
    // The zeros include the RC extension's fields, since the request asked for none of it.
    assert_eq!(output[size_of::<O>()..], [0; TAIL]);

    let plan = make()?;
    let old = plan.input.as_bytes()[..oldest].to_vec();
    let mut output = [DIRTY; TAIL];
    destroy(create(plan, &old, &mut output[..2])?)?;
    assert_ne!(output[..2], [DIRTY; 2]);
    assert_eq!(output[2..], [DIRTY; TAIL - 2]);
    Ok(())
}

/// Checks the creation and the destruction of one kind of object.
fn check_object<R, I: IntoBytes + Immutable, O>(
    file: &Uverbs,
    oldest: usize,
    make: impl Fn() -> Result<Plan<R, I, O>>,
) -> Result<()>
where
    R: Request<Response: Object>,
{
    let destroy = |made: R::Response| check_plain(file, &made.destroyer()).map(drop);
    check_creation(file, oldest, make, destroy)
}

/// As [`check_object`], where the core does not show the driver the destroy's data.
fn check_creation_only<R: Request<Response: Object>>(
    file: &Uverbs,
    make: impl Fn() -> Plan<R>,
) -> Result<()> {
    let destroy = |made: R::Response| Ok(file.send(&made.destroyer()).map(drop)?);
    check_creation(file, 0, || Ok(make()), destroy)
}

fn udata_rules_hold_for_contexts() -> Result<()> {
    let device = Device::roce(0)?;
    let open = |input: &[u8], output: &mut [u8]| {
        let file = session::open_file(&device)?;
        let request = GetContext::default();
        file.call(&request).input(input).output(output).send()
    };
    refused(Errno::EOPNOTSUPP, || open(&lengthened(&[], 1), &mut []))?;
    let mut output = [DIRTY; TAIL];
    open(&lengthened(&[], 0), &mut output)?;
    assert_ne!(u64::from(output[0]) & mana::UCNTX_ALLOC_PDN_SUPPORT, 0);
    assert_eq!(output[1..], [0; TAIL - 1]);
    open(&[], &mut [])?;
    Ok(())
}

fn udata_rules_hold_for_queries_and_changes() -> Result<()> {
    let rig = Rig::roce()?;
    check_plain(&rig, &QueryDevice::default())?;
    check_plain(&rig, &plan::to_state(&rig.rc_qp()?, qp_state::ERR))?;
    check_plain(&*Session::ethernet()?, &QueryDevice::default())?;
    Ok(())
}

fn udata_rules_hold_for_roce_objects() -> Result<()> {
    let rig = Rig::roce()?;
    let (pd, cq) = (&rig.pd, &rig.cq);
    // A PD's input is optional, but not in part.
    rig.send(&AllocPd::default())?;
    check_object(&rig, 8, || Ok(plan::pd()))?;
    check_object(&rig, 0, || Ok(plan::mr(pd, plan::buffer(1))))?;
    check_object(&rig, 8, || Ok(plan::cq(64)))?;
    check_object(&rig, 48, || Ok(plan::rc_qp(pd, cq)))?;
    check_object(&rig, 40, || Ok(plan::uc_qp(pd, cq)))?;
    check_creation_only(&rig, || plan::mw(pd, 1))
}

fn udata_rules_hold_for_ethernet_objects() -> Result<()> {
    let _ports = free_ports()?;
    let rig = Rig::ethernet()?;
    let pd = &rig.pd;
    check_object(&rig, 8, || Ok(plan::cq(64)))?;
    check_object(&rig, 16, || Ok(plan::raw_qp(pd, &rig.new_cq()?)))?;
    rig.raw_qp()?;
    check_object(&rig, 64, || Ok(plan::rss_qp(pd, &rig.receivers(2)?.table)))?;
    let receivers = rig.receivers(2)?;
    check_creation_only(&rig, || plan::table(&receivers.wqs))?;
    check_object(&rig, 16, || Ok(plan::wq(pd, &rig.new_cq()?)))
}

fn unknown_mask_bits_are_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let pd = plan::pd().with(|p| p.input.comp_mask = 1 << 1);
    refused(Errno::EOPNOTSUPP, || rig.create(pd))?;
    let cq = plan::cq(64).with(|p| p.input.comp_mask = 1 << 1);
    refused(Errno::EOPNOTSUPP, || rig.create(cq))?;
    let qp = plan::uc_qp(&rig.pd, &rig.cq).with(|p| p.input.comp_mask = 1);
    refused(Errno::EOPNOTSUPP, || rig.create(qp))
}
