// SPDX-License-Identifier: MIT OR Apache-2.0

//! Faults that a test arms on commands and packets.

use std::time::Duration;

use serde_json::{Value, json};

use crate::args::{Args, parse_number, required};
use crate::schema::{self, Command, REPLY_HEADER_SIZE};

const MAX_ARMED: usize = 1024;

#[derive(Clone)]
pub enum CommandFault {
    Fail {
        status: u32,
        execute: bool,
    },
    /// With `silence`, every later command is dropped too.
    Drop {
        execute: bool,
        silence: bool,
    },
    Delay(Duration),
    Late,
    Event,
    Truncate(usize),
    Garble {
        header: bool,
        body: bool,
        seed: u64,
    },
    /// With no value, the field gets the one that it last held.
    Override {
        field: String,
        value: Option<u64>,
    },
}

impl CommandFault {
    fn parse(args: &mut Args, commands: &[&'static Command]) -> Result<Self, String> {
        Ok(match required("action", args.text("action"))? {
            "fail" => Self::Fail {
                status: args.number("status")?.unwrap_or(1),
                execute: args.switch("execute")?.unwrap_or(false),
            },
            "drop" => Self::Drop {
                silence: args.switch("silence")?.unwrap_or(false),
                execute: args.switch("execute")?.unwrap_or(false),
            },
            "delay" => {
                let ms = required("ms", args.within("ms", 0..=3_600_000)?)?;
                Self::Delay(Duration::from_millis(ms))
            }
            "late" => Self::Late,
            "event" => Self::Event,
            "truncate" => Self::Truncate(args.number("bytes")?.unwrap_or(REPLY_HEADER_SIZE)),
            "garble" => {
                let all = (true, true);
                let parts = [
                    ("header", (true, false)),
                    ("body", (false, true)),
                    ("all", all),
                ];
                let (header, body) = args.choice("part", &parts)?.unwrap_or(all);
                let seed = args.number("seed")?.unwrap_or(1);
                Self::Garble { header, body, seed }
            }
            "override" => {
                let field = required("field", args.text("field"))?.to_owned();
                if !commands
                    .iter()
                    .any(|c| c.reply_layout().find(&field).is_some())
                {
                    return Err(format!("field: the reply has no '{field}'"));
                }
                let value = match required("value", args.text("value"))? {
                    "previous" => None,
                    text => Some(parse_number("value", text)?),
                };
                Self::Override { field, value }
            }
            other => return Err(format!("action: commands have no '{other}' fault")),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Fail { .. } => "fail",
            Self::Drop { .. } => "drop",
            Self::Delay(_) => "delay",
            Self::Late => "late",
            Self::Event => "event",
            Self::Truncate(_) => "truncate",
            Self::Garble { .. } => "garble",
            Self::Override { .. } => "override",
        }
    }

    pub fn prevents_execution(&self) -> bool {
        matches!(
            self,
            Self::Fail { execute: false, .. } | Self::Drop { execute: false, .. }
        )
    }

    /// Changes a reply on its way to the driver. `previous` is the command's last good reply.
    pub fn spoil(&self, command: &Command, reply: &mut Vec<u8>, previous: &[u8]) {
        let layout = command.reply_layout();
        match self {
            Self::Fail { status, .. } => {
                reply
                    .iter_mut()
                    .skip(REPLY_HEADER_SIZE)
                    .for_each(|b| *b = 0);
                layout.set(reply, "status", (*status).into());
            }
            Self::Truncate(bytes) => {
                reply.truncate(*bytes);
                let size = reply.len() as u64;
                layout.set(reply, "size", size);
            }
            Self::Garble { header, body, seed } => {
                let kept = ["status", "msg_id"].map(|name| (name, layout.get(reply, name)));
                let mut noise = fastrand::Rng::with_seed(*seed);
                for (at, byte) in reply.iter_mut().enumerate() {
                    let garbled = if at < REPLY_HEADER_SIZE { header } else { body };
                    if *garbled {
                        *byte ^= noise.u8(1..);
                    }
                }
                for (name, value) in kept {
                    layout.set(reply, name, value.unwrap_or(0));
                }
            }
            Self::Override { field, value } => {
                let value = value.or(layout.get(previous, field));
                layout.set(reply, field, value.unwrap_or(0));
            }
            Self::Drop { .. } | Self::Delay(_) | Self::Late | Self::Event => {}
        }
    }
}

#[derive(Clone, Copy)]
pub enum PacketFault {
    Drop,
    Reorder,
    Duplicate,
    Corrupt,
}

enum Effect {
    Command(Vec<&'static Command>, CommandFault),
    Packet { roce_only: bool, fault: PacketFault },
}

impl Effect {
    fn parse(args: &mut Args) -> Result<Self, String> {
        if let Some(roce_only) = args.choice("packet", &[("roce", true), ("any", false)])? {
            let actions = [
                ("drop", PacketFault::Drop),
                ("reorder", PacketFault::Reorder),
                ("duplicate", PacketFault::Duplicate),
                ("corrupt", PacketFault::Corrupt),
            ];
            let fault = required("action", args.choice("action", &actions)?)?;
            return Ok(Self::Packet { roce_only, fault });
        }
        let commands: Vec<_> = match required("command= or packet", args.text("command"))? {
            "any" => schema::commands().filter(|c| !c.is_periodic()).collect(),
            names => names
                .split(',')
                .map(schema::by_name)
                .collect::<Result<_, _>>()?,
        };
        let fault = CommandFault::parse(args, &commands)?;
        Ok(Self::Command(commands, fault))
    }
}

/// Which of the matching commands or packets a fault hits.
struct Schedule {
    nth: u64,
    every: u64,
    count: u64,
    seen: u64,
    fired: u64,
}

impl Schedule {
    fn fires(&mut self) -> bool {
        self.seen += 1;
        let after = self.seen.checked_sub(self.nth);
        let fires = self.fired < self.count && after.is_some_and(|n| n.is_multiple_of(self.every));
        self.fired += u64::from(fires);
        fires
    }
}

#[derive(Default)]
pub struct Faults {
    armed: Vec<(u64, Schedule, Effect)>,
    last_id: u64,
    pub fired: u64,
}

impl Faults {
    pub fn arm(&mut self, mut args: Args) -> Result<u64, String> {
        let effect = Effect::parse(&mut args)?;
        let schedule = Schedule {
            nth: args.within("nth", 1..=u64::MAX)?.unwrap_or(1),
            every: args.within("every", 1..=u64::MAX)?.unwrap_or(1),
            count: args.count("count")?.unwrap_or(1),
            seen: 0,
            fired: 0,
        };
        args.finish()?;
        if self.armed.len() == MAX_ARMED {
            return Err(format!("{MAX_ARMED} faults are armed; clear them first"));
        }
        self.last_id += 1;
        self.armed.push((self.last_id, schedule, effect));
        Ok(self.last_id)
    }

    pub fn clear(&mut self) {
        self.armed.clear();
    }

    pub fn to_json(&self) -> Value {
        let list = self.armed.iter();
        let list = list.map(|(id, s, _)| json!({"id": id, "seen": s.seen, "fired": s.fired}));
        json!({"faults": list.collect::<Value>()})
    }

    fn hits<T>(&mut self, matching: impl Fn(&Effect) -> Option<T>) -> Vec<T> {
        let hits: Vec<T> = self
            .armed
            .iter_mut()
            .filter_map(|(_, schedule, effect)| matching(effect).filter(|_| schedule.fires()))
            .collect();
        self.fired += hits.len() as u64;
        hits
    }

    pub fn on_command(&mut self, command: &Command) -> Vec<CommandFault> {
        self.hits(|effect| match effect {
            Effect::Command(names, fault) if names.iter().any(|c| c.code == command.code) => {
                Some(fault.clone())
            }
            _ => None,
        })
    }

    pub fn on_packet(&mut self, roce: bool) -> Option<PacketFault> {
        let hits = self.hits(|effect| match effect {
            Effect::Packet { roce_only, fault } if roce || !roce_only => Some(*fault),
            _ => None,
        });
        hits.first().copied()
    }
}
