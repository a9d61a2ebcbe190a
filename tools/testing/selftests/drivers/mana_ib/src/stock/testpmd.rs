// SPDX-License-Identifier: GPL-2.0

//! An interactive `dpdk-testpmd` on one port.

use anyhow::{Context, Result};

use super::Process;
use crate::{system, Device};

const PROMPT: &str = "testpmd> ";
/// How each line starts that the forwarding thread prints about a packet.
const DUMP_STARTS: [&str; 3] = ["port 0/queue ", "  src=", "  ol_flags:"];

/// Removes those lines, which can land between any two letters of the prompt.
fn without_dumps(output: &str) -> String {
    let before_dump = |line: &str| {
        let start = DUMP_STARTS.iter().filter_map(|text| line.find(text)).min();
        line[..start.unwrap_or(line.len())].to_owned()
    };
    output.split_inclusive('\n').map(before_dump).collect()
}

/// A running `dpdk-testpmd`. It spins on a CPU only between the commands `start` and `stop`.
#[derive(Debug)]
pub struct Testpmd {
    /// The program itself.
    pub process: Process,
}

impl Testpmd {
    /// Takes the netdev of a port (from 1) down, and gives the port to DPDK.
    ///
    /// Hold [`crate::device::borrow_network`]'s guard to get the netdev back afterwards.
    pub fn start(device: &Device, port: u8, queues: u32, options: &str) -> Result<Self> {
        let adapter = device.adapter;
        super::take_down(adapter, port)?;
        let function = device.function.file_name().context("PCI address")?;
        let (function, mac) = (function.to_string_lossy(), Self::mac(device, port)?);
        let mut process = Process::start(
            adapter,
            &format!(
                "dpdk-testpmd -l 0-1 --no-huge -m 96 --no-shconf --no-telemetry \
                 --file-prefix mana{adapter}-{port} -a {function},mac={mac} -- \
                 -i --no-mlockall --no-flush-rx --total-num-mbufs=4096 \
                 --rxq={queues} --txq={queues} --rxd=128 --txd=128 {options}"
            ),
        )?;
        process.wait_until("the prompt", |p| Ok(p.output().contains(PROMPT)))?;
        let has_port = process.output().to_lowercase().contains(&mac);
        anyhow::ensure!(has_port, "no port:\n{}", process.transcript());
        Ok(Self { process })
    }

    /// The MAC address of a port (from 1).
    pub fn mac(device: &Device, port: u8) -> Result<String> {
        let adapter = device.adapter;
        let (beside, netdev) = (super::beside(adapter), super::netdev(adapter, port)?);
        let mac = system::run(&format!("{beside} cat /sys/class/net/{netdev}/address"))?;
        Ok(mac.trim().to_owned())
    }

    /// Types a command and returns what was printed up to the next prompt.
    pub fn ask(&mut self, command: &str) -> Result<String> {
        let start = self.process.output().len();
        self.process.type_line(command)?;
        let answer = |process: &Process| without_dumps(&process.output()[start..]);
        let answered = |process: &Process| Ok(answer(process).contains(PROMPT));
        self.process.wait_until(command, answered)?;
        Ok(answer(&self.process))
    }

    /// A counter of `show port xstats`, such as `rx_good_packets`.
    pub fn counter(&mut self, name: &str) -> Result<u64> {
        let counters = self.ask("show port xstats 0")?;
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok();
        let found = counters.lines().map(str::trim).find_map(value);
        found.with_context(|| format!("no {name} in:\n{counters}"))
    }

    /// Stops the port and waits for a clean exit.
    pub fn quit(mut self) -> Result<()> {
        self.process.type_line("quit")?;
        self.process.finish().map(drop)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_prompt_is_found_among_packet_dumps() {
        let output = "done\ntes  src=02:4D - x\n  ol_flags: A \n\
                      tport 0/queue 2: received 16 packets\npmd>   src=02:4D - y\n";
        assert_eq!(super::without_dumps(output), "done\ntestpmd> ");
    }
}
