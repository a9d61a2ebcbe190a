// SPDX-License-Identifier: GPL-2.0

//! Each kind of memory region maps its addresses to the right bytes.

use std::rc::Rc;

use mana_selftests::ktap::Test;
use mana_selftests::memory::{reserve_huge_pages, HUGE_PAGE};
use mana_selftests::model::mr_type;
use mana_selftests::plan::PAGE;
use mana_selftests::{ensure, tests, Result, Trace};

use crate::ffi::{access, status, Sge};
use crate::link::{connect_rc, transfer, transfer_everything, End, Layout};
use crate::memory::{DeviceMemory, Memory, Region};
use crate::verbs::{Domain, Opcode, Request};

/// The page addresses that fit in the command that creates a DMA region, and in each later one.
const FIRST_MESSAGE_PAGES: usize = 504;
const LATER_MESSAGE_PAGES: usize = 505;
const ODD_MARGIN: usize = 1235;

/// Gives both ends a region from `register`, has `inspect` check the commands that made it, and
/// moves data through all of it and through a part.
fn region_carries_data(
    register: impl Fn(&Rc<Domain>) -> Result<Region>,
    inspect: impl Fn(&Region, &Trace) -> Result<()>,
) -> Result<()> {
    let mut ends = connect_rc()?;
    for end in &mut ends {
        let model = end.qp.domain.host.device.model()?;
        let (region, trace) = model.watch(|| register(&end.qp.domain))?;
        end.region = region?;
        inspect(&end.region, &trace)?;
    }
    transfer_everything(&ends)?;
    let third = ends[0].region.length() / 3;
    let layout = Layout::plain(third | 1, 2 * third - 1, third);
    transfer(&ends[0], &ends[1], Opcode::Write, &layout)?;
    transfer(&ends[0], &ends[1], Opcode::Read, &layout)
}

fn scattered_pages(pages: usize) -> Result<()> {
    region_carries_data(
        |domain| Region::register(domain, Memory::scattered(pages)?, ODD_MARGIN, access::ALL),
        |region, trace| {
            let contiguous = region.memory.contiguous_pages()?;
            ensure!(contiguous <= pages / 10, "{contiguous} pages are adjacent");
            let create = trace.only("create_dma_region");
            assert_eq!(create.request("page_count"), pages as u64);
            // A lone page may be described as part of a larger one.
            if pages > 1 {
                assert_eq!(create.request("page_type"), 0);
                assert_eq!(create.request("offset"), ODD_MARGIN as u64);
            }
            let later_pages = pages.saturating_sub(FIRST_MESSAGE_PAGES);
            let later_messages = trace.named("dma_region_add_pages").len();
            assert_eq!(later_messages, later_pages.div_ceil(LATER_MESSAGE_PAGES));
            Ok(())
        },
    )
}

fn mr_in_huge_pages() -> Result<()> {
    const PAGES: usize = 2;
    let _pool = reserve_huge_pages(2 * PAGES as u64)?;
    let margin = 5 * PAGE + ODD_MARGIN;
    region_carries_data(
        |domain| Region::register(domain, Memory::huge(PAGES)?, margin, access::ALL),
        |_, trace| {
            let create = trace.only("create_dma_region");
            assert!(PAGE << create.request("page_type") >= HUGE_PAGE);
            assert!(create.request("page_count") <= PAGES as u64);
            Ok(())
        },
    )
}

fn expect_type(kind: u64) -> impl Fn(&Region, &Trace) -> Result<()> {
    move |_, trace| {
        assert_eq!(trace.only("create_mr").request("mr_type"), kind);
        Ok(())
    }
}

fn mr_at_a_chosen_address() -> Result<()> {
    let iova = 0xabcd_0000_0000 + ODD_MARGIN as u64;
    region_carries_data(
        |domain| Region::register_at(domain, Memory::scattered(9)?, ODD_MARGIN, access::ALL, iova),
        expect_type(mr_type::VIRTUAL),
    )
}

fn mr_zero_based() -> Result<()> {
    let access = access::ALL | access::ZERO_BASED;
    region_carries_data(
        |domain| Region::register(domain, Memory::scattered(9)?, ODD_MARGIN, access),
        expect_type(mr_type::ZERO_BASED),
    )
}

fn mr_in_a_dma_buf() -> Result<()> {
    region_carries_data(
        |domain| Region::dma_buf(domain, 40, 2 * PAGE + ODD_MARGIN),
        expect_type(mr_type::VIRTUAL),
    )
}

fn run(end: &End, opcode: Opcode, local: Sge, remote: (u64, u32)) -> Result<()> {
    end.qp
        .post_send(&Request::new(1, opcode, &[local], remote))?;
    end.qp.sends.expect(1, status::SUCCESS).map(drop)
}

/// The provider cannot copy to or from device memory, so work requests do it.
fn mr_in_device_memory() -> Result<()> {
    const SIZE: usize = 16_384;
    const PART: std::ops::Range<usize> = 4160..9161;
    let [near, far] = &connect_rc()?;
    let device_memory = DeviceMemory::new(&far.qp.domain, SIZE)?;
    let whole = device_memory.register(0, SIZE)?;
    let part = device_memory.register(PART.start, PART.len())?;
    let (host, margin) = (&near.region.mr, near.region.margin);

    let mut expected = near.region.memory.fill(1);
    run(near, Opcode::Write, host.sge(0, SIZE), whole.remote(0))?;

    // The second MR starts at its own offset, both for the peer and for its owner.
    let (read_to, written_to) = (20_001, 40_001);
    let buffer = host.sge(read_to, PART.len());
    run(near, Opcode::Read, buffer, part.remote(0))?;
    let buffer = part.sge(0, PART.len());
    run(far, Opcode::Write, buffer, host.remote(written_to))?;
    for copy in [read_to, written_to] {
        expected.copy_within(margin + PART.start..margin + PART.end, margin + copy);
    }
    near.region.memory.expect(&expected)?;

    let buffer = [host.sge(0, 2)];
    let past_the_end = Request::new(2, Opcode::Read, &buffer, part.remote(PART.len() - 1));
    near.qp.post_send(&past_the_end)?;
    near.qp.sends.expect(2, status::REMOTE_ACCESS).map(drop)
}

pub fn tests() -> Vec<Test> {
    let scattered = [1, 504, 505, 1009, 1010].map(|pages| {
        let name = format!("mr_of_{pages}_scattered_pages");
        Test::new(name, move || scattered_pages(pages))
    });
    let kinds = tests![
        mr_in_huge_pages,
        mr_at_a_chosen_address,
        mr_zero_based,
        mr_in_a_dma_buf,
        mr_in_device_memory,
    ];
    scattered.into_iter().chain(kinds).collect()
}
