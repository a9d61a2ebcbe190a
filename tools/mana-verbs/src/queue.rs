// SPDX-License-Identifier: MIT OR Apache-2.0

//! The two halves of a queue pair: which requests are in flight, and how they complete.
//!
//! A ring holds as many of the largest WQE as its queue holds requests, so only requests need
//! counting.

mod receive;
mod send;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub(crate) use receive::ReceiveQueue;
pub(crate) use send::SendQueue;

use crate::hw::{self, Sge};
use crate::{Completion, CompletionKind, Refusal, Slice, Status};

/// Completions that wait to be polled.
pub(crate) type Completions<'pd> = VecDeque<Completion<'pd>>;

/// The adapter completed something that is not in flight.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stray;

/// The longest message that verbs allow.
const MAX_MESSAGE: u64 = 1 << 31;

/// What a queue remembers of any request.
#[derive(Debug)]
struct Posted<'pd> {
    id: u64,
    kind: CompletionKind,
    buffers: Vec<Slice<'pd>>,
}

impl<'pd> Posted<'pd> {
    fn succeed(self, qp_number: u32, byte_len: u32) -> Completion<'pd> {
        Completion {
            id: self.id,
            qp_number,
            kind: self.kind,
            status: Status::Success,
            vendor_error: 0,
            byte_len,
            immediate: None,
            buffers: self.buffers,
            unsignaled: Vec::new(),
        }
    }

    /// Fails with the adapter's `code`, or as flushed if there is none.
    fn fail(self, qp_number: u32, code: Option<u16>) -> Completion<'pd> {
        Completion {
            status: code.map_or(Status::Flushed, hw::status_of),
            vendor_error: code.unwrap_or(0),
            ..self.succeed(qp_number, 0)
        }
    }
}

/// Checks a request's elements, and returns their total length.
fn message_len(sges: &[Sge], limit: usize) -> Result<u32, Refusal> {
    let count = sges.len();
    if count > limit {
        return Err(Refusal::TooManySges { count, limit });
    }
    match sges.iter().map(|sge| u64::from(sge.len)).sum() {
        len @ ..=MAX_MESSAGE => Ok(len as u32),
        _ => Err(Refusal::TooLong),
    }
}
