// SPDX-License-Identifier: GPL-2.0

//! The RoCE adapter: its limits, addresses and counters.

use super::{
    commands,
    opposites,
    wire, //
};
use kernel::prelude::*;
use rdma::port::Gid;

/// Bits of [`Limits::features`].
pub(crate) mod feature {
    pub(crate) const ERROR_COMPLETIONS: u64 = 1 << 4;
    pub(crate) const DEVICE_COUNTERS: u64 = 1 << 5;
    pub(crate) const MULTIPLE_PORTS: u64 = 1 << 6;
    pub(crate) const MSN_IN_WQE: u64 = 1 << 7;
}

/// The bit of [`CreateAdapter::features`] that takes up [`feature::ERROR_COMPLETIONS`].
pub(crate) const WANT_ERROR_COMPLETIONS: u64 = 1 << 1;

pub(crate) const ADD: u32 = 1;
pub(crate) const REMOVE: u32 = 2;

/// Firmware's code for the IP version of `gid`.
pub(crate) fn address_type(gid: &Gid) -> u8 {
    if gid.is_ipv6 {
        2
    } else {
        1
    }
}

wire! {
    struct QueryLimits[0] {}

    struct Limits[80] {
        max_queue_ids: [u32; 3],
        qps: u32,
        cqs: u32,
        mrs: u32,
        pds: u32,
        inbound_reads: u32,
        outbound_reads: u32,
        mws: u32,
        srqs: u32,
        requester_sq_bytes: u32,
        responder_sq_bytes: u32,
        requester_rq_bytes: u32,
        responder_rq_bytes: u32,
        send_sges: u32,
        recv_sges: u32,
        inline_bytes: u32,
        features: u64,
    }

    struct CreateAdapter[16] {
        /// Where fatal events go.
        event_queue: u32,
        reserved: u32,
        features: u64,
    }

    struct AdapterCreated[8] {
        handle: u64,
    }

    struct DestroyAdapter[8] {
        handle: u64,
    }

    struct ConfigureIp[32] {
        adapter: u64,
        operation: u32,
        address_type: u32,
        reversed_address: [u8; 16],
    }

    struct ConfigureMac[24] {
        adapter: u64,
        operation: u32,
        reversed_mac: [u8; 6],
        reserved: [u8; 6],
    }

    struct QueryPortCounters[8] {
        adapter: u64,
    }

    struct QueryDeviceCounters[8] {
        adapter: u64,
    }

    struct DeviceCounters[32] {
        first: [u32; 2],
        reserved1: u32,
        rest: [u32; 4],
        reserved2: u32,
    }
}

commands! {
    QueryLimits = 0x30001 to Device -> Limits, REPLY_VERSION = 4;
    CreateAdapter = 0x30002 to Device -> AdapterCreated, VERSION = 2;
    DestroyAdapter = 0x30003 to Device -> ();
    ConfigureIp = 0x30004 to Device -> ();
    ConfigureMac = 0x30005 to Device -> ();
    QueryPortCounters = 0x30022 to Device -> [u64; 34], REPLY_VERSION = 2;
    QueryDeviceCounters = 0x30023 to Device -> DeviceCounters;
}

opposites! {
    CreateAdapter => DestroyAdapter {};
}
