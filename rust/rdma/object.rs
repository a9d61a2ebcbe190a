// SPDX-License-Identifier: GPL-2.0

//! How a driver's data is attached to the core's objects.

use crate::{
    context,
    sys, //
};
use core::mem::offset_of;
use kernel::{
    prelude::*,
    types::Opaque, //
};

/// An object whose destruction user space may be told has failed.
///
/// Objects without this trait are just dropped, since the core frees them whatever a driver says.
pub trait Destroy {
    /// Tries to destroy the object at user space's request.
    ///
    /// After an error the object lives on and this may be called again; after success it is
    /// dropped. On close, on removal and for kernel callers nobody could act on an error, so the
    /// object is dropped without this call.
    fn destroy(&self) -> Result;
}

/// The core's structure `H`, followed by the driver's data.
///
/// The core keeps writing to the header, so no reference to it is ever formed.
#[repr(C)]
pub(crate) struct Object<H, D> {
    header: Opaque<H>,
    data: D,
}

impl<H, D> Object<H, D> {
    /// The size for the core to allocate. As a multiple of the alignment, it makes `kmalloc` align.
    pub(crate) const SIZE: usize = {
        assert!(offset_of!(Self, header) == 0);
        size_of::<Self>()
    };

    fn slot(header: *mut H) -> *mut D {
        header.wrapping_byte_add(offset_of!(Self, data)).cast()
    }

    /// Initialises the data of an object that the core has allocated.
    ///
    /// # Safety
    ///
    /// `header` must start [`Self::SIZE`] bytes whose data is uninitialised and not yet visible to
    /// other verbs. After success they must stay in place until [`Self::drop_data`].
    pub(crate) unsafe fn init(header: *mut H, data: impl PinInit<D, Error>) -> Result {
        // SAFETY: The caller provides the slot and keeps it pinned.
        unsafe { pin_init::raw_try_init(Self::slot(header), data) }
    }

    /// Borrows the data.
    ///
    /// # Safety
    ///
    /// `header` must belong to an initialised `Self` that is not destroyed during `'a`.
    pub(crate) unsafe fn data<'a>(header: *mut H) -> &'a D {
        // SAFETY: By the caller's promise; nothing borrows the data mutably before it is dropped.
        unsafe { &*Self::slot(header) }
    }

    /// Drops the data of an object that the core is about to free.
    ///
    /// # Safety
    ///
    /// `header` must belong to an initialised `Self` that no other verb uses, now or later.
    pub(crate) unsafe fn drop_data(header: *mut H) {
        // SAFETY: By the caller's promise.
        unsafe { Self::slot(header).drop_in_place() }
    }

    /// Allocates one of the objects that the core leaves to drivers, with a zeroed header.
    pub(crate) fn allocate(data: impl PinInit<D, Error>) -> Result<*mut H> {
        let mut memory = KBox::<Self>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
        // SAFETY: The memory is new, and below it is leaked until `free`.
        unsafe { Self::init(memory.as_mut_ptr().cast(), data) }?;
        Ok(KBox::into_raw(memory).cast())
    }

    /// Drops and frees an object.
    ///
    /// # Safety
    ///
    /// `header` must come from [`Self::allocate`], and no other verb may use it, now or later.
    pub(crate) unsafe fn free(header: *mut H) {
        // SAFETY: `allocate` leaked this box after initialising the data; `Opaque` needs nothing.
        drop(unsafe { KBox::from_raw(header.cast::<Self>()) });
    }
}

impl<H, D: Destroy> Object<H, D> {
    /// Calls [`Destroy::destroy`] if user space is there to hear of a failure.
    ///
    /// # Safety
    ///
    /// The core must be destroying `header`, an initialised `Self` on a device of `T`, and
    /// `uobject` must be its user object, or null if it has none.
    pub(crate) unsafe fn try_destroy<T: context::Verbs>(
        header: *mut H,
        uobject: *mut sys::ib_uobject,
    ) -> Result {
        let requested = !uobject.is_null()
            // SAFETY: `uverbs_destroy_uobject` keeps the user object and its context until the
            // driver has returned.
            && unsafe {
                sys::rdma_rs_uobject_committed(uobject)
                    && !context::is_closing::<T>((*uobject).context)
            };
        if requested {
            // SAFETY: By the caller's promise.
            unsafe { Self::data(header) }.destroy()?;
        }
        Ok(())
    }
}

/// Runs the body of a callback that returns zero or an errno.
pub(crate) fn status(body: impl FnOnce() -> Result) -> c_int {
    body().map_or_else(Error::to_errno, |()| 0)
}

/// Runs the body of a callback that returns an object or an error pointer.
pub(crate) fn pointer<H>(body: impl FnOnce() -> Result<*mut H>) -> *mut H {
    body().unwrap_or_else(Error::to_ptr)
}
