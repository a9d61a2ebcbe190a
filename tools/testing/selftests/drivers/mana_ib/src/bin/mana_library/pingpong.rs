// SPDX-License-Identifier: GPL-2.0

//! `mana-pingpong` against the stock `ibv_rc_pingpong`, and against itself.

use mana_selftests::ktap::Test;
use mana_selftests::stock::{clients, Family, Host};
use mana_selftests::{skip, tests, Result};
use mana_verbs::Context;

const STOCK: &str = "ibv_rc_pingpong";

pub fn tests() -> Vec<Test> {
    tests![
        pingpong_is_a_client_of_the_stock_program,
        pingpong_serves_the_stock_program,
        pingpong_sleeps_on_events_over_ipv6,
        pingpong_with_fixed_wqes_talks_to_the_stock_program,
        pingpong_says_when_the_kernel_lacks_fixed_wqes,
        pingpong_picks_a_device_and_a_gid,
        pingpong_explains_bad_options,
    ]
}

fn converse(family: Family, client: &str, server: &str) -> Result<()> {
    let [a, b] = Host::pair(family)?;
    clients::mixed_pingpong((client, &a), (server, &b)).map(drop)
}

fn has_fixed_wqes(host: &Host) -> Result<bool> {
    Ok(Context::open(&host.device.name)?.has_fixed_wqes())
}

/// Runs `mana-pingpong`, which must fail, and returns what it said.
fn complaint(host: &Host, options: &str) -> Result<String> {
    let mut process = host.start(&format!("mana-pingpong {options}"))?;
    assert!(!process.wait()?.success(), "{}", process.transcript());
    Ok(process.output())
}

fn pingpong_is_a_client_of_the_stock_program() -> Result<()> {
    converse(Family::Ipv4, "mana-pingpong", STOCK)
}

fn pingpong_serves_the_stock_program() -> Result<()> {
    converse(Family::Ipv4, STOCK, "mana-pingpong")
}

fn pingpong_sleeps_on_events_over_ipv6() -> Result<()> {
    converse(Family::Ipv6, "mana-pingpong -e", "mana-pingpong -e -r 1")
}

fn pingpong_with_fixed_wqes_talks_to_the_stock_program() -> Result<()> {
    let host = Host::new(0, Family::Ipv4)?;
    if !has_fixed_wqes(&host)? {
        skip!("the driver lacks fixed-size WQEs");
    }
    let as_client = || converse(Family::Ipv4, "mana-pingpong --fixed-wqe", STOCK);
    let (result, trace) = host.device.model()?.watch(as_client)?;
    result?;
    assert_eq!(trace.only("create_rc_qp").request("wqe_size_in_bu"), 2);
    converse(Family::Ipv4, STOCK, "mana-pingpong --fixed-wqe")
}

fn pingpong_says_when_the_kernel_lacks_fixed_wqes() -> Result<()> {
    let host = Host::new(0, Family::Ipv4)?;
    if has_fixed_wqes(&host)? {
        skip!("the driver has fixed-size WQEs");
    }
    let said = complaint(&host, "--fixed-wqe")?;
    assert!(
        said.contains("the kernel's mana_ib lacks fixed-size WQEs"),
        "{said}"
    );
    Ok(())
}

fn pingpong_picks_a_device_and_a_gid() -> Result<()> {
    let [a, b] = Host::pair(Family::Ipv4)?;
    let mut server = a.start("mana-pingpong -n 3")?;
    server.wait_for_tcp_listener(clients::EXCHANGE_PORT)?;
    let client = b.start(&format!(
        "mana-pingpong -n 3 -d {} {}",
        b.device.name, a.address
    ))?;
    for output in [client.finish()?, server.finish()?] {
        assert!(output.contains("24576 bytes in"), "{output}");
    }
    Ok(())
}

fn pingpong_explains_bad_options() -> Result<()> {
    let host = Host::new(0, Family::Ipv4)?;
    for (options, cause) in [
        ("-d mlx5_0", "no MANA device called mlx5_0"),
        ("-g 200", "port 1 has no GID 200"),
        ("-m 1500", "256, 512, 1024, 2048 or 4096"),
        ("-s 0x7fffffff", "the longest message is"),
        ("-t", "features that MANA does not have"),
    ] {
        let said = complaint(&host, options)?;
        assert!(said.contains(cause), "{options}: {said}");
    }
    Ok(())
}
