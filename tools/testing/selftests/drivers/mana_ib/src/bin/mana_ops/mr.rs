// SPDX-License-Identifier: GPL-2.0

//! Memory regions, windows and device memory.

use std::ops::Range;
use std::os::fd::AsFd;

use mana_selftests::ktap::Test;
use mana_selftests::memory::{self, HUGE_PAGE};
use mana_selftests::model::mr_type;
use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::{Pd, Plan};
use mana_selftests::uverbs::*;
use mana_selftests::{kernel, tests, Result, Session, Trace};

use crate::rig::{model, refused, traced, Rig};

const MORE_ENTRIES: u64 = 0x105;
const SCRIBBLE: u8 = 0xa5;

pub fn tests() -> Vec<Test> {
    tests![
        mr_is_pinned_and_registered_until_deregistered,
        mr_rights_reach_the_device,
        mr_can_be_zero_based,
        mr_over_unusable_memory_is_refused,
        a02_long_page_list_takes_several_messages,
        a03_region_starts_inside_a_large_page,
        a04_region_has_any_offset_and_address,
        a04_queue_regions_have_no_offset,
        a07_only_optional_access_flags_are_ignored,
        a13_zero_length_is_refused,
        dmabuf_mr_covers_the_exporters_pages,
        b22_zero_based_dmabuf_mr_is_refused,
        windows_of_both_types_are_allocated_and_freed,
        device_memory_is_allocated_registered_and_freed,
    ]
}

/// A region over `range` of `memory`, which the device knows as `iova`.
fn part(pd: &Pd, memory: &Buffer, range: &Range<usize>, iova: u64) -> Plan<RegMr> {
    plan::mr(pd, plan::buffer(1)).with(|p| {
        p.request.start = memory.addr() + range.start as u64;
        p.request.length = range.len() as u64;
        p.request.hca_va = iova;
    })
}

fn with_access(pd: &Pd, flags: u32) -> Plan<RegMr> {
    plan::mr(pd, plan::buffer(PAGE)).with(|p| p.request.access_flags = flags)
}

/// Has the device fill the region that `trace` made, and checks that just `range` changed.
#[track_caller]
fn expect_device_to_reach(trace: &Trace, memory: &Buffer, range: Range<usize>) -> Result<()> {
    let since = &trace.0[0].0["seq"];
    model()?.ask(&format!("scribble since={since} kind=mr byte={SCRIBBLE}"))?;
    let mut expected = vec![0; memory.len()];
    expected[range.clone()].fill(SCRIBBLE);
    assert!(memory.to_vec() == expected, "the device missed {range:?}");
    Ok(())
}

fn mr_is_pinned_and_registered_until_deregistered() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        let (pd, made_pd) = traced(|| session.create(plan::pd()))?;
        let pinned = kernel::own_pinned_kib()?;
        let bytes = 3 * page_size();
        let (mr, trace) = traced(|| session.create(plan::mr(&pd, plan::buffer(bytes))))?;
        assert_eq!(trace.names(), ["create_dma_region", "create_mr"]);
        let (region, create) = (&trace.0[0], &trace.0[1]);
        assert_eq!(create.request("mr_type"), mr_type::VIRTUAL);
        assert_eq!(create.request("pd_handle"), made_pd.0[0].reply("pd_handle"));
        assert_eq!(create.request("region"), region.reply("region"));
        assert_eq!(create.request("address"), mr.rings[0].addr());
        assert_eq!(create.reply("lkey"), u64::from(mr.core.lkey));
        assert_eq!(create.reply("rkey"), u64::from(mr.core.rkey));
        assert_eq!(kernel::own_pinned_kib()?, pinned + bytes as i64 / 1024);
        expect_device_to_reach(&trace, &mr.rings[0], 0..bytes)?;

        let ((), trace) = traced(|| session.destroy(&mr))?;
        assert_eq!(trace.names(), ["destroy_mr"]);
        assert_eq!(trace.0[0].request("mr_handle"), create.reply("mr_handle"));
        assert_eq!(kernel::own_pinned_kib()?, pinned);
    }
    Ok(())
}

fn mr_rights_reach_the_device() -> Result<()> {
    use access::*;
    let rig = Rig::roce()?;
    // The device's bits: local read, local write, remote read, remote write, atomic, bind.
    for (flags, rights) in [
        (0, 0b000001),
        (LOCAL_WRITE, 0b000011),
        (REMOTE_READ, 0b000101),
        (LOCAL_WRITE | REMOTE_WRITE, 0b001011),
        (LOCAL_WRITE | REMOTE_ATOMIC, 0b010011),
        (MW_BIND, 0b100001),
    ] {
        let (_, trace) = traced(|| rig.create(with_access(&rig.pd, flags)))?;
        assert_eq!(trace.only("create_mr").request("access"), rights);
    }
    Ok(())
}

fn mr_can_be_zero_based() -> Result<()> {
    let rig = Rig::roce()?;
    let flags = plan::FULL_ACCESS | access::ZERO_BASED;
    let (mr, trace) = traced(|| rig.create(with_access(&rig.pd, flags)))?;
    let create = trace.only("create_mr");
    assert_eq!(create.request("mr_type"), mr_type::ZERO_BASED);
    assert_eq!(create.request("access"), 0b1111);
    expect_device_to_reach(&trace, &mr.rings[0], 0..PAGE)
}

fn mr_over_unusable_memory_is_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let region = || plan::mr(&rig.pd, plan::buffer(PAGE));
    let unmapped = region().with(|p| p.rings.clear());
    refused(Errno::EFAULT, || rig.create(unmapped))?;
    let wrapping = region().with(|p| p.request.length = u64::MAX);
    refused(Errno::EINVAL, || rig.create(wrapping))?;
    let other_offset = region().with(|p| p.request.hca_va += 1);
    refused(Errno::EINVAL, || rig.create(other_offset))
}

fn a02_long_page_list_takes_several_messages() -> Result<()> {
    let rig = Rig::roce()?;
    let cases: [&[u64]; 4] = [&[504], &[504, 1], &[504, 505], &[504, 505, 1]];
    for lengths in cases {
        let pages: u64 = lengths.iter().sum();
        let memory = memory::scattered(pages as usize)?;
        let (mr, mut trace) = traced(|| rig.create(plan::mr(&rig.pd, memory)))?;
        assert_eq!(trace.0.pop().unwrap().name(), "create_mr");
        assert_eq!(trace.only("create_dma_region").request("page_count"), pages);
        let sent: Vec<u64> = trace.0.iter().map(|c| c.request("list_len")).collect();
        assert_eq!(sent, lengths);
        let (last, others) = trace.0.split_last().unwrap();
        assert!(others.iter().all(|c| c.0["status"] == MORE_ENTRIES));
        assert_eq!(last.0["status"], 0);
        rig.destroy(&mr)?;
    }
    Ok(())
}

fn a03_region_starts_inside_a_large_page() -> Result<()> {
    let rig = Rig::roce()?;
    let _pool = memory::reserve_huge_pages(2)?;
    let memory = Buffer::huge(2 * HUGE_PAGE)?;
    let range = 0x12_3457..HUGE_PAGE + 0x5_4321;
    let iova = memory.addr() + range.start as u64;
    let (mr, trace) = traced(|| rig.create(part(&rig.pd, &memory, &range, iova)))?;
    let region = trace.only("create_dma_region");
    let page = (PAGE as u64) << region.request("page_type");
    assert!(page >= HUGE_PAGE as u64, "pages of {page} bytes");
    assert_eq!(
        region.request("offset") % HUGE_PAGE as u64,
        range.start as u64
    );
    expect_device_to_reach(&trace, &memory, range)?;
    Ok(rig.destroy(&mr)?)
}

fn a04_region_has_any_offset_and_address() -> Result<()> {
    let rig = Rig::roce()?;
    let _pool = memory::reserve_huge_pages(1)?;
    for (range, iova) in [
        (1..2, 1),
        (0xfff..0x1001, 0x7000_0fff),
        (0x1801..0x9000, 0x801),
        // The address and the memory agree in 12 bits only, which rules out larger pages.
        (0x2_0123..0x6_0000, 0xffff_0000_0000_1123),
    ] {
        let memory = Buffer::huge(HUGE_PAGE)?;
        let (mr, trace) = traced(|| rig.create(part(&rig.pd, &memory, &range, iova)))?;
        let region = trace.only("create_dma_region");
        let page = (PAGE as u64) << region.request("page_type");
        assert_eq!(trace.only("create_mr").request("address"), iova);
        assert_eq!(region.request("length"), range.len() as u64);
        assert_eq!(region.request("offset"), iova % page);
        expect_device_to_reach(&trace, &memory, range)?;
        rig.destroy(&mr)?;
    }
    Ok(())
}

fn a04_queue_regions_have_no_offset() -> Result<()> {
    let session = Session::roce()?;
    let _pool = memory::reserve_huge_pages(1)?;
    let memory = Buffer::huge(HUGE_PAGE)?;
    let at = |offset: u64| plan::cq(1024).with(|p| p.input.buf_addr = memory.addr() + offset);
    for offset in [0, 0x1000, 0x1_0000, 0x1_3000] {
        let (cq, trace) = traced(|| session.create(at(offset)))?;
        assert_eq!(trace.only("create_dma_region").request("offset"), 0);
        session.destroy(&cq)?;
    }
    refused(Errno::EINVAL, || session.create(at(64)))
}

fn a07_only_optional_access_flags_are_ignored() -> Result<()> {
    let rig = Rig::roce()?;
    let register = |flag| rig.create(with_access(&rig.pd, access::LOCAL_WRITE | flag));
    refused(Errno::EINVAL, || register(1 << 15))?;
    refused(Errno::EINVAL, || register(access::HUGETLB))?;
    refused(Errno::EOPNOTSUPP, || register(access::ON_DEMAND))?;
    for optional in [access::RELAXED_ORDERING, 1 << 29] {
        let (_, trace) = traced(|| register(optional))?;
        assert_eq!(trace.only("create_mr").request("access"), 0b11);
    }
    Ok(())
}

fn a13_zero_length_is_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let memory = plan::buffer(PAGE);
    // The core counts one page for an empty range that starts inside a page.
    for start in [0, 1] {
        let empty = part(&rig.pd, &memory, &(start..start), start as u64);
        refused(Errno::EINVAL, || rig.create(empty))?;
    }
    refused(Errno::EINVAL, || rig.create(plan::cq(0)))?;
    let no_ring = plan::rc_qp(&rig.pd, &rig.cq).with(|p| p.input.queue_size[0] = 0);
    refused(Errno::EINVAL, || rig.create(no_ring))?;

    let rig = Rig::ethernet()?;
    let no_ring = plan::wq(&rig.pd, &rig.cq).with(|p| p.input.wq_buf_size = 0);
    refused(Errno::EINVAL, || rig.create(no_ring))
}

fn dmabuf_mr_covers_the_exporters_pages() -> Result<()> {
    let rig = Rig::roce()?;
    let (dmabuf, memory) = memory::dmabuf(8 * page_size())?;
    let range = 0x1234..0x5001;
    let region = plan::dmabuf_mr(&rig.pd, dmabuf.as_fd(), range.len() as u64).with(|p| {
        p.request.offset = range.start as u64;
        p.request.iova = 0x77_0000 + range.start as u64;
    });
    let (mr, trace) = traced(|| rig.create(region))?;
    drop(dmabuf);
    let create = trace.only("create_mr");
    assert_eq!(create.request("mr_type"), mr_type::VIRTUAL);
    assert_eq!(create.request("address"), 0x77_1234);
    assert_eq!(create.reply("lkey"), u64::from(mr.core.lkey));
    expect_device_to_reach(&trace, &memory, range)?;

    let ((), trace) = traced(|| rig.destroy(&mr))?;
    assert_eq!(trace.names(), ["destroy_mr"]);
    Ok(())
}

/// The core refuses the flag, so that no driver can make an ordinary region of it.
fn b22_zero_based_dmabuf_mr_is_refused() -> Result<()> {
    let rig = Rig::roce()?;
    let (dmabuf, _memory) = memory::dmabuf(page_size())?;
    let region = plan::dmabuf_mr(&rig.pd, dmabuf.as_fd(), PAGE as u64)
        .with(|p| p.request.access_flags |= access::ZERO_BASED);
    refused(Errno::EINVAL, || rig.create(region))
}

fn windows_of_both_types_are_allocated_and_freed() -> Result<()> {
    let session = Session::roce()?;
    let (pd, made_pd) = traced(|| session.create(plan::pd()))?;
    for (kind, traced_as) in [(1, mr_type::WINDOW_1), (2, mr_type::WINDOW_2)] {
        let (window, trace) = traced(|| session.create(plan::mw(&pd, kind)))?;
        let create = trace.only("create_mr");
        assert_eq!(create.request("mr_type"), traced_as);
        assert_eq!(create.request("pd_handle"), made_pd.0[0].reply("pd_handle"));
        assert_eq!(create.reply("rkey"), u64::from(window.core.rkey));

        let ((), trace) = traced(|| session.destroy(&window))?;
        let handle = trace.only("destroy_mr").request("mr_handle");
        assert_eq!(handle, create.reply("mr_handle"));
    }
    refused(Errno::EINVAL, || session.create(plan::mw(&pd, 3)))
}

fn device_memory_is_allocated_registered_and_freed() -> Result<()> {
    let rig = Rig::roce()?;
    let (dm, trace) = traced(|| rig.create(plan::dm(8192).with(|p| p.request.alignment = 6)))?;
    let allocate = trace.only("alloc_dm");
    assert_eq!(allocate.request("length"), 8192);
    assert_eq!(allocate.request("alignment"), 6);

    let window = |offset| plan::dm_mr(&rig.pd, &dm, 4096).with(|p| p.request.offset = offset);
    refused(Errno::EINVAL, || rig.create(window(4097)))?;
    let (mr, trace) = traced(|| rig.create(window(64)))?;
    let create = trace.only("create_mr");
    assert_eq!(create.request("mr_type"), mr_type::DEVICE_MEMORY);
    assert_eq!(create.request("dm_handle"), allocate.reply("dm_handle"));
    assert_eq!(create.request("offset"), 64);
    assert_eq!(create.request("length"), 4096);
    assert_eq!(create.request("access"), 0b1111);
    assert_eq!(create.reply("rkey"), u64::from(mr.core.rkey));

    refused(Errno::EBUSY, || rig.destroy(&dm))?;
    let ((), trace) = traced(|| rig.destroy(&mr).and_then(|()| rig.destroy(&dm)))?;
    assert_eq!(trace.names(), ["destroy_mr", "destroy_dm"]);
    assert_eq!(trace.0[1].request("dm_handle"), allocate.reply("dm_handle"));

    let ethernet = Session::ethernet()?;
    refused(Errno::EPROTONOSUPPORT, || ethernet.create(plan::dm(4096)))
}
