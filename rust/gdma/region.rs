// SPDX-License-Identifier: GPL-2.0

//! DMA regions: the page lists from which firmware builds queues and memory keys.

use crate::{
    channel::Channel,
    command::{
        Progress,
        Purpose,
        RequestHeader, //
    },
    record::{
        Memory,
        Origin,
        Record, //
    },
    sys,
    Command,
    Device,
    Failure,
    Recipient,
    Ring,
    DEVICE_PAGE_SIZE, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    },
};
use rdma::umem::Pages;
use zerocopy_derive::Immutable;

/// Followed by as many page addresses as fit.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct CreateRegion {
    length: u64,
    offset: u32,
    page_type: u32,
    page_count: u32,
    pages_in_message: u32,
}

impl Command for CreateRegion {
    const CODE: u32 = sys::GDMA_CREATE_DMA_REGION;
    const RECIPIENT: Recipient = Recipient::Function;
    type Reply = u64;
}

/// Followed by as many page addresses as fit.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AddPages {
    region: u64,
    pages_in_message: u32,
    reserved: u32,
}

impl Command for AddPages {
    const CODE: u32 = sys::GDMA_DMA_REGION_ADD_PAGES;
    const RECIPIENT: Recipient = Recipient::Function;
    type Reply = ();
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DestroyRegion {
    region: u64,
}

impl Command for DestroyRegion {
    const CODE: u32 = sys::GDMA_DESTROY_DMA_REGION;
    const RECIPIENT: Recipient = Recipient::Function;
    type Reply = ();
}

static_assert!(
    size_of::<RequestHeader>() + size_of::<CreateRegion>()
        == size_of::<sys::gdma_create_dma_region_req>()
);
static_assert!(
    size_of::<RequestHeader>() + size_of::<AddPages>()
        == size_of::<sys::gdma_dma_region_add_pages_req>()
);

/// Firmware's code for a page size: the power of two above its smallest page.
fn page_type(page_size: usize) -> Result<u32> {
    (page_size / DEVICE_PAGE_SIZE).checked_ilog2().ok_or(EINVAL)
}

/// The addresses that firmware has not been sent yet.
struct PageList<I> {
    addresses: I,
    left: usize,
}

impl<I: Iterator<Item = u64>> PageList<I> {
    /// Fills `buffer` with the command that `command` makes for a count, and that many addresses.
    fn fill<C: Command>(&mut self, buffer: &mut [u8], command: impl Fn(u32) -> C) -> Result<usize> {
        let (head, list) = buffer
            .split_at_mut_checked(size_of::<C>())
            .ok_or(EMSGSIZE)?;
        let count = self.left.min(list.len() / size_of::<u64>());
        if count == 0 {
            return Err(EINVAL);
        }
        head.copy_from_slice(command(count as u32).as_bytes());
        let slots = <[[u8; size_of::<u64>()]]>::mut_from_prefix_with_elems(list, count);
        for slot in slots.map_err(|_| EMSGSIZE)?.0 {
            *slot = self.addresses.next().ok_or(EINVAL)?.to_ne_bytes();
        }
        self.left -= count;
        Ok(size_of::<C>() + count * size_of::<u64>())
    }

    /// Firmware must ask for more exactly while there is more.
    fn check(&self, progress: Progress) -> Result {
        if (progress == Progress::Done) == (self.left == 0) {
            Ok(())
        } else {
            Err(EPROTO)
        }
    }
}

/// Pinned user memory, which any number of regions may describe.
#[derive(Clone)]
pub struct UserMemory(Arc<Pages>);

impl UserMemory {
    /// Takes over the pages. They are unpinned once no object in firmware can have them.
    #[inline]
    pub fn new(pages: Pages) -> Result<Self> {
        Ok(Self(Arc::new(pages, GFP_KERNEL)?))
    }
}

impl Memory for Pages {
    fn bytes(&self) -> usize {
        self.length()
    }
}

/// A page list in firmware, until an object is created from it. Dropping it may sleep.
///
/// Most are consumed at once, so unlike an [`Object`](crate::Object) it makes its record only to
/// destroy itself.
pub struct Region {
    channel: Arc<Channel>,
    origin: Origin,
    handle: u64,
    is_consumed: Atomic<bool>,
    pub(crate) memory: Arc<dyn Memory>,
}

impl Region {
    /// Describes user memory to firmware.
    pub fn of_user_memory(device: &Device, memory: &UserMemory) -> Result<Self> {
        let pages = &memory.0;
        // SAFETY: `Self::new` gives the pages to the region or the quarantine unless firmware has
        // refused them. The region passes them on to a record, and a record lets go only once
        // firmware cannot have the region or an object made from it.
        let addresses = unsafe { pages.addresses() };
        let left = pages.count();
        let list = PageList { addresses, left };
        Self::new(
            device,
            pages.clone(),
            pages.page_size(),
            pages.offset(),
            list,
        )
    }

    /// Describes a kernel ring to firmware.
    pub fn of_ring(device: &Device, ring: &Arc<Ring>) -> Result<Self> {
        let left = ring.bytes() / DEVICE_PAGE_SIZE;
        let addresses = (0..left).map(|page| ring.bus_address(page * DEVICE_PAGE_SIZE));
        let list = PageList { addresses, left };
        Self::new(device, ring.clone(), DEVICE_PAGE_SIZE, 0, list)
    }

    fn new(
        device: &Device,
        memory: Arc<dyn Memory>,
        page_size: usize,
        offset: usize,
        mut list: PageList<impl Iterator<Item = u64>>,
    ) -> Result<Self> {
        let mailbox = &device.channel.mailbox;
        let (length, offset) = (memory.bytes() as u64, offset.try_into()?);
        let (page_type, page_count) = (page_type(page_size)?, list.left.try_into()?);

        let first = |pages_in_message| CreateRegion {
            length,
            offset,
            page_type,
            page_count,
            pages_in_message,
        };
        let envelope = device.envelope::<CreateRegion>(Purpose::Create);
        let sent = mailbox.send_with(envelope, |buffer| list.fill(buffer, first));
        let created = sent.and_then(|(progress, handle)| match handle {
            0 | u64::MAX => Err(Failure::Unknown(EPROTO)),
            handle => Ok((progress, handle)),
        });
        if let Err(failure @ Failure::Unknown(_)) = created {
            Record::of_memory(memory).quarantine(&device.channel, failure);
            return Err(failure.into());
        }
        let (progress, handle) = created?;
        let region = Self {
            channel: device.channel.clone(),
            origin: device.origin,
            handle,
            is_consumed: Atomic::new(false),
            memory,
        };
        list.check(progress)?;

        let next = |pages_in_message| AddPages {
            region: handle,
            pages_in_message,
            reserved: 0,
        };
        while list.left != 0 {
            let envelope = device.envelope::<AddPages>(Purpose::Request);
            let (progress, ()) = mailbox.send_with(envelope, |buffer| list.fill(buffer, next))?;
            list.check(progress)?;
        }
        Ok(region)
    }

    /// The number by which a create command names the region.
    #[inline]
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Whether a create command has used the region up. The memory then needs a new one.
    #[inline]
    pub fn is_consumed(&self) -> bool {
        self.is_consumed.load(Relaxed)
    }

    /// Only for a create command whose record holds the memory.
    #[inline]
    pub(crate) fn consume(&self) {
        self.is_consumed.store(true, Relaxed);
    }

    fn destroy_or_quarantine(&self) {
        let mut record = Record::of_memory(self.memory.clone());
        let region = self.handle;
        record.set_undo(self.origin, &DestroyRegion { region });
        record.destroy_or_quarantine(&self.channel);
    }
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        if !*self.is_consumed.get_mut() {
            self.destroy_or_quarantine();
        }
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_region)]
mod tests {
    use super::*;

    #[test]
    fn page_type_counts_from_4k_whatever_the_kernel_page() {
        assert_eq!(page_type(4 << 10), Ok(0));
        assert_eq!(page_type(64 << 10), Ok(4));
        assert_eq!(page_type(2 << 20), Ok(9));
        assert_eq!(page_type(2 << 30), Ok(19));
        assert_eq!(page_type(2048), Err(EINVAL));
    }

    #[test]
    fn page_list_fills_each_message() -> Result {
        let mut buffer = KVec::<u8>::zeroed(4096 - size_of::<RequestHeader>(), GFP_KERNEL)?;
        let mut list = PageList {
            addresses: 1..,
            left: 506,
        };
        let command = |pages_in_message| AddPages {
            region: 9,
            pages_in_message,
            reserved: 0,
        };
        assert_eq!(list.fill(&mut buffer, command), Ok(16 + 505 * 8));
        assert_eq!(list.check(Progress::Done), Err(EPROTO));
        assert_eq!(list.check(Progress::MoreEntries), Ok(()));
        assert_eq!(list.fill(&mut buffer, command), Ok(24));
        assert_eq!(&buffer[..24], [9u64, 1, 506].as_bytes());
        assert_eq!(list.check(Progress::MoreEntries), Err(EPROTO));
        assert_eq!(list.check(Progress::Done), Ok(()));
        Ok(())
    }
}
