// SPDX-License-Identifier: GPL-2.0

//! The life of a device: allocated, given its ports' network devices, registered, unregistered.

use super::{
    capabilities,
    sysfs::Group, //
};
use crate::{
    ah,
    context,
    counters,
    cq,
    dm,
    log::raw_device,
    mr,
    mw,
    net::NetDevice,
    pd,
    port,
    qp,
    sys,
    wq,
    Provider, //
};
use core::{
    marker::PhantomData,
    mem, //
};
use kernel::{
    device::{
        self,
        Bound, //
    },
    error::to_result,
    module::this_module,
    prelude::*,
    sync::{
        new_mutex,
        Arc,
        Mutex, //
    },
};

/// What the core must know before a device is registered.
pub struct Config {
    /// The stem of the device's name. The core appends an underscore and a number.
    pub name: &'static CStr,
    /// The number of ports, at least 1.
    pub ports: u32,
    /// The number of completion vectors, at least 1.
    pub completion_vectors: u32,
    /// A GUID that no other device has.
    pub node_guid: [u8; 8],
}

/// The ports of a device, for telling the core what happens to them.
///
/// # Invariants
///
/// `device` comes from `rdma_rs_device_alloc` and is owned by this value.
#[pin_data(PinnedDrop)]
pub struct Ports {
    device: *mut sys::ib_device,
    /// Whether the core's cache, which every event updates, exists.
    #[pin]
    registered: Mutex<bool>,
}

// SAFETY: The core ties a device to no task.
unsafe impl Send for Ports {}
// SAFETY: Shared methods call the core under `registered`.
unsafe impl Sync for Ports {}

impl Ports {
    /// The RDMA device that the ports belong to, for messages.
    pub fn device(&self) -> &device::Device {
        // SAFETY: The device is initialised when it is allocated, and lives as long as `self`.
        unsafe { device::Device::from_raw(sys::rdma_rs_device_dev(self.device).cast()) }
    }

    /// Takes a port's GIDs from `netdev`, which is held until it is replaced or the device goes.
    ///
    /// Before registration this can fail for lack of memory.
    pub fn set_netdev(&self, port: u32, netdev: &NetDevice) -> Result {
        // The first call allocates the table of ports, and the core has no lock for that.
        let _serialised = self.registered.lock();
        // SAFETY: Both devices are valid, and the core checks the port number.
        to_result(unsafe { sys::ib_device_set_netdev(self.device, netdev.as_raw(), port) })
    }

    /// Announces that a port has gone up or down. Returns false, having done nothing, unless the
    /// device is registered and has that port.
    pub fn report(&self, port: u32, active: bool) -> bool {
        let registered = self.registered.lock();
        // SAFETY: The device is valid, and its port count was set before it was shared.
        if !*registered || !(1..=unsafe { (*self.device).phys_port_cnt }).contains(&port) {
            return false;
        }
        let event = sys::ib_event {
            device: self.device,
            element: sys::ib_event__bindgen_ty_1 { port_num: port },
            event: if active {
                sys::IB_EVENT_PORT_ACTIVE
            } else {
                sys::IB_EVENT_PORT_ERR
            },
        };
        // SAFETY: The device is registered until the lock is released. The core copies the event
        // to a work item, which `ib_unregister_device` flushes.
        unsafe { sys::ib_dispatch_event(&event) };
        true
    }
}

#[pinned_drop]
impl PinnedDrop for Ports {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The device is ours and is not registered, since a `Registration` would hold us.
        unsafe { sys::ib_dealloc_device(self.device) }
    }
}

/// A device that is not registered yet.
pub struct Builder<'a, T: Provider> {
    parent: &'a device::Device<Bound>,
    name: &'static CStr,
    ports: Arc<Ports>,
    _provider: PhantomData<T>,
}

impl<'a, T: Provider> Builder<'a, T> {
    /// Allocates a device whose DMA is done by `parent`.
    pub fn new(parent: &'a device::Device<Bound>, config: Config) -> Result<Self> {
        let vectors = c_int::try_from(config.completion_vectors)?;
        // The name becomes a format string.
        if config.ports == 0 || vectors == 0 || config.name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let ports = Arc::try_pin_init(
            try_pin_init!(Ports {
                registered <- new_mutex!(false),
                device: {
                    // SAFETY: The parent is valid, and is not used before `register`.
                    let device = unsafe { sys::rdma_rs_device_alloc(raw_device(parent)) };
                    if device.is_null() {
                        return Err(ENOMEM);
                    }
                    // INVARIANT: Nothing after this can fail.
                    device.cast()
                },
            }),
            GFP_KERNEL,
        )?;
        // SAFETY: Nobody else knows of the device yet.
        unsafe {
            let device = ports.device;
            (*device).node_type = sys::RDMA_NODE_IB_CA as u8;
            (*device).node_guid = u64::from_ne_bytes(config.node_guid);
            (*device).phys_port_cnt = config.ports;
            (*device).num_comp_vectors = vectors;
            (*device.cast::<sys::rdma_rs_device>()).req_notify_cq = Some(cq::req_notify_cq::<T>);
        }
        let mut builder = Self {
            parent,
            name: config.name,
            ports,
            _provider: PhantomData,
        };
        builder.install(|ops| {
            ops.query_device = Some(capabilities::query_device::<T>);
            port::install::<T>(ops);
            context::install::<T>(ops);
            pd::install::<T>(ops);
            mr::install::<T>(ops);
            cq::install::<T>(ops);
            qp::install::<T>(ops);
            ah::install::<T>(ops);
        });
        Ok(builder)
    }

    fn install(&mut self, fill: impl FnOnce(&mut sys::ib_device_ops)) {
        // SAFETY: The table holds only integers and nullable pointers.
        let mut ops: sys::ib_device_ops = unsafe { mem::zeroed() };
        ops.owner = this_module::<T::OwnerModule>().as_ptr().cast();
        ops.driver_id = T::DRIVER_ID;
        ops.uverbs_abi_ver = T::ABI_VERSION;
        ops.set_uverbs_robust_udata(1);
        fill(&mut ops);
        // SAFETY: The device is not registered, and the core copies the entries that are set.
        unsafe { sys::ib_set_device_ops(self.ports.device, &ops) }
    }

    /// Adds memory windows.
    pub fn enable_windows(&mut self)
    where
        T: mw::Verbs,
    {
        self.install(mw::install::<T>);
    }

    /// Adds device memory.
    pub fn enable_device_memory(&mut self)
    where
        T: dm::Verbs,
    {
        self.install(dm::install::<T>);
    }

    /// Adds work queues and indirection tables.
    pub fn enable_work_queues(&mut self)
    where
        T: wq::Verbs,
    {
        self.install(wq::install::<T>);
    }

    /// Adds the counters of each port.
    pub fn enable_port_counters(&mut self)
    where
        T: counters::Verbs,
    {
        self.install(counters::install_port::<T>);
    }

    /// Adds the counters of the whole device.
    pub fn enable_device_counters(&mut self)
    where
        T: counters::Verbs,
    {
        self.install(counters::install_device::<T>);
    }

    /// The device's ports. A RoCE port needs its network device before registration.
    pub fn ports(&self) -> &Arc<Ports> {
        &self.ports
    }

    /// Registers the device. Verbs are called before this returns, even if it then fails.
    pub fn register(mut self, provider: Arc<T>) -> Result<Registration<T>> {
        let name = kernel::str::CString::try_from_fmt(fmt!("{}_%d", self.name))?;
        let group = Group::<T>::new()?;
        self.install(|ops| ops.device_group = group.as_raw());
        let device = self.ports.device;
        // SAFETY: The device is complete and was never registered, and the parent is bound. The
        // provider and the group are kept until it is unregistered, which a failure implies.
        to_result(unsafe {
            (*device.cast::<sys::rdma_rs_device>()).provider = Arc::as_ptr(&provider).cast();
            sys::ib_register_device(device, name.as_char_ptr(), raw_device(self.parent))
        })?;
        *self.ports.registered.lock() = true;
        Ok(Registration {
            provider,
            _group: group,
            ports: self.ports,
        })
    }
}

/// A registered device. Dropping it destroys every object on the device, and tells open contexts.
///
/// It must be dropped before the parent device is unbound, or DMA mappings outlive their device.
pub struct Registration<T: Provider> {
    provider: Arc<T>,
    _group: Group<T>,
    ports: Arc<Ports>,
}

// SAFETY: Any task may unregister a device, and the group's pointers point into the group.
unsafe impl<T: Provider> Send for Registration<T> {}
// SAFETY: A shared `Registration` gives access to nothing.
unsafe impl<T: Provider> Sync for Registration<T> {}

impl<T: Provider> Drop for Registration<T> {
    fn drop(&mut self) {
        *self.ports.registered.lock() = false;
        self.provider.quiesce();
        // SAFETY: `register` succeeded, and what the callbacks use is dropped only after this.
        unsafe { sys::ib_unregister_device(self.ports.device) }
    }
}
