// SPDX-License-Identifier: MIT OR Apache-2.0

//! The adapter's formats: WQEs, CQEs, doorbells and the rings that hold them.
//!
//! Everything is little-endian, and bit-fields fill from bit 0.

mod cqe;
mod doorbell;
mod ring;
#[cfg(test)]
pub(crate) mod tests;
mod wqe;

pub(crate) use cqe::{Cqe, Report, Side, status_of};
pub(crate) use doorbell::{Doorbell, Doorbells};
pub(crate) use ring::{CompletionRing, Overrun, WorkRing};
pub(crate) use wqe::{
    MAX_FIXED_SGES, MAX_RECEIVE_SGES, MAX_SEND_SGES, SendWqe, Sge, Wqe, fixed_size, max_sges,
    receive_size, send_size,
};

/// The adapter's page, and the smallest ring.
pub(crate) const PAGE: usize = 4096;

/// Packet and message sequence numbers have 24 bits.
pub(crate) const SEQUENCE_MASK: u32 = 0xff_ffff;

/// The id that a QP's queues share in one id space. The low two bits tell them apart.
pub(crate) fn queue_block(id: u32) -> u32 {
    id & !3
}
