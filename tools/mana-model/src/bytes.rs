// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reading and writing fields of untrusted buffers. Bytes past the end read as zero and ignore
//! writes, so a short buffer cannot cause a panic.

use std::ops::Range;

/// The part of `len` bytes at `at` that lies inside a buffer of `size` bytes.
fn clip(size: usize, at: usize, len: usize) -> Range<usize> {
    at.min(size)..at.saturating_add(len).min(size)
}

pub fn slice(buf: &[u8], at: usize, len: usize) -> &[u8] {
    &buf[clip(buf.len(), at, len)]
}

pub fn array<const N: usize>(buf: &[u8], at: usize) -> [u8; N] {
    let mut out = [0; N];
    put(&mut out, 0, slice(buf, at, N));
    out
}

pub fn put(buf: &mut [u8], at: usize, value: &[u8]) {
    let range = clip(buf.len(), at, value.len());
    let len = range.len();
    buf[range].copy_from_slice(&value[..len]);
}

/// A little-endian number of up to 8 bytes.
pub fn le(buf: &[u8], at: usize, len: usize) -> u64 {
    u64::from_le_bytes(array(slice(buf, at, len), 0))
}

pub fn put_le(buf: &mut [u8], at: usize, len: usize, value: u64) {
    put(buf, at, slice(&value.to_le_bytes(), 0, len));
}

pub fn byte(buf: &[u8], at: usize) -> u8 {
    buf.get(at).copied().unwrap_or(0)
}

pub fn le32(buf: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array(buf, at))
}

pub fn be16(buf: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(buf, at))
}

pub fn be32(buf: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(buf, at))
}

/// The device takes MACs and IP addresses last byte first.
pub fn reversed<const N: usize>(buf: &[u8], at: usize) -> [u8; N] {
    let mut out = array(buf, at);
    out.reverse();
    out
}

pub fn bit(word: u32, index: u32) -> bool {
    word >> index & 1 == 1
}
