// SPDX-License-Identifier: GPL-2.0

//! Sending commands through `mana.ko`, one at a time.

use crate::{
    command::{
        Envelope,
        Progress,
        Purpose,
        ReplyHeader,
        RequestHeader, //
    },
    sys,
    Failure, //
};
use core::mem;
use kernel::{
    device::Device,
    prelude::*,
    sync::{
        aref::ARef,
        new_mutex,
        Mutex, //
    },
    types::Opaque, //
};
use rdma::to_result;
use zerocopy::Immutable;

const MAX_REPLY: usize = 512;
/// What `mana.ko` sets its time-out to while it resets the function.
const TIMEOUT_IN_RESET: u32 = 0;
/// What it sets it to once a command has timed out.
const TIMEOUT_AFTER_TIME_OUT: u32 = 1;

/// The buffers for commands. The channel carries one at a time, so one set is enough.
#[pin_data]
pub(crate) struct Mailbox {
    #[pin]
    sender: Mutex<Sender>,
    /// Not on the stack, because `mana.ko` may copy a late reply after the call has returned.
    /// Until `timed_out` is set, it belongs to the holder of `sender`, and then to `mana.ko`.
    #[pin]
    reply: Opaque<[u8; MAX_REPLY]>,
}

/// # Invariants
///
/// The pointers in `connection` are valid.
struct Sender {
    /// Under the lock that a command takes anyway, so that it need not enter the channel too.
    connection: Option<Connection>,
    /// A header, and room for the largest body.
    request: KVec<u8>,
    activity: u32,
    timed_out: bool,
    function: ARef<Device>,
}

#[derive(Clone, Copy)]
struct Connection {
    gc: *mut sys::gdma_context,
    timeout_ms: *const u32,
}

impl Connection {
    /// `mana.ko`'s time-out, which tells what has happened to other senders.
    ///
    /// # Safety
    ///
    /// The pointers must be valid.
    #[inline]
    unsafe fn timeout_ms(self) -> u32 {
        // SAFETY: `mana.ko` stores to it without a lock, as a whole word, so this is a `READ_ONCE`.
        // `atomic_load` would be a call to a C helper.
        unsafe { self.timeout_ms.read_volatile() }
    }
}

impl Sender {
    /// Fails if a reply cannot be trusted.
    #[inline]
    fn check_trusted(&mut self) -> Result {
        // SAFETY: Valid by the type invariant.
        let timeout_ms = unsafe { self.connection.ok_or(ENODEV)?.timeout_ms() };
        if !self.timed_out && timeout_ms > TIMEOUT_AFTER_TIME_OUT {
            return Ok(());
        }
        match timeout_ms {
            TIMEOUT_IN_RESET => self.timed_out = true,
            _ => self.note_time_out(),
        }
        Err(ETIMEDOUT)
    }

    #[cold]
    fn note_time_out(&mut self) {
        if !mem::replace(&mut self.timed_out, true) {
            dev_err!(
                self.function,
                "mana_ib: a command timed out; verbs fail until the function is reset or rebound\n"
            );
        }
    }

    /// Sends the command whose `length` bytes of body are in `request`. Success means that no
    /// command has timed out.
    ///
    /// # Safety
    ///
    /// `reply` must be the buffer of this sender's mailbox, with room for a header and
    /// `reply_length` bytes.
    unsafe fn exchange(
        &mut self,
        envelope: Envelope,
        length: usize,
        reply: *mut ReplyHeader,
        reply_length: usize,
    ) -> Result<Progress, Failure> {
        let connection = self.connection.ok_or(Failure::Refused(ENODEV))?;
        if let Err(error) = self.check_trusted() {
            // SAFETY: Valid by the type invariant.
            let is_resetting = unsafe { connection.timeout_ms() } == TIMEOUT_IN_RESET;
            if is_resetting || envelope.purpose != Purpose::Destroy {
                return Err(Failure::Refused(error));
            }
        }

        let header = envelope.header(length, reply_length, &mut self.activity);
        let length = length.saturating_add(size_of::<RequestHeader>());
        let request = self.request.get_mut(..length);
        let request = request.ok_or(Failure::Refused(EMSGSIZE))?;
        request[..size_of::<RequestHeader>()].copy_from_slice(header.as_bytes());

        // SAFETY: `gc` is valid by the type invariant, and each buffer has the size that is given
        // for it. `mana_hwc_send_request` reads the request only before it returns.
        let result = to_result(unsafe {
            sys::mana_gd_send_request(
                connection.gc,
                request.len() as u32,
                request.as_ptr().cast(),
                size_of::<ReplyHeader>().wrapping_add(reply_length) as u32,
                reply.cast(),
            )
        });
        if result == Err(ETIMEDOUT) {
            self.note_time_out();
        }
        self.check_trusted().map_err(Failure::Unknown)?;
        // SAFETY: The command has completed, so `mana.ko` has finished with the buffer.
        envelope.judge(&header, result, &unsafe { reply.read_unaligned() })
    }
}

impl Mailbox {
    pub(crate) fn new(max_request: u32, function: &Device) -> impl PinInit<Self, Error> + '_ {
        try_pin_init!(Self {
            sender <- new_mutex!(Sender {
                connection: None,
                request: KVec::zeroed(max_request as usize, GFP_KERNEL)?,
                activity: 0,
                timed_out: false,
                function: function.into(),
            }),
            reply: Opaque::zeroed(),
        })
    }

    /// # Safety
    ///
    /// `mana.ko` must keep the command channel of `info` until [`Self::disconnect`] has returned.
    pub(crate) unsafe fn connect(&self, info: &sys::gdma_rs_info) {
        self.sender.lock().connection = Some(Connection {
            gc: info.gc,
            timeout_ms: info.timeout_ms,
        });
    }

    /// Waits for the command in flight, and makes later ones fail with [`ENODEV`].
    pub(crate) fn disconnect(&self) {
        self.sender.lock().connection = None;
    }

    /// Whether a command is known to have timed out. Waits for the one in flight.
    pub(crate) fn has_timed_out(&self) -> bool {
        self.sender.lock().timed_out
    }

    /// Fails once any sender's command has timed out, since from then on a late reply can pose as
    /// the next command's.
    pub(crate) fn check_trusted(&self) -> Result {
        self.sender.lock().check_trusted()
    }

    /// Sends `body` as a command.
    #[inline]
    pub(crate) fn send<R: FromBytes>(
        &self,
        envelope: Envelope,
        body: &(impl IntoBytes + Immutable),
    ) -> Result<(Progress, R), Failure> {
        self.send_with(envelope, |buffer| {
            body.write_to_prefix(buffer).map_err(|_| EMSGSIZE)?;
            Ok(size_of_val(body))
        })
    }

    /// Sends the command whose body `fill` writes and measures.
    ///
    /// The part of the reply that firmware does not send is zero. For a create it has all bits set
    /// instead, which is the invalid handle, key or id.
    #[inline]
    pub(crate) fn send_with<R: FromBytes>(
        &self,
        envelope: Envelope,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<(Progress, R), Failure> {
        const_assert!(size_of::<ReplyHeader>() + size_of::<R>() <= MAX_REPLY);
        let header = self.reply.get().cast::<ReplyHeader>();
        let reply = header.wrapping_add(1).cast::<R>();
        let blank = match envelope.purpose {
            Purpose::Create => u8::MAX,
            Purpose::Request | Purpose::Destroy => 0,
        };

        let mut sender = self.sender.lock();
        let body = sender.request.get_mut(size_of::<RequestHeader>()..);
        let length = body
            .ok_or(EMSGSIZE)
            .and_then(fill)
            .map_err(Failure::Refused)?;
        // SAFETY: The buffer has room, as asserted, and the lock keeps our other senders from it.
        // `mana_hwc_handle_resp` copies a late reply to the buffer of the last sender, and
        // `exchange` sets `timed_out` if ours may get one. The buffer is then neither written nor
        // read. Any bytes make an `R`.
        unsafe {
            if !sender.timed_out {
                header.cast::<u8>().write_bytes(0, size_of::<ReplyHeader>());
                reply.cast::<u8>().write_bytes(blank, size_of::<R>());
            }
            let progress = sender.exchange(envelope, length, header, size_of::<R>())?;
            Ok((progress, reply.read_unaligned()))
        }
    }
}
