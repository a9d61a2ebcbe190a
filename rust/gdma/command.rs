// SPDX-License-Identifier: GPL-2.0

//! The commands of firmware, and deciding what a reply proves.

use crate::sys;
use core::mem::offset_of;
use kernel::prelude::*;
use zerocopy::Immutable;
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
    type Reply: FromBytes;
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
    pub(crate) purpose: Purpose,
}

impl Envelope {
    pub(crate) fn new<C: Command>(device: u32, purpose: Purpose) -> Self {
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

    /// `activity` is the last number that was given to a command, and is advanced if need be.
    pub(crate) fn header(
        &self,
        body: usize,
        reply_body: usize,
        activity: &mut u32,
    ) -> RequestHeader {
        *activity = activity.wrapping_add(self.echo.into());
        let message = |version, header: usize, body| MessageHeader {
            header_type: sys::GDMA_STANDARD_HEADER_TYPE,
            code: self.code,
            version,
            slot: 0,
            size: header.wrapping_add(body) as u32,
        };
        RequestHeader {
            request: message(self.version, size_of::<RequestHeader>(), body),
            reply: message(self.reply_version, size_of::<ReplyHeader>(), reply_body),
            device: self.device,
            activity: if self.echo { *activity } else { 0 },
        }
    }

    /// Judges a reply that came in time. `reply` is zero if `mana.ko` did not accept one.
    pub(crate) fn judge(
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
pub(crate) struct ReplyHeader {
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

#[cfg(CONFIG_KUNIT = "y")]
#[kunit_tests(mana_ib_gdma_command)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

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
            let sent = self.envelope.header(24, 16, &mut 6);
            self.envelope.judge(&sent, self.result, &reply)
        }
    }

    #[test]
    fn header_encoding() {
        let words: [u32; 10] = [0, 0x30008, 2, 64, 0, 0x30008, 3, 48, 0x10003, 7];
        let mut activity = 6;
        let envelope = Envelope {
            echo: true,
            ..CREATE
        };
        let header = envelope.header(24, 16, &mut activity);
        assert_eq!(header.as_bytes(), words.as_bytes());
        assert_eq!(CREATE.header(24, 16, &mut activity).activity, 0);
        assert_eq!(activity, 7);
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
