// SPDX-License-Identifier: MIT OR Apache-2.0

//! The layout of every command, as tables. Handlers, the trace and faults all go through them, so
//! a field has one name everywhere.

/// Builds a field list from `name: bytes`, with an optional `as` format or `is` kind.
macro_rules! fields {
    ($($name:ident: $size:literal $(as $format:ident)? $(is $kind:ident)?),* $(,)?) => {
        &[$($crate::schema::Field {
            $(format: $crate::schema::Format::$format,)?
            $(kind: Some(stringify!($kind)),)?
            ..$crate::schema::Field::number(stringify!($name), $size)
        }),*]
    };
}

mod ethernet;
mod gdma;
mod rdma;

use serde_json::{Map, Value};

use crate::bytes;

pub const REPLY_HEADER_SIZE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Number,
    Hex,
    /// Numbers that fill the rest of the message.
    List,
}

pub struct Field {
    pub name: &'static str,
    pub size: usize,
    pub format: Format,
    /// The space of names that the value comes from, if it differs between runs.
    pub kind: Option<&'static str>,
}

impl Field {
    const fn number(name: &'static str, size: usize) -> Self {
        Self {
            name,
            size,
            format: Format::Number,
            kind: None,
        }
    }
}

pub type Fields = &'static [Field];

/// The `dev_id` that a command must carry.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Function,
    AnyDevice,
    Ethernet,
    Rdma,
}

pub struct Command {
    pub code: u32,
    pub name: &'static str,
    pub target: Target,
    request: Fields,
    reply: Fields,
}

impl Command {
    const fn new(
        code: u32,
        name: &'static str,
        target: Target,
        request: Fields,
        reply: Fields,
    ) -> Self {
        Self {
            code,
            name,
            target,
            request,
            reply,
        }
    }

    /// `mana.ko` sends this one on a timer, whatever a test is doing.
    pub fn is_periodic(&self) -> bool {
        self.name == "query_gf_stat"
    }

    pub fn reply_layout(&self) -> Layout {
        Layout {
            header: REPLY_HEADER,
            body: self.reply,
        }
    }
}

const REQUEST_HEADER: Fields = fields![
    hdr_type: 4, code: 4, version: 2, msg_id: 2, size: 4,
    reply_hdr_type: 4, reply_type: 4, reply_version: 2, reply_msg_id: 2, reply_size: 4,
    dev_type: 2, dev_instance: 2, activity_id: 4 is volatile,
];

const REPLY_HEADER: Fields = fields![
    hdr_type: 4, type: 4, version: 2, msg_id: 2, size: 4,
    dev_type: 2, dev_instance: 2, activity_id: 4, status: 4, hdr_reserved: 4,
];

static UNKNOWN: Command = Command::new(0, "unknown", Target::AnyDevice, &[], &[]);

pub fn commands() -> impl Iterator<Item = &'static Command> {
    gdma::COMMANDS
        .iter()
        .chain(ethernet::COMMANDS)
        .chain(rdma::COMMANDS)
}

pub fn by_name(name: &str) -> Result<&'static Command, String> {
    commands()
        .chain([&UNKNOWN])
        .find(|command| command.name == name)
        .ok_or_else(|| format!("no command is named '{name}'"))
}

#[derive(Clone, Copy)]
pub struct Layout {
    header: Fields,
    body: Fields,
}

impl Layout {
    fn offsets(self) -> impl Iterator<Item = (usize, &'static Field)> {
        self.header.iter().chain(self.body).scan(0, |next, field| {
            *next += field.size;
            Some((*next - field.size, field))
        })
    }

    pub fn find(self, name: &str) -> Option<(usize, &'static Field)> {
        self.offsets().find(|(_, field)| field.name == name)
    }

    /// The size with an empty list.
    pub fn size(self) -> usize {
        let fixed = self.offsets().filter(|(_, f)| f.format != Format::List);
        fixed.map(|(_, field)| field.size).sum()
    }

    pub fn get(self, message: &[u8], name: &str) -> Option<u64> {
        let (at, field) = self.find(name)?;
        Some(bytes::le(message, at, field.size))
    }

    pub fn set(self, message: &mut [u8], name: &str, value: u64) {
        if let Some((at, field)) = self.find(name) {
            bytes::put_le(message, at, field.size, value);
        }
    }

    /// The values of the fields from byte `start` on, and the kinds of those that have one.
    pub fn decode(self, message: &[u8], start: usize) -> (Value, Value) {
        let (mut values, mut kinds) = (Map::new(), Map::new());
        let mut end = 0;
        for (at, field) in self.offsets() {
            let is_list = field.format == Format::List;
            let len = message.len().saturating_sub(at) / field.size * field.size;
            let raw = bytes::slice(message, at, if is_list { len } else { field.size });
            end = at + raw.len();
            if at < start || (raw.is_empty() && !is_list) {
                continue;
            }
            let number = |raw| bytes::le(raw, 0, field.size);
            let value = match field.format {
                Format::Number => number(raw).into(),
                Format::Hex => hex::encode(raw).into(),
                Format::List => raw.chunks(field.size).map(number).collect(),
            };
            values.insert(field.name.into(), value);
            if let Some(kind) = field.kind {
                kinds.insert(field.name.into(), kind.into());
            }
        }
        if end < message.len() {
            values.insert("trailing".into(), hex::encode(&message[end..]).into());
        }
        (values.into(), kinds.into())
    }
}

/// A message from the driver. Fields that it is too short to hold read as zero.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub command: &'static Command,
    pub layout: Layout,
    pub bytes: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let code = bytes::le32(bytes, 4);
        let command = commands().find(|command| command.code == code);
        let command = command.unwrap_or(&UNKNOWN);
        let body = match command.name {
            "create_mr" => gdma::create_mr_fields(bytes),
            _ => command.request,
        };
        let header = REQUEST_HEADER;
        Self {
            command,
            layout: Layout { header, body },
            bytes,
        }
    }

    /// The message from the field `name` on.
    pub fn from(&self, name: &str) -> &'a [u8] {
        let at = self.layout.find(name).map(|(at, _)| at);
        debug_assert!(at.is_some(), "{} has no {name}", self.command.name);
        bytes::slice(self.bytes, at.unwrap_or(usize::MAX), usize::MAX)
    }

    pub fn u64(&self, name: &str) -> u64 {
        let value = self.layout.get(self.bytes, name);
        debug_assert!(value.is_some(), "{} has no {name}", self.command.name);
        value.unwrap_or(0)
    }

    pub fn u32(&self, name: &str) -> u32 {
        self.u64(name) as u32
    }

    pub fn list(&self, name: &str) -> impl ExactSizeIterator<Item = u64> + use<'a> {
        self.from(name).chunks_exact(8).map(|x| bytes::le(x, 0, 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_those_of_the_published_structures() {
        let sizes = [
            ("verify_driver_version", 640, 72),
            ("create_queue", 96, 36),
            ("create_dma_region", 64, 40),
            ("create_mr", 88, 48),
            ("query_dev_config", 88, 80),
            ("create_wq_obj", 96, 56),
            ("config_vport_rx", 120, 40),
            ("get_adapter_cap", 40, 112),
            ("create_rc_qp", 160, 64),
            ("create_uc_qp", 128, 56),
            ("create_ud_qp", 112, 48),
            ("set_qp_state", 184, 32),
            ("query_vf_counters", 48, 304),
        ];
        for (name, request, reply) in sizes {
            let command = by_name(name).unwrap();
            let header = [[0; 4], command.code.to_le_bytes()].concat();
            assert_eq!(Request::new(&header).layout.size(), request, "{name}");
            assert_eq!(command.reply_layout().size(), reply, "{name}");
        }
    }

    #[test]
    fn changing_any_byte_changes_the_decoded_request() {
        for command in commands() {
            let mut message = vec![0; 701];
            bytes::put(&mut message, 4, &command.code.to_le_bytes());
            let layout = Request::new(&message).layout;
            let plain = layout.decode(&message, 0);
            for at in 0..message.len() {
                message[at] ^= 0x80;
                assert_ne!(layout.decode(&message, 0), plain, "{} {at}", command.name);
                message[at] ^= 0x80;
            }
        }
    }
}
