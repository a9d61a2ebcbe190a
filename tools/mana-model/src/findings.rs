// SPDX-License-Identifier: MIT OR Apache-2.0

//! Things that a correct driver never does.

use serde_json::{Value, json};

/// A guest that misbehaves in a loop must not use up the host's memory.
const MAX_KEPT: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    BadHandle,
    Busy,
    Dangling,
    Leak,
    BadRequest,
    BadDoorbell,
    BadWqe,
    BadDma,
    Overflow,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::BadHandle => "bad_handle",
            Self::Busy => "busy",
            Self::Dangling => "dangling",
            Self::Leak => "leak",
            Self::BadRequest => "bad_request",
            Self::BadDoorbell => "bad_doorbell",
            Self::BadWqe => "bad_wqe",
            Self::BadDma => "bad_dma",
            Self::Overflow => "overflow",
        }
    }
}

#[derive(Default)]
pub struct Findings {
    list: Vec<Value>,
    /// The latest command, which places a finding in the trace.
    pub seq: u64,
}

impl Findings {
    pub fn report(&mut self, kind: Kind, message: impl Into<String>) {
        if self.list.len() < MAX_KEPT {
            let finding = json!({"kind": kind.name(), "message": message.into(), "seq": self.seq});
            self.list.push(finding);
        }
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn take(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.list)
    }
}
