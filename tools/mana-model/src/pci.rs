// SPDX-License-Identifier: MIT OR Apache-2.0

//! The PCI function: configuration space and MSI-X.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;

use crate::bytes;

pub const CONFIG_SIZE: usize = 4096;
pub const BAR0_SIZE: u64 = 16 << 20;
/// Holds the MSI-X table and pending bits, which QEMU emulates.
pub const BAR4_SIZE: u64 = 0x4000;
pub const VECTORS: u32 = 32;

const MSIX: usize = 0x40;
const EXPRESS: usize = 0x60;
const DEVICE_CONTROL: usize = EXPRESS + 8;
const INITIATE_FLR: u64 = 1 << 15;
const MEMORY_64: u64 = 4;

/// Offset, size, initial value and writable bits.
const REGISTERS: &[(usize, usize, u64, u64)] = &[
    (0x00, 4, 0x00ba_1414, 0),
    (0x04, 2, 0, 0x0546),      // Command
    (0x06, 2, 0x10, 0),        // Status: there are capabilities
    (0x08, 4, 0x0200_0001, 0), // Ethernet controller, revision 1
    (0x10, 8, MEMORY_64, !(BAR0_SIZE - 1)),
    (0x20, 8, MEMORY_64, !(BAR4_SIZE - 1)),
    (0x2c, 4, 0x00b9_1414, 0),
    (0x34, 1, MSIX as u64, 0),
    (MSIX, 2, 0x11 | (EXPRESS as u64) << 8, 0),
    (MSIX + 2, 2, VECTORS as u64 - 1, 0xc000),
    (MSIX + 4, 4, 4, 0),          // The table starts BAR 4
    (MSIX + 8, 4, 0x2000 | 4, 0), // and the pending bits follow
    (EXPRESS, 4, 0x0002_0010, 0), // Version 2 endpoint
    (EXPRESS + 4, 4, 1 << 28, 0), // It supports function-level reset
    (DEVICE_CONTROL, 2, 0, 0x7fff),
];

pub struct ConfigSpace {
    values: Vec<u8>,
    writable: Vec<u8>,
}

impl Default for ConfigSpace {
    fn default() -> Self {
        let (mut values, mut writable) = (vec![0; CONFIG_SIZE], vec![0; CONFIG_SIZE]);
        for &(at, size, value, mask) in REGISTERS {
            bytes::put_le(&mut values, at, size, value);
            bytes::put_le(&mut writable, at, size, mask);
        }
        Self { values, writable }
    }
}

impl ConfigSpace {
    pub fn read(&self, at: usize, buf: &mut [u8]) {
        bytes::put(buf, 0, bytes::slice(&self.values, at, buf.len()));
    }

    /// Returns whether the write asks for a function-level reset.
    pub fn write(&mut self, at: usize, data: &[u8]) -> bool {
        let registers = self.values.iter_mut().zip(&self.writable).skip(at);
        for ((value, mask), new) in registers.zip(data) {
            *value = *value & !mask | new & mask;
        }
        at == DEVICE_CONTROL && bytes::le(data, 0, 2) & INITIATE_FLR != 0
    }
}

#[derive(Default)]
pub struct Interrupts {
    eventfds: BTreeMap<u32, File>,
    /// Raised while QEMU was replacing the vector's eventfd.
    pending: BTreeSet<u32>,
}

impl Interrupts {
    pub fn connect(&mut self, vector: u32, eventfd: Option<File>) {
        match eventfd {
            Some(eventfd) => self.eventfds.insert(vector, eventfd),
            None => self.eventfds.remove(&vector),
        };
        if self.pending.remove(&vector) {
            self.raise(vector);
        }
    }

    pub fn raise(&mut self, vector: u32) {
        let eventfd = self.eventfds.get_mut(&vector);
        if eventfd.is_none_or(|eventfd| eventfd.write_all(&1u64.to_ne_bytes()).is_err()) {
            self.pending.insert(vector);
        }
    }
}
