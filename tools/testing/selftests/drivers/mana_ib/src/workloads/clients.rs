// SPDX-License-Identifier: GPL-2.0

//! Stock programs, with the client on the first adapter and the server on the second.

use std::time::{Duration, TryFromFloatSecsError};

use anyhow::{Context, Result};

use super::{case, Meter, Workload};
use crate::stock::{clients, Family, Host};
use crate::system;

const CONNECTIONS: u32 = 32;
const WRITE_BYTES: u32 = 65536;
const ATTEMPTS: u32 = 5;

pub(super) fn workloads() -> Vec<Workload> {
    let mut workloads = vec![
        Workload::new(&[case("cm-connect-32", 1.0)], connect),
        Workload::new(&[case("ib_write_bw", 1.0)], write_bandwidth),
        Workload::new(&[case("ib_send_lat", 1.0)], send_latency),
    ];
    for workload in &mut workloads {
        workload.is_stock_client = true;
        workload.least_repetitions = 1;
    }
    workloads
}

/// The life of a client that makes its connections, sends nothing and disconnects.
fn connect(meter: &mut Meter) -> Result<()> {
    let [_, far] = Host::pair(Family::Ipv4)?;
    let command = |role| format!("ucmatose -c {CONNECTIONS} -C 0 {role} {}", far.address);
    meter.record(0, || {
        let mut server = far.start(&command("-b"))?;
        server.wait_for_cm_listener()?;
        let start = std::time::Instant::now();
        system::run(&command("-s"))?;
        let elapsed = start.elapsed();
        server.finish()?;
        Ok(elapsed)
    })
}

/// Runs a program of perftest and returns one column of its result.
fn perftest(program: &str, column: usize) -> Result<f64> {
    let [near, far] = Host::pair(Family::Ipv4)?;
    let command =
        |host: &Host| format!("{program} -F -d {} -x {}", host.device.name, host.gid_index);
    let mut server = far.start(&command(&far))?;
    server.wait_for_tcp_listener(clients::EXCHANGE_PORT)?;
    let output = system::run(&format!("{} {}", command(&near), far.address))?;
    server.finish()?;

    let table = output.lines().skip_while(|line| !line.contains("#bytes"));
    let mut cells = table.filter_map(|row| row.split_whitespace().nth(column));
    let value = cells.find_map(|cell| cell.parse().ok());
    value.with_context(|| format!("no result in {output}"))
}

/// Records the seconds that `measure` works out from perftest's result.
///
/// perftest times the CPU's clock first. If a busy host upsets that, it reports an infinite time.
fn record_seconds(meter: &mut Meter, measure: impl Fn() -> Result<f64>) -> Result<()> {
    let mut attempt = || meter.record(0, || Ok(Duration::try_from_secs_f64(measure()?)?));
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.is::<TryFromFloatSecsError>() => {}
            result => return result,
        }
    }
    attempt()
}

/// The time of one write, from the average bandwidth.
fn write_bandwidth(meter: &mut Meter) -> Result<()> {
    record_seconds(meter, || {
        let mib_per_second = perftest(&format!("ib_write_bw -n 200 -s {WRITE_BYTES}"), 3)?;
        Ok(f64::from(WRITE_BYTES) / f64::from(1 << 20) / mib_per_second)
    })
}

/// The median latency.
fn send_latency(meter: &mut Meter) -> Result<()> {
    record_seconds(meter, || Ok(perftest("ib_send_lat -n 100", 4)? / 1e6))
}
