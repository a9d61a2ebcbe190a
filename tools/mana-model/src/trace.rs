// SPDX-License-Identifier: MIT OR Apache-2.0

//! The record of every command. It is kept as raw bytes and decoded when someone asks.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::schema::{REPLY_HEADER_SIZE, Request};

const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Record {
    pub seq: u64,
    pub request: Vec<u8>,
    /// The reply before any fault spoiled it, if there was one.
    pub reply: Option<Vec<u8>>,
    pub executed: bool,
    pub faults: Vec<&'static str>,
    pub error: Option<String>,
}

impl Record {
    fn footprint(&self) -> usize {
        size_of::<Self>() + self.request.len() + self.reply.as_ref().map_or(0, Vec::len)
    }

    pub fn to_json(&self, adapter: usize) -> Value {
        let request = Request::new(&self.request);
        let (fields, kinds) = request.layout.decode(&self.request, 0);
        let layout = request.command.reply_layout();
        let reply = self.reply.as_deref();
        let (reply_fields, reply_kinds) = layout.decode(reply.unwrap_or(&[]), REPLY_HEADER_SIZE);
        json!({
            "adapter": adapter,
            "seq": self.seq,
            "name": request.command.name,
            "code": request.u32("code"),
            "periodic": request.command.is_periodic(),
            "request": fields,
            "kinds": kinds,
            "status": reply.and_then(|reply| layout.get(reply, "status")),
            "reply": reply_fields,
            "reply_kinds": reply_kinds,
            "executed": self.executed,
            "faults": self.faults,
            "error": self.error,
        })
    }
}

#[derive(Default)]
pub struct Trace {
    records: VecDeque<Record>,
    bytes: usize,
    pub next_seq: u64,
}

impl Trace {
    pub fn push(&mut self, record: Record) {
        self.next_seq += 1;
        self.bytes += record.footprint();
        self.records.push_back(record);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.records.pop_front()
        {
            self.bytes -= oldest.footprint();
        }
    }

    pub fn oldest_seq(&self) -> u64 {
        self.next_seq - self.records.len() as u64
    }

    pub fn since(&self, seq: u64) -> impl Iterator<Item = &Record> {
        let skipped = seq.min(self.next_seq).saturating_sub(self.oldest_seq());
        self.records.range(skipped as usize..)
    }
}
