// SPDX-License-Identifier: GPL-2.0

//! Firmware's commands and replies, one type each. Sizes leave out the common headers.

pub(crate) mod adapter;
pub(crate) mod datagram;
pub(crate) mod ethernet;
pub(crate) mod memory;
pub(crate) mod queue;

/// Declares structures that are exchanged with the device, each with its size in bytes.
///
/// The derives refuse padding, so the size fixes the offset of every field.
macro_rules! wire {
    ($(
        $(#[$meta:meta])*
        struct $name:ident[$size:literal] { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, zerocopy_derive::Immutable)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$field_meta])* pub(crate) $field: $type,)*
        }

        static_assert!(size_of::<$name>() == $size);
    )+};
}
use wire;

/// Gives commands their code, recipient and reply, and the versions that are not 1.
macro_rules! commands {
    ($(
        $name:ident = $code:literal to $recipient:ident -> $reply:ty
        $(, $version:ident = $value:literal)*;
    )+) => {$(
        impl gdma::Command for $name {
            const CODE: u32 = $code;
            const RECIPIENT: gdma::Recipient = gdma::Recipient::$recipient;
            $(const $version: u16 = $value;)*
            type Reply = $reply;
        }
    )+};
}
use commands;

/// Pairs each command that creates with the one that destroys, whose other fields it repeats.
macro_rules! opposites {
    ($($create:ident => $destroy:ident { $($field:ident),* };)+) => {$(
        impl gdma::Create for $create {
            type Destroy = $destroy;

            fn handle(reply: &Self::Reply) -> u64 {
                reply.handle
            }

            fn undo(&self, handle: u64) -> $destroy {
                $destroy {
                    handle,
                    $($field: self.$field,)*
                }
            }
        }
    )+};
}
use opposites;

/// Firmware takes MAC and IP addresses last byte first.
pub(crate) fn reversed<const N: usize>(mut bytes: [u8; N]) -> [u8; N] {
    bytes.reverse();
    bytes
}

/// Refuses a key or an id that firmware has left at its invalid value, or did not send.
pub(crate) fn valid(value: u32) -> kernel::error::Result<u32> {
    match value {
        u32::MAX => Err(kernel::error::code::EPROTO),
        value => Ok(value),
    }
}
