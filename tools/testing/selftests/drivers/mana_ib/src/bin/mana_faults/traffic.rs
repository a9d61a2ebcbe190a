// SPDX-License-Identifier: GPL-2.0

//! Traffic between the two adapters, with every byte checked.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use mana_selftests::stock::{self, in_peer_namespace, Process, Testpmd, PEER_NAMESPACE};
use mana_selftests::system::{self, PATIENCE};
use mana_selftests::{bail, ensure, skip, Context as _, Device, Result};
use mana_verbs::*;

/// Makes the program act as [`RcTraffic`]'s process.
pub const RC_PEER_ARGUMENT: &str = "--rc-traffic";

const FLOWING: &str = "flowing";
const MESSAGE_BYTES: usize = 3000;
const PAUSE: Duration = Duration::from_millis(10);
/// No netdev has this address. DPDK answers for it, on the first adapter's second port.
const DPDK_ADDRESS: &str = "192.0.2.77";

/// Brings the network up and fails unless the peer answers.
pub fn expect_ping() -> Result<()> {
    crate::rig::restore_network()?;
    system::run("ping -c 1 -w 30 192.0.2.2").map(drop)
}

/// Bytes that no other seed gives.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// An adapter's RoCE device, and its IPv4 GID.
pub struct Host {
    pub context: Context,
    gid: (u8, IpAddr),
}

impl Host {
    pub fn open(adapter: u32) -> Result<Self> {
        let device = Device::roce(adapter)?;
        Ok(Self {
            gid: device.gid(true)?,
            context: Context::open(&device.name)?,
        })
    }

    /// Connects `qp`, one of this host's, to QP number `qp_number` of `peer`.
    pub fn connect(&self, qp: &mut QueuePair<'_, '_>, peer: &Host, qp_number: u32) -> Result<()> {
        let IpAddr::V4(address) = peer.gid.1 else {
            bail!("not an IPv4 GID");
        };
        let endpoint = Endpoint {
            gid: address.to_ipv6_mapped(),
            qp_number,
            psn: 0,
        };
        qp.init(1, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(qp.connect(&Connection::new(self.gid.0, 0, endpoint))?)
    }
}

/// Registers fresh memory that anyone may read and write.
pub fn register<'pd>(pd: &'pd ProtectionDomain<'_>, bytes: usize) -> Result<Slice<'pd>> {
    let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
    Ok(pd.register(Buffer::new(bytes)?, access)?.into_slice())
}

/// Waits for a request to succeed, for as long as `keep_waiting` allows, and returns its buffer.
pub fn complete<'pd>(
    cq: &CompletionQueue<'pd>,
    mut keep_waiting: impl FnMut() -> Result<()>,
) -> Result<Slice<'pd>> {
    let start = std::time::Instant::now();
    loop {
        if let Some(mut completion) = cq.poll()? {
            ensure!(completion.status == Status::Success, completion.status);
            return completion.buffers.pop().context("no buffer");
        }
        ensure!(start.elapsed() < PATIENCE, "no completion");
        keep_waiting()?;
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Posts one request and waits for its buffer.
pub fn perform<'pd>(
    (qp, cq): (&mut QueuePair<'_, 'pd>, &CompletionQueue<'pd>),
    operation: Operation,
    buffer: Slice<'pd>,
    keep_waiting: impl FnMut() -> Result<()>,
) -> Result<Slice<'pd>> {
    let posted = qp.post_send([SendRequest::new(0, operation, [buffer])]);
    posted.map_err(Error::from)?;
    complete(cq, keep_waiting)
}

/// Writes to the second adapter and reads back, until the first adapter's device is taken away.
pub fn be_the_rc_peers() -> ExitCode {
    match exchange() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn exchange() -> Result<()> {
    let (near, far) = (Host::open(0)?, Host::open(1)?);
    let (near_pd, far_pd) = (near.context.alloc_pd()?, far.context.alloc_pd()?);
    let cq = near.context.create_cq(16, None)?;
    let far_cq = far.context.create_cq(16, None)?;
    let mut qp = near_pd.create_qp(&cq, &cq, &QpConfig::default())?;
    let mut far_qp = far_pd.create_qp(&far_cq, &far_cq, &QpConfig::default())?;
    near.connect(&mut qp, &far, far_qp.number())?;
    far.connect(&mut far_qp, &near, qp.number())?;
    let target = register(&far_pd, MESSAGE_BYTES)?;
    let mut buffer = register(&near_pd, MESSAGE_BYTES)?;

    let is_gone = |wait| -> Result<bool> {
        while let Some(event) = near.context.next_event(wait)? {
            if event == Event::DeviceFatal {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let mut gone = false;
    for seed in 0.. {
        let mut while_present = || {
            gone = is_gone(Duration::ZERO)?;
            ensure!(!gone, "the device has gone");
            Ok(())
        };
        let message = pattern(seed, MESSAGE_BYTES);
        buffer.write(0, &message);
        let [write, read] = [Operation::Write, Operation::Read].map(|to| to(target.remote()));
        let round_trip = perform((&mut qp, &cq), write, buffer, &mut while_present);
        let round_trip = round_trip.and_then(|mut buffer| {
            buffer.write(0, &[0; MESSAGE_BYTES]);
            perform((&mut qp, &cq), read, buffer, &mut while_present)
        });
        buffer = match round_trip {
            Ok(buffer) => buffer,
            // A request may fail before the event that says why.
            Err(_) if gone || is_gone(PATIENCE)? => break,
            Err(error) => return Err(error.context("and no DEVICE_FATAL came")),
        };
        ensure!(target.to_vec() == message, "write {seed} is corrupt");
        ensure!(buffer.to_vec() == message, "read {seed} is corrupt");
        if seed == 0 {
            println!("{FLOWING}");
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// A process that exchanges RC traffic. Dropping it is a `kill -9`.
pub struct RcTraffic(Process);

impl RcTraffic {
    /// Returns once a message has gone there and back.
    pub fn start() -> Result<Self> {
        let program = std::env::current_exe()?;
        let mut process = Process::start(0, &format!("{} {RC_PEER_ARGUMENT}", program.display()))?;
        process.wait_until("RC traffic", |process| {
            Ok(process.output().contains(FLOWING))
        })?;
        Ok(Self(process))
    }

    /// Fails if the traffic has ended.
    pub fn expect_flowing(&mut self) -> Result<()> {
        ensure!(self.0.status()?.is_none(), self.0.transcript());
        Ok(())
    }

    /// Fails unless the process is told that its device has gone, having seen no corrupt byte.
    pub fn expect_device_fatal(self) -> Result<()> {
        self.0.finish().map(drop)
    }
}

/// Stock `dpdk-testpmd`, which reflects the peer's datagrams.
pub struct DpdkTraffic {
    testpmd: Option<Testpmd>,
    echoes: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    sender: JoinHandle<Result<()>>,
}

impl DpdkTraffic {
    /// Tells the peer where DPDK will be: on the first adapter's second port, since a port serves
    /// either RoCE or DPDK.
    pub fn introduce() -> Result<()> {
        let device = Device::ethernet(0)?;
        if device.port_count() < 2 {
            skip!("needs an adapter with two ports");
        }
        let mac = Testpmd::mac(&device, 2)?;
        let peer = stock::netdev(1, 1)?;
        system::run(&format!(
            "ip -n {PEER_NAMESPACE} neighbour replace {DPDK_ADDRESS} lladdr {mac} dev {peer}"
        ))?;
        Ok(())
    }

    /// Returns once a datagram has gone there and back.
    ///
    /// Forwarding keeps a CPU spinning, so whatever else must start does so in `meanwhile`.
    pub fn start<T>(meanwhile: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let socket = in_peer_namespace(|| Ok(UdpSocket::bind("192.0.2.2:0")?))?;
        let mut testpmd = Testpmd::start(&Device::ethernet(0)?, 2, 1, "--forward-mode=5tswap")?;
        let started = meanwhile()?;
        testpmd.ask("start")?;

        let (echoes, stop) = (Arc::default(), Arc::default());
        let shared = (Arc::clone(&echoes), Arc::clone(&stop));
        let traffic = Self {
            testpmd: Some(testpmd),
            echoes,
            stop,
            sender: std::thread::spawn(move || send_datagrams(&socket, &shared.0, &shared.1)),
        };
        traffic.await_echo()?;
        Ok((traffic, started))
    }

    /// Waits until another datagram has come back, or one has come back changed.
    pub fn await_echo(&self) -> Result<()> {
        let before = self.echoes.load(Ordering::Relaxed);
        system::wait_for("a datagram from DPDK", || {
            Ok(self.echoes.load(Ordering::Relaxed) > before || self.sender.is_finished())
        })
    }

    /// Kills DPDK while the datagrams still come.
    pub fn kill(&mut self) {
        self.testpmd = None;
    }

    /// Kills DPDK, and fails if any datagram came back changed.
    pub fn finish(mut self) -> Result<()> {
        self.kill();
        self.stop.store(true, Ordering::Relaxed);
        self.sender.join().expect("a panic")
    }
}

fn send_datagrams(socket: &UdpSocket, echoes: &AtomicU64, stop: &AtomicBool) -> Result<()> {
    const LENGTH: usize = 1000;
    let datagram = |seed: u64| [&seed.to_le_bytes()[..], &pattern(seed, LENGTH)].concat();
    socket.connect((DPDK_ADDRESS, 9))?;
    socket.set_nonblocking(true)?;
    let mut echo = [0; 2 * LENGTH];
    for seed in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        socket.send(&datagram(seed))?;
        std::thread::sleep(3 * PAUSE);
        loop {
            let echo = match socket.recv(&mut echo) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                length => &echo[..length?],
            };
            let sent = u64::from_le_bytes(*echo.first_chunk().context("a short datagram")?);
            ensure!(echo == datagram(sent), "datagram {sent} is corrupt");
            echoes.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}
