// SPDX-License-Identifier: GPL-2.0

//! Memory on the adapter, and regions of it.

use crate::{
    fw::memory::{
        AllocateDm,
        Target, //
    },
    mr::{
        check_access,
        Key, //
    },
    pd::Pd,
    ManaIb, //
};
use gdma::{
    Object,
    Uses, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::mr::Access;

/// An allocation of device memory.
pub(crate) struct Dm(Arc<Object>);

impl Dm {
    fn new(device: &ManaIb, length: u64, log_alignment: u32) -> Result<Self> {
        // The core keeps the length in 32 bits, and checks regions against that.
        if length == 0 || length > u32::MAX.into() {
            return Err(device.refuse(EINVAL, fmt!("{length} bytes of device memory")));
        }
        let command = AllocateDm {
            length,
            log_alignment,
            flags: 0,
        };
        let (object, _) = device.gdma.create_shared(&command, Uses::default())?;
        Ok(Self(object))
    }
}

impl rdma::Destroy for Dm {
    fn destroy(&self) -> Result {
        self.0.destroy()
    }
}

impl rdma::dm::Verbs for ManaIb {
    type Dm = Dm;

    fn alloc_dm(&self, length: u64, log_alignment: u32) -> impl PinInit<Dm, Error> {
        Dm::new(self, length, log_alignment)
    }

    fn reg_dm_mr(
        &self,
        pd: &Pd,
        Dm(object): &Dm,
        offset: u64,
        length: u64,
        access: Access,
    ) -> impl PinInit<Key, Error> {
        let access = check_access(self, access, EOPNOTSUPP)?;
        if length == 0 {
            return Err(EINVAL);
        }
        let dm = object.handle();
        let uses = Uses {
            parents: &[Some(&pd.object), Some(object)],
            ..Default::default()
        };
        Key::new(
            self,
            pd,
            Target::DeviceMemory { dm, offset, length },
            access,
            uses,
        )
    }
}
