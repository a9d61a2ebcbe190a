// SPDX-License-Identifier: MIT OR Apache-2.0

//! Work requests and their completions.

use std::fmt;

use crate::Slice;

/// A place in a peer's memory, from its [`Slice::remote`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The address within the peer's region.
    pub address: u64,
    /// The region's remote key.
    pub key: u32,
}

/// What a [`SendRequest`] does. Immediate values are numbers in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Sends the buffers to the peer's next receive.
    Send,
    /// Sends, and puts a number in the peer's completion.
    SendWithImmediate(u32),
    /// Writes the buffers to the peer's memory.
    Write(RemoteAddress),
    /// Writes, and completes the peer's next receive with a number.
    WriteWithImmediate(RemoteAddress, u32),
    /// Fills the buffers from the peer's memory. RC only.
    Read(RemoteAddress),
}

impl Operation {
    pub(crate) fn completion_kind(self) -> CompletionKind {
        match self {
            Self::Send | Self::SendWithImmediate(_) => CompletionKind::Send,
            Self::Write(_) | Self::WriteWithImmediate(..) => CompletionKind::Write,
            Self::Read(_) => CompletionKind::Read,
        }
    }
}

/// A send, write or read.
#[derive(Debug)]
pub struct SendRequest<'pd> {
    /// Any number, which the completion repeats.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The local memory, one SGE each. There may be none.
    pub buffers: Vec<Slice<'pd>>,
    /// Whether success yields a completion. If not, the request keeps its place in the queue until
    /// a later one completes, and its buffers come back in [`Completion::unsignaled`].
    pub signaled: bool,
    /// Whether to wait for earlier reads to finish first.
    pub fence: bool,
    /// Whether to set the solicited-event bit for the peer.
    pub solicited: bool,
}

impl<'pd> SendRequest<'pd> {
    /// A signaled request.
    pub fn new(id: u64, operation: Operation, buffers: impl Into<Vec<Slice<'pd>>>) -> Self {
        Self {
            id,
            operation,
            buffers: buffers.into(),
            signaled: true,
            fence: false,
            solicited: false,
        }
    }
}

/// Room for one message from the peer.
#[derive(Debug)]
pub struct ReceiveRequest<'pd> {
    /// Any number, which the completion repeats.
    pub id: u64,
    /// Where the message goes, one SGE each. There may be none.
    pub buffers: Vec<Slice<'pd>>,
}

impl<'pd> ReceiveRequest<'pd> {
    /// A receive into `buffers`.
    pub fn new(id: u64, buffers: impl Into<Vec<Slice<'pd>>>) -> Self {
        let buffers = buffers.into();
        Self { id, buffers }
    }
}

/// The end of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<'pd> {
    /// The request's id.
    pub id: u64,
    /// The number of its queue pair.
    pub qp_number: u32,
    /// What kind of request it was.
    pub kind: CompletionKind,
    /// How it ended.
    pub status: Status,
    /// The adapter's own code for a failure, or 0.
    pub vendor_error: u16,
    /// How many bytes it moved, if it succeeded.
    pub byte_len: u32,
    /// The number that the peer sent along.
    pub immediate: Option<u32>,
    /// The request's buffers.
    pub buffers: Vec<Slice<'pd>>,
    /// The buffers of the unsignaled requests before it, which all succeeded, oldest first.
    pub unsignaled: Vec<Slice<'pd>>,
}

/// What a [`Completion`] completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompletionKind {
    /// A send.
    Send,
    /// A write.
    Write,
    /// A read.
    Read,
    /// A receive.
    Receive,
    /// A receive that the peer's write with an immediate used up. Its buffers are untouched.
    ReceiveWrite,
}

/// How a request ended. The numbers are those of `enum ibv_wc_status`.
///
/// After any failure the queue pair is in the error state, and its other requests are flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It succeeded.
    Success = 0,
    /// The message did not fit the buffers.
    LocalLength = 1,
    /// The adapter could not make sense of the request.
    LocalQpOperation = 2,
    /// A buffer's key or range is wrong.
    LocalProtection = 4,
    /// The queue pair failed first.
    Flushed = 5,
    /// A buffer's region lacks the right.
    LocalAccess = 8,
    /// A peer's request was invalid.
    RemoteInvalidRequest = 9,
    /// The remote key, range or right is wrong.
    RemoteAccess = 10,
    /// The peer could not carry out the request.
    RemoteOperation = 11,
    /// The peer did not answer.
    RetriesExceeded = 12,
    /// The peer had no receive posted.
    RnrRetriesExceeded = 13,
    /// The adapter is in a state that it should never reach.
    Fatal = 19,
    /// The adapter gave a code with no published meaning.
    General = 21,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::LocalLength => "local length error",
            Self::LocalQpOperation => "local QP operation error",
            Self::LocalProtection => "local protection error",
            Self::Flushed => "flushed",
            Self::LocalAccess => "local access error",
            Self::RemoteInvalidRequest => "remote invalid request",
            Self::RemoteAccess => "remote access error",
            Self::RemoteOperation => "remote operation error",
            Self::RetriesExceeded => "transport retries exceeded",
            Self::RnrRetriesExceeded => "receiver-not-ready retries exceeded",
            Self::Fatal => "fatal error",
            Self::General => "general error",
        })
    }
}
