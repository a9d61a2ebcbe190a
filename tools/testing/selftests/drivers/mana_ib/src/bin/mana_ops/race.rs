// SPDX-License-Identifier: GPL-2.0

//! Two PDs and the netdev compete for one port.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::model::wq_type;
use mana_selftests::{ensure, note, plan, system, tests, Errno, Result, Trace};

use crate::rig::{self, free_ports, model, Rig};

/// How often each contender must get the port.
const WINS: u32 = 6;

pub fn tests() -> Vec<Test> {
    tests![racing_users_configure_the_port_once_each => 900]
}

#[derive(Default)]
struct Race {
    losses: AtomicU32,
    /// The number of the PD that made each raw QP, by the id of its send queue.
    owners: Mutex<HashMap<u64, u64>>,
}

impl Race {
    /// Repeats `attempt`, which says whether it got the port, until it has won often enough.
    fn compete(&self, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut wins = 0;
        while wins < WINS {
            if attempt()? {
                wins += 1;
            } else {
                self.losses.fetch_add(1, Relaxed);
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// The first winner stays until somebody has lost, so that the race cannot be a mere queue.
    fn hold(&self) -> Result<()> {
        system::wait_for("a loser", || Ok(self.losses.load(Relaxed) > 0))
    }

    fn with_qps(&self, rig: &Rig) -> Result<()> {
        let mut cq = rig.new_cq()?;
        let mut raw_goes_first = false;
        self.compete(|| {
            let raw = match rig.create(plan::raw_qp(&rig.pd, &cq)) {
                Err(Errno::EBUSY) => return Ok(false),
                other => other?,
            };
            let mut owners = self.owners.lock().unwrap();
            owners.insert(raw.driver.sqid.into(), rig.pd.driver.pdn.into());
            drop(owners);
            let rss = match rig.create(plan::rss_qp(&rig.pd, &rig.receivers(2)?.table)) {
                Err(Errno::EBUSY) => None,
                other => Some(other?),
            };
            self.hold()?;

            raw_goes_first = !raw_goes_first;
            if raw_goes_first {
                rig.destroy(&raw)?;
            }
            rss.iter().try_for_each(|rss| rig.destroy(rss))?;
            if !raw_goes_first {
                rig.destroy(&raw)?;
            }
            cq = rig.new_cq()?;
            Ok(true)
        })
    }

    fn with_netdev(&self, netdev: &str) -> Result<()> {
        self.compete(|| {
            if let Err(error) = system::run(&format!("ip link set {netdev} up")) {
                ensure!(error.to_string().contains("busy"), error);
                return Ok(false);
            }
            self.hold()?;
            system::run(&format!("ip link set {netdev} down"))?;
            Ok(true)
        })
    }
}

/// Replays the commands, and returns how often the port was configured.
fn check_tenancies(trace: &Trace, owners: &HashMap<u64, u64>) -> u32 {
    let (mut work_queues, mut event_queues, mut tenancies) = (0, 0, 0);
    let (mut tenant, mut is_used) = (None, true);
    for command in &trace.0 {
        let at = &command.0["seq"];
        match command.name() {
            "config_vport_tx" => {
                assert_eq!((work_queues, event_queues), (0, 0), "{at}: port in use");
                assert!(is_used, "{at}: the last configuration served nobody");
                (tenant, is_used) = (Some(command.request("pd_id")), false);
                tenancies += 1;
            }
            "create_queue" => {
                assert!(!is_used, "{at}: event queues without a configuration");
                event_queues += 1;
            }
            "disable_queue" => {
                assert_eq!(work_queues, 0, "{at}: port released while in use");
                event_queues -= 1;
            }
            "create_wq_obj" => {
                assert!(event_queues > 0, "{at}: port not configured");
                let owner = owners.get(&command.reply("wq_id"));
                if command.request("wq_type") == wq_type::SEND && owner.is_some() {
                    assert_eq!(owner, tenant.as_ref(), "{at}: another PD's port");
                }
                is_used = true;
                work_queues += 1;
            }
            "destroy_wq_obj" => work_queues -= 1,
            _ => {}
        }
    }
    assert_eq!((work_queues, event_queues), (0, 0));
    tenancies
}

fn racing_users_configure_the_port_once_each() -> Result<()> {
    let _ports = free_ports()?;
    let model = model()?;
    let before = rig::snapshot()?;
    let (shared, rival) = (Rig::ethernet()?, Rig::ethernet()?);
    let netdev = shared.device.netdev(1)?;
    let race = Race::default();
    let contenders: [&(dyn Fn() -> Result<()> + Sync); 5] = [
        &|| race.with_qps(&shared),
        &|| race.with_qps(&shared),
        &|| race.with_qps(&shared),
        &|| race.with_qps(&rival),
        &|| race.with_netdev(&netdev),
    ];

    let start = &Barrier::new(contenders.len());
    let (outcome, trace) = model.watch(|| {
        thread::scope(|scope| {
            let threads = contenders.map(|contender| {
                scope.spawn(move || {
                    start.wait();
                    contender()
                })
            });
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })
    })?;
    outcome?;

    let tenancies = check_tenancies(&trace, &race.owners.lock().unwrap());
    note!("{tenancies} tenancies, {:?} refusals", race.losses);
    // The threads that share a PD may overlap in a single tenancy.
    assert!(tenancies > 2 * WINS);
    // The PDs still exist, and must no longer hold the port.
    system::run(&format!("ip link set {netdev} up"))?;
    system::run(rig::PING_PEER)?;
    system::run(&format!("ip link set {netdev} down"))?;
    drop((shared, rival));
    before.expect_again(&model)
}
