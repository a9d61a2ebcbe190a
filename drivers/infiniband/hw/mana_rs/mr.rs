// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use crate::{
    fw::{
        self,
        memory::{
            CreateKey,
            Target, //
        },
    },
    pd::Pd,
    ManaIb, //
};
use gdma::{
    Object,
    Region,
    UserMemory,
    Uses, //
};
use kernel::prelude::*;
use rdma::{
    device::Device,
    mr::{
        Access,
        Request, //
    },
    umem::{
        Source,
        Umem, //
    },
};

/// Atomics do not work, but programs ask for the right regardless.
const KNOWN_ACCESS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC)
    .union(Access::MW_BIND)
    .union(Access::ZERO_BASED);

/// A memory region or window: to firmware, both are a pair of keys.
pub(crate) struct Key {
    object: Object,
    lkey: u32,
    rkey: u32,
}

impl Key {
    /// `uses` names the domain and whatever `target` refers to.
    pub(crate) fn new(
        device: &ManaIb,
        pd: &Pd,
        target: Target,
        access: Access,
        uses: Uses<'_>,
    ) -> Result<Self> {
        let command = CreateKey::new(pd.object.handle(), target, access);
        let (object, reply) = device.gdma.create(&command, uses)?;
        // Firmware need not fill in a key that has no use.
        let is_window = matches!(target, Target::Window(_));
        if !is_window {
            fw::valid(reply.lkey)?;
        }
        if is_window
            || access.contains(Access::REMOTE_READ)
            || access.contains(Access::REMOTE_WRITE)
        {
            fw::valid(reply.rkey)?;
        }
        Ok(Self {
            object,
            lkey: reply.lkey,
            rkey: reply.rkey,
        })
    }

    /// A key that has no memory of its own.
    pub(crate) fn without_memory(device: &ManaIb, pd: &Pd, target: Target) -> Result<Self> {
        let uses = Uses {
            parents: &[Some(&pd.object)],
            ..Default::default()
        };
        Self::new(device, pd, target, Access::default(), uses)
    }

    fn of_user_memory(device: &ManaIb, core: &Device, pd: &Pd, request: Request) -> Result<Self> {
        let unknown_access = match request.source {
            Source::Virtual { .. } => EINVAL,
            Source::DmaBuf { .. } => EOPNOTSUPP,
        };
        let access = check_access(device, request.access, unknown_access)?;
        let umem = Umem::pin(core, request.source, request.length, access)?;
        let memory = UserMemory::new(umem.into_pages(device.limits.page_sizes, request.iova)?)?;
        let dma_region = Region::of_user_memory(&device.gdma, &memory)?;

        let (region, iova) = (dma_region.handle(), request.iova);
        let target = if access.contains(Access::ZERO_BASED) {
            Target::ZeroBased { region }
        } else {
            Target::Virtual { region, iova }
        };
        let uses = Uses {
            regions: &[Some(&dma_region)],
            parents: &[Some(&pd.object)],
            ring: None,
        };
        Self::new(device, pd, target, access, uses)
    }
}

/// Drops the optional bits of `access`, and returns `error` for an unknown one among the rest.
pub(crate) fn check_access(device: &ManaIb, access: Access, error: Error) -> Result<Access> {
    let access = access.required();
    if !KNOWN_ACCESS.contains(access) {
        return Err(device.refuse(error, fmt!("unknown access flags in {:#x}", access.bits())));
    }
    Ok(access)
}

impl rdma::mr::Keys for Key {
    fn lkey(&self) -> u32 {
        self.lkey
    }

    fn rkey(&self) -> u32 {
        self.rkey
    }
}

impl rdma::Destroy for Key {
    fn destroy(&self) -> Result {
        self.object.destroy()
    }
}

impl rdma::mr::Verbs for ManaIb {
    type Mr = Key;

    fn get_dma_mr(&self, pd: &Pd, access: Access) -> impl PinInit<Key, Error> {
        // No peer may be given all of memory.
        if !Access::LOCAL_WRITE.contains(access) {
            return Err(EINVAL);
        }
        Key::without_memory(self, pd, Target::BusAddresses)
    }

    fn reg_user_mr(&self, core: &Device, pd: &Pd, request: Request) -> impl PinInit<Key, Error> {
        Key::of_user_memory(self, core, pd, request)
    }
}
