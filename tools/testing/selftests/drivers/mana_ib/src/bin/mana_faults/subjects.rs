// SPDX-License-Identifier: GPL-2.0

//! Every verb in one shape, a step and its reverse, so that a fault can be swept over them all.

mod binding;
mod kernel;

use std::any::Any;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::{self, Cq, Object, Pd, Plan, Session, Table, Wq};
use mana_selftests::{memory, system, Context, Device, Result};
use mana_verbs::uverbs::{self, *};
use zerocopy::Immutable;

pub use self::binding::{probe_ethernet, probe_roce, Binding};
use self::kernel::{kernel_ah, kernel_cq, kernel_modify_qp, kernel_pd, kernel_qp};
use crate::rig::Network;

/// A verb together with the objects that it needs. Dropping it closes its context.
pub trait Subject {
    /// Does what must come before [`Self::apply`] and should meet no fault.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Sends the verb, with `fault` if it has such a buffer.
    fn apply(&mut self, fault: Option<Fault>) -> uverbs::Result<()>;

    /// Reverses a successful [`Self::apply`].
    fn undo(&mut self) -> uverbs::Result<()>;
}

type Boxed = Result<Box<dyn Subject>>;

/// Who asks for the reverse step, which decides whether it may fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// An object whose destroy passes on the device's refusal.
    Refusable,
    /// An object whose destroy always succeeds.
    Object,
    /// An object of a kernel client, whose destroy always succeeds too.
    Kernel,
    /// A verb that creates nothing.
    Action,
    /// Closing a file that holds objects. Only this reverse step is of interest.
    Close,
    /// Binding the driver, which succeeds even if one of the core's clients fails.
    Probe,
}

pub struct Verb {
    pub name: &'static str,
    pub kind: Kind,
    pub network: Network,
    pub set_up: fn() -> Boxed,
}

macro_rules! verbs {
    ($($name:ident: $kind:ident, $network:ident;)*) => {
        &[$(Verb {
            name: stringify!($name),
            kind: Kind::$kind,
            network: Network::$network,
            set_up: $name,
        }),*]
    };
}

pub const VERBS: &[Verb] = verbs! {
    context: Object, Down;
    pd: Refusable, Down;
    mr: Refusable, Down;
    long_mr: Refusable, Down;
    dmabuf_mr: Refusable, Down;
    mw: Refusable, Down;
    dm: Refusable, Down;
    dm_mr: Refusable, Down;
    cq: Object, Down;
    rc_qp: Object, Down;
    extended_rc_qp: Object, Down;
    uc_qp: Object, Down;
    ethernet_cq: Object, Down;
    wq: Object, Down;
    table: Object, Down;
    raw_qp: Object, Down;
    rss_qp: Object, Down;
    kernel_pd: Kernel, Down;
    kernel_cq: Kernel, Down;
    kernel_qp: Kernel, Down;
    kernel_modify_qp: Action, Down;
    queries: Action, Down;
    close_roce: Close, Down;
    close_ethernet: Close, Down;
    probe_ethernet: Probe, Down;
    probe_roce: Probe, Down;
    kernel_ah: Kernel, Up;
    modify_qp: Action, Up;
};

fn errno_of(error: std::io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO))
}

struct Creation<R: Request, I, O> {
    session: Session,
    plan: Plan<R, I, O>,
    made: Option<R::Response>,
    _needs: Box<dyn Any>,
}

fn creation<R, I, O>(session: Session, mut plan: Plan<R, I, O>, needs: impl Any) -> Boxed
where
    Creation<R, I, O>: Subject + 'static,
    R: Request,
{
    // With its pages present, every attempt makes the same allocations.
    plan.rings.iter_mut().for_each(|ring| ring.fill(0));
    Ok(Box::new(Creation {
        session,
        plan,
        made: None,
        _needs: Box::new(needs),
    }))
}

impl<R, I, O> Subject for Creation<R, I, O>
where
    R: Request<Response: Object>,
    I: IntoBytes + Immutable,
    O: IntoBytes + FromBytes,
{
    fn apply(&mut self, fault: Option<Fault>) -> uverbs::Result<()> {
        let plan = &mut self.plan;
        let call = self.session.call(&plan.request).input(&plan.input);
        self.made = Some(call.output(&mut plan.output).fault(fault).send()?);
        Ok(())
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        let made = self.made.as_ref().expect("nothing was made");
        self.session.send(&made.destroyer()).map(drop)
    }
}

/// A context with a PD.
pub fn with_pd(session: Result<Session>) -> Result<(Session, Pd)> {
    let session = session?;
    let pd = session.create(plan::pd())?;
    Ok((session, pd))
}

pub fn pd() -> Boxed {
    creation(Session::roce()?, plan::pd(), ())
}

pub fn mr() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    creation(session, plan::mr(&pd, plan::buffer(4 * PAGE)), ())
}

/// Its page list takes three messages.
pub fn long_mr() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    creation(session, plan::mr(&pd, memory::scattered(1010)?), ())
}

fn dmabuf_mr() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let (dmabuf, _) = memory::dmabuf(2 * page_size())?;
    let plan = plan::dmabuf_mr(&pd, dmabuf.as_fd(), 2 * page_size() as u64);
    creation(session, plan, dmabuf)
}

pub fn mw() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    creation(session, plan::mw(&pd, 2), ())
}

pub fn dm() -> Boxed {
    creation(Session::roce()?, plan::dm(4096), ())
}

fn dm_mr() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let dm = session.create(plan::dm(4096))?;
    creation(session, plan::dm_mr(&pd, &dm, 4096), ())
}

pub fn cq() -> Boxed {
    creation(Session::roce()?, plan::cq(64), ())
}

pub fn rc_qp() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let cq = session.create(plan::cq(64))?;
    creation(session, plan::rc_qp(&pd, &cq), cq)
}

/// An RC QP with fixed-size WQEs and a memory-management queue.
fn extended_rc_qp() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    if session.info.comp_mask & mana::UCNTX_RC_EXT_SUPPORT == 0 {
        mana_selftests::skip!("the driver lacks the RC extension");
    }
    let cq = session.create(plan::cq(64))?;
    let mut basic = plan::rc_qp(&pd, &cq);
    let mmq = plan::buffer(PAGE);
    let input = mana::CreateRcQpEx {
        queue_buf: basic.input.queue_buf,
        queue_size: basic.input.queue_size,
        mmq_buf: mmq.addr(),
        mmq_size: PAGE as u32,
        comp_mask: mana::RC_QP_FIXED_WQE | mana::RC_MMQ_CREATE,
    };
    basic.rings.push(mmq);
    let plan: Plan<_, _, mana::CreateRcQpExResp> = Plan::new(basic.request, input, basic.rings);
    creation(session, plan, cq)
}

pub fn uc_qp() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let cq = session.create(plan::cq(64))?;
    creation(session, plan::uc_qp(&pd, &cq), cq)
}

fn ethernet_cq() -> Boxed {
    creation(Session::ethernet()?, plan::cq(64), ())
}

pub fn wq() -> Boxed {
    let (session, pd) = with_pd(Session::ethernet())?;
    let cq = session.create(plan::cq(64))?;
    creation(session, plan::wq(&pd, &cq), cq)
}

/// Work queues with a CQ each, and a table of them.
pub struct Receivers {
    pub cqs: Vec<Cq>,
    pub wqs: Vec<Wq>,
    pub table: Table,
}

impl Receivers {
    pub fn new(session: &Session, pd: &Pd, count: usize) -> Result<Self> {
        let (mut cqs, mut wqs) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let cq = session.create(plan::cq(64))?;
            wqs.push(session.create(plan::wq(pd, &cq))?);
            cqs.push(cq);
        }
        let table = session.create(plan::table(&wqs))?;
        Ok(Self { cqs, wqs, table })
    }

    pub fn destroy(&self, session: &Session) -> uverbs::Result<()> {
        session.destroy(&self.table)?;
        self.wqs.iter().try_for_each(|wq| session.destroy(wq))?;
        self.cqs.iter().try_for_each(|cq| session.destroy(cq))
    }
}

/// A context on the Ethernet device whose PD holds port 1, through a raw QP.
pub fn with_port() -> Result<(Session, Pd)> {
    let (session, pd) = with_pd(Session::ethernet())?;
    let cq = session.create(plan::cq(64))?;
    session.create(plan::raw_qp(&pd, &cq))?;
    Ok((session, pd))
}

fn table() -> Boxed {
    let (session, pd) = with_pd(Session::ethernet())?;
    let receivers = Receivers::new(&session, &pd, 2)?;
    creation(session, plan::table(&receivers.wqs), receivers)
}

pub fn raw_qp() -> Boxed {
    let (session, pd) = with_pd(Session::ethernet())?;
    let cq = session.create(plan::cq(64))?;
    creation(session, plan::raw_qp(&pd, &cq), cq)
}

pub fn rss_qp() -> Boxed {
    let (session, pd) = with_port()?;
    let receivers = Receivers::new(&session, &pd, 2)?;
    creation(session, plan::rss_qp(&pd, &receivers.table), receivers)
}

/// Creating a context and mapping its doorbells; closing the file.
#[derive(Default)]
struct Opening {
    file: Option<Uverbs>,
    context: Option<(ContextInfo, DoorbellPage)>,
}

pub fn context() -> Boxed {
    Ok(Box::new(Opening::default()))
}

impl Subject for Opening {
    fn prepare(&mut self) -> Result<()> {
        self.file = Some(session::open_file(&Device::roce(0)?)?);
        Ok(())
    }

    fn apply(&mut self, fault: Option<Fault>) -> uverbs::Result<()> {
        let file = self.file.take().expect("not prepared");
        if fault.is_some() {
            let mut output = mana::AllocUcontextResp::default();
            let request = GetContext::default();
            file.call(&request)
                .output(&mut output)
                .fault(fault)
                .send()?;
        } else {
            self.context = Some((file.get_context()?, file.map_doorbell()?));
        }
        self.file = Some(file);
        Ok(())
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        *self = Self::default();
        Ok(())
    }
}

/// Taking an RC QP to RTS, and back to RESET.
struct Connecting {
    session: Session,
    steps: [ModifyQp; 3],
    reset: ModifyQp,
}

fn modify_qp() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let cq = session.create(plan::cq(64))?;
    let qp = session.create(plan::rc_qp(&pd, &cq))?;
    Ok(Box::new(Connecting {
        steps: plan::connect(&qp, qp_type::RC, session.device.gid(true)?),
        reset: plan::to_state(&qp, qp_state::RESET),
        session,
    }))
}

impl Subject for Connecting {
    fn prepare(&mut self) -> Result<()> {
        Ok(self.undo()?)
    }

    fn apply(&mut self, fault: Option<Fault>) -> uverbs::Result<()> {
        let send = |step| self.session.call(step).fault(fault).send().map(drop);
        self.steps.iter().try_for_each(send)
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        self.session.send(&self.reset).map(drop)
    }
}

/// Every query, and the counters.
struct Querying {
    session: Session,
    qp: session::Qp<mana::CreateRcQpResp>,
    counters: Vec<File>,
}

fn queries() -> Boxed {
    let (session, pd) = with_pd(Session::roce())?;
    let cq = session.create(plan::cq(64))?;
    let qp = session.create(plan::rc_qp(&pd, &cq))?;
    let mut counters = Vec::new();
    for directory in ["hw_counters", "ports/1/hw_counters"] {
        let directory = session.device.path(directory);
        // The core would otherwise answer from its cache.
        system::write(directory.join("lifespan"), "0")?;
        let mut names = system::list(&directory).into_iter();
        let name = names.find(|name| name != "lifespan");
        counters.push(File::open(directory.join(name.context("no counter")?))?);
    }
    Ok(Box::new(Querying {
        session,
        qp,
        counters,
    }))
}

impl Subject for Querying {
    fn prepare(&mut self) -> Result<()> {
        // Even a lifespan of 0 lasts until the next tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
        Ok(())
    }

    fn apply(&mut self, fault: Option<Fault>) -> uverbs::Result<()> {
        let request = QueryDevice::default();
        self.session.call(&request).fault(fault).send()?;
        self.session.query_port(1)?;
        self.session.query_qp(&self.qp)?;
        for counter in &self.counters {
            counter.read_at(&mut [0; 32], 0).map_err(errno_of)?;
        }
        Ok(())
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        Ok(())
    }
}

/// Closing a file that holds one object of each kind.
struct Closing {
    fill: fn() -> Result<Session>,
    session: Option<Session>,
}

/// A context on the RoCE device with one object of each kind.
pub fn full_roce_context() -> Result<Session> {
    let (session, pd) = with_pd(Session::roce())?;
    let cq = session.create(plan::cq(64))?;
    let dm = session.create(plan::dm(4096))?;
    session.create(plan::mr(&pd, plan::buffer(4 * PAGE)))?;
    session.create(plan::dm_mr(&pd, &dm, 4096))?;
    session.create(plan::mw(&pd, 1))?;
    session.create(plan::rc_qp(&pd, &cq))?;
    session.create(plan::uc_qp(&pd, &cq))?;
    Ok(session)
}

/// A context on the Ethernet device with one object of each kind.
pub fn full_ethernet_context() -> Result<Session> {
    let (session, pd) = with_port()?;
    let receivers = Receivers::new(&session, &pd, 2)?;
    session.create(plan::mr(&pd, plan::buffer(4 * PAGE)))?;
    session.create(plan::rss_qp(&pd, &receivers.table))?;
    Ok(session)
}

fn close_roce() -> Boxed {
    Ok(Box::new(Closing {
        fill: full_roce_context,
        session: None,
    }))
}

fn close_ethernet() -> Boxed {
    Ok(Box::new(Closing {
        fill: full_ethernet_context,
        session: None,
    }))
}

impl Subject for Closing {
    fn prepare(&mut self) -> Result<()> {
        self.session = Some((self.fill)()?);
        Ok(())
    }

    fn apply(&mut self, _: Option<Fault>) -> uverbs::Result<()> {
        Ok(())
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        self.session = None;
        Ok(())
    }
}
