// SPDX-License-Identifier: MIT OR Apache-2.0

//! The adapters together, and the wire between them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::adapter::Adapter;
use crate::args::Args;
use crate::bytes::array;
use crate::engine::Frame;
use crate::fault::PacketFault;
use crate::net::Mac;
use crate::pcap::Pcap;
use crate::roce;
use crate::settings::AdapterSpec;

const REORDER_DELAY: Duration = Duration::from_millis(10);

/// Adapters on a wire. Each call returns once everything that it set off has happened, except
/// what waits for [`Model::tick`].
///
/// Methods that take the number of an adapter panic if there is no such adapter.
pub struct Model {
    pub(crate) adapters: Vec<Adapter>,
    pcap: Option<Pcap>,
    trace: Option<BufWriter<File>>,
    /// For each adapter, the first command that is not in the trace file.
    traced: Vec<u64>,
    output_error: Option<io::Error>,
}

impl Model {
    /// Makes one adapter for each of the first 256 `specs`. Their sockets are not used.
    pub fn new(specs: &[AdapterSpec]) -> Self {
        let adapters = (0..=u8::MAX).zip(specs);
        Self {
            adapters: adapters
                .map(|(index, spec)| Adapter::new(index, spec))
                .collect(),
            pcap: None,
            trace: None,
            traced: vec![0; specs.len()],
            output_error: None,
        }
    }

    /// Writes every command to `file`, one JSON object a line.
    pub fn trace_to(&mut self, file: File) {
        self.trace = Some(BufWriter::new(file));
    }

    /// Writes every frame to `file`, as a pcap.
    pub fn capture_to(&mut self, file: File) -> io::Result<()> {
        self.pcap = Some(Pcap::new(file)?);
        Ok(())
    }

    /// Lets an adapter reach `size` bytes of `file`, from `offset`, at the bus address `address`.
    pub fn map(
        &mut self,
        adapter: usize,
        address: u64,
        size: u64,
        file: File,
        offset: u64,
    ) -> io::Result<()> {
        self.adapters[adapter]
            .engine
            .memory
            .map(address, size, file, offset)
    }

    /// Writes to an adapter's registers or doorbells.
    pub fn write_bar0(&mut self, adapter: usize, offset: u64, data: &[u8]) {
        self.adapters[adapter].write_bar0(offset, data);
        self.settle();
    }

    /// Answers one control request, `<tag> <verb> [key=value ...]`.
    pub fn control(&mut self, line: &str) -> Value {
        let mut words = line.split_whitespace();
        let tag = words.next().unwrap_or_default();
        match self.request(words.next().unwrap_or_default(), words) {
            Ok(answer) => json!({"tag": tag, "ok": answer}),
            Err(error) => json!({"tag": tag, "error": error}),
        }
    }

    /// Carries out a control verb with its `key=value` arguments.
    pub fn request<'a>(
        &mut self,
        verb: &str,
        words: impl Iterator<Item = &'a str>,
    ) -> Result<Value, String> {
        let mut args = Args::parse(words)?;
        let index: usize = args.number("adapter")?.unwrap_or(0);
        let adapter = self.adapters.get_mut(index);
        let adapter = adapter.ok_or_else(|| format!("there is no adapter {index}"))?;
        let answer = adapter.control(index, verb, args);
        self.settle();
        answer
    }

    /// Sets the time from which new timers count.
    pub fn set_time(&mut self, now: Instant) {
        for adapter in &mut self.adapters {
            adapter.engine.now = now;
        }
    }

    /// When [`Model::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.adapters
            .iter()
            .filter_map(Adapter::next_deadline)
            .min()
    }

    /// Sets the time and runs the timers that are due.
    pub fn tick(&mut self, now: Instant) {
        self.set_time(now);
        for index in 0..self.adapters.len() {
            let adapter = &mut self.adapters[index];
            adapter.tick();
            if let Some((frame, _)) = adapter.held_frame.take_if(|(_, until)| *until <= now) {
                self.carry(index, &frame);
            }
        }
        self.settle();
    }

    /// Takes the findings that are left, as text. Fails if the trace or the capture is incomplete.
    pub fn finish(&mut self) -> io::Result<Vec<String>> {
        self.write_output();
        if let Some(error) = self.output_error.take() {
            return Err(error);
        }
        let mut lines = Vec::new();
        for (index, adapter) in self.adapters.iter_mut().enumerate() {
            let findings = adapter.engine.findings.take().into_iter();
            lines.extend(findings.map(|finding| format!("adapter {index}: finding: {finding}")));
        }
        Ok(lines)
    }

    /// Runs send queues and delivers frames until nothing is left to do.
    fn settle(&mut self) {
        let mut busy = true;
        while std::mem::take(&mut busy) {
            for index in 0..self.adapters.len() {
                busy |= self.adapters[index].run_one_queue();
                while let Some(frame) = self.adapters[index].engine.outbox.pop_front() {
                    self.send(index, frame);
                    busy = true;
                }
            }
        }
        self.write_output();
    }

    /// The files are kept current, since the model may be killed along with a hung guest.
    fn write_output(&mut self) {
        let written = self
            .write_trace()
            .and(self.pcap.as_mut().map_or(Ok(()), Pcap::flush));
        self.note(written);
    }

    fn write_trace(&mut self) -> io::Result<()> {
        let Some(file) = &mut self.trace else {
            return Ok(());
        };
        for (index, (adapter, next)) in self.adapters.iter().zip(&mut self.traced).enumerate() {
            for record in adapter
                .trace
                .since(std::mem::replace(next, adapter.trace.next_seq))
            {
                writeln!(file, "{}", record.to_json(index))?;
            }
        }
        file.flush()
    }

    fn note(&mut self, result: io::Result<()>) {
        self.output_error = self.output_error.take().or(result.err());
    }

    /// Puts a frame on the wire, subject to the sender's faults.
    fn send(&mut self, from: usize, mut frame: Frame) {
        let adapter = &mut self.adapters[from];
        let is_roce = roce::headers(&frame.bytes).is_some();
        adapter.stats.frames.bump("out");
        adapter.stats.frames.add("roce_out", is_roce.into());
        let held = adapter.held_frame.take();
        match adapter.faults.on_packet(is_roce) {
            Some(PacketFault::Drop) => adapter.stats.frames.bump("dropped"),
            Some(PacketFault::Reorder) => {
                adapter.held_frame = Some((frame, adapter.engine.now + REORDER_DELAY));
            }
            Some(PacketFault::Duplicate) => (0..2).for_each(|_| self.carry(from, &frame)),
            Some(PacketFault::Corrupt) => {
                // The byte before a RoCE packet's CRC.
                if let Some(byte) = frame.bytes.iter_mut().nth_back(4) {
                    *byte ^= 1;
                }
                self.carry(from, &frame);
            }
            None => self.carry(from, &frame),
        }
        if let Some((frame, _)) = held {
            self.carry(from, &frame);
        }
    }

    /// Hands a frame to everyone that it is addressed to.
    fn carry(&mut self, from: usize, frame: &Frame) {
        let bytes = &frame.bytes[..];
        let on_wire = self.adapters[from].link_up;
        if !on_wire {
            self.adapters[from].stats.frames.bump("dropped");
        } else if let Some(pcap) = &mut self.pcap {
            let written = pcap.record(bytes);
            self.note(written);
        }
        let (dest, roce): (Mac, _) = (array(bytes, 0), roce::headers(bytes));
        for (index, adapter) in self.adapters.iter_mut().enumerate() {
            if adapter.resetting || index != from && !(on_wire && adapter.link_up) {
                continue;
            }
            if let Some(ip) = roce.as_ref().filter(|ip| adapter.claims_roce(bytes, ip)) {
                let taken = adapter.receive_roce(bytes, ip);
                adapter.count_arrival(true, taken);
                continue;
            }
            for port in 0..adapter.ports.len() {
                let is_sender = index == from && frame.port == Some(port);
                if on_wire && !is_sender && (dest[0] & 1 == 1 || dest == adapter.ports[port].mac) {
                    let taken = adapter.receive_ethernet(port, bytes);
                    adapter.count_arrival(roce.is_some(), taken);
                }
            }
        }
    }
}

impl Adapter {
    fn count_arrival(&mut self, is_roce: bool, taken: bool) {
        self.stats.frames.bump(if taken { "in" } else { "dropped" });
        self.stats.frames.add("roce_in", (is_roce && taken).into());
    }
}
