// SPDX-License-Identifier: GPL-2.0

//! Memory of each kind that can be registered, and its regions.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use mana_selftests::memory::{dmabuf, HUGE_PAGE};
use mana_selftests::plan::PAGE;
use mana_selftests::uverbs::Buffer;
use mana_selftests::{bail, ensure, Context, Result};

use crate::ffi::{self, Handle, Sge};
use crate::verbs::{created, destroyed, Domain};

/// Bytes that depend on `seed` and do not repeat, so that a misplaced packet or page shows.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length.next_multiple_of(8)];
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    for word in bytes.chunks_exact_mut(8) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        word.copy_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// A mapping that the device may write at any time, so it is only ever copied.
pub struct Memory(Buffer);

impl Memory {
    /// Small pages, first touched in an order that parts neighbours in physical memory.
    pub fn scattered(pages: usize) -> Result<Self> {
        const STRIDE: usize = 7;
        let mut buffer = Buffer::new(pages * PAGE)?;
        // SAFETY: The range is ours. A kernel without huge pages refuses, which is as good.
        unsafe { libc::madvise(buffer.as_ptr().cast(), buffer.len(), libc::MADV_NOHUGEPAGE) };
        for page in (0..STRIDE).flat_map(|first| (first..pages).step_by(STRIDE)) {
            buffer.write(page * PAGE, &[1]);
        }
        Ok(Self(buffer))
    }

    pub fn huge(pages: usize) -> Result<Self> {
        Ok(Self(Buffer::huge(pages * HUGE_PAGE)?))
    }

    /// Fills it with [`noise`], which is returned.
    pub fn fill(&self, seed: u64) -> Vec<u8> {
        let bytes = noise(seed, self.0.len());
        // SAFETY: Both ranges have that length, and the buffer lends out no reference.
        unsafe { self.0.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        bytes
    }

    /// Fails unless every byte is as expected.
    pub fn expect(&self, expected: &[u8]) -> Result<()> {
        let found = self.0.to_vec();
        if found == expected {
            return Ok(());
        }
        let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
        let first = wrong.next().context("the lengths differ")?;
        let last = wrong.next_back().unwrap_or(first);
        bail!("wrong bytes from offset {first} to {last}")
    }

    /// The number of pages that physically follow the page before them.
    pub fn contiguous_pages(&self) -> Result<usize> {
        const FRAME_MASK: u64 = (1 << 55) - 1;
        let mut entries = vec![0; self.0.len() / PAGE * 8];
        let position = self.0.addr() / PAGE as u64 * 8;
        File::open("/proc/self/pagemap")?.read_exact_at(&mut entries, position)?;
        let frame = |entry: &[u8]| Ok(u64::from_ne_bytes(entry.try_into()?) & FRAME_MASK);
        let frames: Vec<u64> = entries.chunks(8).map(frame).collect::<Result<_>>()?;
        ensure!(!frames.contains(&0), "pagemap hides the page frames");
        Ok(frames.windows(2).filter(|f| f[0] + 1 == f[1]).count())
    }
}

/// A registration, addressed by offsets from its start.
pub struct Mr {
    domain: Rc<Domain>,
    raw: *mut ffi::Mr,
    /// The address by which work requests name its first byte.
    base: u64,
}

impl Mr {
    fn new(domain: &Rc<Domain>, raw: *mut ffi::Mr, base: u64) -> Result<Self> {
        Ok(Self {
            raw: created("registering memory", raw)?,
            domain: domain.clone(),
            base,
        })
    }

    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        Sge {
            address: self.base + offset as u64,
            length: length as u32,
            // SAFETY: The MR is alive.
            lkey: unsafe { (*self.raw).lkey },
        }
    }

    /// The address and key by which a peer reaches `offset`.
    pub fn remote(&self, offset: usize) -> (u64, u32) {
        // SAFETY: The MR is alive.
        (self.base + offset as u64, unsafe { (*self.raw).rkey })
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let deregister = self.domain.library.ibv_dereg_mr;
        // SAFETY: The MR is alive, and is not used again.
        destroyed("MR", unsafe { deregister(self.raw) });
    }
}

/// Memory of which all but a margin at each end is registered.
pub struct Region {
    pub mr: Mr,
    pub memory: Memory,
    pub margin: usize,
}

impl Region {
    /// A few pages with every right, starting and ending at odd addresses.
    pub fn small(domain: &Rc<Domain>) -> Result<Self> {
        Self::with_access(domain, ffi::access::ALL)
    }

    pub fn with_access(domain: &Rc<Domain>, access: u32) -> Result<Self> {
        Self::register(domain, Memory::scattered(17)?, 1001, access)
    }

    pub fn register(
        domain: &Rc<Domain>,
        memory: Memory,
        margin: usize,
        access: u32,
    ) -> Result<Self> {
        let iova = memory.0.addr() + margin as u64;
        Self::register_at(domain, memory, margin, access, iova)
    }

    /// Registers memory under an address of the caller's choice.
    pub fn register_at(
        domain: &Rc<Domain>,
        memory: Memory,
        margin: usize,
        access: u32,
        iova: u64,
    ) -> Result<Self> {
        let (start, length) = (
            memory.0.as_ptr().wrapping_add(margin),
            memory.0.len() - 2 * margin,
        );
        let register = domain.library.ibv_reg_mr_iova2;
        // SAFETY: The PD is alive, and the memory outlives the MR.
        let raw = unsafe { register(domain.pd, start, length, iova, access) };
        let base = match access & ffi::access::ZERO_BASED {
            0 => iova,
            _ => 0,
        };
        let mr = Mr::new(domain, raw, base)?;
        Ok(Self { mr, memory, margin })
    }

    pub fn dma_buf(domain: &Rc<Domain>, pages: usize, margin: usize) -> Result<Self> {
        let (exported, buffer) = dmabuf(pages * PAGE)?;
        let memory = Memory(buffer);
        let (offset, length) = (margin as u64, memory.0.len() - 2 * margin);
        let (iova, fd) = ((5 << 32) + offset, exported.as_raw_fd());
        let register = domain.library.ibv_reg_dmabuf_mr;
        // SAFETY: The PD is alive.
        let raw = unsafe { register(domain.pd, offset, length, iova, fd, ffi::access::ALL) };
        let mr = Mr::new(domain, raw, iova)?;
        Ok(Self { mr, memory, margin })
    }

    /// The number of registered bytes.
    pub fn length(&self) -> usize {
        self.memory.0.len() - 2 * self.margin
    }
}

/// Memory in the adapter, which only work requests can reach.
pub struct DeviceMemory {
    domain: Rc<Domain>,
    raw: Handle,
}

impl DeviceMemory {
    fn operations(domain: &Domain) -> &ffi::DeviceMemoryOps {
        // SAFETY: Each context of libibverbs ends a `struct verbs_context`, and lives as long as
        // its domain. An operation that the provider lacks is a stub, never null.
        unsafe {
            let operations = domain.context.byte_sub(ffi::DEVICE_MEMORY_OPS_OFFSET);
            &*operations.cast()
        }
    }

    pub fn new(domain: &Rc<Domain>, length: usize) -> Result<Self> {
        let attributes = ffi::DeviceMemoryAttr {
            length,
            ..Default::default()
        };
        // SAFETY: The context is open.
        let raw = unsafe { (Self::operations(domain).alloc_dm)(domain.context, &attributes) };
        Ok(Self {
            raw: created("ibv_alloc_dm", raw)?,
            domain: domain.clone(),
        })
    }

    pub fn register(&self, offset: usize, length: usize) -> Result<Mr> {
        let access = ffi::access::ALL | ffi::access::ZERO_BASED;
        let register = Self::operations(&self.domain).reg_dm_mr;
        // SAFETY: The PD and the device memory are alive.
        let raw = unsafe { register(self.domain.pd, self.raw, offset as u64, length, access) };
        Mr::new(&self.domain, raw, 0)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let free = Self::operations(&self.domain).free_dm;
        // SAFETY: The device memory is alive, and is not used again.
        destroyed("device memory", unsafe { free(self.raw) });
    }
}
