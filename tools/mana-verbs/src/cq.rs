// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completion queues and their channels.
//!
//! Each half of a queue pair lives inside the completion queue that it reports to, under that
//! queue's lock.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::{check_limit, failed};
use crate::hw::{self, CompletionRing, Cqe, Overrun, Report, Side};
use crate::queue::{Completions, ReceiveQueue, SendQueue, Stray};
use crate::uverbs::{self, CompEvent, EventFile, mana, qp_attr, qp_state};
use crate::{Completion, Context, Error, ObjectId, Result, Slice};

/// Where armed completion queues announce that they have something to poll.
#[derive(Debug)]
pub struct CompletionChannel<'context> {
    context: &'context Context,
    events: EventFile<CompEvent>,
}

impl CompletionChannel<'_> {
    /// Takes the next event and returns its queue's id, or `None` if none comes within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<ObjectId>> {
        let event = self
            .events
            .next(timeout)
            .map_err(failed("wait for a completion"))?;
        Ok(event.map(|event| ObjectId(event.cq_handle)))
    }
}

impl AsFd for CompletionChannel<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// Where requests end. `'pd` is the lifetime of the buffers that pass through it.
#[derive(Debug)]
pub struct CompletionQueue<'pd> {
    pub(crate) context: &'pd Context,
    pub(crate) handle: u32,
    id: ObjectId,
    inner: Mutex<CqInner<'pd>>,
}

impl Context {
    /// Creates a completion channel.
    pub fn create_channel(&self) -> Result<CompletionChannel<'_>> {
        let events = self
            .file
            .create_comp_channel()
            .map_err(failed("create a channel"))?;
        Ok(CompletionChannel {
            context: self,
            events,
        })
    }

    /// Creates a completion queue of at least `entries`, whose events go to `channel`.
    ///
    /// Allow one entry for each request that can be in flight, and two for each queue pair.
    pub fn create_cq<'pd>(
        &'pd self,
        entries: u32,
        channel: Option<&'pd CompletionChannel<'pd>>,
    ) -> Result<CompletionQueue<'pd>> {
        if !self.attributes().rdma {
            return Err(Error::NotRdma);
        }
        if channel.is_some_and(|channel| !std::ptr::eq(channel.context, self)) {
            return Err(Error::Invalid("the channel belongs to another context"));
        }
        check_limit(
            "the number of CQ entries",
            entries,
            self.attributes().max_cq_entries,
        )?;
        let mut ring = CompletionRing::new(entries)?;
        let id = self.new_id();
        let request = uverbs::CreateCq {
            user_handle: id.0,
            cqe: ring.entries(),
            comp_channel: channel.map_or(-1, |channel| channel.events.as_raw_fd()),
            ..Default::default()
        };
        let input = mana::CreateCq {
            buf_addr: ring.address(),
            comp_mask: mana::CREATE_RNIC_CQ,
            ..Default::default()
        };
        let mut output = mana::CreateCqResp::default();
        let call = self.file.call(&request).input(&input).output(&mut output);
        let handle = call.send().map_err(failed("create a CQ"))?.cq_handle;
        ring.id = output.cqid;
        let inner = Mutex::new(CqInner {
            context: self,
            ring,
            members: BTreeMap::new(),
            by_sq: BTreeMap::new(),
            done: Completions::new(),
            failures_seen: 0,
            broken: None,
        });
        Ok(CompletionQueue {
            context: self,
            handle,
            id,
            inner,
        })
    }
}

impl<'pd> CompletionQueue<'pd> {
    /// The id by which a [`CompletionChannel`] names this queue.
    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// Takes the oldest completion, if there is one. It enters the kernel only to stop a queue pair
    /// that has failed.
    pub fn poll(&self) -> Result<Option<Completion<'pd>>> {
        let mut inner = self.lock();
        if inner.done.is_empty() {
            inner.collect();
        }
        match (inner.done.pop_front(), &inner.broken) {
            (None, Some(error)) => Err(error.clone()),
            (completion, _) => Ok(completion),
        }
    }

    /// Asks for one event on the channel when the adapter next reports.
    ///
    /// Returns whether there is something to poll already, which will cause no event. So wait only
    /// after `false`. An event does not promise a completion.
    #[must_use = "waiting while completions are ready may block for ever"]
    pub fn arm(&self) -> bool {
        let mut inner = self.lock();
        inner.collect();
        inner.ring.arm(&self.context.doorbells);
        !inner.done.is_empty() || inner.broken.is_some()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, CqInner<'pd>> {
        // No code of the caller's runs under the lock, so it cannot be left half-way by one.
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for CompletionQueue<'_> {
    fn drop(&mut self) {
        self.context.destroy(&uverbs::DestroyCq {
            cq_handle: self.handle,
            ..Default::default()
        });
    }
}

/// What a queue pair shares with its completion queues.
#[derive(Debug)]
pub(crate) struct QpShared {
    pub(crate) handle: u32,
    pub(crate) number: u32,
    /// The id of the requester SQ.
    pub(crate) sq_id: u32,
    /// Whether it is in the error state. Cleared only under the locks of both completion queues.
    pub(crate) failed: AtomicBool,
}

impl QpShared {
    /// Has the adapter stop the queue pair, and the next poll of each completion queue flush it.
    pub(crate) fn stop(&self, context: &Context) -> Result<()> {
        let request = uverbs::ModifyQp {
            qp_handle: self.handle,
            attr_mask: qp_attr::STATE,
            qp_state: qp_state::ERR,
            ..Default::default()
        };
        context.send("move the QP to the error state", &request)?;
        self.mark_failed(context);
        Ok(())
    }

    fn mark_failed(&self, context: &Context) {
        self.failed.store(true, Ordering::SeqCst);
        context.failures.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }

    fn key(&self) -> u32 {
        hw::queue_block(self.number)
    }
}

/// The halves of one queue pair that report to a completion queue.
#[derive(Debug)]
pub(crate) struct Member<'pd> {
    qp: Arc<QpShared>,
    pub(crate) send: Option<SendQueue<'pd>>,
    pub(crate) receive: Option<ReceiveQueue<'pd>>,
}

#[derive(Debug)]
pub(crate) struct CqInner<'pd> {
    context: &'pd Context,
    ring: CompletionRing,
    /// The queue pairs, by the id block of their RQs.
    members: BTreeMap<u32, Member<'pd>>,
    /// Their keys in `members`, by the id block of their SQs.
    by_sq: BTreeMap<u32, u32>,
    done: Completions<'pd>,
    failures_seen: u64,
    broken: Option<Error>,
}

impl<'pd> CqInner<'pd> {
    /// Returns a queue pair's place, which is made if it has none.
    pub(crate) fn member(&mut self, qp: &Arc<QpShared>) -> &mut Member<'pd> {
        if !self.members.contains_key(&qp.key()) {
            // Entries of a destroyed queue pair with the same ids must not pass for this one's.
            self.collect();
            self.by_sq.insert(hw::queue_block(qp.sq_id), qp.key());
        }
        let empty = || Member {
            qp: Arc::clone(qp),
            send: None,
            receive: None,
        };
        self.members.entry(qp.key()).or_insert_with(empty)
    }

    /// Takes a queue pair out with every trace of it, and adds the buffers of its unpolled
    /// completions to `buffers`.
    pub(crate) fn remove(
        &mut self,
        qp: &QpShared,
        buffers: &mut Vec<Slice<'pd>>,
    ) -> Option<Member<'pd>> {
        self.by_sq.remove(&hw::queue_block(qp.sq_id));
        self.done.retain_mut(|completion| {
            if completion.qp_number == qp.number {
                buffers.append(&mut completion.unsignaled);
                buffers.append(&mut completion.buffers);
            }
            completion.qp_number != qp.number
        });
        self.members.remove(&qp.key())
    }

    /// Turns all that the adapter has reported into completions.
    fn collect(&mut self) {
        // A queue pair is flushed only after the ring has been read since it stopped: the ring may
        // hold its last successes, and the cause.
        loop {
            let failures = self.context.failures.load(Ordering::SeqCst);
            let stopped = if failures == self.failures_seen {
                Vec::new()
            } else {
                self.stopped()
            };
            self.read_ring();
            if failures == self.context.failures.load(Ordering::SeqCst) {
                self.failures_seen = failures;
                return stopped.into_iter().for_each(|key| self.flush(key));
            }
        }
    }

    fn stopped(&self) -> Vec<u32> {
        let failed = self
            .members
            .iter()
            .filter(|(_, member)| member.qp.has_failed());
        failed.map(|(&key, _)| key).collect()
    }

    fn read_ring(&mut self) {
        while self.broken.is_none() {
            match self.ring.pop(&self.context.doorbells) {
                Ok(Some(cqe)) => self.broken = self.dispatch(cqe).err(),
                Ok(None) => return,
                Err(Overrun) => self.broken = Some(Error::Overrun),
            }
        }
    }

    fn dispatch(&mut self, cqe: Cqe) -> Result<()> {
        let key = if cqe.is_sq {
            self.by_sq.get(&cqe.block)
        } else {
            Some(&cqe.block)
        };
        // The entry of a queue pair that has been reset or destroyed is dropped.
        let Some(member) = key.and_then(|key| self.members.get_mut(key)) else {
            return Ok(());
        };
        match member.handle(cqe.report, &mut self.done, self.context) {
            // A report may come after its request has been flushed.
            Err(Stray) if !member.qp.has_failed() => Err(Error::StrayCompletion(member.qp.number)),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, key: u32) {
        if let Some(member) = self.members.get_mut(&key) {
            if let Some(send) = &mut member.send {
                send.fail(None, &mut self.done);
            }
            if let Some(receive) = &mut member.receive {
                receive.fail(None, &mut self.done);
            }
        }
    }
}

impl<'pd> Member<'pd> {
    fn handle(
        &mut self,
        report: Report,
        done: &mut Completions<'pd>,
        context: &Context,
    ) -> Result<(), Stray> {
        let send = self.send.as_mut().ok_or(Stray);
        let receive = self.receive.as_mut().ok_or(Stray);
        match report {
            Report::Sent => send?.sent(done)?,
            Report::Acknowledged { psn } => send?.acknowledged(psn, done, &context.doorbells),
            Report::Received {
                kind,
                len,
                immediate,
                position,
            } => {
                done.push_back(Completion {
                    kind,
                    immediate,
                    ..receive?.received(position, len)?
                });
            }
            Report::Failed { side, code, psn } => {
                // The adapter has stopped already, so flushing is right even if the kernel cannot
                // be told.
                if !self.qp.has_failed() && self.qp.stop(context).is_err() {
                    self.qp.mark_failed(context);
                }
                match side {
                    Side::Send => send?.fail(Some((psn, code)), done),
                    Side::Receive => receive?.fail(Some(code), done),
                }
            }
            Report::Other => {}
        }
        Ok(())
    }
}
