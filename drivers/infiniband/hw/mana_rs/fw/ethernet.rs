// SPDX-License-Identifier: GPL-2.0

//! The Ethernet device: its limits, raw queues and receive steering.

use super::{
    commands,
    opposites,
    wire, //
};
use core::mem::offset_of;
use kernel::prelude::*;
use zerocopy::FromZeros;

/// Values of [`CreateRawQueue::kind`].
pub(crate) const SEND_QUEUE: u32 = 1;
pub(crate) const RECEIVE_QUEUE: u32 = 2;

pub(crate) const TABLE_SIZE: usize = 64;
pub(crate) const KEY_SIZE: usize = 40;

wire! {
    struct QueryResources[0] {}

    struct Resources[40] {
        status: u32,
        send_queues: u32,
        receive_queues: u32,
        cqs: u32,
        eqs: u32,
        doorbells: u32,
        keys: u32,
        others: [u32; 3],
    }

    /// Makes a work queue together with its completion queue.
    struct CreateRawQueue[56] {
        vport: u64,
        kind: u32,
        reserved: u32,
        wq_region: u64,
        cq_region: u64,
        wq_bytes: u32,
        cq_bytes: u32,
        moderation_context: u32,
        event_queue: u32,
        options: [u8; 8],
    }

    struct RawQueueCreated[24] {
        wq_id: u32,
        cq_id: u32,
        handle: u64,
        moderation: [u8; 8],
    }

    struct DestroyRawQueue[16] {
        kind: u32,
        reserved: u32,
        handle: u64,
    }

    struct Steer[592] {
        vport: u64,
        table_size: u16,
        /// From the start of the message's header.
        table_offset: u16,
        enable_receive: u32,
        enable_rss: u32,
        update_default: u8,
        update_key: u8,
        update_table: u8,
        reserved1: u8,
        default_queue: u64,
        key: [u8; KEY_SIZE],
        coalesce_completions: u8,
        reserved2: [u8; 7],
        table: [u64; TABLE_SIZE],
    }
}

commands! {
    QueryResources = 2 to Function -> Resources;
    CreateRawQueue = 0x20004 to DeviceWithEcho -> RawQueueCreated, VERSION = 3, REPLY_VERSION = 2;
    DestroyRawQueue = 0x20005 to DeviceWithEcho -> ();
    Steer = 0x20007 to Device -> [u32; 2], VERSION = 2;
}

opposites! {
    CreateRawQueue => DestroyRawQueue { kind, reserved };
}

impl Steer {
    /// Spreads a port's frames over the receive queues whose handles are in `slots`.
    pub(crate) fn new(vport: u64, key: [u8; KEY_SIZE], slots: &[u64]) -> Self {
        const TABLE_OFFSET: usize = gdma::REQUEST_HEADER_SIZE + offset_of!(Steer, table);
        let mut command = Self {
            vport,
            table_size: TABLE_SIZE as u16,
            table_offset: TABLE_OFFSET as u16,
            enable_receive: 1,
            enable_rss: (slots.len() > 1).into(),
            update_default: 1,
            update_key: 1,
            update_table: 1,
            default_queue: slots.last().copied().unwrap_or(0),
            key,
            coalesce_completions: 1,
            ..Self::new_zeroed()
        };
        for (entry, &queue) in command.table.iter_mut().zip(slots.iter().cycle()) {
            *entry = queue;
        }
        command
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_fw_ethernet)]
mod tests {
    use super::*;

    #[test]
    fn a_short_table_is_repeated() {
        let command = Steer::new(1, [0; KEY_SIZE], &[10, 11, 12, 13]);
        assert!(command.table.chunks(4).all(|part| part == [10, 11, 12, 13]));
        assert_eq!(command.table_offset, 120);
        assert_eq!((command.enable_rss, command.default_queue), (1, 13));
    }

    #[test]
    fn one_queue_needs_no_hashing() {
        assert_eq!(Steer::new(1, [0; KEY_SIZE], &[10]).enable_rss, 0);
    }
}
