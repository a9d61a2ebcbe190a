// SPDX-License-Identifier: GPL-2.0

//! Binding a driver to `mana.ko`'s auxiliary devices.

use crate::{
    function::{
        Attachment,
        Functions, //
    },
    sys,
    Device, //
};
use core::{
    marker::PhantomData,
    mem::MaybeUninit,
    ptr, //
};
use kernel::{
    auxiliary,
    device::{
        self,
        Bound,
        Core, //
    },
    driver,
    prelude::*,
    sync::Arc, //
};

/// A driver for GDMA devices.
pub trait Driver: 'static {
    /// The auxiliary devices to bind: `mana.rdma`, `mana.eth` or both.
    const ID_TABLE: auxiliary::IdTable<()>;

    /// Binds to `device`, whose DMA is done by `parent`.
    ///
    /// The driver's state lives in what it registers with `device`, which unbinding drops.
    fn probe(device: &Arc<Device>, parent: &device::Device<Bound>) -> Result;
}

/// Tears down what a driver has set up on its device.
///
/// The driver never holds this, so it cannot prevent the teardown by leaking it.
struct Binding {
    device: Arc<Device>,
    _attachment: Attachment,
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.device.unregister();
        self.device.destroy_event_queues();
    }
}

struct Adapter<T>(PhantomData<T>);

impl<T: Driver> Adapter<T> {
    fn bind(auxiliary: &auxiliary::Device<Core<'_>>) -> Result<Binding> {
        // The table is the driver's to choose, so check that the device is what is assumed below.
        let name = auxiliary.as_ref().name().to_bytes();
        if !name.starts_with(b"mana.rdma.") && !name.starts_with(b"mana.eth.") {
            return Err(ENODEV);
        }
        let mut info = MaybeUninit::uninit();
        // CAST: `auxiliary::Device` is a transparent wrapper of an `Opaque`.
        let raw = ptr::from_ref(auxiliary).cast_mut().cast();
        // SAFETY: Every auxiliary device of `mana.ko` is part of a `mana_adev`, and is added only
        // once the channel and the ports exist. The helper writes the whole structure.
        let info = unsafe {
            sys::gdma_rs_get_info(raw, info.as_mut_ptr());
            info.assume_init()
        };

        // SAFETY: `Registration` makes a `Functions` before it registers this adapter. The driver
        // core drops the binding while unbinding, and a failure here drops it at once.
        let (attachment, device) = unsafe {
            let attachment = Attachment::new(auxiliary.as_ref(), &info)?;
            let device = Device::new(&info, attachment.0.clone())?;
            (attachment, device)
        };
        let binding = Binding {
            device,
            _attachment: attachment,
        };
        binding.device.retry_quarantine();
        T::probe(&binding.device, auxiliary.parent())?;
        Ok(binding)
    }
}

impl<T: Driver> auxiliary::Driver for Adapter<T> {
    type IdInfo = ();
    type Data<'bound> = Binding;
    const ID_TABLE: auxiliary::IdTable<()> = T::ID_TABLE;

    fn probe<'bound>(
        auxiliary: &'bound auxiliary::Device<Core<'_>>,
        _info: &'bound (),
    ) -> impl PinInit<Binding, Error> + 'bound {
        Self::bind(auxiliary)
    }
}

/// A registered [`Driver`]. A module can make only one, and keeps it until it is unloaded.
#[pin_data]
pub struct Registration<T: Driver> {
    #[pin]
    driver: driver::Registration<auxiliary::Adapter<Adapter<T>>>,
    /// Dropped last, once no device is bound.
    _functions: Functions,
}

impl<T: Driver> Registration<T> {
    /// Registers the driver of the module `module`, which is called `name`.
    pub fn new(name: &'static CStr, module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _functions: Functions::new()?,
            driver <- driver::Registration::new(name, module),
        })
    }
}
