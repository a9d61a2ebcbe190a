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
    mem,
    ptr, //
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
        aref::ARef,
        new_mutex,
        Arc,
        Mutex,
        UniqueArc, //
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

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unregistered,
    /// The core's cache, which every event updates, exists.
    Registered,
    /// The core would never release a network device that it was given now.
    Deallocated,
}

/// The ports of a device, for telling the core what happens to them.
///
/// # Invariants
///
/// `raw` comes from `rdma_rs_device_alloc`, and `device` is a reference to it.
#[pin_data]
pub struct Ports {
    raw: *mut sys::ib_device,
    device: ARef<device::Device>,
    /// The core lets go of the DMA device on unregistering, which pinned memory may outlast.
    _parent: ARef<device::Device>,
    #[pin]
    stage: Mutex<Stage>,
}

// SAFETY: The core ties a device to no task.
unsafe impl Send for Ports {}
// SAFETY: Shared methods call the core under `stage`.
unsafe impl Sync for Ports {}

impl Ports {
    /// The RDMA device that the ports belong to, for messages.
    pub fn device(&self) -> &device::Device {
        &self.device
    }

    /// Takes a port's GIDs from `netdev`, which is held until it is replaced or the device goes.
    pub fn set_netdev(&self, port: u32, netdev: &NetDevice) -> Result {
        let stage = self.stage.lock();
        if *stage == Stage::Deallocated {
            return Err(ENODEV);
        }
        // SAFETY: Both devices are valid, and the core checks the port number.
        to_result(unsafe { sys::ib_device_set_netdev(self.raw, netdev.as_raw(), port) })
    }

    /// Announces that a port has gone up or down. Returns false, having done nothing, unless the
    /// device is registered and has that port.
    pub fn report(&self, port: u32, active: bool) -> bool {
        let stage = self.stage.lock();
        // SAFETY: The device is valid, and its port count was set before it was shared.
        let count = unsafe { (*self.raw).phys_port_cnt };
        if *stage != Stage::Registered || !(1..=count).contains(&port) {
            return false;
        }
        let event = sys::ib_event {
            device: self.raw,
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

/// The duty to call `ib_dealloc_device`. Once it is dropped, the core makes no more calls.
struct Allocation(Arc<Ports>);

impl Allocation {
    fn new(parent: &device::Device) -> Result<Self> {
        let memory = UniqueArc::new_uninit(GFP_KERNEL)?;
        // SAFETY: The parent is valid, and is not used before `register`.
        let raw = unsafe { sys::rdma_rs_device_alloc(raw_device(parent)) }.cast::<sys::ib_device>();
        if raw.is_null() {
            return Err(ENOMEM);
        }
        // SAFETY: Allocating a device initialises it, with one reference.
        let device = unsafe { device::Device::get_device(sys::rdma_rs_device_dev(raw).cast()) };
        let Ok(ports) = memory.pin_init_with(pin_init!(Ports {
            raw,
            device,
            _parent: parent.into(),
            stage <- new_mutex!(Stage::Unregistered),
        }));
        Ok(Self(ports.into()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        *self.0.stage.lock() = Stage::Deallocated;
        // SAFETY: The device is not registered: a `Registration` unregisters it before dropping us.
        unsafe {
            // A failed registration can leave the device in the list that GID updates walk.
            sys::ib_dealloc_device(self.0.raw);
            // A network namespace that is exiting removes its view of the device's sysfs files on
            // its own, and unregistering does not wait for that.
            sys::rdma_rs_wait_for_exiting_namespaces();
        }
    }
}

/// A device that is not registered yet.
pub struct Builder<'a, T: Provider> {
    parent: &'a device::Device<Bound>,
    name: &'static CStr,
    allocation: Allocation,
    /// Invariant, since the verbs that are installed are those of exactly this type.
    _provider: PhantomData<fn(T) -> T>,
}

impl<'a, T: Provider> Builder<'a, T> {
    /// Allocates a device whose DMA is done by `parent`.
    pub fn new(parent: &'a device::Device<Bound>, config: Config) -> Result<Self> {
        let vectors = c_int::try_from(config.completion_vectors)?;
        // The name becomes a format string.
        if config.ports == 0 || vectors == 0 || config.name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let allocation = Allocation::new(parent)?;
        // SAFETY: Nobody else knows of the device yet.
        to_result(unsafe {
            let device = allocation.0.raw;
            (*device).node_type = sys::RDMA_NODE_IB_CA as u8;
            (*device).node_guid = u64::from_ne_bytes(config.node_guid);
            (*device).phys_port_cnt = config.ports;
            (*device).num_comp_vectors = vectors;
            (*device.cast::<sys::rdma_rs_device>()).req_notify_cq = Some(cq::req_notify_cq::<T>);
            // This makes the core allocate its table of ports, for which it has no lock.
            sys::ib_device_set_netdev(device, ptr::null_mut(), 1)
        })?;
        let mut builder = Self {
            parent,
            name: config.name,
            allocation,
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
        unsafe { sys::ib_set_device_ops(self.allocation.0.raw, &ops) }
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

    /// The device that does the DMA.
    pub fn parent(&self) -> &device::Device {
        self.parent
    }

    /// The device's ports. A RoCE port needs its network device before registration.
    pub fn ports(&self) -> &Arc<Ports> {
        &self.allocation.0
    }

    /// Registers the device. Verbs are called before this returns, even if it then fails.
    ///
    /// # Safety
    ///
    /// The result must be dropped, not leaked, before the parent is unbound or the module unloaded.
    /// A bus abstraction can promise that by keeping it from the driver.
    pub unsafe fn register(mut self, provider: Arc<T>) -> Result<Registration<T>> {
        let name = kernel::str::CString::try_from_fmt(fmt!("{}_%d", self.name))?;
        let group = Group::<T>::new()?;
        self.install(|ops| ops.device_group = group.as_raw());
        let registration = Registration {
            allocation: self.allocation,
            provider,
            _group: group,
        };
        let ports = &registration.allocation.0;
        // SAFETY: The device is complete and was never registered, and the parent is bound.
        // Whatever the result, the provider and the group outlive the allocation.
        to_result(unsafe {
            let device = ports.raw.cast::<sys::rdma_rs_device>();
            (*device).provider = Arc::as_ptr(&registration.provider).cast();
            (*device).ports = Arc::as_ptr(ports).cast();
            sys::ib_register_device(ports.raw, name.as_char_ptr(), raw_device(self.parent))
        })?;
        *ports.stage.lock() = Stage::Registered;
        Ok(registration)
    }
}

/// A registered device. Dropping it destroys every object on the device, and tells open contexts.
pub struct Registration<T: Provider> {
    /// Dropped first, as the core may use the other two until then.
    allocation: Allocation,
    provider: Arc<T>,
    _group: Group<T>,
}

// SAFETY: Any task may unregister a device, and the group's pointers point into the group.
unsafe impl<T: Provider> Send for Registration<T> {}

impl<T: Provider> Drop for Registration<T> {
    fn drop(&mut self) {
        let ports = &self.allocation.0;
        let stage = mem::replace(&mut *ports.stage.lock(), Stage::Unregistered);
        if stage == Stage::Registered {
            self.provider.quiesce();
            // SAFETY: `register` succeeded, and what the callbacks use is dropped only after this.
            unsafe { sys::ib_unregister_device(ports.raw) }
        }
    }
}
