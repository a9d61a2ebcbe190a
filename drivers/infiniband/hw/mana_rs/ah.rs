// SPDX-License-Identifier: GPL-2.0

//! Address handles.
//!
//! A handle is plain data. Each send copies it to memory that belongs to the QP, so the device
//! never reads from a handle, and destroying one cannot pull memory from under it.

use crate::{
    fw::datagram::AddressVector,
    ManaIb, //
};
use kernel::prelude::*;
use rdma::ah::Address;

/// An [`AddressVector`], as the words that a send copies.
pub(crate) type Ah = [u64; size_of::<AddressVector>() / size_of::<u64>()];

impl rdma::ah::Verbs for ManaIb {
    type Ah = Ah;

    fn create_ah(&self, address: &Address) -> impl PinInit<Ah, Error> {
        Ah::read_from_bytes(AddressVector::from(address).as_bytes()).map_err(|_| EINVAL)
    }
}
