// SPDX-License-Identifier: GPL-2.0

//! Addresses of peers, and the handles by which kernel datagrams name them.

use crate::{
    device::provider,
    object::{
        status,
        Object, //
    },
    port::Gid,
    sys, //
};
use kernel::prelude::*;

/// The UDP port that RoCE v2 packets are sent to.
pub const ROCE_UDP_PORT: u16 = sys::RDMA_RS_ROCE_UDP_PORT as u16;

/// A resolved path to a RoCE v2 peer.
#[derive(Clone, Copy)]
pub struct Address {
    /// Our address.
    pub source: Gid,
    /// The peer's IP address, as a GID.
    pub destination: [u8; 16],
    /// The MAC address of the next hop.
    pub destination_mac: [u8; 6],
    /// The IPv6 flow label.
    pub flow_label: u32,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// The IP traffic class, of which the low two bits are for congestion marks.
    pub traffic_class: u8,
    /// The local port.
    pub port: u32,
    source_index: u8,
    service_level: u8,
    static_rate: u8,
}

impl Address {
    /// # Safety
    ///
    /// The source GID entry of `attr` must be null or held by the caller.
    pub(crate) unsafe fn from_raw(attr: &sys::rdma_ah_attr) -> Result<Self> {
        let route = &attr.grh;
        if attr.type_ != sys::RDMA_AH_ATTR_TYPE_ROCE || route.sgid_attr.is_null() {
            return Err(EINVAL);
        }
        Ok(Self {
            // SAFETY: By the caller's promise.
            source: unsafe { Gid::from_raw(route.sgid_attr) }?,
            // SAFETY: Every member of a GID is a view of the same 16 bytes.
            destination: unsafe { route.dgid.raw },
            // SAFETY: The type says which member of the union is in use.
            destination_mac: unsafe { attr.__bindgen_anon_1.roce.dmac },
            flow_label: route.flow_label,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            port: attr.port_num,
            source_index: route.sgid_index,
            service_level: attr.sl,
            static_rate: attr.static_rate,
        })
    }

    /// Describes the path in a zeroed `attr`, without a reference to the source GID entry.
    pub(crate) fn report(&self, attr: &mut sys::rdma_ah_attr) {
        attr.type_ = sys::RDMA_AH_ATTR_TYPE_ROCE;
        attr.ah_flags = sys::IB_AH_GRH as u8;
        attr.port_num = self.port;
        attr.sl = self.service_level;
        attr.static_rate = self.static_rate;
        attr.__bindgen_anon_1.roce.dmac = self.destination_mac;
        attr.grh.dgid.raw = self.destination;
        attr.grh.flow_label = self.flow_label;
        attr.grh.sgid_index = self.source_index;
        attr.grh.hop_limit = self.hop_limit;
        attr.grh.traffic_class = self.traffic_class;
    }

    /// The differentiated services code point.
    pub fn dscp(&self) -> u8 {
        self.traffic_class >> 2
    }

    /// The UDP source port: from the flow label if there is one, else from the two QP numbers,
    /// which are zero for datagrams.
    pub fn udp_source_port(&self, local_qp: u32, remote_qp: u32) -> u16 {
        // SAFETY: The helper only computes.
        unsafe { sys::rdma_rs_udp_source_port(self.flow_label, local_qp, remote_qp) }
    }
}

/// The verbs of address handles. User space cannot create these.
pub trait Verbs: Send + Sync + Sized + 'static {
    /// The driver's data for an address handle. It may be dropped in atomic context.
    type Ah: Send + Sync + 'static;

    /// Creates an address handle. Must not sleep.
    fn create_ah(&self, address: &Address) -> impl PinInit<Self::Ah, Error>;
}

pub(crate) type Ah<T> = Object<sys::ib_ah, <T as Verbs>::Ah>;

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_ah = Ah::<T>::SIZE;
    ops.create_ah = Some(create_ah::<T>);
    ops.destroy_ah = Some(destroy_ah::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn create_ah<T: Verbs>(
    ah: *mut sys::ib_ah,
    request: *mut sys::rdma_ah_init_attr,
    _udata: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: `_rdma_create_ah` allocated `size_ib_ah` bytes, set the device and holds the source
    // GID entry. It publishes the handle only after success, and `destroy_ah` precedes its freeing.
    status(|| unsafe {
        let address = Address::from_raw(&*(*request).ah_attr)?;
        let data = provider::<T>((*ah).device).create_ah(&address);
        Ah::<T>::init(ah, data)
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn destroy_ah<T: Verbs>(ah: *mut sys::ib_ah, _flags: u32) -> c_int {
    // SAFETY: The owner no longer posts with the handle, and `rdma_destroy_ah_user` frees it next.
    unsafe { Ah::<T>::drop_data(ah) };
    0
}
