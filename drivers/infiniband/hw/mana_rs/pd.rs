// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    fw::{
        self,
        memory::CreatePd, //
    },
    vport::SharedVport,
    ManaIb, //
};
use gdma::{
    Kind,
    Object,
    Uses, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use mana_abi::{
    mana_ib_alloc_pd,
    mana_ib_alloc_pd_resp,
    MANA_IB_PD_SHORT_PDN, //
};
use rdma::udata::{
    Request,
    User, //
};

/// A protection domain.
pub(crate) struct Pd {
    pub(crate) object: Arc<Object>,
    pub(crate) id: u32,
    /// The port of the domain's raw QPs. Only on the Ethernet device.
    pub(crate) vport: Option<Arc<SharedVport>>,
}

impl Pd {
    fn new(device: &ManaIb, flags: u32) -> Result<Self> {
        let vport = match device.gdma.kind() {
            Kind::Ethernet => Some(SharedVport::new()?),
            Kind::Rdma => None,
        };
        let command = CreatePd { flags, reserved: 0 };
        let (object, reply) = device.gdma.create_shared(&command, Uses::default())?;
        if flags & fw::memory::PD_SHORT_ID != 0 && reply.id > u16::MAX.into() {
            return Err(EPROTO);
        }
        Ok(Self {
            id: fw::valid(reply.id)?,
            object,
            vport,
        })
    }

    fn for_user(device: &ManaIb, user: User<'_, ManaIb>) -> Result<Self> {
        let pd = Self::new(device, user_flags(device, user.request)?)?;
        user.response.send(&mana_ib_alloc_pd_resp {
            pdn: pd.id,
            reserved: 0,
        })?;
        Ok(pd)
    }
}

fn user_flags(device: &ManaIb, request: Request<'_>) -> Result<u32> {
    if request.is_empty() {
        return Ok(0);
    }
    let request: mana_ib_alloc_pd = request.read(size_of::<mana_ib_alloc_pd>())?;
    device.check_comp_mask(request.comp_mask, MANA_IB_PD_SHORT_PDN)?;
    Ok(match request.comp_mask & MANA_IB_PD_SHORT_PDN {
        0 => 0,
        _ => fw::memory::PD_SHORT_ID,
    })
}

impl rdma::Destroy for Pd {
    fn destroy(&self) -> Result {
        self.object.destroy()
    }
}

impl rdma::pd::Verbs for ManaIb {
    type Pd = Pd;

    fn alloc_pd(&self, user: Option<User<'_, Self>>) -> impl PinInit<Pd, Error> {
        match user {
            Some(user) => Pd::for_user(self, user),
            None => Pd::new(self, fw::memory::PD_ALLOWS_BUS_ADDRESSES),
        }
    }
}
