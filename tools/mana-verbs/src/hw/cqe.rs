// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completion queue entries: 60 bytes of report, then the queue's id and the owner bits.

use super::{SEQUENCE_MASK, queue_block};
use crate::{CompletionKind, Status};

pub(super) const SIZE: usize = 64;

/// Which half of a QP an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// What an entry says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    /// UC has sent the next signaled request.
    Sent,
    /// The peer has acknowledged every packet up to and including `psn`. Answers a PSN doorbell.
    Acknowledged { psn: u32 },
    /// A message has arrived in the WQE at the free-running byte `position`.
    Received {
        kind: CompletionKind,
        len: u32,
        immediate: Option<u32>,
        position: u32,
    },
    /// The QP has stopped. On the send side, packets before `psn` succeeded.
    Failed { side: Side, code: u16, psn: u32 },
    /// Nothing that completes a request.
    Other,
}

/// A decoded entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cqe {
    /// Whether `block` is in the id space of SQs or of RQs.
    pub(crate) is_sq: bool,
    /// The [`queue_block`] of the QP.
    pub(crate) block: u32,
    pub(crate) report: Report,
}

impl Cqe {
    pub(super) fn decode(words: [u32; SIZE / 4]) -> Self {
        let words = words.map(u32::from_le);
        let id = words[15] & 0xff_ffff;
        let is_sq = words[15] & 1 << 24 != 0;
        let psn = words[2] & SEQUENCE_MASK;
        let received = |kind, immediate| Report::Received {
            kind,
            len: words[1],
            immediate,
            position: words[4],
        };
        // Subtype 1 is the responder among SQs, and the requester among RQs.
        let side = if is_sq == (id & 3 == 1) {
            Side::Receive
        } else {
            Side::Send
        };
        let is_ack = words[1] >> 29 == 0;
        let report = match words[0] & 0xff {
            1 if is_sq => Report::Sent,
            3 | 5 => received(CompletionKind::Receive, None),
            4 => received(CompletionKind::Receive, Some(words[3])),
            6 => received(CompletionKind::ReceiveWrite, Some(words[3])),
            7 if is_ack => Report::Acknowledged { psn },
            34 => Report::Failed {
                side,
                code: (words[0] >> 8 & 0x3ff) as u16,
                psn,
            },
            _ => Report::Other,
        };
        Self {
            is_sq,
            block: queue_block(id),
            report,
        }
    }
}

/// The verbs status of an error entry's code.
pub(crate) fn status_of(code: u16) -> Status {
    match code {
        0x005 | 0x102 | 0x10f => Status::LocalLength,
        0x109 | 0x201 | 0x205 | 0x209..=0x20b | 0x210 | 0x211 | 0x215..=0x217 => {
            Status::LocalQpOperation
        }
        0x143 | 0x1c3 | 0x202..=0x204 | 0x206..=0x208 | 0x220..=0x227 => Status::LocalProtection,
        0x1c7 => Status::Flushed,
        0x10b | 0x183 => Status::LocalAccess,
        0x003 => Status::RemoteInvalidRequest,
        0x043 | 0x083 | 0x0c3 | 0x162 => Status::RemoteAccess,
        0x161 | 0x163 => Status::RemoteOperation,
        0x1c6 => Status::RetriesExceeded,
        0x164 => Status::RnrRetriesExceeded,
        0x108 | 0x10a | 0x10c | 0x111 | 0x145 | 0x185 | 0x1c5 | 0x212..=0x214 | 0x218 => {
            Status::Fatal
        }
        _ => Status::General,
    }
}
