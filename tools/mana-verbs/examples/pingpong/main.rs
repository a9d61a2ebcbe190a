// SPDX-License-Identifier: MIT OR Apache-2.0

//! `ibv_rc_pingpong` on `mana_verbs`: the client sends a message, and the server sends it back.

#![forbid(unsafe_code)]

mod address;
mod options;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use mana_verbs::uverbs::page_size;
use mana_verbs::{
    Access, Buffer, Completion, CompletionChannel, CompletionKind, CompletionQueue, Connection,
    Context, Endpoint, Error, Gid, Operation, QpConfig, QueuePair, ReceiveRequest, SendRequest,
    Slice, Status, WqeLayout,
};

use address::Channel;
use options::Options;

/// Each receive has a buffer of its own. Together they stay within the usual `ulimit -l`.
const RECEIVE_BYTES: u32 = 4 << 20;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mana-pingpong: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    ensure!(
        !options.unsupported,
        "-o, -O, -P, -t, -j, -N and -U ask for features that MANA does not have"
    );
    let context = open(options.ib_dev.as_deref())?;
    let port = context.port(options.ib_port)?;
    let longest = port.max_message_len;
    ensure!(
        options.size <= longest,
        "the longest message is {longest} bytes"
    );
    let largest_mtu = port.active_mtu.unwrap_or(options.mtu);
    ensure!(
        options.mtu <= largest_mtu,
        "the port's MTU is {} bytes",
        largest_mtu.bytes()
    );

    let depth = options
        .rx_depth
        .min(RECEIVE_BYTES / options.size.max(1))
        .max(1);
    let pd = context.alloc_pd()?;
    let events = options
        .events
        .then(|| context.create_channel())
        .transpose()?;
    let cq = context.create_cq(depth + 3, events.as_ref())?;
    let config = QpConfig {
        layout: if options.fixed_wqe {
            WqeLayout::Fixed
        } else {
            WqeLayout::Variable
        },
        max_sends: 1,
        max_receives: depth,
        ..QpConfig::default()
    };
    let mut qp = pd.create_qp(&cq, &cq, &config)?;
    qp.init(options.ib_port, Access::empty())?;

    // Besides the receives, one message is being sent and one waits its turn.
    let (size, count) = (options.size as usize, depth as usize + 2);
    let memory = Buffer::new((size * count).max(1)).map_err(Error::from)?;
    let mut memory = pd.register(memory, Access::LOCAL_WRITE)?.into_slice();
    let spare = [memory.split_to(size), memory.split_to(size)];
    let receives = (0..depth).map(|_| ReceiveRequest::new(0, [memory.split_to(size)]));
    qp.post_receive(receives.collect::<Vec<_>>())
        .map_err(Error::from)?;

    connect(options, &context, &mut qp)?;
    let start = Instant::now();
    exchange(options, &qp, spare.into(), || {
        next_completion(&cq, events.as_ref())
    })?;

    let seconds = start.elapsed().as_secs_f64();
    let iters = options.iters;
    let bytes = u64::from(options.size) * u64::from(iters) * 2;
    let (megabits, micros) = (
        bytes as f64 * 8e-6 / seconds,
        seconds * 1e6 / f64::from(iters),
    );
    println!("{bytes} bytes in {seconds:.2} seconds = {megabits:.2} Mbit/sec");
    println!("{iters} iters in {seconds:.2} seconds = {micros:.2} usec/iter");
    Ok(())
}

fn open(name: Option<&str>) -> Result<Context> {
    if let Some(name) = name {
        return Ok(Context::open(name)?);
    }
    for name in mana_verbs::devices()? {
        let context = Context::open(&name)?;
        if context.attributes().rdma {
            return Ok(context);
        }
    }
    anyhow::bail!("there is no MANA RDMA device; is mana_ib loaded?")
}

/// Swaps addresses with the other program, and connects `qp` to its queue pair.
fn connect(options: &Options, context: &Context, qp: &mut QueuePair<'_, '_>) -> Result<()> {
    let chosen_gid = options.gid_idx.map(|index| {
        let gid = context.gid(options.ib_port, index);
        gid.with_context(|| format!("port {} has no GID {index}", options.ib_port))
    });
    let chosen_gid = chosen_gid.transpose()?;
    let mut channel = match &options.host {
        Some(host) => Channel::connect(host, options.port)?,
        None => Channel::accept(options.port)?,
    };
    let gid = chosen_gid.map_or_else(|| gid_of(&channel, context, options.ib_port), Ok)?;
    let local = Endpoint {
        gid: gid.address,
        qp_number: qp.number(),
        psn: fastrand::u32(..1 << 24),
    };
    print_address("local address: ", &local);

    if options.host.is_some() {
        channel.send_address(&local)?;
    }
    let peer = channel.receive_address()?;
    print_address("remote address:", &peer);
    ensure!(
        !peer.gid.is_unspecified(),
        "the peer has no GID: run it with -g"
    );
    qp.connect(&Connection {
        mtu: options.mtu,
        service_level: options.sl,
        ..Connection::new(gid.index, local.psn, peer)
    })?;
    if options.host.is_some() {
        channel.send_done()
    } else {
        channel.send_address(&local)?;
        channel.receive_done()
    }
}

fn gid_of(channel: &Channel, context: &Context, port: u8) -> Result<Gid> {
    let address = channel.local_gid()?;
    let gid = context
        .gids(port)?
        .into_iter()
        .find(|gid| gid.address == address);
    gid.with_context(|| {
        format!(
            "{} is not a GID of port {port}: use -g",
            address.to_canonical()
        )
    })
}

fn print_address(label: &str, endpoint: &Endpoint) {
    let Endpoint {
        gid,
        qp_number,
        psn,
    } = endpoint;
    println!("  {label} LID 0x0000, QPN {qp_number:#08x}, PSN {psn:#08x}, GID {gid}");
}

/// Runs the exchanges. A buffer goes from `spare` to a request, and back when that completes.
fn exchange<'pd>(
    options: &Options,
    qp: &QueuePair<'_, 'pd>,
    mut spare: Vec<Slice<'pd>>,
    mut next_completion: impl FnMut() -> Result<Completion<'pd>>,
) -> Result<()> {
    let is_client = options.host.is_some();
    let (mut posted, mut sent, mut received) = (0, 0, 0);
    let mut to_echo = None;
    while sent < options.iters || received < options.iters {
        let our_turn = posted < received + u32::from(is_client);
        if our_turn && posted == sent && posted < options.iters {
            let mut message = to_echo
                .take()
                .or_else(|| spare.pop())
                .context("out of buffers")?;
            if is_client && options.chk {
                message.write(0, &pattern(posted, message.len()));
            }
            qp.post_send([SendRequest::new(0, Operation::Send, [message])])
                .map_err(Error::from)?;
            posted += 1;
        }

        let Completion {
            kind,
            status,
            byte_len,
            mut buffers,
            ..
        } = next_completion()?;
        ensure!(status == Status::Success, "{kind:?} failed: {status}");
        if kind == CompletionKind::Send {
            sent += 1;
            spare.append(&mut buffers);
            continue;
        }
        let message = buffers.remove(0);
        if options.chk {
            check(&message, byte_len, is_client.then_some(received))?;
        }
        received += 1;
        let refill = spare.pop().context("out of buffers")?;
        qp.post_receive([ReceiveRequest::new(0, [refill])])
            .map_err(Error::from)?;
        if is_client {
            spare.push(message);
        } else {
            to_echo = Some(message);
        }
    }
    Ok(())
}

fn next_completion<'pd>(
    cq: &CompletionQueue<'pd>,
    events: Option<&CompletionChannel<'_>>,
) -> Result<Completion<'pd>> {
    loop {
        if let Some(completion) = cq.poll()? {
            return Ok(completion);
        }
        match events {
            Some(events) if !cq.arm() => _ = events.wait(Duration::MAX)?,
            _ => std::thread::yield_now(),
        }
    }
}

/// The client's message number `round`. Each page starts with 0, which a stock server checks.
fn pattern(round: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(round.into()).fill(&mut bytes);
    bytes
        .iter_mut()
        .step_by(page_size())
        .for_each(|byte| *byte = 0);
    bytes
}

/// Checks the echo of message number `round`, or a client's message if that is `None`.
fn check(message: &Slice<'_>, len: u32, round: Option<u32>) -> Result<()> {
    let bytes = message.to_vec();
    ensure!(
        len as usize == bytes.len(),
        "got {len} bytes, not {}: -s differs",
        bytes.len()
    );
    match round {
        Some(round) => ensure!(
            bytes == pattern(round, bytes.len()),
            "echo {round} is corrupt"
        ),
        None => ensure!(
            bytes.iter().step_by(page_size()).all(|&byte| byte == 0),
            "a message is corrupt, or the client lacks -c"
        ),
    }
    Ok(())
}
