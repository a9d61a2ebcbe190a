// SPDX-License-Identifier: MIT OR Apache-2.0

//! Guest memory, and the DMA regions that describe parts of it.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap,
};

pub const PAGE_SHIFT: u32 = 12;
/// The most page addresses that one adapter stores: 64 GiB in small pages.
const MAX_PAGES: u64 = 1 << 24;

/// An access outside guest memory, or outside a region.
#[derive(Debug)]
pub struct BadAddress(pub u64);

#[derive(Default)]
pub struct GuestMemory(GuestMemoryMmap);

impl GuestMemory {
    pub fn map(&mut self, address: u64, size: u64, file: File, offset: u64) -> io::Result<()> {
        let file = Some(FileOffset::new(file, offset));
        let region = GuestRegionMmap::from_range(GuestAddress(address), size as usize, file)
            .map_err(io::Error::other)?;
        self.0 = self
            .0
            .insert_region(Arc::new(region))
            .map_err(io::Error::other)?;
        Ok(())
    }

    /// Ranges that were never mapped, because they came without a file, are ignored.
    pub fn unmap(&mut self, address: u64, size: u64) {
        if let Ok((rest, _)) = self.0.remove_region(GuestAddress(address), size) {
            self.0 = rest;
        }
    }

    pub fn contains(&self, address: u64, len: u64) -> bool {
        address.checked_add(len).is_some()
            && self.0.check_range(GuestAddress(address), len as usize)
    }

    pub fn read(&self, address: u64, buf: &mut [u8]) -> Result<(), BadAddress> {
        self.0
            .read_slice(buf, GuestAddress(address))
            .map_err(|_| BadAddress(address))
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), BadAddress> {
        self.0
            .write_slice(data, GuestAddress(address))
            .map_err(|_| BadAddress(address))
    }
}

/// Bounds the host memory that an adapter's page lists take.
#[derive(Default)]
pub struct PageBudget(Arc<AtomicU64>);

/// A share of a [`PageBudget`], given back when dropped.
pub struct PageClaim {
    used: Arc<AtomicU64>,
    pages: u64,
}

impl PageBudget {
    pub fn claim(&self, pages: u64) -> Option<PageClaim> {
        let before = self.0.fetch_add(pages, Ordering::Relaxed);
        let claim = PageClaim {
            used: self.0.clone(),
            pages,
        };
        (before + pages <= MAX_PAGES).then_some(claim)
    }
}

impl Drop for PageClaim {
    fn drop(&mut self) {
        self.used.fetch_sub(self.pages, Ordering::Relaxed);
    }
}

/// `length` bytes that start `offset` bytes into a list of equal pages.
pub struct Region {
    pub pages: Vec<u64>,
    pub page_shift: u32,
    pub offset: u64,
    pub length: u64,
    /// The command that made it.
    pub seq: u64,
    pub claim: Option<PageClaim>,
}

impl Region {
    pub fn single_page(address: u64) -> Self {
        Self {
            pages: vec![address],
            page_shift: PAGE_SHIFT,
            offset: 0,
            length: 1 << PAGE_SHIFT,
            seq: 0,
            claim: None,
        }
    }

    pub fn page_size(&self) -> u64 {
        1 << self.page_shift
    }

    pub fn missing_pages(&self) -> u64 {
        let expected = self.claim.as_ref().map_or(0, |claim| claim.pages);
        expected.saturating_sub(self.pages.len() as u64)
    }

    /// The guest address and length of each piece of `len` bytes at `at`, as far as the region
    /// reaches.
    pub fn spans(&self, at: u64, len: u64) -> impl Iterator<Item = (u64, u64)> {
        let end = self.offset + at.saturating_add(len).min(self.length);
        let mut position = self.offset.saturating_add(at);
        std::iter::from_fn(move || {
            let page = self.pages.get((position >> self.page_shift) as usize)?;
            let within = position & (self.page_size() - 1);
            let len = (self.page_size() - within).min(end.checked_sub(position)?);
            position += len;
            (len > 0).then_some((page + within, len))
        })
    }

    pub fn read(&self, memory: &GuestMemory, at: u64, buf: &mut [u8]) -> Result<(), BadAddress> {
        let mut done = 0;
        for (address, len) in self.spans(at, buf.len() as u64) {
            memory.read(address, &mut buf[done..][..len as usize])?;
            done += len as usize;
        }
        (done == buf.len()).then_some(()).ok_or(BadAddress(at))
    }

    pub fn write(&self, memory: &GuestMemory, at: u64, data: &[u8]) -> Result<(), BadAddress> {
        let mut done = 0;
        for (address, len) in self.spans(at, data.len() as u64) {
            memory.write(address, &data[done..][..len as usize])?;
            done += len as usize;
        }
        (done == data.len()).then_some(()).ok_or(BadAddress(at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_follow_the_offset_and_stop_at_the_end() {
        let region = Region {
            pages: vec![0x9000, 0x3000, 0x7000],
            offset: 0xff0,
            length: 0x1020,
            ..Region::single_page(0)
        };
        let spans: Vec<_> = region.spans(8, u64::MAX).collect();
        assert_eq!(spans, [(0x9ff8, 8), (0x3000, 0x1000), (0x7000, 0x10)]);
        assert_eq!(region.spans(0x1020, 1).count(), 0);
        assert_eq!(region.spans(u64::MAX, 1).count(), 0);
    }
}
