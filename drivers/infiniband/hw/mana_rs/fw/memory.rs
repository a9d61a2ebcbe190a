// SPDX-License-Identifier: GPL-2.0

//! Protection domains, memory keys and device memory.

use super::{
    commands,
    opposites,
    wire, //
};
use kernel::prelude::*;
use rdma::mr::Access;
use zerocopy::FromZeros;

/// Bits of [`CreatePd::flags`].
pub(crate) const PD_ALLOWS_BUS_ADDRESSES: u32 = 1 << 0;
pub(crate) const PD_SHORT_ID: u32 = 1 << 2;

wire! {
    struct CreatePd[8] {
        flags: u32,
        reserved: u32,
    }

    struct PdCreated[16] {
        handle: u64,
        id: u32,
        reserved: u32,
    }

    struct DestroyPd[8] {
        handle: u64,
    }

    /// Makes a region or a window. What the fields after `kind` mean depends on it.
    struct CreateKey[48] {
        pd: u64,
        kind: u32,
        reserved1: u32,
        memory: u64,
        start: u64,
        access: u32,
        reserved2: u32,
        length: u64,
    }

    struct KeyCreated[16] {
        handle: u64,
        lkey: u32,
        rkey: u32,
    }

    struct DestroyKey[8] {
        handle: u64,
    }

    struct AllocateDm[16] {
        length: u64,
        log_alignment: u32,
        flags: u32,
    }

    struct DmAllocated[8] {
        handle: u64,
    }

    struct DestroyDm[8] {
        handle: u64,
    }
}

commands! {
    CreatePd = 29 to Function -> PdCreated;
    DestroyPd = 30 to Function -> ();
    CreateKey = 31 to Function -> KeyCreated, VERSION = 2;
    DestroyKey = 32 to Function -> ();
    AllocateDm = 96 to Function -> DmAllocated;
    DestroyDm = 97 to Function -> ();
}

opposites! {
    CreatePd => DestroyPd {};
    CreateKey => DestroyKey {};
    AllocateDm => DestroyDm {};
}

/// What a memory key gives access to.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// All memory, by bus address.
    BusAddresses,
    /// A DMA region, whose first byte has the address `iova`.
    Virtual { region: u64, iova: u64 },
    /// A DMA region, whose first byte has the address zero.
    ZeroBased { region: u64 },
    /// Part of an allocation of device memory.
    DeviceMemory { dm: u64, offset: u64, length: u64 },
    /// Nothing, until the window is bound.
    Window(rdma::mw::Type),
}

fn access_bits(access: Access) -> u32 {
    const LOCAL_READ: u32 = 1 << 0;
    [
        (Access::LOCAL_WRITE, 1 << 1),
        (Access::REMOTE_READ, 1 << 2),
        (Access::REMOTE_WRITE, 1 << 3),
        (Access::REMOTE_ATOMIC, 1 << 4),
        (Access::MW_BIND, 1 << 5),
    ]
    .into_iter()
    .filter(|&(right, _)| access.contains(right))
    .fold(LOCAL_READ, |bits, (_, bit)| bits | bit)
}

impl CreateKey {
    pub(crate) fn new(pd: u64, target: Target, access: Access) -> Self {
        let access = access_bits(access);
        let of_kind = |kind| Self {
            pd,
            kind,
            ..Self::new_zeroed()
        };
        match target {
            Target::BusAddresses => of_kind(1),
            Target::Virtual { region, iova } => Self {
                memory: region,
                start: iova,
                access,
                ..of_kind(2)
            },
            // Having no address, this kind has its rights one field earlier.
            Target::ZeroBased { region } => Self {
                memory: region,
                start: access.into(),
                ..of_kind(4)
            },
            Target::DeviceMemory { dm, offset, length } => Self {
                memory: dm,
                start: offset,
                access,
                length,
                ..of_kind(5)
            },
            Target::Window(rdma::mw::Type::One) => of_kind(6),
            Target::Window(rdma::mw::Type::Two) => of_kind(7),
        }
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_fw_memory)]
mod tests {
    use super::*;

    fn encodes_as(target: Target, access: Access, words: [u64; 6]) -> bool {
        CreateKey::new(9, target, access).as_bytes() == words.as_bytes()
    }

    #[test]
    fn each_kind_of_key() {
        let (region, dm) = (0x77, 0x88);
        let write = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
        let read = Access::REMOTE_READ.union(Access::ZERO_BASED);
        let target = Target::Virtual {
            region,
            iova: 0x1234,
        };
        assert!(encodes_as(target, write, [9, 2, 0x77, 0x1234, 0xb, 0]));
        assert!(encodes_as(
            Target::ZeroBased { region },
            read,
            [9, 4, 0x77, 5, 0, 0]
        ));
        let target = Target::DeviceMemory {
            dm,
            offset: 64,
            length: 128,
        };
        assert!(encodes_as(target, read, [9, 5, 0x88, 64, 5, 128]));
        assert!(encodes_as(Target::BusAddresses, write, [9, 1, 0, 0, 0, 0]));
    }
}
