// SPDX-License-Identifier: MIT OR Apache-2.0

//! What can go wrong.

use std::fmt;

use crate::Errno;

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a verb failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No MANA device has this name.
    #[error("there is no MANA device called {0}")]
    NoDevice(String),
    /// The device is an adapter's raw Ethernet device, `manae_N`.
    #[error("this device carries raw Ethernet only; RDMA needs mana_N")]
    NotRdma,
    /// The kernel refused a request.
    #[error("cannot {verb}: {errno}")]
    Kernel {
        /// What was asked.
        verb: &'static str,
        /// The kernel's answer.
        errno: Errno,
    },
    /// Memory could not be mapped.
    #[error("cannot map memory: {0}")]
    Memory(#[from] Errno),
    /// An argument is beyond what the adapter can do.
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit {
        /// The argument.
        what: &'static str,
        /// Its value.
        value: u32,
        /// The largest value allowed.
        limit: u32,
    },
    /// The arguments do not go together.
    #[error("{0}")]
    Invalid(&'static str),
    /// The kernel does not advertise the RC extension.
    #[error("the kernel's mana_ib lacks fixed-size WQEs: they need Linux 7.4 or the Rust driver")]
    NoFixedWqes,
    /// A request was not posted. This is a [`PostError`] without its buffers.
    #[error("request {id}, at index {index} of its list, was not posted: {reason}")]
    Post {
        /// The request's place in its list.
        index: usize,
        /// The request's id.
        id: u64,
        /// Why it was refused.
        reason: Refusal,
    },
    /// The adapter overwrote entries that had not been polled. The completion queue is unusable.
    #[error("the completion queue overflowed")]
    Overrun,
    /// The adapter completed something that was not posted. The completion queue is unusable.
    #[error("a completion of QP {0} matches no request")]
    StrayCompletion(u32),
}

/// Names the verb in a kernel error.
pub(crate) fn failed(verb: &'static str) -> impl FnOnce(Errno) -> Error {
    move |errno| Error::Kernel { verb, errno }
}

pub(crate) fn check_limit(what: &'static str, value: u32, limit: u32) -> Result<()> {
    if value > limit {
        return Err(Error::Limit { what, value, limit });
    }
    Ok(())
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Poll for completions, and post it again.
    #[error("the queue is full")]
    QueueFull,
    /// It has more buffers than the queue pair, or a WQE of its kind, can hold.
    #[error("it has {count} SGEs, and the limit is {limit}")]
    TooManySges {
        /// How many buffers it has.
        count: usize,
        /// How many it may have.
        limit: usize,
    },
    /// Its buffers add up to more than a message can be.
    #[error("it is longer than 2 GiB")]
    TooLong,
    /// One of its buffers is registered in another protection domain.
    #[error("it has a buffer of another protection domain")]
    ForeignBuffer,
    /// The queue pair is not ready for it, or has failed.
    #[error("the queue pair's state does not allow it")]
    WrongState,
    /// It is a read on a UC queue pair.
    #[error("UC cannot read")]
    Unsupported,
}

/// A list that was posted only up to `index`.
#[derive(Debug)]
pub struct PostError<R> {
    /// The place in the list of the request that was refused. Those before it are posted.
    pub index: usize,
    /// That request's id.
    pub id: u64,
    /// Why it was refused.
    pub reason: Refusal,
    /// That request and all that follow it, with their buffers.
    pub unposted: Vec<R>,
}

impl<R> From<&PostError<R>> for Error {
    fn from(error: &PostError<R>) -> Self {
        let &PostError {
            index, id, reason, ..
        } = error;
        Self::Post { index, id, reason }
    }
}

impl<R> From<PostError<R>> for Error {
    fn from(error: PostError<R>) -> Self {
        Self::from(&error)
    }
}

impl<R> fmt::Display for PostError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(self).fmt(f)
    }
}

impl<R: fmt::Debug> std::error::Error for PostError<R> {}
