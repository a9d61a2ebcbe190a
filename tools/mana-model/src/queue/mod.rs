// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rings that the driver and the device share.

mod completion;
mod work;

pub use completion::{Cq, CqOwner, Event, EventQueue, Source};
pub use work::{MAX_RECEIVE_WQE, MAX_SEND_WQE, Sge, WQE_UNIT, WorkQueue, Wqe, total_length};
