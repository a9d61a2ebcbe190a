// SPDX-License-Identifier: GPL-2.0

//! The RoCE engine behind `mana_N`.

use crate::{
    fw::{
        self,
        adapter::{
            feature,
            ConfigureIp,
            ConfigureMac,
            CreateAdapter, //
        },
    },
    qp::{
        KernelQps,
        QpTable, //
    },
};
use gdma::{
    Object,
    Uses, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::port::Gid;

/// Firmware's adapter object, with the event queues and the QPs that belong to it.
pub(crate) struct Adapter {
    pub(crate) object: Arc<Object>,
    pub(crate) qps: Arc<QpTable>,
    pub(crate) kernel_qps: Arc<KernelQps>,
    features: u64,
    /// The id of each completion vector's event queue.
    event_queues: KVec<u32>,
}

impl Adapter {
    pub(crate) fn new(gdma: &gdma::Device, features: u64, ports: u32) -> Result<Self> {
        let (qps, kernel_qps) = (QpTable::new()?, KernelQps::new()?);
        let event_queue = gdma.create_event_queue(qps.clone())?;
        let mut event_queues = KVec::new();
        for vector in 0..gdma.parallel_queues() {
            event_queues.push(gdma.create_completion_event_queue(vector)?, GFP_KERNEL)?;
        }

        let command = CreateAdapter {
            event_queue,
            reserved: 0,
            features: match features & feature::ERROR_COMPLETIONS {
                0 => 0,
                _ => fw::adapter::WANT_ERROR_COMPLETIONS,
            },
        };
        let (object, _) = gdma.create_shared(&command, Uses::default())?;
        let adapter = Self {
            object,
            qps,
            kernel_qps,
            features,
            event_queues,
        };

        for number in 1..=ports {
            gdma.request(&ConfigureMac {
                adapter: adapter.handle(),
                operation: fw::adapter::ADD,
                // The same address that QPs send from, whatever an upper device calls itself.
                reversed_mac: fw::reversed(gdma.port(number)?.mac()),
                reserved: [0; 6],
            })?;
        }
        Ok(adapter)
    }

    pub(crate) fn handle(&self) -> u64 {
        self.object.handle()
    }

    pub(crate) fn has(&self, feature: u64) -> bool {
        self.features & feature != 0
    }

    /// The event queue for a completion vector. Vectors out of range wrap around.
    pub(crate) fn event_queue(&self, vector: u32) -> Result<u32> {
        let index = (vector as usize).checked_rem(self.event_queues.len());
        let id = index.and_then(|index| self.event_queues.get(index));
        id.copied().ok_or(EINVAL)
    }

    /// Adds or removes one of the adapter's IP addresses.
    pub(crate) fn configure_ip(&self, gdma: &gdma::Device, operation: u32, gid: &Gid) -> Result {
        Ok(gdma.request(&ConfigureIp {
            adapter: self.handle(),
            operation,
            address_type: fw::adapter::address_type(gid).into(),
            reversed_address: fw::reversed(gid.bytes),
        })?)
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // It cannot wait for children in quarantine, as its event queues are about to go. If this
        // fails, dropping the object quarantines it too.
        let _ = self.object.destroy_despite_children();
    }
}
