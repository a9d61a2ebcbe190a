// SPDX-License-Identifier: GPL-2.0

//! The structures that MANA's user-space providers exchange with the driver.
//!
//! C header: [`include/uapi/rdma/mana-abi.h`](srctree/include/uapi/rdma/mana-abi.h)

#![forbid(unsafe_code)]
#![allow(missing_docs, non_camel_case_types)]

use zerocopy_derive::{
    FromBytes,
    Immutable,
    IntoBytes, //
};

include!(concat!(env!("MANA_RS_BINDINGS"), "/abi_generated.rs"));
