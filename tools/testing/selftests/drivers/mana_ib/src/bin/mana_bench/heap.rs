// SPDX-License-Identifier: GPL-2.0

//! The kernel memory that objects take, counted from the slab allocator's trace events.

use std::collections::HashMap;
use std::path::Path;

use mana_selftests::kverbs::{self, Endpoint, Poller, Shape};
use mana_selftests::session::Object;
use mana_selftests::workloads::REGIONS;
use mana_selftests::{ensure, plan, system, Context, Result, Session};

const TRACING: &str = "/sys/kernel/tracing";
const EVENTS: &str = "kmem:kmalloc kmem:kfree kmem:kmem_cache_alloc kmem:kmem_cache_free";
const OBJECTS: usize = 20;

#[derive(Default)]
struct Usage {
    kept: u64,
    peak: u64,
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(name))
}

fn replay(trace: &str) -> Result<Usage> {
    let (mut live, mut usage) = (HashMap::new(), Usage::default());
    for line in trace.lines() {
        let Some(pointer) = field(line, "ptr=") else {
            continue;
        };
        usage.kept -= live.remove(pointer).unwrap_or(0);
        if let Some(bytes) = field(line, "bytes_alloc=") {
            let bytes: u64 = bytes.parse()?;
            live.insert(pointer, bytes);
            usage.kept += bytes;
            usage.peak = usage.peak.max(usage.kept);
        }
    }
    Ok(usage)
}

/// What this process allocates in the kernel during `work`, whose result is dropped afterwards.
fn watch<T>(work: impl FnOnce() -> Result<T>) -> Result<Usage> {
    let set = |file: &str, text: &str| system::write(Path::new(TRACING).join(file), text);
    set("trace", "")?;
    set("tracing_on", "1")?;
    let result = work();
    set("tracing_on", "0")?;
    let _alive = result?;

    let trace = system::read(Path::new(TRACING).join("trace"))?;
    let counts = trace.split("entries-written: ").nth(1);
    let counts = counts.and_then(|rest| rest.split(' ').next()?.split_once('/'));
    let (kept, written) = counts.context("the trace has no header")?;
    ensure!(kept == written, "the trace lost events");
    replay(&trace)
}

/// What `create` keeps for each of `plans`.
fn each<P, T, E>(plans: Vec<P>, create: impl Fn(P) -> Result<T, E>) -> Result<u64>
where
    anyhow::Error: From<E>,
{
    let count = plans.len() as u64;
    let create_all = || {
        Ok(plans
            .into_iter()
            .map(create)
            .collect::<Result<Vec<_>, _>>()?)
    };
    Ok(watch(create_all)?.kept / count)
}

fn repeat<P>(count: usize, plan: impl FnMut() -> P) -> Vec<P> {
    std::iter::repeat_with(plan).take(count).collect()
}

fn user_objects(report: &mut impl FnMut(&str, u64)) -> Result<()> {
    let session = Session::roce()?;
    let open = |()| Session::open(&session.device);
    report("context", each(vec![(); OBJECTS], open)?);
    let (pd, cq) = (session.create(plan::pd())?, session.create(plan::cq(64))?);
    let plans = repeat(OBJECTS, plan::pd);
    report("pd", each(plans, |plan| session.create(plan))?);
    let plans = repeat(OBJECTS, || plan::mr(&pd, plan::buffer(4096)));
    report("mr", each(plans, |plan| session.create(plan))?);
    let plans = repeat(OBJECTS, || plan::cq(64));
    report("cq", each(plans, |plan| session.create(plan))?);
    let plans = repeat(OBJECTS, || plan::rc_qp(&pd, &cq));
    let rc_qp = each(plans, |plan| session.create(plan))?;
    report("rc-qp", rc_qp);

    for count in [10, 100] {
        let plans = repeat(count, || (plan::cq(64), plan::rc_qp(&pd, &cq)));
        let create = |(cq, qp)| anyhow::Ok((session.create(cq)?, session.create(qp)?));
        report(
            &format!("cq-and-qp-x{count}"),
            each(plans, create)? * count as u64,
        );
    }
    for region in REGIONS {
        let request = region.request(&pd)?;
        let usage = watch(|| Ok(session.send(&session.send(&request)?.destroyer())?))?;
        report(&format!("{}-peak", region.case.name), usage.peak);
    }
    Ok(())
}

fn kernel_objects(report: &mut impl FnMut(&str, u64)) -> Result<()> {
    let end = Endpoint::new(0, Shape::of(128))?;
    let route = kverbs::route(&end.device, &end.device, true)?;
    let many = || vec![(); OBJECTS];
    let cq = |()| end.session.create_cq(256, Poller::Test);
    report("kernel-cq", each(many(), cq)?);
    let qp = |()| end.pd.create_qp([&end.send_cq; 2], end.qp.caps, false);
    report("kernel-ud-qp", each(many(), qp)?);
    report("kernel-ah", each(many(), |()| end.pd.create_ah(route))?);
    Ok(())
}

/// The size of the loaded module, and the bytes that each kind of object takes.
pub fn survey() -> Result<Vec<(String, u64)>> {
    let tracing = Path::new(TRACING);
    if !tracing.join("trace").exists() {
        system::run(&format!("mount -t tracefs tracefs {TRACING}"))?;
    }
    let set = |file: &str, text: &str| system::write(tracing.join(file), text);
    set("tracing_on", "0")?;
    set("buffer_size_kb", "4096")?;
    set("set_event_pid", &std::process::id().to_string())?;
    set("set_event", EVENTS)?;
    // Enabled events would slow down the rounds that follow.
    let _disable = system::Undo(|| drop(set("set_event", "").and(set("set_event_pid", ""))));

    let mut sizes = Vec::new();
    let mut report = |name: &str, bytes| sizes.push((name.to_owned(), bytes));
    report(
        "module",
        system::read("/sys/module/mana_ib/coresize")?.parse()?,
    );
    user_objects(&mut report)?;
    kernel_objects(&mut report)?;
    Ok(sizes)
}
