// SPDX-License-Identifier: MIT OR Apache-2.0

//! The send half of a queue pair.
//!
//! Software numbers the packets. RC yields no CQE per request: one PSN is always being watched, and
//! the adapter answers with a cumulative acknowledgement, upon which the next PSN is named.

use std::collections::VecDeque;

use super::{Completions, Posted, Stray, message_len};
use crate::hw::{self, Doorbell, Doorbells, SEQUENCE_MASK, SendWqe, Sge, WorkRing, Wqe};
use crate::{
    Completion, Errno, Mtu, Operation, QpConfig, Refusal, SendRequest, Slice, Transport, WqeLayout,
};

/// Half the PSN space. With more packets in flight, old and new acknowledgements would look alike.
const MAX_PACKETS: u32 = 1 << 23;

#[derive(Debug)]
struct Pending<'pd> {
    posted: Posted<'pd>,
    signaled: bool,
    len: u32,
    /// The PSN after its last packet.
    end_psn: u32,
    /// The position after its WQE.
    end_position: u32,
}

#[derive(Debug)]
pub(crate) struct SendQueue<'pd> {
    pub(crate) qp_number: u32,
    /// The requester SQ.
    pub(crate) ring: WorkRing,
    /// The requester RQ, which holds the buffers of reads. Only RC has one.
    pub(crate) reads: Option<WorkRing>,
    fixed_size: Option<usize>,
    max_requests: usize,
    max_sges: usize,
    mtu: u32,
    /// The first PSN of the oldest request in flight. These two PSNs run freely over 32 bits.
    oldest_psn: u32,
    next_psn: u32,
    next_msn: u32,
    pending: VecDeque<Pending<'pd>>,
}

impl<'pd> SendQueue<'pd> {
    pub(crate) fn new(config: &QpConfig) -> Result<Self, Errno> {
        let max_requests = config.max_sends as usize;
        let max_sges = config.max_send_sges as usize;
        let fixed_size = (config.layout == WqeLayout::Fixed).then(|| hw::fixed_size(max_sges));
        let bytes = max_requests * fixed_size.unwrap_or(hw::send_size(max_sges));
        let (ring, reads) = match config.transport {
            Transport::Rc => {
                let read_size = hw::receive_size(max_sges.min(hw::MAX_RECEIVE_SGES as usize));
                let reads = WorkRing::new(max_requests * read_size)?;
                (WorkRing::with_rollback(bytes)?, Some(reads))
            }
            Transport::Uc => (WorkRing::new(bytes)?, None),
        };
        Ok(Self {
            qp_number: 0,
            ring,
            reads,
            fixed_size,
            max_requests,
            max_sges,
            mtu: Mtu::default().bytes(),
            oldest_psn: 0,
            next_psn: 0,
            next_msn: 1,
            pending: VecDeque::new(),
        })
    }

    /// Begins numbering packets at `psn`, once the QP is ready to send.
    pub(crate) fn start(&mut self, psn: u32, mtu: Mtu, doorbells: &impl Doorbells) {
        self.mtu = mtu.bytes();
        self.oldest_psn = psn;
        self.next_psn = psn;
        self.next_msn = 1;
        self.watch(psn, doorbells);
    }

    fn watch(&self, psn: u32, doorbells: &impl Doorbells) {
        if let Some(reads) = &self.reads {
            doorbells.ring(Doorbell::WatchPsn {
                id: reads.id,
                psn: psn & SEQUENCE_MASK,
            });
        }
    }

    /// Writes a request's WQEs and takes its buffers, which `sges` describe.
    pub(crate) fn push(
        &mut self,
        request: &mut SendRequest<'pd>,
        mut sges: &[Sge],
        doorbells: &impl Doorbells,
    ) -> Result<(), Refusal> {
        let len = message_len(sges, self.max_sges.min(hw::max_sges(request.operation)))?;
        let end_psn = self.next_psn.wrapping_add(len.div_ceil(self.mtu).max(1));
        if self.pending.len() == self.max_requests || self.packets_before(end_psn) > MAX_PACKETS {
            return Err(Refusal::QueueFull);
        }
        let send = SendWqe {
            operation: request.operation,
            signaled: request.signaled,
            fence: request.fence,
            solicited: request.solicited,
            len,
            mtu: self.mtu,
            psn: self.next_psn & SEQUENCE_MASK,
            msn: self.next_msn,
        };
        if let Operation::Read(_) = request.operation {
            let reads = self.reads.as_mut().ok_or(Refusal::Unsupported)?;
            let msn = if self.fixed_size.is_some() {
                send.msn
            } else {
                0
            };
            reads.push_receive(&Wqe::read_target(sges, send.psn, msn), doorbells);
            sges = &[];
        }
        self.ring.push(&Wqe::send(&send, sges, self.fixed_size));
        self.next_psn = end_psn;
        self.next_msn = (self.next_msn + 1) & SEQUENCE_MASK;
        self.pending.push_back(Pending {
            posted: Posted {
                id: request.id,
                kind: request.operation.completion_kind(),
                buffers: std::mem::take(&mut request.buffers),
            },
            signaled: request.signaled,
            len,
            end_psn,
            end_position: self.ring.position(),
        });
        Ok(())
    }

    /// Tells the adapter of everything pushed. A read's buffers must be there before the read is.
    pub(crate) fn announce(&mut self, doorbells: &impl Doorbells) {
        if let Some(reads) = &mut self.reads {
            reads.announce_receives(doorbells);
        }
        self.ring.announce_sends(doorbells);
    }

    /// Completes the oldest signaled request of a UC queue.
    pub(crate) fn sent(&mut self, done: &mut Completions<'pd>) -> Result<(), Stray> {
        let index = self.pending.iter().position(|request| request.signaled);
        self.retire(index.ok_or(Stray)? + 1, done);
        Ok(())
    }

    /// Completes the signaled requests that end at or before `psn`, and watches for the next.
    pub(crate) fn acknowledged(
        &mut self,
        psn: u32,
        done: &mut Completions<'pd>,
        doorbells: &impl Doorbells,
    ) {
        let mut finished = self.pending.range(..self.requests_before(psn + 1));
        if let Some(last) = finished.rposition(|request| request.signaled) {
            self.retire(last + 1, done);
        }
        let next = self.pending.iter().find(|request| request.signaled);
        self.watch(
            next.map_or(psn + 1, |next| next.end_psn.wrapping_sub(1)),
            doorbells,
        );
    }

    /// Completes the requests that end before `psn`, fails the next with `code`, and flushes the
    /// rest. With no `cause`, flushes them all.
    pub(crate) fn fail(&mut self, cause: Option<(u32, u16)>, done: &mut Completions<'pd>) {
        // The buffers of trailing unsignaled requests need a completion to come back in.
        let succeeded = cause.map_or(0, |(psn, _)| self.requests_before(psn));
        let only_buffers_left = succeeded == self.pending.len()
            && self.pending.back().is_some_and(|request| !request.signaled);
        let mut unsignaled = self.retire(succeeded - usize::from(only_buffers_left), done);
        let mut code = cause.filter(|_| !only_buffers_left).map(|(_, code)| code);
        done.extend(self.pending.drain(..).map(|request| Completion {
            unsignaled: std::mem::take(&mut unsignaled),
            ..request.posted.fail(self.qp_number, code.take())
        }));
    }

    /// Forgets every request, as the adapter does at a reset, and returns their buffers.
    pub(crate) fn reset(&mut self) -> impl Iterator<Item = Slice<'pd>> {
        self.ring.restart(0);
        if let Some(reads) = &mut self.reads {
            reads.restart(0);
        }
        self.pending
            .drain(..)
            .flat_map(|request| request.posted.buffers)
    }

    /// Completes the oldest `count` requests. Returns the buffers of the unsignaled ones that no
    /// signaled one follows.
    fn retire(&mut self, count: usize, done: &mut Completions<'pd>) -> Vec<Slice<'pd>> {
        let mut unsignaled = Vec::new();
        for request in self.pending.drain(..count) {
            self.oldest_psn = request.end_psn;
            self.ring.retire(request.end_position);
            if request.signaled {
                done.push_back(Completion {
                    unsignaled: std::mem::take(&mut unsignaled),
                    ..request.posted.succeed(self.qp_number, request.len)
                });
            } else {
                unsignaled.extend(request.posted.buffers);
            }
        }
        unsignaled
    }

    fn packets_before(&self, psn: u32) -> u32 {
        psn.wrapping_sub(self.oldest_psn)
    }

    /// How many requests lie wholly before the adapter's `psn`. None do if it is not in flight.
    fn requests_before(&self, psn: u32) -> usize {
        let packets = self.packets_before(psn) & SEQUENCE_MASK;
        if packets > self.packets_before(self.next_psn) {
            return 0;
        }
        self.pending
            .partition_point(|request| self.packets_before(request.end_psn) <= packets)
    }
}
