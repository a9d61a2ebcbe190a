// SPDX-License-Identifier: MIT OR Apache-2.0

//! Commands of the Ethernet device.

use super::Command;
use super::Target::Ethernet;

#[rustfmt::skip]
pub static COMMANDS: &[Command] = &[
    Command::new(0x20001, "query_dev_config", Ethernet,
        fields![
            flags1: 8, flags2: 8, flags3: 8, flags4: 8, major: 4, minor: 4, micro: 4, reserved: 4,
        ],
        fields![
            flags1: 8, flags2: 8, flags3: 8, flags4: 8, ports: 2, bare_metal: 1, reserved1: 1,
            max_eq: 4, mtu: 2, reserved2: 6,
        ]),
    Command::new(0x20002, "query_gf_stat", Ethernet,
        fields![wanted: 8],
        fields![
            reported: 8, rx_no_wqe: 8, rx_port_disabled: 8, rx_bytes: 8,
            rx_unicast: 8, rx_unicast_bytes: 8, rx_broadcast: 8, rx_broadcast_bytes: 8,
            rx_multicast: 8, rx_multicast_bytes: 8, tx_errors: 80 as Hex, tx_bytes: 8,
            tx_unicast: 8, tx_unicast_bytes: 8, tx_broadcast: 8, tx_broadcast_bytes: 8,
            tx_multicast: 8, tx_multicast_bytes: 8, tx_dma_errors: 8,
        ]),
    Command::new(0x20003, "config_vport_tx", Ethernet,
        fields![vport: 8 is vport, pd_id: 4 is pd_id, doorbell: 4 is doorbell],
        fields![tx_vport_offset: 2, short_form_allowed: 1, reserved: 1]),
    Command::new(0x20004, "create_wq_obj", Ethernet,
        fields![
            vport: 8 is vport, wq_type: 4, reserved1: 4, wq_region: 8 is region,
            cq_region: 8 is region, wq_size: 4, cq_size: 4, moderation_context: 4,
            eq_id: 4 is eq_id, allow_chain: 1, moderate: 1, moderation_count: 2,
            moderation_us: 2, reserved2: 2,
        ],
        fields![
            wq_id: 4 is wq_id, cq_id: 4 is cq_id, wq_handle: 8 is wq, moderation_count: 2,
            moderation_us: 2, moderated: 1, reserved: 3,
        ]),
    Command::new(0x20005, "destroy_wq_obj", Ethernet,
        fields![wq_type: 4, reserved: 4, wq_handle: 8 is wq],
        &[]),
    Command::new(0x20006, "fence_rq", Ethernet, fields![wq_handle: 8 is wq], &[]),
    Command::new(0x20007, "config_vport_rx", Ethernet,
        fields![
            vport: 8 is vport, table_len: 2, table_offset: 2, rx_enable: 4, rss_enable: 4,
            update_default: 1, update_key: 1, update_table: 1, reserved1: 1, default_wq: 8 is wq,
            hash_key: 40 as Hex, coalescing: 1, reserved2: 3, hash_types: 2, coalescing8: 1,
            reserved3: 1, table: 8 as List is wq,
        ],
        fields![coalescing_timeout_ns: 4, reserved: 4]),
    Command::new(0x20008, "query_vport_config", Ethernet,
        fields![port: 4],
        fields![
            max_sq: 4, max_rq: 4, table_len: 4, reserved1: 4, mac: 6 as Hex, reserved2: 2,
            vport: 8 is vport,
        ]),
    Command::new(0x2000a, "query_link_config", Ethernet,
        fields![vport: 8 is vport],
        fields![qos_mbps: 4, qos_unconfigured: 1, reserved1: 3, link_mbps: 4, reserved2: 4]),
    Command::new(0x2000c, "query_phy_stat", Ethernet, fields![wanted: 8], &[]),
];
