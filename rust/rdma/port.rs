// SPDX-License-Identifier: GPL-2.0

//! Ports, numbered from 1, and their addresses.

use crate::{
    c_enum,
    device::provider,
    object::status,
    sys, //
};
use kernel::prelude::*;

/// The only partition key that RoCE has.
const DEFAULT_PKEY: u16 = 0xffff;

/// The verbs of ports.
pub trait Verbs: Send + Sync + Sized + 'static {
    /// What a port carries. This must never change.
    fn protocol(&self, port: u32) -> Protocol;

    /// The present state of a port.
    fn query_port(&self, port: u32) -> Result<Attributes>;

    /// Makes a RoCE port accept packets for `gid`.
    fn add_gid(&self, gid: &Gid) -> Result;

    /// Undoes [`Self::add_gid`]. The core forgets the address whatever the result.
    fn del_gid(&self, gid: &Gid) -> Result;
}

/// What a port carries.
#[derive(Clone, Copy)]
pub enum Protocol {
    /// Ethernet frames that user space builds.
    RawPacket,
    /// RoCE v2.
    Roce {
        /// The length of the GID table.
        gids: u16,
        /// Whether the port has a GSI QP, and so connection management.
        managed: bool,
    },
}

/// The state of a port.
pub struct Attributes {
    /// Whether it can carry traffic.
    pub active: bool,
    /// The largest MTU that it can be set to.
    pub max_mtu: Mtu,
    /// The MTU that fits the link now.
    pub active_mtu: Mtu,
    /// The speed of the link in Mb/s, or zero if it is unknown.
    pub speed: u32,
    /// The longest message in bytes.
    pub max_message_size: u32,
}

c_enum! {
    /// The most payload that one packet carries.
    pub enum Mtu else EINVAL {
        /// 256 bytes.
        Bytes256 = IB_MTU_256,
        /// 512 bytes.
        Bytes512 = IB_MTU_512,
        /// 1024 bytes.
        Bytes1024 = IB_MTU_1024,
        /// 2048 bytes.
        Bytes2048 = IB_MTU_2048,
        /// 4096 bytes.
        Bytes4096 = IB_MTU_4096,
    }
}

impl Mtu {
    /// The largest MTU whose RoCE packets fit a link's MTU, or the smallest if none does.
    pub fn for_roce(link_mtu: u32) -> Self {
        // SAFETY: The helper only computes.
        let mtu = unsafe { sys::rdma_rs_roce_mtu(link_mtu.min(u16::MAX.into()) as c_int) };
        mtu.try_into().unwrap_or(Self::Bytes256)
    }

    /// The largest MTU within `bytes`, or the smallest if none is.
    pub fn within(bytes: u32) -> Self {
        (bytes.clamp(256, 4096).ilog2() - 7)
            .try_into()
            .unwrap_or(Self::Bytes256)
    }

    /// The MTU in bytes.
    pub fn bytes(self) -> u16 {
        128 << self as u32
    }
}

/// A local RoCE v2 address.
#[derive(Clone, Copy)]
pub struct Gid {
    /// An IPv6 address, or an IPv4 address mapped into one.
    pub bytes: [u8; 16],
    /// Which of the two it is.
    pub is_ipv6: bool,
}

impl Gid {
    /// # Safety
    ///
    /// `entry` must be a GID table entry that the caller holds.
    pub(crate) unsafe fn from_raw(entry: *const sys::ib_gid_attr) -> Result<Self> {
        // SAFETY: A held entry's GID and type do not change; every member of a GID is 16 bytes.
        let (bytes, network) = unsafe { ((*entry).gid.raw, sys::rdma_rs_gid_network_type(entry)) };
        let is_ipv6 = match network {
            sys::RDMA_NETWORK_IPV4 => false,
            sys::RDMA_NETWORK_IPV6 => true,
            _ => return Err(EINVAL),
        };
        Ok(Self { bytes, is_ipv6 })
    }
}

/// The InfiniBand lane speed and width that stand for an Ethernet speed in Mb/s.
///
/// Monitoring tools cannot read a port without them, so an unknown speed gets the lowest.
fn lanes(speed: u32) -> (sys::ib_port_speed, sys::ib_port_width) {
    match speed {
        0..=1_000 => (sys::IB_SPEED_SDR, sys::IB_WIDTH_1X),
        1_001..=10_000 => (sys::IB_SPEED_FDR10, sys::IB_WIDTH_1X),
        10_001..=20_000 => (sys::IB_SPEED_DDR, sys::IB_WIDTH_4X),
        20_001..=25_000 => (sys::IB_SPEED_EDR, sys::IB_WIDTH_1X),
        25_001..=40_000 => (sys::IB_SPEED_FDR10, sys::IB_WIDTH_4X),
        40_001..=50_000 => (sys::IB_SPEED_EDR, sys::IB_WIDTH_2X),
        50_001..=100_000 => (sys::IB_SPEED_EDR, sys::IB_WIDTH_4X),
        100_001..=200_000 => (sys::IB_SPEED_HDR, sys::IB_WIDTH_4X),
        _ => (sys::IB_SPEED_NDR, sys::IB_WIDTH_4X),
    }
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.get_port_immutable = Some(get_port_immutable::<T>);
    ops.get_link_layer = Some(sys::rdma_rs_get_link_layer);
    ops.query_port = Some(query_port::<T>);
    ops.query_pkey = Some(query_pkey);
    ops.add_gid = Some(add_gid::<T>);
    ops.del_gid = Some(del_gid::<T>);
    ops.report_port_event = Some(report_port_event);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn get_port_immutable<T: Verbs>(
    device: *mut sys::ib_device,
    port: u32,
    out: *mut sys::ib_port_immutable,
) -> c_int {
    // SAFETY: `setup_port_data` passes the device that is being registered and its zeroed entry,
    // which nobody reads before this returns.
    let (provider, out) = unsafe { (provider::<T>(device), &mut *out) };
    out.pkey_tbl_len = 1;
    out.core_cap_flags = match provider.protocol(port) {
        Protocol::RawPacket => sys::RDMA_RS_PORT_RAW_PACKET,
        Protocol::Roce { gids, managed } => {
            out.gid_tbl_len = gids.into();
            if managed {
                out.max_mad_size = sys::RDMA_RS_MAD_SIZE;
                sys::RDMA_RS_PORT_ROCE_WITH_CM
            } else {
                sys::RDMA_RS_PORT_ROCE
            }
        }
    };
    0
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn query_port<T: Verbs>(
    device: *mut sys::ib_device,
    port: u32,
    out: *mut sys::ib_port_attr,
) -> c_int {
    // SAFETY: `__ib_query_port` passes a live device and its caller's buffer, which it has zeroed.
    let (provider, out) = unsafe { (provider::<T>(device), &mut *out) };
    status(|| {
        let state = provider.query_port(port)?;
        let (logical, physical) = if state.active {
            (sys::IB_PORT_ACTIVE, sys::IB_PORT_PHYS_STATE_LINK_UP)
        } else {
            (sys::IB_PORT_DOWN, sys::IB_PORT_PHYS_STATE_DISABLED)
        };
        let (speed, width) = lanes(state.speed);
        out.state = logical;
        out.phys_state = physical as u8;
        out.active_speed = speed as u16;
        out.active_width = width as u8;
        out.max_mtu = state.max_mtu as u32;
        out.active_mtu = state.active_mtu as u32;
        out.max_msg_sz = state.max_message_size;
        out.pkey_tbl_len = 1;
        if let Protocol::Roce { gids, managed } = provider.protocol(port) {
            out.gid_tbl_len = gids.into();
            out.set_ip_gids(1);
            if managed {
                out.port_cap_flags = sys::IB_PORT_CM_SUP;
            }
        }
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call.
unsafe extern "C" fn query_pkey(
    _device: *mut sys::ib_device,
    _port: u32,
    index: u16,
    out: *mut u16,
) -> c_int {
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: `ib_query_pkey` passes its caller's variable.
    unsafe { out.write(DEFAULT_PKEY) };
    0
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn add_gid<T: Verbs>(
    entry: *const sys::ib_gid_attr,
    _context: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core holds the entry under the table's lock, and it names a live device.
    status(|| unsafe { provider::<T>((*entry).device).add_gid(&Gid::from_raw(entry)?) })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn del_gid<T: Verbs>(
    entry: *const sys::ib_gid_attr,
    _context: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core holds the entry under the table's lock, and deletes the last one before
    // `ib_unregister_device` returns.
    status(|| unsafe { provider::<T>((*entry).device).del_gid(&Gid::from_raw(entry)?) })
}

/// Silences the core's own port events, which follow the upper network device and so may disagree
/// with [`Verbs::query_port`]. Drivers call [`crate::device::Ports::report`].
extern "C" fn report_port_event(
    _device: *mut sys::ib_device,
    _netdev: *mut sys::net_device,
    _event: c_ulong,
) {
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_rdma_port)]
mod tests {
    use super::*;

    #[test]
    fn roce_mtu_leaves_room_for_headers() {
        assert_eq!(Mtu::for_roce(1024), Mtu::Bytes512);
        assert_eq!(Mtu::for_roce(1500), Mtu::Bytes1024);
        assert_eq!(Mtu::for_roce(4096), Mtu::Bytes2048);
        assert_eq!(Mtu::for_roce(9000), Mtu::Bytes4096);
        assert_eq!(Mtu::for_roce(68), Mtu::Bytes256);
    }

    #[test]
    fn mtu_rounds_down() {
        assert_eq!(Mtu::within(0).bytes(), 256);
        assert_eq!(Mtu::within(1023).bytes(), 512);
        assert_eq!(Mtu::within(1024).bytes(), 1024);
        assert_eq!(Mtu::within(u32::MAX).bytes(), 4096);
    }
}
