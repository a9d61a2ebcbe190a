// SPDX-License-Identifier: MIT OR Apache-2.0

//! The command channel, and the shared-memory handshake that sets it up.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::adapter::Adapter;
use crate::bytes::{self, le32};
use crate::fault::CommandFault;
use crate::findings::Kind;
use crate::ids::CQ_TABLE_SIZE;
use crate::keys::{LOCAL_READ, LOCAL_WRITE, device_key};
use crate::memory::{PAGE_SHIFT, Region};
use crate::queue::{Cq, CqOwner, Event, EventQueue, Source, WorkQueue, total_length};
use crate::schema::Request;
use crate::trace::Record;

pub const EQ: u32 = 1;
pub const CQ: u32 = 2;
pub const SQ: u32 = 8;
pub const RQ: u32 = 12;
/// The channel's device type, which is also its PD and doorbell page.
pub const DEVICE: u32 = 1;
pub const MAX_MESSAGE: u32 = 4096;
pub const WINDOW_SIZE: usize = 32;

const RING_SIZE: u64 = 1 << PAGE_SHIFT;
const DEPTH: u32 = 1;
/// Only a driver that keeps timing out gets more than one message ahead.
const MAX_QUEUED: usize = 1024;

const ESTABLISH: u32 = 1;
const DESTROY: u32 = 2;
const RESPONSE: u32 = 1 << 7;
const FAILED: u32 = 1 << 8;

pub struct Channel {
    pub sq: WorkQueue,
    pub rq: WorkQueue,
    requests: VecDeque<Vec<u8>>,
    replies: VecDeque<Vec<u8>>,
    /// Nothing is answered before then.
    pub paused_until: Option<Instant>,
    /// A reply that will pose as the next command's.
    pub late: Option<Vec<u8>>,
    /// A fault has made the device deaf to all but the statistics poll.
    pub silent: bool,
    /// The last successful reply to each command.
    previous: BTreeMap<u32, Vec<u8>>,
}

impl Adapter {
    /// Acts on the message in the shared-memory window, and answers in its last word.
    pub fn handshake(&mut self) {
        let header = le32(&self.window, WINDOW_SIZE - 4);
        let done = match header & 0xff {
            ESTABLISH => self.establish(),
            DESTROY => {
                self.report_leaks();
                self.reset();
                true
            }
            _ => false,
        };
        if !done {
            let message = format!("handshake message {header:#x} was refused");
            self.engine.findings.report(Kind::BadRequest, message);
        }
        let answer = header & 7 | RESPONSE | if done { 0 } else { FAILED };
        bytes::put(&mut self.window, WINDOW_SIZE - 4, &answer.to_le_bytes());
    }

    /// A live channel is replaced, so that a crash kernel can attach.
    fn establish(&mut self) -> bool {
        self.reset();
        let top_nibbles = bytes::le(&self.window, 24, 2);
        let vector = bytes::le(&self.window, 26, 2) as u32;
        let pages = [0, 1, 2, 3].map(|index| {
            let top = top_nibbles >> (4 * index) & 0xf;
            (bytes::le(&self.window, 6 * index, 6) | top << 48) << PAGE_SHIFT
        });
        let engine = &mut self.engine;
        let present = pages
            .iter()
            .all(|at| engine.memory.contains(*at, RING_SIZE));
        if !present || vector >= crate::pci::VECTORS {
            return false;
        }
        let [eq, cq, rq, sq] = pages.map(Region::single_page);
        let eq = EventQueue::new(eq, RING_SIZE, vector, DEVICE);
        let cq = Cq::new(cq, RING_SIZE, CqOwner::Channel, Some(EQ), DEVICE);
        engine.eqs.insert(EQ, eq);
        engine.cqs.insert(CQ, cq);
        self.channel = Some(Channel {
            sq: WorkQueue::new(Source::Sq(SQ), sq, RING_SIZE),
            rq: WorkQueue::new(Source::Rq(RQ), rq, RING_SIZE),
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            paused_until: None,
            late: None,
            silent: false,
            previous: BTreeMap::new(),
        });
        self.stats.established += 1;

        let (id, doorbell) = (EQ, DEVICE);
        engine.post_event(EQ, Event::InitEq { id, doorbell });
        let key = device_key(DEVICE);
        let values = [
            CQ,
            RQ,
            SQ,
            DEPTH,
            MAX_MESSAGE,
            MAX_MESSAGE,
            CQ_TABLE_SIZE,
            DEVICE,
            key,
        ];
        for (key, value) in (1..).zip(values) {
            engine.post_event(EQ, Event::InitData { key, value });
        }
        engine.post_event(EQ, Event::InitDone);
        true
    }

    fn report_leaks(&mut self) {
        let live: Vec<_> = self
            .object_counts()
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(kind, count)| format!("{count} {kind}"))
            .collect();
        if !live.is_empty() && !self.resetting {
            let message = format!("the channel closed on {}", live.join(", "));
            self.engine.findings.report(Kind::Leak, message);
        }
    }

    /// Reads new requests, executes those that need not wait, and delivers replies.
    pub fn serve_channel(&mut self) {
        if self.resetting {
            return;
        }
        self.read_requests();
        while let Some(channel) = &mut self.channel {
            channel.paused_until.take_if(|end| *end <= self.engine.now);
            if channel.paused_until.is_some() {
                return;
            }
            let request = channel.requests.pop_front();
            self.deliver_replies();
            match request {
                Some(request) => self.serve(request),
                None => return,
            }
        }
    }

    /// The driver reuses its buffer after a time-out, so requests are copied at once.
    fn read_requests(&mut self) {
        let (Some(channel), engine) = (&mut self.channel, &mut self.engine) else {
            return;
        };
        while let Some(wqe) = channel.sq.pop(engine) {
            let len = total_length(&wqe.sges);
            let fits = len <= MAX_MESSAGE.into() && channel.requests.len() < MAX_QUEUED;
            match fits.then(|| engine.gather(DEVICE, &wqe.sges, 0, len as usize, LOCAL_READ)) {
                Some(Ok(request)) => channel.requests.push_back(request),
                _ => _ = channel.sq.complain(engine, "the request cannot be read"),
            }
        }
    }

    fn deliver_replies(&mut self) {
        let (Some(channel), engine) = (&mut self.channel, &mut self.engine) else {
            return;
        };
        while !channel.replies.is_empty()
            && let Some(wqe) = channel.rq.pop(engine)
            && let Some(reply) = channel.replies.pop_front()
        {
            let written = engine.scatter(DEVICE, &wqe.sges, 0, &reply, LOCAL_WRITE);
            if written.is_err() {
                channel.rq.complain(engine, "the reply cannot be written");
                continue;
            }
            let cqe = [0, 0, 0, wqe.position, 0, 0, reply.len() as u32];
            engine.complete(CQ, channel.rq.source, &cqe);
        }
    }

    fn serve(&mut self, bytes: Vec<u8>) {
        let mut record = Record {
            seq: self.trace.next_seq,
            ..Record::default()
        };
        self.engine.findings.seq = record.seq;
        let request = Request::new(&bytes);
        let periodic = request.command.is_periodic();
        if periodic {
            self.stats.periodic += 1;
        } else {
            self.stats.commands.bump(request.command.name);
        }
        let late = self
            .channel
            .as_mut()
            .and_then(|channel| channel.late.take_if(|_| !periodic));
        let reply = if late.is_some() {
            record.faults.push(CommandFault::Late.name());
            late
        } else {
            self.execute_with_faults(&request, &mut record)
        };
        if let (Some(channel), Some(reply)) = (&mut self.channel, reply)
            && channel.replies.len() < MAX_QUEUED
        {
            channel.replies.push_back(reply);
        }
        record.request = bytes;
        self.trace.push(record);
    }

    /// Returns the reply to deliver, if any.
    fn execute_with_faults(&mut self, request: &Request, record: &mut Record) -> Option<Vec<u8>> {
        let command = request.command;
        let faults = match self.channel.as_ref()?.silent && !command.is_periodic() {
            true => vec![CommandFault::Drop {
                execute: false,
                silence: true,
            }],
            false => self.faults.on_command(command),
        };
        record.faults = faults.iter().map(CommandFault::name).collect();
        record.executed = !faults.iter().any(CommandFault::prevents_execution);
        if faults.iter().any(|f| matches!(f, CommandFault::Event)) {
            self.notify_named_cq(request);
        }
        let mut reply = crate::command::empty_reply(request);
        if record.executed {
            record.error = self.execute(request, &mut reply).err();
            record.reply = Some(reply.clone());
        }

        let channel = self.channel.as_mut()?;
        let previous = channel.previous.entry(command.code).or_default();
        let good = record.reply.clone().filter(|_| record.error.is_none());
        let (mut dropped, mut late) = (false, false);
        for fault in &faults {
            fault.spoil(command, &mut reply, previous);
            match fault {
                CommandFault::Fail { status, .. } => {
                    let traced = record.reply.get_or_insert_with(|| reply.clone());
                    command
                        .reply_layout()
                        .set(traced, "status", (*status).into());
                }
                CommandFault::Delay(time) => channel.paused_until = Some(self.engine.now + *time),
                CommandFault::Drop { silence, .. } => {
                    dropped = true;
                    channel.silent |= silence;
                }
                CommandFault::Late => late = true,
                _ => {}
            }
        }
        if let Some(good) = good {
            *previous = good;
        }
        if late && !dropped {
            channel.late = Some(reply);
            return None;
        }
        (!dropped).then_some(reply)
    }
}
