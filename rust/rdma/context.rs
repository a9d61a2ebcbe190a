// SPDX-License-Identifier: GPL-2.0

//! User contexts: one for each time that a process opens a device.

use crate::{
    device::provider,
    log::raw_device,
    object::{
        status,
        Object, //
    },
    sys,
    udata::Response, //
};
use kernel::{
    device::Device,
    error::to_result,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{
            Atomic,
            Relaxed, //
        },
    },
};

/// The verbs of user contexts.
pub trait Verbs: Send + Sync + Sized + 'static {
    /// The driver's data for a context.
    type Context: Send + Sync + 'static;

    /// Creates a context.
    fn alloc_context(&self, response: Response<'_>) -> impl PinInit<Self::Context, Error>;

    /// Chooses the page for an `mmap` at `page_offset`, which is then mapped write-combining.
    ///
    /// The core removes the mapping before the context is dropped.
    fn mmap<'a>(&self, context: &'a Self::Context, page_offset: usize) -> Result<&'a IoPage>;
}

/// A page of device registers that may be mapped into a process.
pub struct IoPage {
    owner: ARef<Device>,
    frame: usize,
}

impl IoPage {
    /// Vouches for the page with the frame number `frame`.
    ///
    /// # Safety
    ///
    /// Whenever `owner` is bound, the page must hold registers of it through which a process cannot
    /// harm the kernel.
    pub unsafe fn new(owner: &Device, frame: usize) -> Self {
        let owner = owner.into();
        Self { owner, frame }
    }
}

#[pin_data]
struct State<C> {
    /// Set once the core destroys the context's objects on its own initiative.
    closing: Atomic<bool>,
    #[pin]
    data: C,
}

type Context<T> = Object<sys::ib_ucontext, State<<T as Verbs>::Context>>;

/// Borrows the driver's data.
///
/// # Safety
///
/// `context` must be a context on a device of `T` that lives for `'a`.
pub(crate) unsafe fn data<'a, T: Verbs>(context: *mut sys::ib_ucontext) -> &'a T::Context {
    // SAFETY: `alloc_ucontext` initialised it, or the core would not have published it.
    &unsafe { Context::<T>::data(context) }.data
}

/// Whether the context's objects are going because of a close or a removal.
///
/// # Safety
///
/// `context` must be a live context on a device of `T`.
pub(crate) unsafe fn is_closing<T: Verbs>(context: *mut sys::ib_ucontext) -> bool {
    // SAFETY: `alloc_ucontext` initialised it, or the core would not have published it.
    unsafe { Context::<T>::data(context) }.closing.load(Relaxed)
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_ucontext = Context::<T>::SIZE;
    ops.alloc_ucontext = Some(alloc_ucontext::<T>);
    ops.dealloc_ucontext = Some(dealloc_ucontext::<T>);
    ops.ufile_hw_cleanup = Some(ufile_hw_cleanup::<T>);
    ops.disassociate_ucontext = Some(disassociate_ucontext);
    ops.mmap = Some(mmap::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn alloc_ucontext<T: Verbs>(
    context: *mut sys::ib_ucontext,
    udata: *mut sys::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: `ib_init_ucontext` passes the verb's udata and a context with its device set.
        let (provider, response) = unsafe {
            to_result(sys::rdma_rs_udata_in_empty(udata))?;
            (provider::<T>((*context).device), Response::new(udata))
        };
        let state = try_pin_init!(State::<T::Context> {
            closing: Atomic::new(false),
            data <- provider.alloc_context(response),
        });
        // SAFETY: The core allocated `size_ib_ucontext` bytes, publishes them only after success,
        // and then calls `dealloc_ucontext` before it frees them.
        unsafe { Context::<T>::init(context, state) }
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn dealloc_ucontext<T: Verbs>(context: *mut sys::ib_ucontext) {
    // SAFETY: `ufile_destroy_ucontext` holds `hw_destroy_rwsem` for writing, which excludes the
    // verbs that borrow the context, and frees it next.
    unsafe { Context::<T>::drop_data(context) }
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn ufile_hw_cleanup<T: Verbs>(file: *mut sys::ib_uverbs_file) {
    // SAFETY: `uverbs_destroy_ufile_hw` cleans up only files that have a context, and destroys the
    // context afterwards.
    let state = unsafe { Context::<T>::data(sys::rdma_rs_ufile_context(file)) };
    state.closing.store(true, Relaxed);
}

/// The core removes the mappings itself, but without this verb it would wait for user space.
extern "C" fn disassociate_ucontext(_context: *mut sys::ib_ucontext) {}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn mmap<T: Verbs>(
    context: *mut sys::ib_ucontext,
    vma: *mut sys::vm_area_struct,
) -> c_int {
    status(|| {
        // SAFETY: `ib_uverbs_mmap` passes a new area, and holds `hw_destroy_rwsem` for the context.
        let page = unsafe {
            provider::<T>((*context).device).mmap(data::<T>(context), sys::rdma_rs_vma_pgoff(vma))
        }?;
        // SAFETY: The context's device is registered, so its DMA device is set.
        if raw_device(&page.owner) != unsafe { (*(*context).device).dma_device } {
            return Err(EINVAL);
        }
        // SAFETY: This is the `mmap` verb that `rdma_user_mmap_io` must be called from, and the
        // maker of the `IoPage` vouched for the frame. The mapping ends before the unbinding.
        to_result(unsafe { sys::rdma_rs_mmap_io_page(context, vma, page.frame) })
    })
}
