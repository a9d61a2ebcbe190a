// SPDX-License-Identifier: GPL-2.0

//! User contexts. Each is a doorbell page, through which a process drives its own queues.

use crate::ManaIb;
use gdma::UserDoorbell;
use kernel::prelude::*;
use mana_abi::{
    mana_ib_alloc_ucontext_resp,
    MANA_IB_UCNTX_ALLOC_PDN_SUPPORT,
    MANA_IB_UCNTX_RC_EXT_SUPPORT, //
};
use rdma::{
    context::IoPage,
    udata::Response, //
};

impl rdma::context::Verbs for ManaIb {
    type Context = UserDoorbell;

    fn alloc_context(&self, response: Response<'_>) -> impl PinInit<UserDoorbell, Error> {
        UserDoorbell::new(&self.gdma).and_then(|doorbell| {
            let comp_mask = (MANA_IB_UCNTX_ALLOC_PDN_SUPPORT | MANA_IB_UCNTX_RC_EXT_SUPPORT).into();
            response.send(&mana_ib_alloc_ucontext_resp { comp_mask })?;
            Ok(doorbell)
        })
    }

    fn mmap<'a>(&self, doorbell: &'a UserDoorbell, page_offset: usize) -> Result<&'a IoPage> {
        match page_offset {
            0 => Ok(doorbell.page()),
            _ => Err(self.refuse(EINVAL, fmt!("nothing to map at page {page_offset}"))),
        }
    }
}
