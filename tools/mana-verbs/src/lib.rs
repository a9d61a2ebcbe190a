// SPDX-License-Identifier: MIT OR Apache-2.0

//! RDMA verbs for the Microsoft Azure Network Adapter, without libibverbs.

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

pub mod uverbs;
