// SPDX-License-Identifier: MIT OR Apache-2.0

//! The verbs of the control socket. Each checks all its arguments before it acts.

mod background;
mod inspect;
mod reach;

pub use background::Background;

use serde_json::{Value, json};

use crate::adapter::Adapter;
use crate::args::{Args, required};
use crate::channel;
use crate::engine::Stall;
use crate::queue::Event;
use crate::roce::Qp;

type Answer = Result<Value, String>;

fn done() -> Answer {
    Ok(json!({}))
}

impl Adapter {
    pub fn control(&mut self, index: usize, verb: &str, args: Args) -> Answer {
        match verb {
            "stats" => args.finish().map(|()| self.show_stats()),
            "objects" => args.finish().map(|()| self.show_objects()),
            "trace" => self.show_trace(index, args),
            "findings" => args
                .finish()
                .map(|()| json!({"findings": self.engine.findings.take()})),
            "fault" => self.faults.arm(args).map(|id| json!({"id": id})),
            "faults" => args.finish().map(|()| self.faults.to_json()),
            "clear" => args.finish().map(|()| self.clear()),
            "stall" => self.stall(args),
            "storm" => self.start_storm(args),
            "cqe" => self.forge_completion(args),
            "qp-fatal" => self.qp_fatal(args),
            "link" => self.link(args),
            "suspend" => args.finish().and_then(|()| self.announce(Event::Suspend)),
            "resume" => args.finish().and_then(|()| self.announce(Event::Resume)),
            "reset" => args.finish().and_then(|()| self.request_reset()),
            "set" => self.set(args),
            "scribble" => self.scribble(args),
            "checksum" => self.checksum(args),
            "reachable" => self.show_reachable(args),
            _ => Err(format!("unknown verb '{verb}'")),
        }
    }

    fn announce(&mut self, event: Event) -> Answer {
        self.channel.as_ref().ok_or("no driver is attached")?;
        self.engine.post_event(channel::EQ, event);
        done()
    }

    fn request_reset(&mut self) -> Answer {
        self.announce(Event::ResetRequest)?;
        self.resetting = true;
        // The driver waits for its Ethernet sends before it closes the channel.
        self.end_stalls();
        done()
    }

    fn clear(&mut self) -> Value {
        let faults = self.faults.to_json();
        self.faults.clear();
        self.background = Background::default();
        if let Some(channel) = &mut self.channel {
            (channel.silent, channel.late) = (false, None);
        }
        self.end_stalls();
        faults
    }

    fn stall(&mut self, mut args: Args) -> Answer {
        let queues = [
            ("all", Stall::AllQps),
            ("rc", Stall::Rc),
            ("uc", Stall::Uc),
            ("ud", Stall::Ud),
            ("eth", Stall::Ethernet),
            ("events", Stall::Events),
        ];
        let queue = args.choice("queue", &queues)?;
        let qp = args.number("qpn")?.map(Stall::Qp);
        let on = args.switch("state")?.unwrap_or(true);
        args.finish()?;
        if on {
            let stall = qp.or(queue).unwrap_or(Stall::AllQps);
            self.engine.stalls.insert(stall);
        } else {
            self.end_stalls();
        }
        done()
    }

    fn end_stalls(&mut self) {
        if std::mem::take(&mut self.engine.stalls).is_empty() {
            return;
        }
        self.objects
            .runnable
            .extend(self.objects.owners.values().copied());
        for eq in self.engine.eqs.keys().copied().collect::<Vec<_>>() {
            self.engine.flush_events(eq);
        }
    }

    fn forge_completion(&mut self, mut args: Args) -> Answer {
        let qpn = required("qpn", args.number("qpn")?)?;
        let send = required(
            "side",
            args.choice("side", &[("send", true), ("recv", false)])?,
        )?;
        let kind: u32 = required("type", args.within("type", 0..=0xff)?)?;
        let vendor: u32 = args.within("vendor", 0..=0x3ff)?.unwrap_or(0);
        let consume = args.switch("consume")?.unwrap_or(false);
        args.finish()?;
        let qp = self
            .objects
            .qps
            .get_mut(&qpn)
            .ok_or(format!("there is no QP {qpn}"))?;
        let (queue, cq) = match send {
            true => (&mut qp.sq, qp.parents.send_cq),
            false => (&mut qp.rq, qp.parents.recv_cq),
        };
        let mut words = [kind | vendor << 8, 0, 0, 0, 0];
        words[if send { 1 } else { 4 }] = queue.position();
        if consume {
            queue.pop(&mut self.engine).ok_or("no WQE is unread")?;
        }
        self.engine.complete(cq, queue.source, &words);
        done()
    }

    fn qp_fatal(&mut self, mut args: Args) -> Answer {
        let qpn = required("qpn", args.number("qpn")?)?;
        args.finish()?;
        if self.with_qp(qpn, Qp::fail_fatally).is_none() {
            let eq = self.fatal_eq().ok_or("there is no RDMA adapter")?;
            self.engine.post_event(eq, Event::QpFatal { qpn });
        }
        done()
    }

    fn fatal_eq(&self) -> Option<u32> {
        self.objects
            .adapters
            .values()
            .last()
            .map(|newest| newest.eq)
    }

    fn link(&mut self, mut args: Args) -> Answer {
        let up = required(
            "state",
            args.choice("state", &[("down", false), ("up", true)])?,
        )?;
        args.finish()?;
        self.announce(Event::Link { up })
            .inspect(|_| self.link_up = up)
    }

    fn set(&mut self, args: Args) -> Answer {
        let tells_driver = args.has("timeout_ms");
        self.engine.settings = self.engine.settings.with(args)?;
        if tells_driver && !self.resetting {
            let ms = self.engine.settings.timeout_ms as u32;
            self.engine.post_event(channel::EQ, Event::Timeout { ms });
        }
        Ok(self.engine.settings.to_json())
    }
}
