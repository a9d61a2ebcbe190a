// SPDX-License-Identifier: GPL-2.0

//! The stock `dpdk-testpmd` on the raw Ethernet devices.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::process::ExitCode;

use mana_selftests::ktap::{self, Test};
use mana_selftests::stock::{self, Testpmd};
use mana_selftests::system::{self, PATIENCE};
use mana_selftests::{device, Context, Device, Result, Snapshot};

const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];
/// The Ethernet, IPv4 and UDP headers.
const HEADER_BYTES: usize = 42;
const KEY_BYTES: usize = 40;

/// The Toeplitz hash: for each set bit of the input, the 32 bits of the key that start there.
fn toeplitz(key: &[u8], input: &[u8]) -> u32 {
    let bit = |bytes: &[u8], index: usize| u32::from(bytes[index / 8] >> (7 - index % 8) & 1);
    let window = |start: usize| (start..start + 32).fold(0, |bits, i| bits << 1 | bit(key, i));
    let set_bits = (0..input.len() * 8).filter(|&index| bit(input, index) == 1);
    set_bits.map(window).fold(0, |hash, bits| hash ^ bits)
}

/// A receiver's steering. The driver repeats the queues in order to fill the device's table.
struct Steering {
    key: Vec<u8>,
    queues: u32,
}

impl Steering {
    /// Gives the port a key of our own, so that a driver that loses or reverses it is caught.
    fn configure(testpmd: &mut Testpmd, queues: u32) -> Result<Self> {
        let byte = |index: usize| (index * index * 29 + index * 151 + 77) as u8;
        let key: Vec<u8> = (0..KEY_BYTES).map(byte).collect();
        let digits: Vec<String> = key.iter().map(|byte| format!("{byte:02x}")).collect();
        let digits = digits.concat();
        testpmd.ask("port stop 0")?;
        testpmd.ask(&format!("port config 0 rss-hash-key ipv4-udp {digits}"))?;
        testpmd.ask("port start 0")?;
        // testpmd dumps each packet that it receives.
        testpmd.ask("set verbose 1")?;
        Ok(Self { key, queues })
    }

    fn queue(&self, from: SocketAddrV4, to: SocketAddrV4) -> u32 {
        let addresses = [from.ip().octets(), to.ip().octets()].concat();
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
        toeplitz(&self.key, &[addresses, ports].concat()) % self.queues
    }
}

/// The queue of each IPv4 packet of that length that testpmd has dumped.
fn arrivals(testpmd: &Testpmd, length: usize) -> Vec<u32> {
    let queue = |dump: &str| {
        let (_, rest) = dump.split_once("Receive queue=0x")?;
        u32::from_str_radix(rest.split_whitespace().next()?, 16).ok()
    };
    let output = testpmd.process.output();
    let ours = format!("type=0x0800 - length={length} ");
    output.split(&ours).skip(1).filter_map(queue).collect()
}

/// The packets that each live send queue of an adapter has sent.
fn sent_by_queue(device: &Device) -> Result<Vec<u64>> {
    let queues = device.model()?.objects("wqs")?;
    let send_queues = queues.iter().filter(|queue| queue["type"] == "sq");
    send_queues
        .map(|queue| queue["packets"].as_u64().context("packets"))
        .collect()
}

/// Runs `traffic`, after which both netdevs must work again and nothing may be left behind.
fn with_ports(traffic: impl FnOnce(&[Device; 2]) -> Result<()>) -> Result<()> {
    let network = device::borrow_network()?;
    let devices = [Device::ethernet(0)?, Device::ethernet(1)?];
    let models = [devices[0].model()?, devices[1].model()?];
    Snapshot::around(&models, || {
        traffic(&devices)?;
        drop(network);
        system::run(&format!("ping -c 1 -w 60 {}", ADDRESSES[1])).map(drop)
    })
}

/// Two testpmds each send one burst on every queue, and receive the other's.
fn testpmd_to_testpmd(queues: u32) -> Result<()> {
    const BURST: u32 = 16;
    const LENGTH: usize = 200;
    let ends = [0, 1].map(|side| SocketAddrV4::new(ADDRESSES[side], 7000 + side as u16));
    let total = u64::from(BURST * queues);

    with_ports(|devices| {
        // The first testpmd must not count the neighbour discovery of the other's netdev.
        stock::take_down(devices[1].adapter, 1)?;
        let mut sides = Vec::new();
        for (side, device) in devices.iter().enumerate() {
            let (from, to) = (ends[side], ends[1 - side]);
            let options = format!(
                "--forward-mode=rxonly --burst={BURST} --txpkts={LENGTH} --eth-peer=0,{} \
                 --tx-ip={},{} --tx-udp={},{}",
                Testpmd::mac(&devices[1 - side], 1)?,
                from.ip(),
                to.ip(),
                from.port(),
                to.port(),
            );
            let mut testpmd = Testpmd::start(device, 1, queues, &options)?;
            let queue = Steering::configure(&mut testpmd, queues)?.queue(to, from);
            sides.push((testpmd, queue));
        }
        for (testpmd, _) in &mut sides {
            testpmd.ask("start tx_first")?;
        }
        for (testpmd, _) in &mut sides {
            let waited = system::wait_for("the packets", || {
                Ok(testpmd.counter("rx_good_packets")? >= total)
            });
            waited.with_context(|| testpmd.process.transcript())?;
            testpmd.ask("stop")?;
        }
        for ((mut testpmd, queue), device) in sides.into_iter().zip(devices) {
            // DPDK counts a burst as sent only during the next one, so ask the device.
            assert_eq!(
                sent_by_queue(device)?,
                vec![u64::from(BURST); queues as usize]
            );
            assert_eq!(testpmd.counter("rx_good_packets")?, total);
            assert_eq!(arrivals(&testpmd, LENGTH), vec![queue; total as usize]);
            testpmd.quit()?;
        }
        Ok(())
    })
}

/// testpmd echoes many flows from the first adapter's netdev, each on the queue it arrived on.
fn flows_follow_the_hash(queues: u32) -> Result<()> {
    const FLOWS: u16 = 32;
    with_ports(|[sender, echo]| {
        let (netdev, mac) = (stock::netdev(sender.adapter, 1)?, Testpmd::mac(echo, 1)?);
        let mut testpmd = Testpmd::start(echo, 1, queues, "--forward-mode=5tswap")?;
        let steering = Steering::configure(&mut testpmd, queues)?;
        // testpmd does not answer ARP. The entry lapses by itself.
        system::run(&format!(
            "ip neighbour replace {} lladdr {mac} dev {netdev} nud reachable",
            ADDRESSES[1]
        ))?;
        testpmd.ask("start")?;

        let from = SocketAddrV4::new(ADDRESSES[0], 7000);
        let socket = UdpSocket::bind(from)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut predictions = Vec::new();
        for flow in 0..FLOWS {
            let to = SocketAddrV4::new(ADDRESSES[1], 9000 + 37 * flow);
            // The dump shows no ports, so the length names the flow.
            let payload: Vec<u8> = (0..600 + flow).map(|i| (i * 7 + flow) as u8).collect();
            socket.send_to(&payload, to)?;
            let mut reply = [0; 2048];
            let received = socket.recv_from(&mut reply);
            let (length, source) = received.with_context(|| testpmd.process.transcript())?;
            assert_eq!((&reply[..length], source), (&payload[..], to.into()));
            predictions.push((HEADER_BYTES + length, steering.queue(from, to)));
        }
        testpmd.ask("stop")?;

        for &(length, queue) in &predictions {
            assert_eq!(arrivals(&testpmd, length), [queue], "length {length}");
        }
        let used: BTreeSet<u32> = predictions.iter().map(|&(_, queue)| queue).collect();
        assert_eq!(used.len(), queues as usize, "the flows miss a queue");
        testpmd.quit()
    })
}

fn main() -> ExitCode {
    ktap::run(vec![
        Test::new("testpmd_to_testpmd_1_queue", || testpmd_to_testpmd(1)),
        Test::new("testpmd_to_testpmd_4_queues", || testpmd_to_testpmd(4)),
        Test::new("flows_follow_the_hash", || flows_follow_the_hash(4)),
    ])
}

#[cfg(test)]
mod tests {
    /// The first IPv4 case of Microsoft's RSS verification suite.
    #[test]
    fn toeplitz_matches_the_published_vector() {
        let key = 0x6d5a56da_255b0ec2_4167253d_43a38fb0_u128.to_be_bytes();
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(&key, &input), 0x51cc_c178);
    }
}
