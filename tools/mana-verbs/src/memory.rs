// SPDX-License-Identifier: MIT OR Apache-2.0

//! Protection domains, memory regions and windows.

use std::fmt;
use std::sync::Arc;

use crate::hw::Sge;
use crate::uverbs::{self, access};
use crate::{Buffer, Context, RemoteAddress, Result};

bitflags::bitflags! {
    /// What may be done with a region, or by the peer of a queue pair. Local reads need no right.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives and reads may fill the region.
        const LOCAL_WRITE = access::LOCAL_WRITE;
        /// Peers may write. A region then needs `LOCAL_WRITE` too.
        const REMOTE_WRITE = access::REMOTE_WRITE;
        /// Peers may read.
        const REMOTE_READ = access::REMOTE_READ;
        /// Windows may be bound to the region.
        const WINDOW_BIND = access::MW_BIND;
    }
}

/// A set of regions, and of the queue pairs that may use them.
#[derive(Debug)]
pub struct ProtectionDomain<'context> {
    pub(crate) context: &'context Context,
    pub(crate) handle: u32,
}

impl Context {
    /// Allocates a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain<'_>> {
        let handle = self
            .send("allocate a PD", &uverbs::AllocPd::default())?
            .pd_handle;
        Ok(ProtectionDomain {
            context: self,
            handle,
        })
    }
}

impl ProtectionDomain<'_> {
    /// Pins `buffer` and lets the adapter reach it.
    pub fn register(&self, buffer: Buffer, access: Access) -> Result<MemoryRegion<'_>> {
        let request = uverbs::RegMr {
            start: buffer.addr(),
            length: buffer.len() as u64,
            hca_va: buffer.addr(),
            pd_handle: self.handle,
            access_flags: access.bits(),
            ..Default::default()
        };
        let keys = self.context.send("register memory", &request)?;
        Ok(MemoryRegion {
            pd: self,
            keys,
            buffer,
        })
    }

    /// Allocates a memory window.
    pub fn alloc_window(&self, window_type: WindowType) -> Result<MemoryWindow<'_>> {
        let request = uverbs::AllocMw {
            pd_handle: self.handle,
            mw_type: window_type as u8,
            ..Default::default()
        };
        let keys = self.context.send("allocate a window", &request)?;
        Ok(MemoryWindow { pd: self, keys })
    }
}

impl Drop for ProtectionDomain<'_> {
    fn drop(&mut self) {
        self.context.destroy(&uverbs::DeallocPd {
            pd_handle: self.handle,
        });
    }
}

/// A registered [`Buffer`]. Dropping it deregisters and unmaps the memory.
#[derive(Debug)]
pub struct MemoryRegion<'pd> {
    pd: &'pd ProtectionDomain<'pd>,
    keys: uverbs::RegMrResp,
    buffer: Buffer,
}

impl<'pd> MemoryRegion<'pd> {
    /// The key by which this process's requests name the region.
    pub fn local_key(&self) -> u32 {
        self.keys.lkey
    }

    /// The key by which peers name the region.
    pub fn remote_key(&self) -> u32 {
        self.keys.rkey
    }

    /// Turns the region into one slice of all its bytes. It stays registered until the last part
    /// of that slice is dropped.
    pub fn into_slice(self) -> Slice<'pd> {
        Slice {
            offset: 0,
            len: self.buffer.len(),
            region: Arc::new(self),
        }
    }
}

impl Drop for MemoryRegion<'_> {
    fn drop(&mut self) {
        self.pd.context.destroy(&uverbs::DeregMr {
            mr_handle: self.keys.mr_handle,
        });
    }
}

/// Sole ownership of part of a [`MemoryRegion`]: what requests take and completions give back.
///
/// Bytes are copied in and out, because a peer with the region's key can change them at any time.
///
/// # Panics
///
/// Reading, writing or splitting beyond the end panics.
pub struct Slice<'pd> {
    region: Arc<MemoryRegion<'pd>>,
    // INVARIANT: The range lies within the region, and no other `Slice` overlaps it.
    offset: usize,
    len: usize,
}

impl<'pd> Slice<'pd> {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What a peer needs to read or write this slice.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress {
            address: self.address(),
            key: self.region.remote_key(),
        }
    }

    /// Copies the bytes at `offset` into `bytes`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.region
            .buffer
            .read(self.locate(offset, bytes.len()), bytes);
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let offset = self.locate(offset, bytes.len());
        // SAFETY: The bytes are within `self`, which no other slice overlaps and which is borrowed
        // exclusively. A region's buffer is reached through slices only.
        unsafe { self.region.buffer.write_shared(offset, bytes) }
    }

    /// Copies out every byte.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes);
        bytes
    }

    /// Cuts off the first `len` bytes and returns them. `self` keeps the rest.
    pub fn split_to(&mut self, len: usize) -> Self {
        let offset = self.locate(0, len);
        self.offset += len;
        self.len -= len;
        Self {
            region: Arc::clone(&self.region),
            offset,
            len,
        }
    }

    /// Appends `next`, or gives it back if it does not start where `self` ends in the same region.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.region, &next.region) || self.offset + self.len != next.offset {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// The SGE for a queue pair of `pd`, or `None` if the slice belongs to another domain.
    pub(crate) fn sge(&self, pd: &ProtectionDomain<'_>) -> Option<Sge> {
        std::ptr::eq(self.region.pd, pd).then(|| Sge {
            address: self.address(),
            key: self.region.local_key(),
            // A length that does not fit is refused as too long.
            len: self.len.try_into().unwrap_or(u32::MAX),
        })
    }

    fn address(&self) -> u64 {
        self.region.buffer.addr() + self.offset as u64
    }

    /// Turns an offset in the slice into one in the region, or panics if `len` bytes do not fit.
    fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at {offset} do not fit in a slice of {}",
            self.len
        );
        self.offset + offset
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slice({} bytes at {:#x})", self.len, self.address())
    }
}

/// The two types of [`MemoryWindow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Belongs to the protection domain.
    One = 1,
    /// Belongs to the queue pair that binds it.
    Two = 2,
}

/// A remote key that grants nothing yet. How MANA binds one to a region is not published.
#[derive(Debug)]
pub struct MemoryWindow<'pd> {
    pd: &'pd ProtectionDomain<'pd>,
    keys: uverbs::AllocMwResp,
}

impl MemoryWindow<'_> {
    /// The window's key.
    pub fn remote_key(&self) -> u32 {
        self.keys.rkey
    }
}

impl Drop for MemoryWindow<'_> {
    fn drop(&mut self) {
        self.pd.context.destroy(&uverbs::DeallocMw {
            mw_handle: self.keys.mw_handle,
        });
    }
}
