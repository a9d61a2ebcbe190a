// SPDX-License-Identifier: GPL-2.0

//! What the generator's threads do, and the results that each thing may have.

use std::net::IpAddr;

use fastrand::Rng;
use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::{Cq, Dm, Made, Object, Pd, Plan, Qp, Session, Table, Wq};
use mana_selftests::{ensure, skip, Result};
use mana_verbs::uverbs::Errno::{EBUSY, EFAULT, EINVAL, ENOENT, EOPNOTSUPP, EPROTO, ETIMEDOUT};
use mana_verbs::uverbs::{self, *};
use zerocopy::Immutable;

use super::pool::{judge, Parent, Pool};

/// Whether the operation had the effect it was after, or `None` if it found nothing to act on.
type Outcome = Result<Option<bool>>;

/// RoCE needs port 1 up, so the raw QPs take port 2.
const RAW_PORT: u32 = 2;
const WORKS: &[uverbs::Result<()>] = &[Ok(())];
/// The port, a CQ or a WQ may be another QP's, and a PD may not hold the port.
const CONTENDS: &[uverbs::Result<()>] = &[Ok(()), Err(EBUSY), Err(EINVAL)];
const EDGES: [u32; 12] = [
    0,
    1,
    2,
    31,
    41,
    4095,
    4097,
    0x1_0000,
    1 << 26,
    i32::MAX as u32,
    1 << 31,
    u32::MAX,
];

pub struct Operation {
    pub name: &'static str,
    pub weight: usize,
    pub run: fn(&Shared, &mut Rng) -> Outcome,
}

macro_rules! operations {
    ($($name:ident: $weight:literal),* $(,)?) => {
        &[$(Operation { name: stringify!($name), weight: $weight, run: $name }),*]
    };
}

pub const OPERATIONS: &[Operation] = operations! {
    context: 1, pd: 10, mr: 14, mw: 8, dm: 6, dm_mr: 6, cq: 10, rc_qp: 8, uc_qp: 6,
    connect: 24, any_change: 14, query: 20, unsupported: 10, stray_handle: 10,
    ethernet_pd: 2, ethernet_cq: 6, wq: 6, table: 4, raw_qp: 4, rss_qp: 6,
};

/// The two contexts and their objects.
pub struct Shared {
    roce: Session,
    gid: (u8, IpAddr),
    pds: Pool<Pd>,
    mrs: Pool<Made<RegMrResp>>,
    mws: Pool<Made<AllocMwResp>>,
    dms: Pool<Dm>,
    cqs: Pool<Cq>,
    rc_qps: Pool<Qp<mana::CreateRcQpResp>>,
    uc_qps: Pool<Qp<mana::CreateUcQpResp>>,
    ethernet: Session,
    ethernet_pds: Pool<Pd>,
    ethernet_cqs: Pool<Cq>,
    wqs: Pool<Wq>,
    tables: Pool<Table>,
    raw_qps: Pool<Qp<mana::CreateQpResp>>,
    rss_qps: Pool<Qp<mana::CreateQpRssResp>>,
}

impl Shared {
    pub fn open() -> Result<Self> {
        let roce = Session::roce()?;
        let ethernet = Session::ethernet()?;
        if u32::from(ethernet.device.port_count()) < RAW_PORT {
            skip!("needs an adapter with two ports");
        }
        Ok(Self {
            gid: roce.device.gid(true)?,
            roce,
            pds: Pool::new(8),
            mrs: Pool::new(16),
            mws: Pool::new(8),
            dms: Pool::new(8),
            cqs: Pool::new(12),
            rc_qps: Pool::new(8),
            uc_qps: Pool::new(8),
            ethernet,
            ethernet_pds: Pool::new(2),
            ethernet_cqs: Pool::new(24),
            wqs: Pool::new(8),
            tables: Pool::new(4),
            raw_qps: Pool::new(6),
            rss_qps: Pool::new(2),
        })
    }
}

/// Picks an object from a pool, or ends the operation if there is none.
macro_rules! pick {
    ($pool:expr, $rng:expr) => {
        match $pool.pick($rng) {
            Some(picked) => picked,
            None => return Ok(None),
        }
    };
}

/// Ends the operation with a destroy, if the pool could do with one.
macro_rules! thin {
    ($pool:expr, $session:expr, $rng:expr) => {
        if $pool.wants_fewer($rng) {
            return $pool.destroy(&$session, $rng);
        }
    };
}

/// Overwrites one word with a value that sits at some edge.
fn spoil(bytes: &mut [u8], rng: &mut Rng) {
    if let Some(word) = rng.choice(bytes.chunks_exact_mut(4)) {
        word.copy_from_slice(&EDGES[rng.usize(..EDGES.len())].to_ne_bytes());
    }
}

/// Checks the result of a request that may or may not be valid. The device may refuse it, since
/// only firmware knows whether a ring is large enough.
fn judge_spoiled<T>(result: &uverbs::Result<T>) -> Result<()> {
    let errno = result.as_ref().err();
    ensure!(errno != Some(&ETIMEDOUT), "a spoiled request timed out");
    Ok(())
}

/// Carries out `plan`: mostly as it is, sometimes with a word spoiled or a buffer unmapped.
fn create<R, I, O>(
    (session, pool): (&Session, &Pool<Made<R::Response, O>>),
    mut plan: Plan<R, I, O>,
    (expected, parents): (&[uverbs::Result<()>], &[&dyn Parent]),
    rng: &mut Rng,
) -> Outcome
where
    R: Request<Response: Object> + IntoBytes + FromBytes,
    I: IntoBytes + FromBytes + Immutable,
    O: IntoBytes + FromBytes,
{
    let has_output = size_of::<O>() > 0;
    let result = match rng.u32(..10) {
        choice @ 0..=2 => {
            match choice {
                0 => spoil(plan.input.as_mut_bytes(), rng),
                _ => spoil(plan.request.as_mut_bytes(), rng),
            }
            let result = session.create(plan);
            judge_spoiled(&result)?;
            // Nothing can be expected of what is built on it, so it goes at once. Only a request
            // with a stale or spoiled handle can hold it, and then the close takes it.
            if let Ok(made) = &result {
                judge(&session.destroy(made), &[Ok(()), Err(EBUSY)], &[])?;
            }
            return Ok(Some(false));
        }
        3 if has_output => {
            plan.fault = rng.choice([Fault::Response, Fault::DriverInput, Fault::DriverOutput]);
            let refusals = expected.iter().filter(|result| result.is_err());
            let expected: Vec<_> = refusals.copied().chain([Err(EFAULT)]).collect();
            judge(&session.create(plan), &expected, parents)?;
            return Ok(Some(false));
        }
        _ => session.create(plan),
    };
    judge(&result, expected, parents)?;
    Ok(Some(result.map(|made| pool.add(made)).is_ok()))
}

/// Another context, closed with its objects alive.
fn context(shared: &Shared, _: &mut Rng) -> Outcome {
    let session = Session::open(&shared.roce.device)?;
    let _doorbells = session.map_doorbell()?;
    let pd = session.create(plan::pd())?;
    session.create(plan::mr(&pd, plan::buffer(PAGE)))?;
    Ok(Some(true))
}

fn pd(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.pds, shared.roce, rng);
    create((&shared.roce, &shared.pds), plan::pd(), (WORKS, &[]), rng)
}

fn mr(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.mrs, shared.roce, rng);
    let pd = pick!(shared.pds, rng);
    let bytes = rng.usize(1..3 * PAGE);
    let skipped = rng.u64(..bytes as u64);
    let mut plan = plan::mr(&pd, plan::buffer(bytes));
    plan.request.start += skipped;
    plan.request.hca_va += skipped;
    plan.request.length -= skipped;
    create((&shared.roce, &shared.mrs), plan, (WORKS, &[&pd]), rng)
}

fn mw(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.mws, shared.roce, rng);
    let pd = pick!(shared.pds, rng);
    let plan = plan::mw(&pd, rng.u8(1..=2));
    create((&shared.roce, &shared.mws), plan, (WORKS, &[&pd]), rng)
}

fn dm(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.dms, shared.roce, rng);
    let plan = plan::dm(rng.u64(1..=4) * PAGE as u64);
    create((&shared.roce, &shared.dms), plan, (WORKS, &[]), rng)
}

fn dm_mr(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.mrs, shared.roce, rng);
    let (pd, dm) = (pick!(shared.pds, rng), pick!(shared.dms, rng));
    let plan = plan::dm_mr(&pd, &dm, rng.u64(1..=PAGE as u64));
    create((&shared.roce, &shared.mrs), plan, (WORKS, &[&pd, &dm]), rng)
}

fn cq(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.cqs, shared.roce, rng);
    let plan = plan::cq(64 << rng.u32(..2));
    create((&shared.roce, &shared.cqs), plan, (WORKS, &[]), rng)
}

fn rc_qp(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.rc_qps, shared.roce, rng);
    let (pd, cq) = (pick!(shared.pds, rng), pick!(shared.cqs, rng));
    let plan = plan::rc_qp_sized(&pd, &cq, rng.u32(1..=16), rng.u32(1..=8));
    let rules = (WORKS, &[&pd as &dyn Parent, &cq][..]);
    create((&shared.roce, &shared.rc_qps), plan, rules, rng)
}

fn uc_qp(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.uc_qps, shared.roce, rng);
    let (pd, cq) = (pick!(shared.pds, rng), pick!(shared.cqs, rng));
    let plan = plan::uc_qp_sized(&pd, &cq, rng.u32(1..=16), rng.u32(1..=8));
    let rules = (WORKS, &[&pd as &dyn Parent, &cq][..]);
    create((&shared.roce, &shared.uc_qps), plan, rules, rng)
}

/// Takes a QP's next step towards RTS, or from there to RESET. Other threads move it too.
fn connect(shared: &Shared, rng: &mut Rng) -> Outcome {
    fn step<O>(shared: &Shared, pool: &Pool<Qp<O>>, qp_type: u8, rng: &mut Rng) -> Outcome {
        let qp = pick!(pool, rng);
        let attributes = shared.roce.query_qp(&qp);
        judge(&attributes, WORKS, &[&qp])?;
        let state = attributes.map_or(qp_state::ERR, |attributes| attributes.qp_state);
        let steps = plan::connect(&qp, qp_type, shared.gid);
        let (request, expected) = match steps.get(usize::from(state)) {
            Some(step) => (*step, &[Ok(()), Err(EINVAL)][..]),
            None => (plan::to_state(&qp, qp_state::RESET), WORKS),
        };
        let result = shared.roce.send(&request);
        judge(&result, expected, &[&qp])?;
        Ok(Some(result.is_ok() && request.qp_state == qp_state::RTS))
    }
    match rng.bool() {
        true => step(shared, &shared.rc_qps, qp_type::RC, rng),
        false => step(shared, &shared.uc_qps, qp_type::UC, rng),
    }
}

/// A change with any state, mask or attribute. One that the device refuses got past the driver.
fn any_change(shared: &Shared, rng: &mut Rng) -> Outcome {
    let qp = pick!(shared.rc_qps, rng);
    let mut request = plan::connect(&qp, qp_type::RC, shared.gid)[rng.usize(..3)];
    match rng.u32(..4) {
        0 => request = plan::to_state(&qp, rng.u8(..9)),
        1 => request.attr_mask ^= 1 << rng.u32(..32),
        // The path comes first. It stays, or the core would look for a route to nowhere.
        _ => spoil(&mut request.as_mut_bytes()[size_of::<QpDest>()..], rng),
    }
    let result = shared.roce.send(&request);
    judge_spoiled(&result)?;
    ensure!(result != Err(EPROTO), "the device refused {request:?}");
    Ok(Some(result.is_ok()))
}

fn query(shared: &Shared, rng: &mut Rng) -> Outcome {
    let session = [&shared.roce, &shared.ethernet][rng.usize(..2)];
    let port = rng.u8(..5);
    let ports = session.query_device()?.phys_port_cnt;
    let is_valid = (1..=ports).contains(&port);
    let expected = if is_valid { Ok(()) } else { Err(EINVAL) };
    judge(&session.query_port(port), &[expected], &[])?;
    Ok(Some(is_valid))
}

/// The verbs that only the kernel may use, or nobody.
fn unsupported(shared: &Shared, rng: &mut Rng) -> Outcome {
    let qp_handle = pick!(shared.rc_qps, rng).handle();
    let cq_handle = pick!(shared.cqs, rng).handle();
    let session = &shared.roce;
    macro_rules! send {
        ($request:ident { $($field:tt)* }) => {
            session.send(&$request { $($field)*, ..Default::default() }).map(drop)
        };
    }
    let result = match rng.u32(..5) {
        0 => send!(PostSend { qp_handle }),
        1 => send!(PostRecv { qp_handle }),
        2 => send!(PollCq { cq_handle, ne: 1 }),
        3 => send!(ReqNotifyCq { cq_handle }),
        _ => send!(ResizeCq { cq_handle, cqe: 8 }),
    };
    judge(&result, &[Err(EOPNOTSUPP)], &[])?;
    Ok(Some(true))
}

/// Any number as a handle.
fn stray_handle(shared: &Shared, rng: &mut Rng) -> Outcome {
    let session = [&shared.roce, &shared.ethernet][rng.usize(..2)];
    let qp_handle = rng.u32(..64);
    let result = match rng.bool() {
        true => {
            let request = QueryQp {
                qp_handle,
                ..Default::default()
            };
            session.send(&request).map(drop)
        }
        false => {
            let request = ModifyQp {
                qp_handle,
                attr_mask: qp_attr::STATE,
                qp_state: qp_state::ERR,
                ..Default::default()
            };
            session.send(&request).map(drop)
        }
    };
    // The core says EBUSY for a handle that another thread is creating or destroying.
    judge(
        &result,
        &[
            Ok(()),
            Err(ENOENT),
            Err(EINVAL),
            Err(EOPNOTSUPP),
            Err(EBUSY),
        ],
        &[],
    )?;
    Ok(Some(result.is_ok()))
}

fn ethernet_pd(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.ethernet_pds, shared.ethernet, rng);
    let place = (&shared.ethernet, &shared.ethernet_pds);
    create(place, plan::pd(), (WORKS, &[]), rng)
}

fn ethernet_cq(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.ethernet_cqs, shared.ethernet, rng);
    let place = (&shared.ethernet, &shared.ethernet_cqs);
    create(place, plan::cq(64), (WORKS, &[]), rng)
}

fn wq(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.wqs, shared.ethernet, rng);
    let pd = pick!(shared.ethernet_pds, rng);
    let cq = pick!(shared.ethernet_cqs, rng);
    let place = (&shared.ethernet, &shared.wqs);
    create(place, plan::wq(&pd, &cq), (WORKS, &[&pd, &cq]), rng)
}

/// A table of one to four slots, in which a WQ may come twice.
fn table(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.tables, shared.ethernet, rng);
    let mut wqs = Vec::new();
    for _ in 0..1 << rng.u32(..3) {
        wqs.push(pick!(shared.wqs, rng));
    }
    let result = shared
        .ethernet
        .create(plan::table(wqs.iter().map(|wq| &**wq)));
    let parents: Vec<_> = wqs.iter().map(|wq| wq as &dyn Parent).collect();
    judge(&result, WORKS, &parents)?;
    Ok(Some(result.map(|made| shared.tables.add(made)).is_ok()))
}

fn raw_qp(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.raw_qps, shared.ethernet, rng);
    let pd = pick!(shared.ethernet_pds, rng);
    let cq = pick!(shared.ethernet_cqs, rng);
    let plan = plan::raw_qp(&pd, &cq).with(|plan| plan.input.port = RAW_PORT);
    let place = (&shared.ethernet, &shared.raw_qps);
    create(place, plan, (CONTENDS, &[&pd, &cq]), rng)
}

fn rss_qp(shared: &Shared, rng: &mut Rng) -> Outcome {
    thin!(shared.rss_qps, shared.ethernet, rng);
    let pd = pick!(shared.ethernet_pds, rng);
    let table = pick!(shared.tables, rng);
    let plan = plan::rss_qp(&pd, &table).with(|plan| plan.input.port = RAW_PORT);
    let place = (&shared.ethernet, &shared.rss_qps);
    create(place, plan, (CONTENDS, &[&pd, &table]), rng)
}
