// SPDX-License-Identifier: MIT OR Apache-2.0

//! Page-aligned memory that the device may read and write at any time.

use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use nix::libc::{self, c_void};
use nix::sys::mman::{self, MapFlags, ProtFlags};

use super::{Errno, Result};

const HUGE_PAGE: usize = 2 << 20;
const WORD: usize = size_of::<u64>();

/// The size of the system's pages.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// An owned range of the address space.
#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: A mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: A shared `Mapping` gives out raw pointers only.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(
        len: usize,
        protection: ProtFlags,
        flags: MapFlags,
        file: Option<(BorrowedFd<'_>, i64)>,
    ) -> Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(Errno::EINVAL)?;
        // SAFETY: The kernel picks the address, so no existing mapping is replaced.
        let start = unsafe {
            match file {
                Some((fd, offset)) => mman::mmap(None, size, protection, flags, fd, offset),
                None => mman::mmap_anonymous(None, size, protection, flags),
            }
        }?;
        Ok(Self { start, len })
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }

    /// Points at `len` bytes at `offset`, or panics if they are not all within the mapping.
    pub(super) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at {offset} do not fit in {}",
            self.len
        );
        self.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the range, and nothing borrows from it any more. The kernel keeps
        // pages that are still pinned for the device.
        let _ = unsafe { mman::munmap(self.start, self.len) };
    }
}

/// Zeroed, page-aligned memory for rings and regions.
///
/// Its bytes are copied in and out with volatile accesses and never lent as a slice, so the device
/// may change them at any time. Dropping it while it is registered is harmless: the kernel keeps
/// the pinned pages, and the process no longer sees them.
///
/// # Panics
///
/// Reading or writing beyond the end panics.
#[derive(Debug)]
pub struct Buffer(Mapping);

impl Buffer {
    /// Maps `len` bytes of ordinary pages.
    pub fn new(len: usize) -> Result<Self> {
        Self::map(len, MapFlags::MAP_PRIVATE, None)
    }

    /// Maps `len` bytes, rounded up to whole 2 MiB pages of the hugetlb pool.
    pub fn huge(len: usize) -> Result<Self> {
        let len = len
            .checked_next_multiple_of(HUGE_PAGE)
            .ok_or(Errno::ENOMEM)?;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_HUGETLB | MapFlags::MAP_HUGE_2MB;
        Self::map(len, flags, None)
    }

    /// Maps the first `len` bytes of a file, such as the memfd behind a dma-buf.
    ///
    /// # Safety
    ///
    /// While the buffer lives, the process must reach those bytes through no other mapping.
    pub unsafe fn shared(file: impl AsFd, len: usize) -> Result<Self> {
        Self::map(len, MapFlags::MAP_SHARED, Some((file.as_fd(), 0)))
    }

    fn map(len: usize, flags: MapFlags, file: Option<(BorrowedFd<'_>, i64)>) -> Result<Self> {
        Mapping::new(
            len,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
            flags,
            file,
        )
        .map(Self)
    }

    /// The address, as requests carry it.
    pub fn addr(&self) -> u64 {
        self.as_ptr() as u64
    }

    /// The address, for `madvise` and the like.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    /// The length in bytes, which is never 0.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Copies the bytes at `offset` into `bytes`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let start = self.0.range(offset, bytes.len());
        let mut done = 0;
        while done < bytes.len() {
            let from = start.wrapping_add(done);
            if (offset + done).is_multiple_of(WORD) && bytes.len() - done >= WORD {
                // SAFETY: The word is aligned and within the checked range. No thread writes to
                // it, by the contract of `write_shared`.
                let word = unsafe { from.cast::<u64>().read_volatile() };
                bytes[done..done + WORD].copy_from_slice(&word.to_ne_bytes());
                done += WORD;
            } else {
                // SAFETY: As above, for one byte.
                bytes[done] = unsafe { from.read_volatile() };
                done += 1;
            }
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `&mut self` keeps other threads out.
        unsafe { self.write_shared(offset, bytes) }
    }

    /// Copies `bytes` to `offset` of a buffer that is shared out in parts.
    ///
    /// # Safety
    ///
    /// No other thread may read or write those bytes meanwhile.
    pub(crate) unsafe fn write_shared(&self, offset: usize, bytes: &[u8]) {
        let start = self.0.range(offset, bytes.len());
        let mut done = 0;
        while done < bytes.len() {
            let to = start.wrapping_add(done);
            match bytes[done..].first_chunk() {
                Some(word) if (offset + done).is_multiple_of(WORD) => {
                    // SAFETY: The word is aligned and within the checked range, and the caller
                    // keeps other threads out.
                    unsafe { to.cast::<u64>().write_volatile(u64::from_ne_bytes(*word)) };
                    done += WORD;
                }
                _ => {
                    // SAFETY: As above, for one byte.
                    unsafe { to.write_volatile(bytes[done]) };
                    done += 1;
                }
            }
        }
    }

    /// Stores a little-endian word that the device may be reading: whole, and after earlier stores.
    pub(crate) fn publish(&mut self, offset: usize, value: u32) {
        assert!(offset.is_multiple_of(size_of::<u32>()));
        let word = self.0.range(offset, size_of::<u32>()).cast::<u32>();
        fence(Ordering::Release);
        // SAFETY: The word is aligned and within the checked range, and `&mut self` keeps other
        // threads out.
        unsafe { word.write_volatile(value.to_le()) };
    }

    /// Sets every byte, which also makes every page present.
    pub fn fill(&mut self, byte: u8) {
        let chunk = [byte; 4096];
        for offset in (0..self.len()).step_by(chunk.len()) {
            self.write(offset, &chunk[..chunk.len().min(self.len() - offset)]);
        }
    }

    /// Copies out every byte.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }
}
