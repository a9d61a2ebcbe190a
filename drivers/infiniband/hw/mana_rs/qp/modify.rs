// SPDX-License-Identifier: GPL-2.0

//! Turning a change to a QP into firmware's command.

use crate::{
    fw::{
        self,
        queue::{
            ModifyQp,
            Path, //
        },
    },
    ManaIb, //
};
use kernel::prelude::*;
use rdma::{
    ah::{
        Address,
        ROCE_UDP_PORT, //
    },
    qp::Change, //
};
use zerocopy::FromZeros;

/// The QP that a command is for.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) handle: u64,
    pub(super) number: u32,
}

fn path(address: &Address, source_mac: [u8; 6], local_qp: u32, remote_qp: u32) -> Path {
    let address_type = fw::adapter::address_type(&address.source);
    Path {
        source: fw::reversed(address.source.bytes),
        destination: fw::reversed(address.destination),
        source_mac: fw::reversed(source_mac),
        destination_mac: fw::reversed(address.destination_mac),
        source_type: address_type,
        destination_type: address_type,
        hop_limit: address.hop_limit,
        dscp: address.dscp(),
        source_port: address.udp_source_port(local_qp, remote_qp),
        destination_port: ROCE_UDP_PORT,
        flow_label: address.flow_label,
    }
}

/// Checks `change` against the device's limits, for a QP that will then be on `port`.
///
/// Fields that the change does not name are zero.
pub(super) fn command(
    device: &ManaIb,
    qp: Target,
    port: Option<u32>,
    change: &Change,
) -> Result<ModifyQp> {
    let new = &change.attributes;
    if port.is_some_and(|port| !device.links.exists(port)) {
        return Err(EINVAL);
    }
    let inbound_reads = new.inbound_reads.unwrap_or(0).into();
    let outbound_reads = new.outbound_reads.unwrap_or(0);
    let limits = &device.limits;
    device.check_limit(
        "max_dest_rd_atomic",
        inbound_reads,
        limits.max_inbound_reads,
    )?;
    device.check_limit(
        "max_rd_atomic",
        outbound_reads.into(),
        limits.max_outbound_reads,
    )?;

    let remote_qp = new.remote_qp.unwrap_or(0);
    let path = match &new.address {
        Some(address) => {
            let mac = device.gdma.port(port.ok_or(EINVAL)?)?.mac();
            path(address, mac, qp.number, remote_qp)
        }
        None => Path::new_zeroed(),
    };
    Ok(ModifyQp {
        adapter: device.adapter()?.handle(),
        qp: qp.handle,
        mask: change.mask().into(),
        state: new.state.map_or(0, |state| state as u32),
        path_mtu: new.path_mtu.map_or(0, |mtu| mtu as u32),
        receive_psn: new.receive_psn.unwrap_or(0),
        send_psn: new.send_psn.unwrap_or(0),
        remote_qp,
        inbound_reads,
        retry_count: new.retry_count.unwrap_or(0).into(),
        rnr_retry: new.rnr_retry.unwrap_or(0).into(),
        min_rnr_timer: new.min_rnr_timer.unwrap_or(0).into(),
        rate_limit: new.rate_limit.unwrap_or(0),
        path,
        qkey: new.qkey.unwrap_or(0),
        access: new.access.unwrap_or_default().bits(),
        timeout: new.timeout.unwrap_or(0),
        outbound_reads,
        ..ModifyQp::new_zeroed()
    })
}
