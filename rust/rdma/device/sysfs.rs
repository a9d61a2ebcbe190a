// SPDX-License-Identifier: GPL-2.0

//! A driver's own files in `/sys/class/infiniband/<device>/`.

use super::{
    provider,
    Verbs, //
};
use crate::sys;
use core::{
    mem,
    ptr, //
};
use kernel::{
    prelude::*,
    types::Opaque, //
};

/// A file in the device's folder.
pub enum Attribute<T> {
    /// Anyone can read a number from it.
    Number(&'static CStr, fn(&T) -> u64),
    /// Root can write anything to it, to run the function.
    Trigger(&'static CStr, fn(&T) -> Result),
}

#[repr(C)]
struct File<T: 'static> {
    raw: Opaque<sys::device_attribute>,
    attribute: &'static Attribute<T>,
}

/// The C description of [`Verbs::ATTRIBUTES`], which sysfs points into while the files exist.
pub(super) struct Group<T: 'static> {
    raw: KBox<Opaque<sys::attribute_group>>,
    _pointers: KVec<*mut sys::attribute>,
    _files: KVec<File<T>>,
}

impl<T: Verbs> Group<T> {
    pub(super) fn new() -> Result<Self> {
        let mut files = KVec::with_capacity(T::ATTRIBUTES.len(), GFP_KERNEL)?;
        for attribute in T::ATTRIBUTES {
            // SAFETY: The structure holds only integers and nullable pointers.
            let mut raw: sys::device_attribute = unsafe { mem::zeroed() };
            let (Attribute::Number(name, _) | Attribute::Trigger(name, _)) = attribute;
            raw.attr.name = name.as_char_ptr();
            raw.attr.mode = match attribute {
                Attribute::Number(..) => 0o444,
                Attribute::Trigger(..) => 0o200,
            };
            raw.__bindgen_anon_1.show = Some(show::<T>);
            raw.__bindgen_anon_2.store = Some(store::<T>);
            // SAFETY: This only stores the address of a static lock class in `raw`.
            unsafe { sys::rdma_rs_attr_init(&mut raw) };
            let raw = Opaque::new(raw);
            files.push(File { raw, attribute }, GFP_KERNEL)?;
        }

        let mut pointers = KVec::with_capacity(files.len() + 1, GFP_KERNEL)?;
        for file in &files {
            // CAST: A `File` starts with a `device_attribute`, which starts with an `attribute`.
            pointers.push(ptr::from_ref(file).cast_mut().cast(), GFP_KERNEL)?;
        }
        pointers.push(ptr::null_mut(), GFP_KERNEL)?;

        // SAFETY: The structure holds only nullable pointers.
        let mut raw: sys::attribute_group = unsafe { mem::zeroed() };
        raw.__bindgen_anon_2.attrs = pointers.as_mut_ptr();
        Ok(Self {
            raw: KBox::new(Opaque::new(raw), GFP_KERNEL)?,
            _pointers: pointers,
            _files: files,
        })
    }

    pub(super) fn as_raw(&self) -> *const sys::attribute_group {
        self.raw.get()
    }
}

/// # Safety
///
/// Both must be the arguments of a running sysfs callback for a file of a `Group<T>`.
unsafe fn resolve<'a, T: Verbs>(
    device: *mut sys::device,
    file: *mut sys::device_attribute,
) -> (&'a T, &'a Attribute<T>) {
    // SAFETY: `device_del` waits for running callbacks. The group and the provider are dropped only
    // after it has returned for the device and for its views in other network namespaces.
    unsafe {
        (
            provider::<T>(sys::rdma_rs_device_from_dev(device)),
            (*file.cast::<File<T>>()).attribute,
        )
    }
}

/// # Safety
///
/// Only for sysfs to call, on a file of a `Group<T>`.
unsafe extern "C" fn show<T: Verbs>(
    device: *mut sys::device,
    file: *mut sys::device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: By the caller's promise.
    match unsafe { resolve::<T>(device, file) } {
        // SAFETY: `page` is the buffer that sysfs passed, as `sysfs_emit` requires.
        (provider, Attribute::Number(_, read)) => unsafe {
            sys::rdma_rs_attr_emit(page, read(provider))
        },
        _ => EIO.to_errno() as isize,
    }
}

/// # Safety
///
/// Only for sysfs to call, on a file of a `Group<T>`.
unsafe extern "C" fn store<T: Verbs>(
    device: *mut sys::device,
    file: *mut sys::device_attribute,
    _text: *const c_char,
    length: usize,
) -> isize {
    // SAFETY: By the caller's promise.
    let done = match unsafe { resolve::<T>(device, file) } {
        (provider, Attribute::Trigger(_, run)) => run(provider),
        _ => Err(EIO),
    };
    done.map_or_else(|error| error.to_errno() as isize, |()| length as isize)
}
