// SPDX-License-Identifier: MIT OR Apache-2.0

//! The files from which events are read.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::{FromBytes, IntoBytes};

use super::{Errno, Result};

/// A stream of [`AsyncEvent`](super::AsyncEvent)s or [`CompEvent`](super::CompEvent)s.
#[derive(Debug)]
pub struct EventFile<T> {
    fd: OwnedFd,
    event: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes> EventFile<T> {
    /// Takes the next event, or returns `None` if none comes within `timeout`.
    ///
    /// Fails with `EIO` once the device has gone and its last events have been taken.
    pub fn next(&self, timeout: Duration) -> Result<Option<T>> {
        let start = Instant::now();
        let mut event = T::new_zeroed();
        loop {
            match nix::unistd::read(&self.fd, event.as_mut_bytes()) {
                Ok(_) => return Ok(Some(event)),
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                Err(errno) => return Err(errno),
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                return Ok(None);
            };
            let millis = left.as_micros().div_ceil(1000);
            let wait = PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)], wait) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}

impl<T> From<OwnedFd> for EventFile<T> {
    fn from(fd: OwnedFd) -> Self {
        // Another thread may take an event between our `poll` and our `read`, which must not
        // block then. Setting this flag on an open descriptor cannot fail.
        let _ = fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
        Self {
            fd,
            event: PhantomData,
        }
    }
}

impl<T> AsFd for EventFile<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<T> AsRawFd for EventFile<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}
