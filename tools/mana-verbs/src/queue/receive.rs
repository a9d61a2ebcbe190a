// SPDX-License-Identifier: MIT OR Apache-2.0

//! The receive half of a queue pair.

use std::collections::VecDeque;

use super::{Completions, Posted, Stray, message_len};
use crate::hw::{self, Doorbells, Sge, WorkRing, Wqe};
use crate::{Completion, CompletionKind, Errno, QpConfig, ReceiveRequest, Refusal, Slice};

#[derive(Debug)]
pub(crate) struct ReceiveQueue<'pd> {
    /// The responder RQ, whose id is the QP's number.
    pub(crate) ring: WorkRing,
    max_requests: usize,
    max_sges: usize,
    /// Each request in flight, with the position of its WQE.
    pending: VecDeque<(u32, Posted<'pd>)>,
}

impl<'pd> ReceiveQueue<'pd> {
    pub(crate) fn new(config: &QpConfig) -> Result<Self, Errno> {
        let max_requests = config.max_receives as usize;
        let max_sges = config.max_receive_sges as usize;
        Ok(Self {
            ring: WorkRing::new(max_requests * hw::receive_size(max_sges))?,
            max_requests,
            max_sges,
            pending: VecDeque::new(),
        })
    }

    /// Writes a request's WQE and takes its buffers, which `sges` describe.
    pub(crate) fn push(
        &mut self,
        request: &mut ReceiveRequest<'pd>,
        sges: &[Sge],
        doorbells: &impl Doorbells,
    ) -> Result<(), Refusal> {
        message_len(sges, self.max_sges)?;
        if self.pending.len() == self.max_requests {
            return Err(Refusal::QueueFull);
        }
        let posted = Posted {
            id: request.id,
            kind: CompletionKind::Receive,
            buffers: std::mem::take(&mut request.buffers),
        };
        self.pending.push_back((self.ring.position(), posted));
        self.ring.push_receive(&Wqe::receive(sges), doorbells);
        Ok(())
    }

    /// Completes the oldest request, whose WQE must be the one at `position`.
    pub(crate) fn received(&mut self, position: u32, len: u32) -> Result<Completion<'pd>, Stray> {
        let (_, posted) = self
            .pending
            .pop_front_if(|(at, _)| *at == position)
            .ok_or(Stray)?;
        Ok(posted.succeed(self.ring.id, len))
    }

    /// Fails the oldest request with `code`, if there is one, and flushes the rest.
    pub(crate) fn fail(&mut self, mut code: Option<u16>, done: &mut Completions<'pd>) {
        let failed = self.pending.drain(..);
        done.extend(failed.map(|(_, posted)| posted.fail(self.ring.id, code.take())));
    }

    /// Forgets every request, as the adapter does at a reset, and returns their buffers.
    pub(crate) fn reset(&mut self) -> impl Iterator<Item = Slice<'pd>> {
        self.ring.restart(0);
        self.pending
            .drain(..)
            .flat_map(|(_, posted)| posted.buffers)
    }
}
