// SPDX-License-Identifier: MIT OR Apache-2.0

//! Commands of the function as a whole: devices, EQs, doorbells and memory.

use super::Target::{AnyDevice, Function};
use super::{Command, Fields};

const VIRTUAL_MR: Fields = fields![
    pd_handle: 8 is pd, mr_type: 4, reserved1: 4,
    region: 8 is region, address: 8 is address, access: 4, reserved2: 4, length: 8,
];

const ZERO_BASED_MR: Fields = fields![
    pd_handle: 8 is pd, mr_type: 4, reserved1: 4,
    region: 8 is region, access: 4, unused: 8, reserved2: 4, length: 8,
];

const DEVICE_MEMORY_MR: Fields = fields![
    pd_handle: 8 is pd, mr_type: 4, reserved1: 4,
    dm_handle: 8 is dm, offset: 8, access: 4, reserved2: 4, length: 8,
];

/// The middle of this request is a union, selected by `mr_type`.
pub fn create_mr_fields(message: &[u8]) -> Fields {
    match crate::bytes::le32(message, 48) {
        4 => ZERO_BASED_MR,
        5 => DEVICE_MEMORY_MR,
        _ => VIRTUAL_MR,
    }
}

#[rustfmt::skip]
pub static COMMANDS: &[Command] = &[
    Command::new(1, "verify_driver_version", Function,
        fields![
            protocol_min: 8, protocol_max: 8, flags1: 8, flags2: 8, flags3: 8, flags4: 8,
            driver_version: 8, os_type: 4, reserved1: 4, os_major: 4, os_minor: 4, os_build: 4,
            os_platform: 4, reserved2: 8, os_strings: 512 as Hex,
        ],
        fields![protocol: 8, flags1: 8, flags2: 8, flags3: 8, flags4: 8]),
    Command::new(2, "query_max_resources", Function,
        &[],
        fields![
            result: 4, max_sq: 4, max_rq: 4, max_cq: 4, max_eq: 4, max_doorbells: 4, max_mst: 4,
            max_moderation_contexts: 4, max_moderated_cqs: 4, max_msix: 4,
        ]),
    Command::new(3, "list_devices", Function,
        &[],
        fields![count: 4, reserved: 4, device0: 4, device1: 4, others: 248 as Hex]),
    Command::new(4, "register_device", AnyDevice,
        &[],
        fields![pd_id: 4 is pd_id, key: 4 is key, doorbell: 4 is doorbell]),
    Command::new(5, "deregister_device", AnyDevice, &[], &[]),
    Command::new(10, "generate_test_eqe", AnyDevice, fields![eq_id: 4 is eq_id], &[]),
    Command::new(12, "create_queue", AnyDevice,
        fields![
            queue_type: 4, reserved1: 4, pd_id: 4 is pd_id, doorbell: 4 is doorbell,
            region: 8 is region, reserved2: 4, queue_size: 4, log2_throttle_limit: 4, msix: 4,
            moderation_context: 4, parent_eq: 4, queue_flags: 4, reserved3: 4,
        ],
        fields![eq_id: 4 is eq_id]),
    Command::new(13, "disable_queue", AnyDevice,
        fields![queue_type: 4, eq_id: 4 is eq_id, release_id: 4],
        &[]),
    Command::new(22, "allocate_resource_range", Function,
        fields![resource_type: 4, count: 4, alignment: 4, doorbell: 4],
        fields![doorbell: 4 is doorbell]),
    Command::new(24, "destroy_resource_range", Function,
        fields![resource_type: 4, count: 4, doorbell: 4 is doorbell],
        &[]),
    Command::new(25, "create_dma_region", Function,
        fields![
            length: 8, offset: 4, page_type: 4, page_count: 4, list_len: 4,
            pages: 8 as List is address,
        ],
        fields![region: 8 is region]),
    Command::new(26, "dma_region_add_pages", Function,
        fields![region: 8 is region, list_len: 4, reserved: 4, pages: 8 as List is address],
        &[]),
    Command::new(27, "destroy_dma_region", Function, fields![region: 8 is region], &[]),
    Command::new(29, "create_pd", Function,
        fields![flags: 4, reserved: 4],
        fields![pd_handle: 8 is pd, pd_id: 4 is pd_id, reserved: 4]),
    Command::new(30, "destroy_pd", Function, fields![pd_handle: 8 is pd], &[]),
    Command::new(31, "create_mr", Function,
        VIRTUAL_MR,
        fields![mr_handle: 8 is mr, lkey: 4 is key, rkey: 4 is key]),
    Command::new(32, "destroy_mr", Function, fields![mr_handle: 8 is mr], &[]),
    Command::new(84, "query_hwc_timeout", Function,
        fields![timeout_ms: 4, reserved: 4],
        fields![timeout_ms: 4, reserved: 4]),
    Command::new(96, "alloc_dm", Function,
        fields![length: 8, alignment: 4, flags: 4],
        fields![dm_handle: 8 is dm]),
    Command::new(97, "destroy_dm", Function, fields![dm_handle: 8 is dm], &[]),
];
