// SPDX-License-Identifier: MIT OR Apache-2.0

//! The open device file.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sys::mman::{MapFlags, ProtFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffer::Mapping;
use super::{
    AsyncEvent, CompEvent, CreateCompChannel, Errno, EventFile, Fault, GetContext, Ioctl, Request,
    Result, errno_of, mana, nodes, page_size,
};

/// An open uverbs file, which threads may share. Closing it destroys every object made through it,
/// once its [`DoorbellPage`]s are gone too.
#[derive(Debug)]
pub struct Uverbs(OwnedFd);

/// What [`Uverbs::get_context`] learns.
#[derive(Debug)]
pub struct ContextInfo {
    /// The context's asynchronous events.
    pub events: EventFile<AsyncEvent>,
    /// How many completion vectors the device has.
    pub num_comp_vectors: u32,
    /// The `UCNTX_*` bits of [`mana`].
    pub comp_mask: u64,
}

impl Uverbs {
    /// Opens the MANA device called `name`, such as `mana_0`. The file has no context yet.
    ///
    /// Fails with `ENODEV` if there is no such device.
    ///
    /// # Safety
    ///
    /// Requests carry raw addresses, and the device writes where they point. No request on this
    /// file may let the device or the kernel write to memory that Rust code reads as an ordinary
    /// value. A [`Buffer`](super::Buffer) may be given away freely, and so may an address that is
    /// not mapped. The kernel trusts its own idea of a method, so each attribute of an [`Ioctl`]
    /// must have the direction that the method declares, and each output must have room for all
    /// that the method writes.
    pub unsafe fn open(name: &str) -> Result<Self> {
        let node = nodes()?.into_iter().find(|node| node.name == name);
        let path = node.ok_or(Errno::ENODEV)?.path;
        let file = File::options().read(true).write(true).open(path);
        Ok(Self(file.map_err(errno_of)?.into()))
    }

    /// Sends a request that has no driver data.
    pub fn send<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.call(request).send()
    }

    /// Starts a request, to which driver data or a fault can be added.
    pub fn call<'a, R: Request>(&'a self, request: &'a R) -> Call<'a, R> {
        Call {
            file: self,
            request,
            input: &[],
            output: &mut [],
            fault: None,
        }
    }

    /// Creates the context, which every other request needs.
    pub fn get_context(&self) -> Result<ContextInfo> {
        let mut output = mana::AllocUcontextResp::default();
        let response = self
            .call(&GetContext::default())
            .output(&mut output)
            .send()?;
        Ok(ContextInfo {
            // SAFETY: The kernel has just installed this descriptor, and told nobody else.
            events: unsafe { OwnedFd::from_raw_fd(response.async_fd) }.into(),
            num_comp_vectors: response.num_comp_vectors,
            comp_mask: output.comp_mask,
        })
    }

    /// Creates a completion channel, whose descriptor goes in [`CreateCq`](super::CreateCq).
    pub fn create_comp_channel(&self) -> Result<EventFile<CompEvent>> {
        let response = self.send(&CreateCompChannel::default())?;
        // SAFETY: The kernel has just installed this descriptor, and told nobody else.
        Ok(unsafe { OwnedFd::from_raw_fd(response.fd) }.into())
    }

    /// Maps the context's doorbell page.
    pub fn map_doorbell(&self) -> Result<DoorbellPage> {
        self.mmap(page_size(), 0)
    }

    /// Maps any range of the file, shared and for writing.
    pub fn mmap(&self, len: usize, offset: i64) -> Result<DoorbellPage> {
        let file = Some((self.as_fd(), offset));
        Mapping::new(len, ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, file).map(DoorbellPage)
    }
}

impl AsFd for Uverbs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A request with its driver data, from [`Uverbs::call`].
#[must_use]
pub struct Call<'a, R> {
    file: &'a Uverbs,
    request: &'a R,
    input: &'a [u8],
    output: &'a mut [u8],
    fault: Option<Fault>,
}

impl<'a, R: Request> Call<'a, R> {
    /// Sets the driver's input: a structure of [`mana`], or bytes of any length under 64 KiB.
    pub fn input<T: IntoBytes + Immutable + ?Sized>(mut self, input: &'a T) -> Self {
        self.input = input.as_bytes();
        self
    }

    /// Sets the driver's output: a structure of [`mana`], or bytes of any length under 64 KiB.
    pub fn output<T: IntoBytes + FromBytes + ?Sized>(mut self, output: &'a mut T) -> Self {
        self.output = output.as_mut_bytes();
        self
    }

    /// Points one of the request's buffers at unmapped memory.
    pub fn fault(mut self, fault: impl Into<Option<Fault>>) -> Self {
        self.fault = fault.into();
        self
    }

    /// Sends the request.
    pub fn send(self) -> Result<R::Response> {
        let ioctl = Ioctl::with_driver_data(self.input, self.output, self.fault);
        self.request.execute(ioctl, self.file)
    }
}

/// A mapping of a context's doorbells.
#[derive(Debug)]
pub struct DoorbellPage(Mapping);

impl DoorbellPage {
    /// The address of the mapping.
    pub fn addr(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    /// Stores `value` at `offset`, after all earlier stores to memory and without delay.
    ///
    /// # Panics
    ///
    /// If `offset` is not a multiple of 8 within the mapping.
    pub fn write(&self, offset: usize, value: u64) {
        assert!(offset.is_multiple_of(8));
        let register = self.0.range(offset, 8).cast::<u64>();
        store_barrier();
        // SAFETY: `register` is aligned and lies in a live, writable mapping. That is device
        // memory outside any Rust allocation, which takes stores from several threads at once.
        unsafe { register.write_volatile(value.to_le()) };
        store_barrier();
    }
}

/// Orders stores as the device sees them, and drains the write-combining buffers.
fn store_barrier() {
    // SAFETY: A barrier touches no memory or register.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("sfence", options(nostack, preserves_flags));
    }
    // SAFETY: A barrier touches no memory or register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dsb st", options(nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    compile_error!("MANA exists only on x86-64 and arm64");
}
