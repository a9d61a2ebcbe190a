// SPDX-License-Identifier: GPL-2.0

//! Doorbell pages and page sizes. These hold for any kernel page size, and test the one in use.

use mana_selftests::ktap::Test;
use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::Session;
use mana_selftests::{ensure, memory, tests, Device, Result};
use mana_verbs::uverbs::{page_size, Errno};

use crate::rig::{Network, Rig};
use crate::subjects::with_pd;

pub fn tests() -> Vec<Test> {
    tests![
        a09_page_type_counts_from_4k,
        a10_one_kernel_page_of_doorbells_maps,
        a11_contexts_get_aligned_doorbells_apart,
        b34_doorbell_outside_the_bar_is_refused,
    ]
}

fn a09_page_type_counts_from_4k() -> Result<()> {
    let (session, pd) = with_pd(Session::roce())?;
    let plan = plan::mr(&pd, memory::scattered(3)?);
    let (mr, trace) = session.device.model()?.watch(|| session.create(plan))?;
    mr?;
    let region = trace.only("create_dma_region");
    assert_eq!(PAGE << region.request("page_type"), page_size());
    assert_eq!(region.request("page_count"), 3);
    Ok(())
}

fn a10_one_kernel_page_of_doorbells_maps() -> Result<()> {
    for session in [Session::roce()?, Session::ethernet()?] {
        session.mmap(page_size(), 0)?;
    }
    Ok(())
}

fn a11_contexts_get_aligned_doorbells_apart() -> Result<()> {
    let model = Device::roce(0)?.model()?;
    let (sessions, trace) = model.watch(|| [Session::roce(), Session::roce()])?;
    let _sessions = sessions.into_iter().collect::<Result<Vec<_>>>()?;
    let per_page = (page_size() / PAGE) as u64;
    let mut windows = Vec::new();
    for command in trace.named("allocate_resource_range") {
        assert_eq!(command.request("alignment"), per_page);
        windows.push(command.reply("doorbell") / per_page);
    }
    assert!(matches!(windows[..], [first, second] if first != second));
    Ok(())
}

fn b34_doorbell_outside_the_bar_is_refused() -> Result<()> {
    Rig::run(Network::Down, |rig| {
        let device = Device::roce(0)?;
        let bar = std::fs::metadata(device.function.join("resource0"))?.len();
        for index in [bar / PAGE as u64, u32::MAX.into()] {
            let fault = "command=allocate_resource_range action=override field=doorbell";
            rig.model.fault(&format!("{fault} value={index}"))?;
            let mapped = Session::open(&device).and_then(|session| session.map_doorbell());
            let result = mapped.map(drop);
            ensure!(result == Err(Errno::EPROTO), "doorbell {index}: {result:?}");
        }
        // The driver was never told the true pages, so it cannot give them back.
        rig.reestablish()
    })
}
