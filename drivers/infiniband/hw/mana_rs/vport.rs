// SPDX-License-Identifier: GPL-2.0

//! Sharing an Ethernet port among the raw QPs of one protection domain.
//!
//! The first raw QP takes the port from its network device, and the last QP gives it back.

use crate::ManaIb;
use gdma::Vport;
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Arc,
        Mutex, //
    },
};

struct Taken {
    vport: Vport,
    leases: usize,
    is_steered: bool,
}

/// The port that a protection domain has taken, if any.
#[pin_data]
pub(crate) struct SharedVport {
    #[pin]
    taken: Mutex<Option<Taken>>,
}

impl SharedVport {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(pin_init!(Self { taken <- new_mutex!(None) }), GFP_KERNEL)
    }

    /// Leases the port `number` for sending, and takes it first if the domain has no port.
    pub(crate) fn lease(
        self: &Arc<Self>,
        device: &ManaIb,
        number: u32,
        pd: u32,
        doorbell_page: u32,
    ) -> Result<Lease> {
        let mut taken = self.taken.lock();
        if taken.is_none() {
            *taken = Some(Taken {
                vport: device.gdma.port(number)?.claim(pd, doorbell_page)?,
                leases: 0,
                is_steered: false,
            });
        }
        self.join(device, &mut taken, number, false)
    }

    /// Leases the right to steer what the port `number` receives. The domain must have the port.
    pub(crate) fn lease_steering(self: &Arc<Self>, device: &ManaIb, number: u32) -> Result<Lease> {
        self.join(device, &mut self.taken.lock(), number, true)
    }

    fn join(
        self: &Arc<Self>,
        device: &ManaIb,
        taken: &mut Option<Taken>,
        number: u32,
        steers: bool,
    ) -> Result<Lease> {
        let taken = taken
            .as_mut()
            .filter(|taken| taken.vport.number() == number);
        let taken = taken
            .ok_or_else(|| device.refuse(EINVAL, fmt!("the PD does not hold port {number}")))?;
        // A port has one table, so a second QP would take the first one's frames.
        if steers && taken.is_steered {
            return Err(device.refuse(EBUSY, fmt!("port {number} has an RSS QP already")));
        }
        taken.is_steered |= steers;
        taken.leases = taken.leases.saturating_add(1);
        Ok(Lease {
            shared: self.clone(),
            steers,
        })
    }
}

/// One QP's hold on its domain's port.
pub(crate) struct Lease {
    shared: Arc<SharedVport>,
    steers: bool,
}

impl Lease {
    pub(crate) fn with<R>(&self, f: impl FnOnce(&Vport) -> Result<R>) -> Result<R> {
        let taken = self.shared.taken.lock();
        f(&taken.as_ref().ok_or(ENODEV)?.vport)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The port is freed under the lock, so that the next QP does not find it busy.
        let mut taken = self.shared.taken.lock();
        drop(taken.take_if(|taken| {
            taken.is_steered &= !self.steers;
            taken.leases = taken.leases.saturating_sub(1);
            taken.leases == 0
        }));
    }
}
