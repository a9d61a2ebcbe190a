// SPDX-License-Identifier: GPL-2.0

//! The verbs of kernel clients, through the test module.

use mana_selftests::kverbs::{self, Caps, Poller, Session};
use mana_selftests::{Device, Result};
use mana_verbs::uverbs::{self, Fault};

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

pub fn kernel_qp() -> Boxed {
    let session = session()?;
    let (pd, cq) = (session.create_pd()?, session.create_cq(64, Poller::Test)?);
    let caps = Caps {
        send_depth: 16,
        recv_depth: 16,
        send_sges: 1,
        recv_sges: 1,
    };
    object(move || pd.create_qp([&cq, &cq], caps, false))
}

pub fn kernel_ah() -> Boxed {
    let device = Device::roce(0)?;
    let route = kverbs::route(&device, &device, true)?;
    let pd = session()?.create_pd()?;
    object(move || pd.create_ah(route))
}
