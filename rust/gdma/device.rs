// SPDX-License-Identifier: GPL-2.0

//! One of a function's GDMA devices, as its auxiliary driver sees it.

use crate::{
    channel::Channel,
    command::{
        Envelope,
        Progress,
        Purpose, //
    },
    doorbell,
    eq::EventQueue,
    port::Watch,
    record::Origin,
    sys,
    Command,
    Failure,
    Quarantine, //
};
use kernel::{
    device,
    prelude::*,
    sync::{
        atomic::Relaxed,
        new_mutex,
        Arc,
        Mutex, //
    },
};
use rdma::{
    device::Builder,
    Provider, //
};

/// Which of the function's devices this is. The values are firmware's.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    /// `mana.eth`: the Ethernet ports.
    Ethernet = 2,
    /// `mana.rdma`: the RoCE engine.
    Rdma = 3,
}

/// The id of a work or completion queue, known to fit a doorbell.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(u32);

impl QueueId {
    /// The ids of one QP's queues differ only in these bits.
    const SUBTYPE: u32 = 3;

    /// Checks an id from the device. The last block of 24-bit ids is kept to mean no queue.
    #[inline]
    pub fn new(id: u32) -> Result<Self> {
        if id < 0xff_ffff & !Self::SUBTYPE {
            Ok(Self(id))
        } else {
            Err(EPROTO)
        }
    }

    /// The id as a number.
    #[inline]
    pub fn get(self) -> u32 {
        self.0
    }

    /// The first of the four ids that belong to the same side of the same QP.
    #[inline]
    pub fn block(self) -> Self {
        Self(self.0 & !Self::SUBTYPE)
    }
}

/// A GDMA device. Once it is unbound, its methods fail with [`ENODEV`].
///
/// # Invariants
///
/// `raw` is valid and registered with firmware while `event_queues` holds a list.
#[pin_data]
pub struct Device {
    pub(crate) channel: Arc<Channel>,
    pub(crate) raw: *mut sys::gdma_dev,
    pub(crate) doorbells: doorbell::Pages,
    pub(crate) interrupts: u32,
    pub(crate) origin: Origin,
    kind: Kind,
    doorbell_page: u32,
    ports: u32,
    queues: u32,
    vendor: u32,
    capabilities: u64,
    #[pin]
    pub(crate) event_queues: Mutex<Option<KVec<EventQueue>>>,
    /// `None` once the device is being unbound.
    #[pin]
    pub(crate) registrations: Mutex<Option<Registrations>>,
}

/// What makes C code call the driver, in the order in which unbinding ends it.
#[derive(Default)]
pub(crate) struct Registrations {
    pub(crate) watch: Option<KBox<Watch>>,
    rdma: Option<KBox<dyn Send>>,
}

// SAFETY: `raw` is tied to no task.
unsafe impl Send for Device {}
// SAFETY: `raw` is used only under `event_queues`.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// `info` must describe an auxiliary device of `channel` that stays bound until
    /// [`Self::destroy_event_queues`] has returned.
    pub(crate) unsafe fn new(info: &sys::gdma_rs_info, channel: Arc<Channel>) -> Result<Arc<Self>> {
        let kind = [Kind::Ethernet, Kind::Rdma]
            .into_iter()
            .find(|&kind| kind as u32 == info.dev_id & 0xffff)
            .ok_or(ENODEV)?;
        let origin = Origin {
            device: info.dev_id,
            servicings: (kind == Kind::Rdma).then(|| channel.rdma_servicings.load(Relaxed)),
        };
        Arc::pin_init(
            pin_init!(Self {
                channel,
                raw: info.gd,
                doorbells: doorbell::Pages {
                    base: info.doorbell_base,
                    stride: info.doorbell_stride,
                    span: info.doorbell_span,
                },
                interrupts: info.vectors,
                origin,
                kind,
                doorbell_page: info.doorbell,
                ports: info.ports,
                queues: info.queues,
                vendor: info.vendor,
                capabilities: info.capabilities,
                event_queues <- new_mutex!(Some(KVec::new())),
                registrations <- new_mutex!(Some(Registrations::default())),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn unregister(&self) {
        let _registrations = self.registrations.lock().take();
    }

    /// Registers an RDMA device until this one is unbound. There can be only one.
    pub fn register<T: Provider>(&self, builder: Builder<'_, T>, provider: Arc<T>) -> Result {
        if !core::ptr::eq(builder.parent(), self.parent()) {
            return Err(EINVAL);
        }
        let mut registrations = self.registrations.lock();
        let slot = &mut registrations
            .as_mut()
            .get_mut()
            .as_mut()
            .ok_or(ENODEV)?
            .rdma;
        if slot.is_some() {
            return Err(EBUSY);
        }
        let memory = KBox::new_uninit(GFP_KERNEL)?;
        // SAFETY: Only `unregister` empties the slot, and it is called while this device is being
        // unbound, which comes before its parent's unbinding and before the module's unloading.
        *slot = Some(memory.write(unsafe { builder.register(provider) }?));
        Ok(())
    }

    pub(crate) fn destroy_event_queues(&self) {
        let queues = self.event_queues.lock().take();
        for queue in queues.into_iter().flatten() {
            // SAFETY: By the promise made to `new`.
            unsafe { queue.destroy() };
        }
    }

    /// Which device this is.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The PCI function, for messages.
    pub fn parent(&self) -> &device::Device {
        &self.channel.parent
    }

    /// The PCI vendor.
    pub fn vendor(&self) -> u32 {
        self.vendor
    }

    /// The number of Ethernet ports.
    pub fn port_count(&self) -> u32 {
        self.ports
    }

    /// How many queues the function can serve in parallel.
    pub fn parallel_queues(&self) -> u32 {
        self.queues
    }

    /// The doorbell page for the kernel's own queues.
    pub fn doorbell_page(&self) -> u32 {
        self.doorbell_page
    }

    /// Whether firmware translates pages of 4 MiB, 1 GiB and 2 GiB.
    pub fn has_huge_pages(&self) -> bool {
        const PAGES_4MB_1GB_2GB: u64 = 1 << 4;
        self.capabilities & PAGES_4MB_1GB_2GB != 0
    }

    /// What is held for the PCI function, whichever of its devices it came from.
    pub fn quarantine(&self) -> &Quarantine {
        &self.channel.quarantine
    }

    /// Tries again to destroy the quarantined objects whose destruction firmware refused.
    pub fn retry_quarantine(&self) {
        self.channel.quarantine.retry(&self.channel);
    }

    pub(crate) fn envelope<C: Command>(&self, purpose: Purpose) -> Envelope {
        Envelope::new::<C>(self.origin.device, purpose)
    }

    /// Sends a command that creates nothing. Fields that older firmware does not send are zero.
    pub fn request<C: Command>(&self, command: &C) -> Result<C::Reply, Failure> {
        let envelope = self.envelope::<C>(Purpose::Request);
        match self.channel.mailbox.send(envelope, command)? {
            (Progress::Done, reply) => Ok(reply),
            (Progress::MoreEntries, _) => Err(Failure::Unknown(EPROTO)),
        }
    }
}
