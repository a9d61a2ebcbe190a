// SPDX-License-Identifier: GPL-2.0

//! The workload of `make compare`. It uses every verb and judges nothing.
//!
//! Each step becomes a line of JSON: what user space saw, and the commands that the device got.
//! Memory has a fixed physical shape, so that the choice of page size is the same in every run.

mod ethernet;
mod kernel_client;
mod record;
mod roce;

use std::os::fd::AsFd;

use mana_selftests::session::open_file;
use mana_selftests::uverbs::*;
use mana_selftests::{memory, plan, system, Device, Result, Session};

use record::Recorder;

/// The address by which the device knows the regions.
const IOVA: u64 = 0x7000_0000_0000;

fn main() -> Result<()> {
    for (kind, device) in [("roce", Device::roce(0)?), ("eth", Device::ethernet(0)?)] {
        let recorder = Recorder::new(kind)?;
        recorder.probe(&device)?;
        let session = recorder.with_result("open", || Session::open(&device))?;
        queries(&recorder, &session)?;
        memory_objects(&recorder, &session)?;
        if kind == "roce" {
            kernel_client::run(&recorder, &device)?;
            roce::run(&recorder, &session)?;
        } else {
            ethernet::run(&recorder, &session)?;
        }
        recorder.destroy("context", session)?;
        recorder.remove(&device)?;
    }
    Ok(())
}

fn queries(recorder: &Recorder, session: &Session) -> Result<()> {
    let device = &session.device;
    recorder.step("get context", || {
        let info = open_file(device)?.get_context()?;
        let context_flags = info.comp_mask;
        Ok(Context {
            context_flags,
            vectors: info.num_comp_vectors,
        })
    })?;
    recorder.step("map doorbell", || session.map_doorbell().map(drop))?;
    recorder.step("map two pages", || {
        session.mmap(2 * page_size(), 0).map(drop)
    })?;
    recorder.step("map at an offset", || {
        session.mmap(page_size(), page_size() as i64).map(drop)
    })?;
    recorder.step("query device", || session.query_device())?;
    for port in 0..=device.port_count() + 1 {
        recorder.step(&format!("query port {port}"), || session.query_port(port))?;
    }
    for gid_index in [0, 15, 16] {
        let request = QueryGid {
            port_num: 1,
            gid_index,
            flags: 0,
        };
        recorder.step(&format!("query gid {gid_index}"), || session.send(&request))?;
    }
    for file in [
        "node_type",
        "node_desc",
        "fw_ver",
        "ports/1/pkeys/0",
        "ports/1/rate",
    ] {
        recorder.step(&format!("read {file}"), || read(device, file))?;
    }
    for directory in ["hw_counters", "ports/1/hw_counters"] {
        let names = system::list(device.path(directory));
        recorder.step(&format!("list {directory}"), || Ok(&names))?;
        if let Some(name) = names.last() {
            // The core answers from a cache that is younger than 10 ms.
            std::thread::sleep(std::time::Duration::from_millis(50));
            let file = format!("{directory}/{name}");
            recorder.step(&format!("read {file}"), || read(device, &file))?;
        }
    }
    Ok(())
}

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are there to be printed")]
struct Context {
    context_flags: u64,
    vectors: u32,
}

fn read(device: &Device, file: &str) -> Result<String, Errno> {
    let text = std::fs::read_to_string(device.path(file));
    text.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or_default()))
}

fn memory_objects(recorder: &Recorder, session: &Session) -> Result<()> {
    let short = plan::pd().with(|p| p.input.comp_mask = mana::PD_SHORT_PDN);
    recorder.life("short pd", session, short)?;
    recorder.life(
        "pd with unknown flags",
        session,
        plan::pd().with(|p| p.input.comp_mask = 2),
    )?;
    let pd = recorder.create("pd", session, plan::pd())?;

    let region = |memory, offset: u64, flags| {
        plan::mr(&pd, memory).with(|p| {
            p.request.start += offset;
            p.request.length -= offset;
            p.request.hca_va = IOVA + offset;
            p.request.access_flags = flags;
        })
    };
    for pages in [1, 2, 504, 505, 1009, 1010] {
        let plan = region(memory::scattered(pages)?, 0x123, plan::FULL_ACCESS);
        recorder.life(&format!("mr of {pages} pages"), session, plan)?;
    }
    let _pool = memory::reserve_huge_pages(1)?;
    let huge = region(Buffer::huge(1)?, 0x1_2345, plan::FULL_ACCESS);
    recorder.life("mr in a huge page", session, huge)?;
    for bit in [0, 1, 2, 3, 4, 5, 6, 7, 15, 20] {
        let plan = region(plan::buffer(plan::PAGE), 0, access::LOCAL_WRITE | 1 << bit);
        recorder.life(&format!("mr with access bit {bit}"), session, plan)?;
    }
    let page = || region(plan::buffer(plan::PAGE), 0, 0);
    recorder.life("unmapped mr", session, page().with(|p| p.rings.clear()))?;
    recorder.life("empty mr", session, page().with(|p| p.request.length = 0))?;

    let (dmabuf, _memory) = memory::dmabuf(page_size())?;
    for (name, flag) in [("", 0), ("zero-based ", access::ZERO_BASED)] {
        let plan = plan::dmabuf_mr(&pd, dmabuf.as_fd(), 0x800).with(|p| {
            (p.request.offset, p.request.iova) = (0x100, IOVA + 0x100);
            p.request.access_flags |= flag;
        });
        recorder.life(&format!("{name}dma-buf mr"), session, plan)?;
    }
    for kind in 1..=3 {
        recorder.life(
            &format!("window of type {kind}"),
            session,
            plan::mw(&pd, kind),
        )?;
    }
    if let Ok(dm) = recorder.try_create(
        "dm",
        session,
        plan::dm(8192).with(|p| p.request.alignment = 6),
    )? {
        for (name, flag) in [("dm mr", 0), ("huge dm mr", access::HUGETLB)] {
            let plan = plan::dm_mr(&pd, &dm, 4096).with(|p| {
                p.request.offset = 64;
                p.request.access_flags |= flag;
            });
            recorder.life(name, session, plan)?;
        }
        recorder.step("destroy dm", || session.destroy(&dm))?;
    }

    for vector in 0..=session.info.num_comp_vectors {
        let plan = plan::cq(64).with(|p| p.request.comp_vector = vector);
        recorder.life(&format!("cq on vector {vector}"), session, plan)?;
    }
    let flagged = plan::cq(64).with(|p| p.input.comp_mask = mana::CREATE_RNIC_CQ);
    recorder.life("cq with the old kind flag", session, flagged)?;
    recorder.life("cq of 63 entries", session, plan::cq(63))?;
    recorder.life("empty cq", session, plan::cq(0))?;
    recorder.life(
        "huge cq",
        session,
        plan::cq(64).with(|p| p.request.cqe = 1 << 26),
    )?;
    recorder.step("destroy pd", || session.destroy(&pd))
}
