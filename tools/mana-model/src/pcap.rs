// SPDX-License-Identifier: MIT OR Apache-2.0

//! A capture of the wire, in the classic pcap format.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

const MAGIC: u32 = 0xa1b2_c3d4;
const VERSION_2_4: u32 = 0x0004_0002;
const SNAP_LENGTH: u32 = 1 << 18;
const ETHERNET: u32 = 1;

pub struct Pcap(BufWriter<File>);

impl Pcap {
    pub fn new(file: File) -> io::Result<Self> {
        let mut pcap = Self(BufWriter::new(file));
        pcap.words(&[MAGIC, VERSION_2_4, 0, 0, SNAP_LENGTH, ETHERNET])?;
        Ok(pcap)
    }

    fn words(&mut self, words: &[u32]) -> io::Result<()> {
        words
            .iter()
            .try_for_each(|word| self.0.write_all(&word.to_le_bytes()))
    }

    pub fn record(&mut self, frame: &[u8]) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let len = frame.len() as u32;
        self.words(&[time.as_secs() as u32, time.subsec_micros(), len, len])?;
        self.0.write_all(frame)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
