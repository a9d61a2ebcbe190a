// SPDX-License-Identifier: MIT OR Apache-2.0

//! `RDMA_VERBS_IOCTL`: a method of an object, with a list of attributes.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use nix::libc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Errno, Result, Uverbs};

const DRIVER_MANA: u32 = 20;
const ATTR_MANDATORY: u16 = 1;
const DRIVER_INPUT: u16 = 0x1000;
const DRIVER_OUTPUT: u16 = 0x1001;
const MAX_ATTRS: usize = 16;

/// An address in the first page, which is never mapped.
const UNMAPPED: u64 = 64;

/// A buffer of a request that is to point at unmapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The core's response, which is written after the driver has succeeded, except for a context.
    Response,
    /// The driver's input. Input of up to 8 bytes travels inline, so it is lengthened to 16.
    DriverInput,
    /// The driver's output. If the request has none, it gets 8 bytes.
    DriverOutput,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Attr {
    id: u16,
    len: u16,
    flags: u16,
    reserved: u16,
    data: u64,
}

#[repr(C)]
#[derive(Default)]
struct Header {
    length: u16,
    object: u16,
    method: u16,
    num_attrs: u16,
    reserved1: u64,
    driver: u32,
    reserved2: u32,
}

#[repr(C)]
#[derive(Default)]
struct Message {
    header: Header,
    attrs: [Attr; MAX_ATTRS],
}

/// One ioctl in the making, which borrows the buffers that its attributes point at.
///
/// It serves methods that have no [`Request`](super::Request) type. Attribute ids are those of
/// `ib_user_ioctl_cmds.h`.
///
/// # Panics
///
/// Adding a 17th attribute panics, as does one of 64 KiB or more: neither can be encoded.
#[must_use]
pub struct Ioctl<'a> {
    message: Message,
    fault: Option<Fault>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Ioctl<'a> {
    /// Starts a call with no attributes.
    pub fn new(object: u16, method: u16) -> Self {
        Self::with_driver_data(&[], &mut [], None).method(object, method)
    }

    pub(super) fn with_driver_data(
        input: &'a [u8],
        output: &'a mut [u8],
        fault: Option<Fault>,
    ) -> Self {
        let mut ioctl = Self {
            message: Message::default(),
            fault,
            buffers: PhantomData,
        };
        if fault == Some(Fault::DriverInput) {
            let len = if input.len() > 8 { input.len() } else { 16 };
            ioctl = ioctl.attr(DRIVER_INPUT, len, UNMAPPED);
        } else if !input.is_empty() {
            ioctl = ioctl.input(DRIVER_INPUT, input);
        }
        if fault == Some(Fault::DriverOutput) {
            let len = if output.is_empty() { 8 } else { output.len() };
            ioctl = ioctl.attr(DRIVER_OUTPUT, len, UNMAPPED);
        } else if !output.is_empty() {
            ioctl = ioctl.attr(DRIVER_OUTPUT, output.len(), output.as_mut_ptr() as u64);
        }
        ioctl
    }

    pub(super) fn method(mut self, object: u16, method: u16) -> Self {
        self.message.header.object = object;
        self.message.header.method = method;
        self
    }

    fn attr(mut self, id: u16, len: usize, data: u64) -> Self {
        let header = &mut self.message.header;
        self.message.attrs[usize::from(header.num_attrs)] = Attr {
            id,
            len: len.try_into().expect("an attribute is under 64 KiB"),
            flags: ATTR_MANDATORY,
            reserved: 0,
            data,
        };
        header.num_attrs += 1;
        self
    }

    /// Adds an object's handle or a file descriptor. For a new object, pass 0.
    pub fn handle(self, id: u16, handle: u32) -> Self {
        self.attr(id, 0, handle.into())
    }

    /// Adds a value that the kernel reads.
    pub fn input<T: IntoBytes + Immutable + ?Sized>(self, id: u16, value: &'a T) -> Self {
        let bytes = value.as_bytes();
        let mut inline = [0; 8];
        let data = match inline.get_mut(..bytes.len()) {
            Some(start) => {
                start.copy_from_slice(bytes);
                u64::from_ne_bytes(inline)
            }
            None => bytes.as_ptr() as u64,
        };
        self.attr(id, bytes.len(), data)
    }

    /// Adds one of the values that the kernel's header calls constants.
    pub fn constant(self, id: u16, value: u64) -> Self {
        self.attr(id, size_of::<u64>(), value)
    }

    /// Adds a value that the kernel writes.
    pub fn output<T: IntoBytes + FromBytes + ?Sized>(self, id: u16, value: &'a mut T) -> Self {
        let bytes = value.as_mut_bytes();
        match self.fault {
            _ if bytes.is_empty() => self,
            Some(Fault::Response) => self.attr(id, bytes.len(), UNMAPPED),
            _ => self.attr(id, bytes.len(), bytes.as_mut_ptr() as u64),
        }
    }

    /// Makes the call. Returns the handle that was added last, as the kernel left it: add a new
    /// object's handle last to learn its value.
    pub fn send(mut self, file: &Uverbs) -> Result<u32> {
        let count = usize::from(self.message.header.num_attrs);
        self.message.header.length = (size_of::<Header>() + count * size_of::<Attr>()) as u16;
        self.message.header.driver = DRIVER_MANA;
        let code = libc::_IOWR::<Header>(0x1b, 1);
        // SAFETY: `length` covers only attributes of `message`. Each of them is inline, is
        // `UNMAPPED`, or points at a buffer of its length that `self` borrows, mutably and as
        // plain bytes if it is an output. The contract of `Uverbs::open` forbids every other write:
        // through an attribute added in the wrong direction, past a buffer's end, or to an address
        // within a value.
        Errno::result(unsafe {
            libc::ioctl(file.as_fd().as_raw_fd(), code, &raw mut self.message)
        })?;
        let last_handle = self.message.attrs[..count]
            .iter()
            .rfind(|attr| attr.len == 0);
        Ok(last_handle.map_or(0, |attr| attr.data as u32))
    }
}
