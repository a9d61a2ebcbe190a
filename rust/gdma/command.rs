// SPDX-License-Identifier: GPL-2.0

//! Sending commands to firmware, and deciding what a reply proves.

use crate::{
    channel::{
        Channel,
        Entered, //
    },
    sys, //
};
use core::mem::offset_of;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_mutex,
        Mutex, //
    },
    types::Opaque, //
};
use zerocopy::{
    FromZeros,
    Immutable, //
};
use zerocopy_derive::Immutable;

/// The body of a firmware command: all that follows the common header.
pub trait Command: IntoBytes + Immutable {
    /// The message type.
    const CODE: u32;
    /// Who handles it.
    const RECIPIENT: Recipient;
    /// The version of the request's layout.
    const VERSION: u16 = 1;
    /// The version of the reply's layout.
    const REPLY_VERSION: u16 = 1;
    /// The body of the reply.
    type Reply: FromBytes + IntoBytes;
}

/// The part of firmware that handles a command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recipient {
    /// The PCI function as a whole.
    Function,
    /// The sender's own device.
    Device,
    /// The same, for commands whose replies are known to echo an activity number.
    DeviceWithEcho,
}

/// Why a command gave no result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// It had no effect: firmware said so, or it was not sent.
    Refused(Error),
    /// It may or may not have had its effect.
    Unknown(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(error) | Failure::Unknown(error)) = failure;
        error
    }
}

/// How far a successful command has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Progress {
    Done,
    /// Firmware expects more of a page list.
    MoreEntries,
}

/// What sending a command is for, which decides how strictly it is treated.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// The reply may be short, as from older firmware.
    Request,
    /// The reply must be whole.
    Create,
    /// Worth sending even if the reply cannot be trusted, since it may stop DMA.
    Destroy,
}

/// What goes into the header of a command.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    code: u32,
    version: u16,
    reply_version: u16,
    device: u32,
    echo: bool,
    purpose: Purpose,
}

impl Envelope {
    pub(crate) fn new<C: Command>(device: u32, purpose: Purpose) -> Self {
        const_assert!(size_of::<ReplyHeader>() + size_of::<C::Reply>() <= MAX_REPLY);
        Self {
            code: C::CODE,
            version: C::VERSION,
            reply_version: C::REPLY_VERSION,
            device: match C::RECIPIENT {
                Recipient::Function => 0,
                Recipient::Device | Recipient::DeviceWithEcho => device,
            },
            echo: C::RECIPIENT == Recipient::DeviceWithEcho,
            purpose,
        }
    }

    fn header(&self, body: usize, reply_body: usize, activity: u32) -> RequestHeader {
        let message = |version, size: usize| MessageHeader {
            header_type: sys::GDMA_STANDARD_HEADER_TYPE,
            code: self.code,
            version,
            slot: 0,
            size: size as u32,
        };
        RequestHeader {
            request: message(self.version, size_of::<RequestHeader>() + body),
            reply: message(self.reply_version, size_of::<ReplyHeader>() + reply_body),
            device: self.device,
            activity,
        }
    }

    /// Judges a reply that came in time. `reply` is zero if `mana.ko` did not accept one.
    fn judge(
        &self,
        sent: &RequestHeader,
        result: Result,
        reply: &ReplyHeader,
    ) -> Result<Progress, Failure> {
        // Only the Ethernet device is known to fill in the header of a reply.
        let is_blank = !self.echo && (reply.message.code, reply.message.size) == (0, 0);
        let has_our_type = is_blank || reply.message.code == self.code;
        let progress = match reply.status {
            0 => Progress::Done,
            sys::GDMA_STATUS_MORE_ENTRIES => Progress::MoreEntries,
            _ if has_our_type => {
                return Err(Failure::Refused(result.err().unwrap_or(EPROTO)));
            }
            _ => return Err(Failure::Unknown(EPROTO)),
        };
        result.map_err(Failure::Unknown)?;
        let is_ours = has_our_type
            && (!self.echo || (reply.device, reply.activity) == (sent.device, sent.activity));
        let is_whole =
            is_blank || self.purpose != Purpose::Create || reply.message.size >= sent.reply.size;
        if is_ours && is_whole {
            Ok(progress)
        } else {
            Err(Failure::Unknown(EPROTO))
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    header_type: u32,
    code: u32,
    version: u16,
    slot: u16,
    size: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RequestHeader {
    request: MessageHeader,
    reply: MessageHeader,
    device: u32,
    activity: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct ReplyHeader {
    message: MessageHeader,
    device: u32,
    activity: u32,
    status: u32,
    reserved: u32,
}

static_assert!(size_of::<RequestHeader>() == size_of::<sys::gdma_req_hdr>());
static_assert!(offset_of!(RequestHeader, device) == offset_of!(sys::gdma_req_hdr, dev_id));
static_assert!(size_of::<ReplyHeader>() == size_of::<sys::gdma_resp_hdr>());
static_assert!(offset_of!(ReplyHeader, status) == offset_of!(sys::gdma_resp_hdr, status));

const MAX_REPLY: usize = 512;

/// The buffers for commands. The channel carries one at a time, so one set is enough.
#[pin_data]
pub(crate) struct Mailbox {
    #[pin]
    sender: Mutex<Sender>,
    /// Not on the stack, because `mana.ko` may copy a late reply after the call has returned.
    #[pin]
    reply: Opaque<[u8; MAX_REPLY]>,
    timed_out: Atomic<bool>,
}

struct Sender {
    request: KVec<u8>,
    activity: u32,
}

impl Mailbox {
    pub(crate) fn new(max_request: u32) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            sender <- new_mutex!(Sender {
                request: KVec::zeroed(max_request as usize, GFP_KERNEL)?,
                activity: 0,
            }),
            reply: Opaque::zeroed(),
            timed_out: Atomic::new(false),
        })
    }

    /// Whether a command is known to have timed out.
    pub(crate) fn has_timed_out(&self) -> bool {
        self.timed_out.load(Relaxed)
    }
}

impl Entered<'_> {
    fn timeout_ms(&self) -> u32 {
        // SAFETY: The channel is open.
        unsafe { sys::gdma_rs_timeout_ms(self.info.gc) }
    }
}

impl Channel {
    /// Fails once any sender's command has timed out, since from then on a late reply can pose as
    /// the next command's.
    pub(crate) fn check_trusted(&self, entered: &Entered<'_>) -> Result {
        match entered.timeout_ms() {
            // `mana.ko` is resetting the function.
            0 => self.mailbox.timed_out.store(true, Relaxed),
            // It waits only this long after a time-out.
            1 => self.note_time_out(),
            _ => {}
        }
        if self.mailbox.has_timed_out() {
            return Err(ETIMEDOUT);
        }
        Ok(())
    }

    fn note_time_out(&self) {
        if !self.mailbox.timed_out.xchg(true, Relaxed) {
            dev_err!(
                self.parent,
                "mana_ib: a command timed out; verbs fail until the function is reset or rebound\n"
            );
        }
    }

    /// Sends `body` as a command.
    pub(crate) fn send(
        &self,
        envelope: Envelope,
        body: &[u8],
        reply: &mut [u8],
    ) -> Result<Progress, Failure> {
        let fill = |buffer: &mut [u8]| {
            let buffer = buffer.get_mut(..body.len()).ok_or(EMSGSIZE)?;
            buffer.copy_from_slice(body);
            Ok(body.len())
        };
        self.send_with(envelope, fill, reply)
    }

    /// Sends the command whose body `fill` writes and measures.
    ///
    /// The part of `reply` that firmware does not send keeps its contents.
    pub(crate) fn send_with(
        &self,
        envelope: Envelope,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
        reply: &mut [u8],
    ) -> Result<Progress, Failure> {
        let entered = self.enter().map_err(Failure::Refused)?;
        let mut sender = self.mailbox.sender.lock();
        if let Err(error) = self.check_trusted(&entered) {
            if envelope.purpose != Purpose::Destroy || entered.timeout_ms() == 0 {
                return Err(Failure::Refused(error));
            }
        }

        let activity = if envelope.echo {
            sender.activity = sender.activity.wrapping_add(1);
            sender.activity
        } else {
            0
        };
        let (head, body) = sender
            .request
            .split_at_mut_checked(size_of::<RequestHeader>())
            .ok_or(Failure::Refused(EMSGSIZE))?;
        let length = fill(body).map_err(Failure::Refused)?;
        if length > body.len() || size_of::<ReplyHeader>() + reply.len() > MAX_REPLY {
            return Err(Failure::Refused(EMSGSIZE));
        }
        let header = envelope.header(length, reply.len(), activity);
        head.copy_from_slice(header.as_bytes());

        let mut reply_header = ReplyHeader::new_zeroed();
        let shared_header = self.mailbox.reply.get().cast::<u8>();
        let shared_body = shared_header.wrapping_add(size_of::<ReplyHeader>());
        // SAFETY: The channel is open, and both sizes were checked against their buffers. The lock
        // keeps other senders from the reply buffer. After a time-out a late reply may be written
        // to it at any moment, so it is then left to `mana.ko`.
        let result = to_result(unsafe {
            if !self.mailbox.has_timed_out() {
                shared_header.write_bytes(0, size_of::<ReplyHeader>());
                shared_body.copy_from_nonoverlapping(reply.as_ptr(), reply.len());
            }
            sys::mana_gd_send_request(
                entered.info.gc,
                header.request.size,
                sender.request.as_ptr().cast(),
                header.reply.size,
                shared_header.cast(),
            )
        });
        if result == Err(ETIMEDOUT) {
            self.note_time_out();
        }
        self.check_trusted(&entered).map_err(Failure::Unknown)?;

        // SAFETY: The command has completed, so the buffer is ours while the lock is held.
        unsafe {
            let header = reply_header.as_mut_bytes();
            shared_header.copy_to_nonoverlapping(header.as_mut_ptr(), header.len());
            shared_body.copy_to_nonoverlapping(reply.as_mut_ptr(), reply.len());
        }
        envelope.judge(&header, result, &reply_header)
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_command)]
mod tests {
    use super::*;

    const CREATE: Envelope = Envelope {
        code: 0x30008,
        version: 2,
        reply_version: 3,
        device: 0x10003,
        echo: false,
        purpose: Purpose::Create,
    };

    struct Case {
        envelope: Envelope,
        result: Result,
        code: u32,
        size: u32,
        status: u32,
    }

    const GOOD: Case = Case {
        envelope: CREATE,
        result: Ok(()),
        code: 0x30008,
        size: 48,
        status: 0,
    };
    const UNKNOWN: Result<Progress, Failure> = Err(Failure::Unknown(EPROTO));

    impl Case {
        fn judge(self) -> Result<Progress, Failure> {
            let mut reply = ReplyHeader::new_zeroed();
            reply.message.code = self.code;
            reply.message.size = self.size;
            reply.status = self.status;
            let sent = self.envelope.header(24, 16, 7);
            self.envelope.judge(&sent, self.result, &reply)
        }
    }

    #[test]
    fn header_encoding() {
        let words: [u32; 10] = [0, 0x30008, 2, 64, 0, 0x30008, 3, 48, 0x10003, 7];
        assert_eq!(CREATE.header(24, 16, 7).as_bytes(), words.as_bytes());
    }

    #[test]
    fn only_a_whole_matching_reply_is_success() {
        assert_eq!(GOOD.judge(), Ok(Progress::Done));
        assert_eq!(
            Case {
                status: 0x105,
                ..GOOD
            }
            .judge(),
            Ok(Progress::MoreEntries)
        );
        assert_eq!(Case { code: 31, ..GOOD }.judge(), UNKNOWN);
        assert_eq!(Case { size: 47, ..GOOD }.judge(), UNKNOWN);
        let envelope = Envelope {
            echo: true,
            ..CREATE
        };
        assert_eq!(Case { envelope, ..GOOD }.judge(), UNKNOWN);
    }

    #[test]
    fn a_header_may_be_left_blank() {
        assert_eq!(
            Case {
                code: 0,
                size: 0,
                ..GOOD
            }
            .judge(),
            Ok(Progress::Done)
        );
    }

    #[test]
    fn a_query_may_get_a_short_reply() {
        let envelope = Envelope {
            purpose: Purpose::Request,
            ..CREATE
        };
        assert_eq!(
            Case {
                envelope,
                size: 40,
                ..GOOD
            }
            .judge(),
            Ok(Progress::Done)
        );
    }

    #[test]
    fn only_a_status_for_this_command_is_a_refusal() {
        let result = Err(EPROTO);
        let refused = Err(Failure::Refused(EPROTO));
        assert_eq!(
            Case {
                result,
                status: 1,
                ..GOOD
            }
            .judge(),
            refused
        );
        assert_eq!(
            Case {
                result,
                status: 1,
                code: 31,
                ..GOOD
            }
            .judge(),
            UNKNOWN
        );
        assert_eq!(
            Case {
                result,
                code: 0,
                size: 0,
                ..GOOD
            }
            .judge(),
            UNKNOWN
        );
    }
}
