// SPDX-License-Identifier: GPL-2.0

//! What `make run` shows: the loaded driver, and stock programs moving data through it.

use mana_selftests::stock::clients::{self, Run};
use mana_selftests::stock::{Family, Host, PEER_NAMESPACE};
use mana_selftests::{ensure, kernel, system, Result};

/// Prints the lines of `output` that contain any of `keys`.
fn excerpt(output: &str, keys: &[&str]) {
    let wanted = |line: &&str| keys.iter().any(|key| line.contains(key));
    for line in output.lines().filter(wanted) {
        let words: Vec<&str> = line.split_whitespace().collect();
        println!("  {}", words.join(" "));
    }
}

fn show_wire(run: &Run) {
    let (sent, received) = (run.frames.sent, run.frames.received);
    println!("  wire: {sent} RoCE frames to the server, {received} back");
}

fn main() -> Result<()> {
    let name = kernel::driver_name();
    let language = if name == "rust" { "Rust" } else { "C" };
    let release = system::read("/proc/sys/kernel/osrelease")?;
    println!("Linux {release} has loaded the {language} mana_ib driver.");
    let wanted = std::env::var("MANA_DRIVER").unwrap_or_else(|_| name.into());
    ensure!(wanted == name, "the {wanted} driver should be loaded");

    let [client, server] = Host::pair(Family::Ipv4)?;
    println!(
        "Client: {} at {}. Server: {} at {}, in the network namespace \"{PEER_NAMESPACE}\".",
        client.device.name, client.address, server.device.name, server.address
    );

    println!("\n$ ibv_devinfo -v -d {}", client.device.name);
    let keys = ["hca_id:", "node_guid:", "\tstate:", "active_mtu:", "GID["];
    excerpt(&clients::devinfo(&client)?, &keys);

    let run = clients::pingpong("ibv_rc_pingpong", &client, &server)?;
    println!("\n$ {}", run.command);
    excerpt(&run.client, &["address:", "bytes in", "iters in"]);
    show_wire(&run);

    let run = clients::rping(&client, &server)?;
    println!("\n$ {}", run.command);
    let pings = run.client.matches("ping data:").count();
    println!("  {pings} messages read, written back and compared");
    show_wire(&run);

    println!("\nRDMA traffic passed through the {language} driver, on the device model.");
    Ok(())
}
