// SPDX-License-Identifier: GPL-2.0

//! Memory with a known physical shape.

use std::fs::File;
use std::io::Error;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{ensure, Result};
use mana_verbs::uverbs::{page_size, Buffer};

use crate::system::{self, Undo};
use crate::{note, skip};

/// The size of the pages that [`reserve_huge_pages`] adds.
pub const HUGE_PAGE: usize = 2 << 20;

const HUGE_PAGE_POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages";
const UDMABUF_CREATE: libc::Ioctl = 0x4018_7542;

/// Memory whose pages are all one physical page, so that none follows the one before it.
///
/// The driver must therefore describe it to the device one page at a time.
pub fn scattered(pages: usize) -> Result<Buffer> {
    let file = memfd(page_size())?;
    let memory = Buffer::new(pages * page_size())?;
    for page in 0..pages {
        let address = memory.as_ptr().wrapping_add(page * page_size()).cast();
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: The page that is replaced belongs to `memory`, which lends out no reference.
        let mapped =
            unsafe { libc::mmap(address, page_size(), protection, flags, file.as_raw_fd(), 0) };
        ensure!(mapped == address, Error::last_os_error());
    }
    Ok(memory)
}

/// Adds `count` pages of 2 MiB to the pool for [`Buffer::huge`], until the guard is dropped.
pub fn reserve_huge_pages(count: u64) -> Result<Undo<impl FnMut()>> {
    let Ok(before) = system::read(HUGE_PAGE_POOL) else {
        skip!("the kernel has no 2 MiB pages");
    };
    let wanted = (before.parse::<u64>()? + count).to_string();
    system::write(HUGE_PAGE_POOL, &wanted)?;
    let restore = Undo(move || {
        if let Err(error) = system::write(HUGE_PAGE_POOL, &before) {
            note!("{error:#}");
        }
    });
    if system::read(HUGE_PAGE_POOL)? != wanted {
        skip!("too little memory for {count} huge pages");
    }
    Ok(restore)
}

/// A dma-buf of `bytes`, and a mapping of the same memory.
pub fn dmabuf(bytes: usize) -> Result<(OwnedFd, Buffer)> {
    let Ok(exporter) = File::open("/dev/udmabuf") else {
        skip!("no /dev/udmabuf");
    };
    let file = memfd(bytes)?;
    // SAFETY: This command takes no pointer.
    let sealed = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) };
    ensure!(sealed == 0, Error::last_os_error());
    // The descriptor with zero flags, the offset and the size.
    let request = [file.as_raw_fd() as u64, 0, bytes as u64];
    // SAFETY: `request` has the layout of `struct udmabuf_create`, which the kernel only reads.
    let fd = unsafe { libc::ioctl(exporter.as_raw_fd(), UDMABUF_CREATE, request.as_ptr()) };
    let dmabuf = own(fd)?;
    // SAFETY: The memfd is new, and no test maps it or the dma-buf again.
    Ok((dmabuf, unsafe { Buffer::shared(&file, bytes) }?))
}

pub(crate) fn memfd(bytes: usize) -> Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: The name is a C string.
    let file = File::from(own(unsafe {
        libc::memfd_create(c"mana_test".as_ptr(), flags)
    })?);
    file.set_len(bytes as u64)?;
    Ok(file)
}

/// Takes the descriptor that a system call has just returned, or its error.
fn own(fd: libc::c_int) -> Result<OwnedFd> {
    ensure!(fd >= 0, Error::last_os_error());
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
