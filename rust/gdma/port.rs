// SPDX-License-Identifier: GPL-2.0

//! The adapter's Ethernet ports, numbered from 1 as in the RDMA core.

use crate::{
    channel::{
        Channel,
        Entered, //
    },
    sys,
    Device, //
};
use core::mem;
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc,
    types::Opaque, //
};
use rdma::net::NetDevice;

/// A port, on loan from `mana.ko`. Unbinding waits until it is dropped.
///
/// # Invariants
///
/// `netdev` is the network device of the port `number` of the entered channel.
pub struct Port<'a> {
    channel: &'a Arc<Channel>,
    _entered: Entered<'a>,
    number: u32,
    netdev: *mut sys::net_device,
}

impl<'a> Port<'a> {
    pub(crate) fn new(channel: &'a Arc<Channel>, number: u32) -> Result<Self> {
        let entered = channel.enter()?;
        // SAFETY: `mana.ko` makes its ports before its auxiliary devices, and removes them after.
        let netdev = unsafe { sys::gdma_rs_port_netdev(entered.info.gc, number.wrapping_sub(1)) };
        if netdev.is_null() {
            return Err(EINVAL);
        }
        Ok(Self {
            channel,
            _entered: entered,
            number,
            netdev,
        })
    }

    fn context(&self) -> *mut sys::mana_port_context {
        // SAFETY: The network device is one of `mana.ko`'s.
        unsafe { sys::gdma_rs_port_context(self.netdev) }
    }

    /// The port's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The port's own network device.
    pub fn netdev(&self) -> &NetDevice {
        // SAFETY: It lasts while the channel is open.
        unsafe { NetDevice::from_raw(self.netdev) }
    }

    /// Lends `f` the network device that holds the port's IP addresses: the one that it is enslaved
    /// to, such as netvsc's, or else its own.
    pub fn with_upper<R>(&self, f: impl FnOnce(&NetDevice) -> R) -> R {
        // SAFETY: The reference that the first call takes keeps the device until the last.
        unsafe {
            let upper = sys::gdma_rs_upper_get(self.netdev);
            let result = f(NetDevice::from_raw(upper));
            sys::gdma_rs_upper_put(upper);
            result
        }
    }

    /// The MAC address that the host has given the port.
    pub fn mac(&self) -> [u8; 6] {
        let mut mac = [0; 6];
        // SAFETY: The port is valid, and the helper writes six bytes.
        unsafe { sys::gdma_rs_port_mac(self.context(), mac.as_mut_ptr()) };
        mac
    }

    /// Takes the port for raw queues in the protection domain `pd`, rung through `doorbell_page`.
    ///
    /// Fails with [`EBUSY`], disturbing nothing, if the port's network device is up or it is taken.
    pub fn claim(&self, pd: u32, doorbell_page: u32) -> Result<Vport> {
        self.channel.mailbox.check_trusted()?;
        let port = self.context();
        // SAFETY: The port is valid, and `mana_cfg_vport` excludes other users under its mutex.
        to_result(unsafe { sys::mana_cfg_vport(port, pd, doorbell_page, true) })?;
        // SAFETY: The port is ours now, so nobody else has EQs on it.
        if let Err(error) = to_result(unsafe { sys::mana_create_eq(port) }) {
            // SAFETY: This undoes the successful `mana_cfg_vport`.
            unsafe { sys::mana_uncfg_vport(port) };
            return Err(error);
        }
        Ok(Vport {
            channel: self.channel.clone(),
            number: self.number,
            // SAFETY: The port is valid, and only configuring it writes these fields.
            handle: unsafe { sys::gdma_rs_port_handle(port) },
            // SAFETY: As above.
            tx_offset: unsafe { sys::gdma_rs_port_tx_offset(port) },
        })
    }
}

/// The sole use of a port for raw queues. Dropping it frees the port, and may sleep.
///
/// # Invariants
///
/// The port `number` is configured and has EQs, both on behalf of this value.
pub struct Vport {
    channel: Arc<Channel>,
    number: u32,
    handle: u64,
    tx_offset: u16,
}

impl Vport {
    /// The port's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The number by which commands name the port.
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// The number by which transmitted frames name the port.
    pub fn tx_offset(&self) -> u16 {
        self.tx_offset
    }

    /// The id of the port's event queue for a completion vector.
    pub fn event_queue(&self, vector: u32) -> Result<u32> {
        let port = Port::new(&self.channel, self.number)?;
        // SAFETY: The port has its EQs, and `mana.ko` refuses to change their number while it is
        // taken.
        Ok(unsafe { sys::gdma_rs_port_eq_id(port.context(), vector) })
    }

    /// Stops the delivery of frames to the port's receive queues.
    pub fn disable_receive(&self) -> Result {
        let port = Port::new(&self.channel, self.number)?;
        // SAFETY: The port is valid and ours, so `mana.ko` is not steering it itself.
        let send = || to_result(unsafe { sys::mana_disable_vport_rx(port.context()) });
        // A failure costs the queues' memory until the next reset, which is worth a second try.
        match send() {
            Err(error) if error == ENOMEM => send(),
            result => result,
        }?;
        self.channel.mailbox.check_trusted()
    }
}

impl Drop for Vport {
    fn drop(&mut self) {
        if let Ok(port) = Port::new(&self.channel, self.number) {
            // SAFETY: By the type invariant. The EQs go first, as the next user makes its own.
            unsafe {
                sys::mana_destroy_eq(port.context());
                sys::mana_uncfg_vport(port.context());
            }
        }
    }
}

/// The kernel's random key for receive-side scaling.
pub fn default_rss_key() -> [u8; 40] {
    let mut key = [0; 40];
    // SAFETY: The length is the buffer's, and within `NETDEV_RSS_KEY_LEN`.
    unsafe { sys::netdev_rss_key_fill(key.as_mut_ptr().cast(), key.len()) };
    key
}

/// Hears of changes to the ports' network devices.
pub trait PortWatcher: Send + Sync + 'static {
    /// Something may have changed. Called with the RTNL lock held.
    fn port_changed(&self, port: &Port<'_>);
}

/// A registered network device notifier. The [`Device`] owns it.
#[repr(C)]
pub(crate) struct Watch {
    block: Opaque<sys::notifier_block>,
    channel: Arc<Channel>,
    ports: u32,
    watcher: Arc<dyn PortWatcher>,
    registered: bool,
}

// SAFETY: Any task may unregister a notifier.
unsafe impl Send for Watch {}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.registered {
            // SAFETY: The block is registered. This takes the RTNL lock, under which it is called.
            unsafe { sys::unregister_netdevice_notifier(self.block.get()) };
        }
    }
}

/// # Safety
///
/// Only for the network core to call, with the block of a [`Watch`].
unsafe extern "C" fn netdev_event(
    block: *mut sys::notifier_block,
    _event: c_ulong,
    info: *mut c_void,
) -> c_int {
    let watch = block.cast::<Watch>();
    // SAFETY: The block starts a `Watch`, whose fields outlive its registration and, but for the
    // flag, never change. Every event comes with a `netdev_notifier_info`.
    let (channel, ports, watcher, netdev) = unsafe {
        let netdev = sys::gdma_rs_event_netdev(info);
        (&(*watch).channel, (*watch).ports, &(*watch).watcher, netdev)
    };
    let mut ports = (1..=ports).filter_map(|number| Port::new(channel, number).ok());
    if let Some(port) = ports.find(|port| port.netdev == netdev) {
        watcher.port_changed(&port);
    }
    sys::NOTIFY_DONE as c_int
}

impl Device {
    /// Borrows a port. Fails with [`EINVAL`] if there is none of that number.
    pub fn port(&self, number: u32) -> Result<Port<'_>> {
        Port::new(&self.channel, number)
    }

    /// Tells `watcher` of every port now, and of each change until the device is unbound.
    ///
    /// A device has one watcher.
    pub fn watch_ports(&self, watcher: Arc<dyn PortWatcher>) -> Result {
        let mut registrations = self.registrations.lock();
        let slot = &mut registrations
            .as_mut()
            .get_mut()
            .as_mut()
            .ok_or(ENODEV)?
            .watch;
        if slot.is_some() {
            return Err(EBUSY);
        }
        // SAFETY: The block holds only an integer and nullable pointers.
        let mut block: sys::notifier_block = unsafe { mem::zeroed() };
        block.notifier_call = Some(netdev_event);
        // Ahead of the RDMA core's notifier. The work that it queues takes no RTNL lock, and leaves
        // stale GIDs if it finds a port still bound to its old upper device.
        block.priority = 1;
        let watch = Watch {
            block: Opaque::new(block),
            channel: self.channel.clone(),
            ports: self.port_count(),
            watcher,
            registered: false,
        };
        let mut watch = KBox::new(watch, GFP_KERNEL)?;
        // SAFETY: The block never leaves its box, and is unregistered before that is freed.
        to_result(unsafe { sys::register_netdevice_notifier((&raw mut *watch).cast()) })?;
        watch.registered = true;
        *slot = Some(watch);
        Ok(())
    }
}
