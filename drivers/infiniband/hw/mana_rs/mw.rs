// SPDX-License-Identifier: GPL-2.0

//! Memory windows. They can be allocated, but no way to bind one has been published.

use crate::{
    fw::memory::Target,
    mr::Key,
    pd::Pd,
    ManaIb, //
};
use kernel::prelude::*;

impl rdma::mw::Verbs for ManaIb {
    type Mw = Key;

    fn alloc_mw(&self, pd: &Pd, kind: rdma::mw::Type) -> impl PinInit<Key, Error> {
        Key::without_memory(self, pd, Target::Window(kind))
    }
}
