// SPDX-License-Identifier: GPL-2.0

//! Finding a PCI function's [`Channel`], and noticing when it has been torn down.
//!
//! A channel outlives the bindings of this driver, since its quarantine must. `mana.ko` does not
//! announce a teardown, but there are two sure signs of one: the function is unbound, or it has a
//! new Ethernet auxiliary device, which is made once for each establishment of the channel.

use crate::{
    channel::Channel,
    sys, //
};
use core::{
    mem,
    ptr, //
};
use kernel::{
    device::Device,
    error::to_result,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{
            Atomic,
            Full,
            Relaxed, //
        },
        global_lock,
        Arc, //
    },
};
use rdma::log::raw_device;

struct Function {
    pci: ARef<Device>,
    /// Present exactly while `function_unbound` is due to be called for `pci`.
    epoch: Option<Epoch>,
}

/// One establishment of a function's channel.
struct Epoch {
    /// Held so that its address is not used again.
    ethernet: ARef<Device>,
    /// The RDMA auxiliary device that was bound last, held likewise.
    rdma: Option<ARef<Device>>,
    channel: Arc<Channel>,
    bindings: usize,
}

global_lock! {
    // SAFETY: `Functions::new` initialises it, and every other use needs a `Functions` first.
    unsafe(uninit) static FUNCTIONS: Mutex<KVec<Function>> = KVec::new();
}

/// The module's ownership of the list of functions.
pub(crate) struct Functions(());

impl Functions {
    /// Succeeds once for each load of the module.
    pub(crate) fn new() -> Result<Self> {
        static TAKEN: Atomic<bool> = Atomic::new(false);
        if TAKEN.xchg(true, Full) {
            return Err(EBUSY);
        }
        // SAFETY: This is the first and only call.
        unsafe { FUNCTIONS.init() };
        Ok(Self(()))
    }
}

impl Drop for Functions {
    fn drop(&mut self) {
        let functions = mem::take(&mut *FUNCTIONS.lock());
        for Function { pci, epoch } in functions {
            // SAFETY: The device is referenced, and this thread does not hold its lock.
            unsafe { sys::gdma_rs_devm_cancel(raw_device(&pci), Some(function_unbound)) };
            let Some(Epoch { channel, .. }) = epoch else {
                continue;
            };
            let held = channel.quarantine.objects();
            if held != 0 {
                let bytes = channel.quarantine.bytes();
                dev_warn!(
                    pci,
                    "unloading with {held} objects in quarantine: {bytes} bytes lost\n"
                );
            }
            // The device may still write to the quarantined memory, and `mana.ko` to the mailbox.
            if held != 0 || channel.mailbox.has_timed_out() {
                mem::forget(channel);
            }
        }
    }
}

/// One binding's share in keeping a channel open.
pub(crate) struct Attachment(pub(crate) Arc<Channel>);

impl Attachment {
    /// # Safety
    ///
    /// A [`Functions`] must exist. `info` must describe `auxiliary`, which is being probed, and
    /// the result must be dropped before that device's unbinding ends.
    pub(crate) unsafe fn new(auxiliary: &Device, info: &sys::gdma_rs_info) -> Result<Self> {
        // SAFETY: `mana.ko` removes the RDMA device before the Ethernet one, and both before it
        // lets go of the function, so these exist during the probe of either.
        let (pci, ethernet): (&Device, &Device) = unsafe {
            (
                Device::from_raw(info.parent.cast()),
                Device::from_raw(info.ethernet.cast()),
            )
        };
        let is_ours = |function: &Function| ptr::eq(&*function.pci, pci);

        let mut functions = FUNCTIONS.lock();
        // An unbound function is remembered until `function_unbound` has surely returned, so that
        // unloading the module can wait for it.
        functions.retain(|function| {
            function.epoch.is_some()
                || is_ours(function)
                // SAFETY: The device is referenced.
                || !unsafe { sys::gdma_rs_device_is_idle(raw_device(&function.pci)) }
        });
        if !functions.iter().any(is_ours) {
            let (pci, epoch) = (pci.into(), None);
            functions.push(Function { pci, epoch }, GFP_KERNEL)?;
        }
        let function = functions.iter_mut().find(|function| is_ours(function));
        let epoch = function.ok_or(ENODEV)?.epoch_of(ethernet, info)?;

        if !ptr::eq(auxiliary, ethernet) {
            let earlier = epoch.rdma.replace(auxiliary.into());
            if earlier.is_some_and(|earlier| !ptr::eq(&*earlier, auxiliary)) {
                epoch.channel.rdma_servicings.add(1, Relaxed);
            }
        }

        epoch.bindings += 1;
        // Opening it again would wait for a command in flight, and hold up every other function.
        if epoch.bindings == 1 {
            // SAFETY: The last attachment to be dropped closes the channel, under this same lock.
            unsafe { epoch.channel.open() };
        }
        Ok(Self(epoch.channel.clone()))
    }
}

impl Function {
    /// The epoch that `ethernet` belongs to. An earlier one is ended.
    fn epoch_of(&mut self, ethernet: &Device, info: &sys::gdma_rs_info) -> Result<&mut Epoch> {
        let is_current = |epoch: &Epoch| ptr::eq(&*epoch.ethernet, ethernet);
        if !self.epoch.as_ref().is_some_and(is_current) {
            // First, so that a lack of memory below cannot keep memory in quarantine.
            if let Some(ended) = &self.epoch {
                ended.channel.quarantine.release();
            }
            let channel = Channel::new(info, &self.pci)?;
            if self.epoch.is_none() {
                let pci = raw_device(&self.pci);
                // SAFETY: The function is bound while it has auxiliary devices, and `Functions`
                // cancels the action before the module goes.
                to_result(unsafe { sys::gdma_rs_devm_add(pci, Some(function_unbound)) })?;
            }
            self.epoch = Some(Epoch {
                ethernet: ethernet.into(),
                rdma: None,
                channel,
                bindings: 0,
            });
        }
        self.epoch.as_mut().ok_or(ENODEV)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut functions = FUNCTIONS.lock();
        let mut epochs = functions
            .iter_mut()
            .filter_map(|function| function.epoch.as_mut());
        if let Some(epoch) = epochs.find(|epoch| Arc::ptr_eq(&epoch.channel, &self.0)) {
            epoch.bindings -= 1;
            if epoch.bindings == 0 {
                // SAFETY: `new` opened it, and needs the lock to do so again.
                unsafe { self.0.close() };
            }
        }
    }
}

/// Runs as a device resource of the function: after `mana.ko` has torn the channel down, and while
/// DMA mappings can still be undone.
extern "C" fn function_unbound(pci: *mut c_void) {
    let mut functions = FUNCTIONS.lock();
    let function = functions
        .iter_mut()
        .find(|function| raw_device(&function.pci) == pci.cast());
    if let Some(epoch) = function.and_then(|function| function.epoch.take()) {
        epoch.channel.quarantine.release();
    }
}
