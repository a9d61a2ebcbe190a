// SPDX-License-Identifier: GPL-2.0

//! The stock client and server pairs: how to start each, and how to tell that it worked.

use anyhow::{ensure, Context, Result};

use super::{Frames, Host, Process};
use crate::system;

/// Where the pingpongs and perftest exchange their addresses.
pub const EXCHANGE_PORT: u16 = 18515;
/// The path MTU on a netdev with the default MTU.
const PATH_MTU: u64 = 1024;
/// Small, because most of these programs poll without sleeping.
const ROUNDS: u64 = 10;
const MESSAGE_BYTES: u64 = 4000;
/// The frames that carry one message of each round.
const DATA_FRAMES: u64 = ROUNDS * MESSAGE_BYTES.div_ceil(PATH_MTU);

/// A finished run.
#[derive(Debug)]
pub struct Run {
    /// The client's command line.
    pub command: String,
    /// What the client printed.
    pub client: String,
    /// What the server printed.
    pub server: String,
    /// The frames of the adapter that was watched.
    pub frames: Frames,
}

enum Listener {
    Tcp,
    RdmaCm,
}

/// Runs a server and its client. `least` is the traffic to expect, as the client sees it.
fn converse(
    [(client, client_command), (server, server_command)]: [(&Host, String); 2],
    listener: Listener,
    least: Frames,
) -> Result<Run> {
    // Only an adapter with an RDMA function counts RoCE frames, and the first always has one.
    let (watched, least) = match client.device.adapter {
        0 => (client, least),
        _ => (server, least.mirrored()),
    };
    let mut outputs = [String::new(), String::new()];
    let frames = Frames::during(&watched.device.model()?, || {
        let mut server = server.start(&server_command)?;
        match listener {
            Listener::Tcp => server.wait_for_tcp_listener(EXCHANGE_PORT)?,
            Listener::RdmaCm => server.wait_for_cm_listener()?,
        }
        outputs = finish_both(client.start(&client_command)?, server)?;
        Ok(())
    })?;
    frames.expect_at_least(least)?;
    let [client, server] = outputs;
    Ok(Run {
        command: client_command,
        client,
        server,
        frames,
    })
}

/// Waits for both programs, but stops as soon as one fails: its peer would spin for ever.
fn finish_both(mut client: Process, mut server: Process) -> Result<[String; 2]> {
    let waited = system::wait_for("both programs to end", || {
        Ok(client.has_finished()? & server.has_finished()?)
    });
    waited.with_context(|| format!("{}\n{}\n", server.transcript(), client.transcript()))?;
    Ok([client.output(), server.output()])
}

impl Frames {
    fn each_way(count: u64) -> Self {
        Self {
            sent: count,
            received: count,
        }
    }

    fn mirrored(self) -> Self {
        Self {
            sent: self.received,
            received: self.sent,
        }
    }
}

/// Runs `ibv_rc_pingpong` or `ibv_uc_pingpong`. `program` may carry options.
pub fn pingpong(program: &str, client: &Host, server: &Host) -> Result<Run> {
    mixed_pingpong((program, client), (program, server))
}

/// Runs a pingpong whose two ends are different programs.
pub fn mixed_pingpong(
    (client_program, client): (&str, &Host),
    (server_program, server): (&str, &Host),
) -> Result<Run> {
    let command = |program: &str, host: &Host| {
        let (device, gid) = (&host.device.name, host.gid_index);
        format!("{program} -d {device} -g {gid} -c -s {MESSAGE_BYTES} -n {ROUNDS}")
    };
    // Whatever the GID, the server exchanges addresses over IPv4 only.
    let (_, address) = server.device.gid(true)?;
    let ends = [
        (
            client,
            format!("{} {address}", command(client_program, client)),
        ),
        (server, command(server_program, server)),
    ];
    let run = converse(ends, Listener::Tcp, Frames::each_way(DATA_FRAMES))?;
    for output in [&run.client, &run.server] {
        let finished = output.contains(&format!("{ROUNDS} iters in"));
        ensure!(finished && !output.contains("invalid data"), "{output}");
    }
    Ok(run)
}

/// Runs `rping -V`, which reads each message from the client, writes it back and compares it.
pub fn rping(client: &Host, server: &Host) -> Result<Run> {
    let options = format!("-a {} -V -S {MESSAGE_BYTES} -C {ROUNDS}", server.address);
    let ends = [
        (client, format!("rping -c -v {options}")),
        (server, format!("rping -s {options}")),
    ];
    let run = converse(ends, Listener::RdmaCm, Frames::each_way(DATA_FRAMES))?;
    // The client exits with 0 after an early disconnect, so count what it compared.
    let compared = run.client.matches("ping data: rdma-ping-").count() as u64;
    ensure!(compared == ROUNDS, "{compared} pings:\n{}", run.client);
    Ok(run)
}

/// Runs `ucmatose`, which sends messages both ways over several connections.
pub fn ucmatose(client: &Host, server: &Host) -> Result<Run> {
    const CONNECTIONS: u64 = 2;
    let command = format!("ucmatose -c {CONNECTIONS} -S {MESSAGE_BYTES} -C {ROUNDS}");
    let ends = [
        (client, format!("{command} -s {}", server.address)),
        (server, format!("{command} -b {}", server.address)),
    ];
    let least = Frames::each_way(CONNECTIONS * DATA_FRAMES);
    let run = converse(ends, Listener::RdmaCm, least)?;
    for output in [&run.client, &run.server] {
        ensure!(output.contains("data transfers complete"), "{output}");
    }
    Ok(run)
}

/// Runs one of perftest's programs. `program` may carry options, such as `-R`.
pub fn perftest(program: &str, client: &Host, server: &Host) -> Result<Run> {
    let command = |host: &Host| {
        let (device, gid) = (&host.device.name, host.gid_index);
        format!("{program} -d {device} -x {gid} -F -s {MESSAGE_BYTES} -n {ROUNDS}")
    };
    let (_, address) = server.device.gid(true)?;
    let ends = [
        (client, format!("{} {address}", command(client))),
        (server, command(server)),
    ];
    let listener = match program.contains("-R") {
        true => Listener::RdmaCm,
        false => Listener::Tcp,
    };
    let pushed = Frames {
        sent: DATA_FRAMES,
        received: 1,
    };
    let least = match program.starts_with("ib_read") {
        true => pushed.mirrored(),
        false => pushed,
    };
    let run = converse(ends, listener, least)?;
    let result = [MESSAGE_BYTES, ROUNDS].map(|number| number.to_string());
    let is_result = |line: &str| line.split_whitespace().take(2).eq(&result);
    ensure!(run.client.lines().any(is_result), "{}", run.client);
    Ok(run)
}

/// Runs `ibv_devinfo -v` and checks that it shows an active RoCE v2 port with the host's address.
pub fn devinfo(host: &Host) -> Result<String> {
    let command = format!("ibv_devinfo -v -d {}", host.device.name);
    let output = host.start(&command)?.finish()?;
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        &format!("hca_id: {}", host.device.name),
        "vendor_id: 0x1414",
        "state: PORT_ACTIVE",
        "link_layer: Ethernet",
        &format!("active_mtu: {PATH_MTU}"),
        &format!("{}, RoCE v2", host.address),
    ] {
        ensure!(words.contains(fact), "no \"{fact}\" in:\n{output}");
    }
    Ok(output)
}
