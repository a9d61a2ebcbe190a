// SPDX-License-Identifier: GPL-2.0

//! Doorbells: the registers through which software tells the device that a queue has moved.

use crate::{
    channel::Channel,
    sys,
    Command,
    Create,
    Device,
    Object,
    QueueId,
    Recipient,
    Uses,
    DEVICE_PAGE_SIZE, //
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc, //
};
use rdma::context::IoPage;
use zerocopy_derive::Immutable;

/// The doorbell pages in a function's BAR.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    /// The physical address of page 0.
    pub(crate) base: u64,
    /// The distance from one page to the next.
    pub(crate) stride: u64,
    /// The bytes from page 0 to the end of the BAR.
    pub(crate) span: u64,
}

impl Pages {
    /// Where page `index` starts, if `size` bytes from there are aligned and inside the BAR.
    pub(crate) fn offset(&self, index: u32, size: usize) -> Result<u64> {
        let size = size as u64;
        let offset = self.stride.checked_mul(index.into()).ok_or(EPROTO)?;
        let inside = offset.checked_add(size).is_some_and(|end| end <= self.span);
        if inside && self.base.wrapping_add(offset) % size == 0 {
            Ok(offset)
        } else {
            Err(EPROTO)
        }
    }
}

/// The register for each kind of queue, as an offset in a doorbell page.
#[derive(Clone, Copy)]
pub(crate) enum Register {
    Send = 0,
    Receive = 0x400,
    Completion = 0x800,
}

/// The doorbell of one of the kernel's queues.
///
/// # Invariants
///
/// `offset` is that of an aligned register within the channel's doorbell pages.
pub(crate) struct Doorbell {
    channel: Arc<Channel>,
    offset: usize,
    queue: QueueId,
}

impl Doorbell {
    pub(crate) fn new(device: &Device, register: Register, queue: QueueId) -> Result<Self> {
        let page = device
            .doorbells
            .offset(device.doorbell_page(), DEVICE_PAGE_SIZE)?;
        Ok(Self {
            channel: device.channel.clone(),
            offset: page as usize + register as usize,
            queue,
        })
    }

    /// Announces `position`, after all earlier writes to memory. Does nothing after unbinding.
    #[inline]
    pub(crate) fn ring(&self, position: u32) {
        let Ok(entered) = self.channel.enter() else {
            return;
        };
        let value = u64::from(position) << 32 | u64::from(self.queue.get());
        // SAFETY: The BAR is mapped while the channel is open, and the offset is inside it.
        unsafe { sys::gdma_rs_ring_doorbell(entered.info.doorbells.byte_add(self.offset), value) }
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AllocateRange {
    resource: u32,
    count: u32,
    alignment: u32,
    search_from: u32,
}

impl AllocateRange {
    /// One page, placed so that it starts a kernel page of `page_size` bytes.
    fn doorbell(page_size: usize) -> Self {
        Self {
            resource: sys::GDMA_RESOURCE_DOORBELL_PAGE,
            count: 1,
            alignment: (page_size / DEVICE_PAGE_SIZE) as u32,
            search_from: 0,
        }
    }
}

impl Command for AllocateRange {
    const CODE: u32 = sys::GDMA_ALLOCATE_RESOURCE_RANGE;
    const RECIPIENT: Recipient = Recipient::Function;
    type Reply = u32;
}

impl Create for AllocateRange {
    type Destroy = DestroyRange;

    fn handle(&first: &u32) -> u64 {
        match first {
            u32::MAX => u64::MAX,
            first => first.into(),
        }
    }

    fn undo(&self, first: u64) -> DestroyRange {
        DestroyRange {
            resource: self.resource,
            count: self.count,
            first: first as u32,
        }
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DestroyRange {
    resource: u32,
    count: u32,
    first: u32,
}

impl Command for DestroyRange {
    const CODE: u32 = sys::GDMA_DESTROY_RESOURCE_RANGE;
    const RECIPIENT: Recipient = Recipient::Function;
    type Reply = ();
}

/// A doorbell page for one process.
pub struct UserDoorbell {
    object: Arc<Object>,
    index: u32,
    page: IoPage,
}

impl UserDoorbell {
    /// Allocates a page.
    pub fn new(device: &Device) -> Result<Self> {
        let (object, index) =
            device.create_shared(&AllocateRange::doorbell(PAGE_SIZE), Uses::default())?;
        let pages = &device.doorbells;
        let offset = pages.offset(index, PAGE_SIZE)?;
        let kernel_page = pages.offset(device.doorbell_page(), DEVICE_PAGE_SIZE)?;
        if (offset..offset + PAGE_SIZE as u64).contains(&kernel_page) {
            return Err(EPROTO);
        }
        let frame = (pages.base + offset) as usize / PAGE_SIZE;
        Ok(Self {
            object,
            index,
            // SAFETY: The frame is inside the BAR, and firmware has set it aside for a process.
            page: unsafe { IoPage::new(device.parent(), frame) },
        })
    }

    /// The allocation, as a parent for the queues that use the page.
    pub fn object(&self) -> &Arc<Object> {
        &self.object
    }

    /// The number by which commands name the page.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The page, for `mmap`.
    pub fn page(&self) -> &IoPage {
        &self.page
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_doorbell)]
mod tests {
    use super::*;

    const PAGES: Pages = Pages {
        base: 0x8001_0000,
        stride: 4096,
        span: 40 * 4096,
    };

    #[test]
    fn alignment_follows_the_kernel_page() {
        assert_eq!(AllocateRange::doorbell(4 << 10).alignment, 1);
        assert_eq!(AllocateRange::doorbell(64 << 10).alignment, 16);
    }

    #[test]
    fn a_4k_page_must_be_inside_the_bar() {
        assert_eq!(PAGES.offset(39, 4 << 10), Ok(39 * 4096));
        assert_eq!(PAGES.offset(40, 4 << 10), Err(EPROTO));
        let stride = u64::MAX;
        assert_eq!(Pages { stride, ..PAGES }.offset(2, 4 << 10), Err(EPROTO));
    }

    #[test]
    fn a_64k_page_must_be_aligned_and_whole() {
        assert_eq!(PAGES.offset(16, 64 << 10), Ok(64 << 10));
        assert_eq!(PAGES.offset(17, 64 << 10), Err(EPROTO));
        assert_eq!(PAGES.offset(32, 64 << 10), Err(EPROTO));
    }
}
