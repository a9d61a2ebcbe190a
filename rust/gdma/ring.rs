// SPDX-License-Identifier: GPL-2.0

//! The memory of the kernel's own queues.

use crate::{
    record::Memory,
    Device,
    DEVICE_PAGE_SIZE, //
};
use kernel::{
    dma::Coherent,
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc, //
};

/// Zeroed memory shared with the device, in which positions wrap around.
///
/// It is made of single pages, so a large ring does not depend on unfragmented memory.
///
/// # Invariants
///
/// The size is `mask + 1`, a power of two. Every page has the smaller of it and `PAGE_SIZE` bytes.
pub struct Ring {
    pages: KVVec<Coherent<[u64]>>,
    mask: usize,
}

impl Ring {
    /// Allocates at least `bytes`, rounded up to a power of two and to a device page.
    pub fn new(device: &Device, bytes: u32) -> Result<Arc<Self>> {
        let size =
            (bytes.checked_next_power_of_two().ok_or(EINVAL)? as usize).max(DEVICE_PAGE_SIZE);
        let words = size.min(PAGE_SIZE) / size_of::<u64>();
        let count = size.div_ceil(PAGE_SIZE);

        let _entered = device.channel.enter()?;
        // SAFETY: The channel is open, so the function has a bound auxiliary device and is bound.
        let parent = unsafe { device.channel.parent.as_bound() };
        let mut pages = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            pages.push(
                Coherent::zeroed_slice(parent, words, GFP_KERNEL)?,
                GFP_KERNEL,
            )?;
        }
        let mask = size - 1;
        Ok(Arc::new(Self { pages, mask }, GFP_KERNEL)?)
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.mask + 1
    }

    /// The page that holds the byte at `position`, and the byte's offset in it.
    #[inline]
    fn locate(&self, position: usize) -> (&Coherent<[u64]>, usize) {
        let position = position & self.mask;
        (&self.pages[position / PAGE_SIZE], position % PAGE_SIZE)
    }

    #[inline]
    fn word(&self, position: usize) -> *mut u64 {
        let (page, offset) = self.locate(position);
        let first = page.as_mut_ptr().cast::<u64>();
        first.wrapping_add(offset / size_of::<u64>())
    }

    /// The device's address for the byte at `position`. It is contiguous within a device page.
    #[inline]
    pub fn bus_address(&self, position: usize) -> u64 {
        let (page, offset) = self.locate(position);
        page.dma_address() + offset as u64
    }

    /// Reads the 64-bit word that holds the byte at `position`.
    #[inline]
    pub(crate) fn read(&self, position: usize) -> u64 {
        // SAFETY: By the type invariant the word is within its page. As everywhere for coherent
        // memory, a volatile access to an aligned word stands for `READ_ONCE`.
        unsafe { self.word(position).read_volatile() }
    }

    /// Writes the 64-bit word that holds the byte at `position`.
    #[inline]
    pub fn write(&self, position: usize, value: u64) {
        // SAFETY: By the type invariant the word is within its page. As everywhere for coherent
        // memory, a volatile access to an aligned word stands for `WRITE_ONCE`.
        unsafe { self.word(position).write_volatile(value) }
    }
}

impl Memory for Ring {
    fn bytes(&self) -> usize {
        self.size()
    }
}
