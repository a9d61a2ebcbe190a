// SPDX-License-Identifier: GPL-2.0

//! User memory, pinned and mapped for a device.
//!
//! C header: [`include/rdma/ib_umem.h`](srctree/include/rdma/ib_umem.h)

use crate::{
    device::{
        Device,
        Ports, //
    },
    mr::Access,
    sys, //
};
use core::mem::MaybeUninit;
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::Arc, //
};

/// Where user memory is.
#[derive(Clone, Copy)]
pub enum Source {
    /// In the calling process.
    Virtual {
        /// The address of the first byte.
        address: u64,
    },
    /// In a dma-buf.
    DmaBuf {
        /// The calling process's descriptor for it.
        fd: i32,
        /// The position of the first byte.
        offset: u64,
    },
}

/// Pinned user memory. It may outlive the process and the device's registration.
///
/// # Invariants
///
/// `raw` is an owned umem that is not on-demand and not empty.
pub struct Umem {
    raw: *mut sys::ib_umem,
    /// `ib_umem_release` finds the DMA device through the RDMA device, and holds neither. This
    /// holds both.
    _ports: Arc<Ports>,
}

// SAFETY: `ib_umem_release` may be called by any task; it uncharges the process that pinned.
unsafe impl Send for Umem {}
// SAFETY: Shared methods only read the umem, and pinned memory does not move.
unsafe impl Sync for Umem {}

impl Umem {
    /// Pins `length` bytes and charges them to the calling process's `RLIMIT_MEMLOCK`.
    pub fn pin(device: &Device, source: Source, length: u64, access: Access) -> Result<Self> {
        // The core computes a page count and a last address from the length.
        if length == 0 {
            return Err(EINVAL);
        }
        let length = usize::try_from(length)?;
        let access = access.bits() as c_int;
        let raw = match source {
            // SAFETY: A `Device` is lent only to verbs, which run in the caller's task.
            Source::Virtual { address } => from_err_ptr(unsafe {
                sys::rdma_rs_umem_get_va(device.as_raw(), address.try_into()?, length, access)
            })?,
            // SAFETY: As above.
            // CAST: A dma-buf umem starts with the umem that `ib_umem_release` takes.
            Source::DmaBuf { fd, offset } => from_err_ptr(unsafe {
                sys::ib_umem_dmabuf_get_pinned(
                    device.as_raw(),
                    offset.try_into()?,
                    length,
                    fd,
                    access,
                )
            })?
            .cast(),
        };
        // INVARIANT: Neither function returns an on-demand umem.
        Ok(Self {
            raw,
            _ports: device.ports(),
        })
    }

    /// Divides the memory into the largest pages in the bitmap `sizes` that let a device address
    /// its first byte as `iova`.
    #[inline]
    pub fn into_pages(self, sizes: u64, iova: u64) -> Result<Pages> {
        let sizes = usize::try_from(sizes)?;
        let mut count = 0;
        // SAFETY: The search writes to the umem, which is ours alone.
        let size = unsafe { sys::rdma_rs_umem_best_page_size(self.raw, sizes, iova, &mut count) };
        if size == 0 {
            return Err(EINVAL);
        }
        Ok(Pages {
            umem: self,
            size,
            count,
        })
    }
}

static_assert!(core::mem::offset_of!(sys::ib_umem_dmabuf, umem) == 0);

impl Drop for Umem {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The umem is ours, and the devices that this call uses are dropped after it.
        unsafe { sys::ib_umem_release(self.raw) }
    }
}

/// Pinned user memory, seen as device pages of one size.
///
/// # Invariants
///
/// `size` is a power of two.
pub struct Pages {
    umem: Umem,
    size: usize,
    count: usize,
}

impl Pages {
    /// The size of one page, a power of two.
    pub fn page_size(&self) -> usize {
        self.size
    }

    /// The number of pages.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The length of the memory in bytes.
    pub fn length(&self) -> usize {
        // SAFETY: The umem is valid, and its length never changes.
        unsafe { (*self.umem.raw).length }
    }

    /// Where the memory starts in its first page.
    #[inline]
    pub fn offset(&self) -> usize {
        // SAFETY: The umem is mapped and not empty, so it has a first DMA address.
        unsafe { sys::rdma_rs_umem_dma_offset(self.umem.raw, self.size) }
    }

    /// The bus address of each page.
    ///
    /// # Safety
    ///
    /// `self` must not be dropped while a device that was given the addresses can still use them.
    #[inline]
    pub unsafe fn addresses(&self) -> impl Iterator<Item = u64> + '_ {
        let mut blocks = MaybeUninit::uninit();
        // SAFETY: The umem is mapped, and the call initialises all of the iterator.
        let mut blocks = unsafe {
            sys::rdma_rs_umem_iter_start(blocks.as_mut_ptr(), self.umem.raw, self.size);
            blocks.assume_init()
        };
        let mask = !(self.size as u64 - 1);
        (0..self.count).map_while(move |_| {
            // SAFETY: The iterator points into the scatterlist of the umem that it borrows.
            let found = unsafe { sys::__rdma_block_iter_next(&mut blocks) };
            found.then_some(blocks.__dma_addr & mask)
        })
    }
}
