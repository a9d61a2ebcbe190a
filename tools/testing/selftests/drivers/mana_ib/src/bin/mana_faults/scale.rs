// SPDX-License-Identifier: GPL-2.0

//! Many objects, large ones, and what happens past a limit.

use std::collections::BTreeSet;

use mana_selftests::ktap::Test;
use mana_selftests::plan::{self, PAGE};
use mana_selftests::session::Session;
use mana_selftests::system::Undo;
use mana_selftests::{ensure, kernel, tests, Context, Result};
use mana_verbs::uverbs::{self, page_size, Errno};
use mana_verbs::{Operation, QpConfig, RemoteAddress, Slice};

use crate::rig::{Network, Rig};
use crate::subjects::{self, with_pd};
use crate::traffic::{pattern, perform, register, Host};

const NOBODY: libc::uid_t = 65534;

pub fn tests() -> Vec<Test> {
    tests![
        scale_4096_qps_carry_data => 1800,
        scale_10000_mrs_carry_data => 1800,
        scale_1_gib_mr_carries_data => 1800,
        limit_of_the_device_is_a_clean_refusal,
        limit_on_locked_memory_is_a_clean_refusal,
    ]
}

/// Connects `count` QPs of the first adapter to one another in pairs, and makes the regions of
/// `sizes`. Then each QP in turn writes to each place in turn, until all have been used.
fn carry(count: usize, sizes: &[usize], stride: usize) -> Result<()> {
    const LENGTH: usize = 64;
    Rig::run(Network::Up, |rig| {
        let host = Host::open(0)?;
        let pd = host.context.alloc_pd()?;
        let regions = sizes.iter().map(|&size| register(&pd, size));
        let regions: Vec<Slice<'_>> = regions.collect::<Result<_>>()?;
        let cq = host.context.create_cq(64, None)?;
        let qps = (0..count).map(|_| pd.create_qp(&cq, &cq, &QpConfig::default()));
        let mut qps: Vec<_> = qps.collect::<Result<_, _>>()?;
        let numbers: Vec<u32> = qps.iter().map(|qp| qp.number()).collect();
        assert_eq!(BTreeSet::from_iter(&numbers).len(), count);
        for (index, qp) in qps.iter_mut().enumerate() {
            host.connect(qp, &host, numbers[index ^ 1])?;
        }
        let pages: usize = sizes.iter().map(|size| size.div_ceil(page_size())).sum();
        assert!(rig.level()?.pinned_pages - rig.start.pinned_pages >= pages as i64);

        let mut places = Vec::new();
        for region in &regions {
            let last = region.len() - LENGTH;
            let offsets = (0..last).step_by(stride).chain([last]);
            places.extend(offsets.map(|offset| (region, offset)));
        }
        let mut buffer = register(&pd, LENGTH)?;
        let mut landed = [0; LENGTH];
        for turn in 0..places.len().max(count) {
            let (region, offset) = places[turn % places.len()];
            let write = Operation::Write(RemoteAddress {
                address: region.remote().address + offset as u64,
                ..region.remote()
            });
            let message = pattern(turn as u64, LENGTH);
            buffer.write(0, &message);
            buffer = perform((&mut qps[turn % count], &cq), write, buffer, || Ok(()))?;
            region.read(offset, &mut landed);
            ensure!(message == landed, "write {turn} missed offset {offset}");
        }
        Ok(())
    })
}

fn scale_4096_qps_carry_data() -> Result<()> {
    carry(4096, &[PAGE], PAGE)
}

fn scale_10000_mrs_carry_data() -> Result<()> {
    carry(2, &[64; 10_000], PAGE)
}

fn scale_1_gib_mr_carries_data() -> Result<()> {
    // With small pages the page list takes 520 messages. The stride is less than one's share.
    // SAFETY: This call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    carry(2, &[1 << 30], 500 * PAGE - 31)
}

fn limit_of_the_device_is_a_clean_refusal() -> Result<()> {
    let cases = [
        (subjects::context as fn() -> _, "max_doorbells", "doorbell"),
        (subjects::pd, "max_pd", "pd"),
        (subjects::mr, "max_mr", "mr"),
        (subjects::mw, "max_mw", "mw"),
        (subjects::dm, "max_dm_bytes", "dm"),
        (subjects::cq, "max_cq", "cq"),
        (subjects::rc_qp, "max_qp", "qp"),
        (subjects::uc_qp, "max_qp", "qp"),
        (subjects::raw_qp, "max_qp", "wq"),
        (subjects::rss_qp, "max_qp", "wq"),
    ];
    Rig::run(Network::Down, |rig| {
        for (set_up, limit, kind) in cases {
            let mut subject = set_up()?;
            subject.prepare()?;
            let level = rig.level()?;
            let lowered = rig.model.set(limit, rig.model.object_counts()?[kind])?;
            let (result, trace) = rig.model.watch(|| subject.apply(None))?;
            ensure!(result == Err(Errno::EPROTO), "{limit}: {result:?}");
            // The driver gives up at the first refusal.
            let refused = trace.0.iter().filter(|command| command.0["status"] != 0);
            ensure!(refused.count() == 1, "{limit}: sent {:?}", trace.names());
            rig.expect_level(&level).context(limit)?;
            rig.expect_empty_quarantine()?;
            drop(lowered);
            subject.prepare()?;
            subject.apply(None).context(limit)?;
        }
        Ok(())
    })
}

/// Runs `action` with no capabilities.
fn unprivileged<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: This call takes no pointer.
    let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
    become_user(NOBODY);
    let _restore = Undo(|| become_user(0));
    action()
}

fn limit_on_locked_memory_is_a_clean_refusal() -> Result<()> {
    const PAGES: usize = 64;
    Rig::run(Network::Down, |rig| {
        let (session, pd) = with_pd(Session::roce())?;
        let cq = session.create(plan::cq(64))?;
        let bytes = ((PAGES + 1) * page_size()) as libc::rlim_t;
        let limit = libc::rlimit {
            rlim_cur: bytes,
            rlim_max: bytes,
        };
        // SAFETY: `limit` is valid for the read.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
        let mr = |pages: usize| session.create(plan::mr(&pd, plan::buffer(pages * page_size())));

        let refuse = |what: &str, verb: &dyn Fn() -> uverbs::Result<()>| {
            let (level, charged) = (rig.level()?, kernel::own_pinned_kib()?);
            let (result, trace) = rig.model.watch(|| unprivileged(verb))?;
            ensure!(result == Err(Errno::ENOMEM), "{what}: {result:?}");
            ensure!(trace.0.is_empty(), "{what}: sent {:?}", trace.names());
            assert_eq!(kernel::own_pinned_kib()?, charged);
            rig.expect_level(&level)
        };
        refuse("one page too many", &|| mr(PAGES + 1).map(drop))?;
        refuse("1 GiB", &|| mr((1 << 30) / page_size()).map(drop))?;
        // That leaves room for the first rings of a QP, and not for the last.
        let most = unprivileged(|| mr(PAGES - 3))?;
        refuse("a QP", &|| session.create(plan::rc_qp(&pd, &cq)).map(drop))?;
        refuse("a CQ", &|| session.create(plan::cq(4096)).map(drop))?;
        session.destroy(&most)?;
        unprivileged(|| mr(PAGES))?;
        Ok(())
    })
}
