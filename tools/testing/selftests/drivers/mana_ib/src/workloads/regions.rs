// SPDX-License-Identifier: GPL-2.0

//! Registering and deregistering memory.

use std::any::Any;
use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::io::Error;

use anyhow::{ensure, Result};
use mana_verbs::uverbs::{page_size, Buffer, RegMr};

use super::{baseline, case, Case, Meter, Workload};
use crate::memory::{self, HUGE_PAGE};
use crate::session::{Object, Pd};
use crate::{plan, Session};

const MIB: usize = 1 << 20;

/// Memory of one size and kind.
#[derive(Clone, Copy)]
pub struct Region {
    pub case: Case,
    bytes: usize,
    huge: bool,
}

const fn region(case: Case, bytes: usize, huge: bool) -> Region {
    Region { case, bytes, huge }
}

/// The regions that the benchmark registers. The baseline is a tenth of the largest.
pub const REGIONS: [Region; 7] = [
    region(case("mr-4k-small", 1.0), 4096, false),
    region(case("mr-2m-small", 1.0), 2 * MIB, false),
    region(baseline("mr-102m-small"), 26_214 * 4096, false),
    region(case("mr-1g-small", 1.0), 1024 * MIB, false),
    region(case("mr-4k-huge", 1.0), 4096, true),
    region(case("mr-2m-huge", 1.0), 2 * MIB, true),
    region(case("mr-1g-huge", 1.0), 1024 * MIB, true),
];

thread_local! {
    /// Each region's memory is allocated once, so that both drivers see the same pages.
    static PAGES: RefCell<HashMap<&'static str, Pages>> = RefCell::default();
}

struct Pages {
    buffer: Buffer,
    /// Gives huge pages back to the system.
    _reservation: Box<dyn Any>,
}

impl Region {
    fn allocate(&self) -> Result<Pages> {
        let (mut buffer, page, reservation): (_, _, Box<dyn Any>) = if self.huge {
            let pool = memory::reserve_huge_pages(self.bytes.div_ceil(HUGE_PAGE) as u64)?;
            (Buffer::huge(self.bytes)?, HUGE_PAGE, Box::new(pool))
        } else {
            let buffer = Buffer::new(self.bytes)?;
            let (start, advice) = (buffer.as_ptr().cast(), libc::MADV_NOHUGEPAGE);
            // SAFETY: The range is the buffer's, and this advice leaves its contents alone.
            let advised = unsafe { libc::madvise(start, self.bytes, advice) };
            ensure!(advised == 0, Error::last_os_error());
            (buffer, page_size(), Box::new(()))
        };
        // Odd pages come after all even ones, so that few neighbours are contiguous.
        for first in [0, page] {
            for offset in (first..self.bytes).step_by(2 * page) {
                buffer.write(offset, &[1]);
            }
        }
        Ok(Pages {
            buffer,
            _reservation: reservation,
        })
    }

    /// The request that registers the region in `pd`. Its memory lasts as long as the thread.
    pub fn request(&self, pd: &Pd) -> Result<RegMr> {
        let start = PAGES.with_borrow_mut(|pages| match pages.entry(self.case.name) {
            Entry::Occupied(entry) => anyhow::Ok(entry.get().buffer.addr()),
            Entry::Vacant(entry) => Ok(entry.insert(self.allocate()?).buffer.addr()),
        })?;
        Ok(RegMr {
            start,
            length: self.bytes as u64,
            hca_va: start,
            pd_handle: pd.handle(),
            access_flags: plan::FULL_ACCESS,
            ..RegMr::default()
        })
    }

    fn measure(&self, meter: &mut Meter) -> Result<()> {
        let session = Session::roce()?;
        let request = self.request(&session.create(plan::pd())?)?;
        while meter.wants_more() {
            meter.time(0, || {
                let mr = session.send(&request)?;
                Ok(session.send(&mr.destroyer()).map(drop)?)
            })?;
        }
        Ok(())
    }
}

pub(super) fn workloads() -> Vec<Workload> {
    let workload = |region: Region| {
        let workload = Workload::new(&[region.case], move |meter| region.measure(meter));
        match region.bytes > HUGE_PAGE {
            true => workload.slow(),
            false => workload,
        }
    };
    REGIONS.map(workload).into()
}
