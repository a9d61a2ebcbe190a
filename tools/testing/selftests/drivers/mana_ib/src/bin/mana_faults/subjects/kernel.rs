// SPDX-License-Identifier: GPL-2.0

//! The verbs of kernel clients, through the test module.

use mana_selftests::kverbs::{self, Caps, Poller, Qp, Session};
use mana_selftests::{Device, Result};
use mana_verbs::uverbs::{self, qp_state, Fault};

use super::{Boxed, Subject};

struct KernelObject<T, F> {
    made: Option<T>,
    make: F,
}

fn object<T: 'static>(make: impl Fn() -> uverbs::Result<T> + 'static) -> Boxed {
    Ok(Box::new(KernelObject { made: None, make }))
}

impl<T, F: Fn() -> uverbs::Result<T>> Subject for KernelObject<T, F> {
    fn apply(&mut self, _: Option<Fault>) -> uverbs::Result<()> {
        self.made = Some((self.make)()?);
        Ok(())
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        self.made = None;
        Ok(())
    }
}

fn session() -> Result<Session> {
    Session::open(&Device::roce(0)?, 4096)
}

/// A PD with its DMA MR.
pub fn kernel_pd() -> Boxed {
    let session = session()?;
    object(move || session.create_pd())
}

pub fn kernel_cq() -> Boxed {
    let session = session()?;
    object(move || session.create_cq(64, Poller::Test))
}

/// Returns a function that makes a UD QP.
fn qp_maker() -> Result<impl Fn() -> uverbs::Result<Qp>> {
    let session = session()?;
    let (pd, cq) = (session.create_pd()?, session.create_cq(64, Poller::Test)?);
    let caps = Caps {
        send_depth: 16,
        recv_depth: 16,
        send_sges: 1,
        recv_sges: 1,
    };
    Ok(move || pd.create_qp([&cq, &cq], caps, false))
}

pub fn kernel_qp() -> Boxed {
    object(qp_maker()?)
}

/// Taking a UD QP to RTS, and back to RESET.
impl Subject for Qp {
    fn prepare(&mut self) -> Result<()> {
        Ok(self.undo()?)
    }

    fn apply(&mut self, _: Option<Fault>) -> uverbs::Result<()> {
        self.make_ready()
    }

    fn undo(&mut self) -> uverbs::Result<()> {
        self.move_to(qp_state::RESET)
    }
}

pub fn kernel_modify_qp() -> Boxed {
    Ok(Box::new(qp_maker()?()?))
}

pub fn kernel_ah() -> Boxed {
    let device = Device::roce(0)?;
    let route = kverbs::route(&device, &device, true)?;
    let pd = session()?.create_pd()?;
    object(move || pd.create_ah(route))
}
