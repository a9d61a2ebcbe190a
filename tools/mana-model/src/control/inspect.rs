// SPDX-License-Identifier: MIT OR Apache-2.0

//! The verbs that only look.

use serde_json::{Map, Value, json};

use super::Answer;
use crate::adapter::Adapter;
use crate::args::Args;
use crate::engine::Counters;
use crate::ethernet::{Port, WqObject};
use crate::queue::{Cq, CqOwner, Source};
use crate::roce::{Qp, State};
use crate::schema::{self, Request};

const DOORBELLS: &[&str] = &[
    "sq", "rq", "psn", "cq", "eq", "eth_sq", "eth_rq", "eth_cq", "channel",
];
const FRAMES: &[&str] = &["in", "out", "roce_in", "roce_out", "dropped"];

fn object<'a, T: Into<Value>>(pairs: impl IntoIterator<Item = (&'a str, T)>) -> Value {
    let pairs = pairs
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()));
    pairs.collect::<Map<_, _>>().into()
}

fn all_of(counters: &Counters, names: &[&str]) -> Value {
    object(names.iter().map(|name| (*name, counters.get(name))))
}

fn show_qp(handle: u64, qp: &Qp) -> Value {
    let state = match qp.state {
        State::Error => "err".into(),
        state => format!("{state:?}").to_lowercase(),
    };
    json!({
        "qpn": qp.qpn,
        "type": format!("{:?}", qp.transport).to_lowercase(),
        "state": state,
        "handle": handle,
        "sq_id": qp.sq.source.id(),
        "send_cq": qp.parents.send_cq,
        "recv_cq": qp.parents.recv_cq,
        "doorbell": qp.doorbell,
        "sq_pending": qp.sq.pending(),
        "rq_pending": qp.rq.pending(),
        "last_psn": qp.last_psn,
    })
}

fn show_cq((id, cq): (&u32, &Cq)) -> Value {
    json!({
        "id": id,
        "eq": cq.eq,
        "entries": cq.ring.entries,
        "produced": cq.ring.produced,
        "armed": cq.armed,
        "doorbell": cq.doorbell,
        "raw": cq.owner == CqOwner::Ethernet,
    })
}

fn show_wq((handle, wq): (&u64, &WqObject)) -> Value {
    json!({
        "handle": handle,
        "id": wq.queue.source.id(),
        "type": if matches!(wq.queue.source, Source::Sq(_)) { "sq" } else { "rq" },
        "cq": wq.cq,
        "port": wq.port,
        "packets": wq.packets,
    })
}

fn show_port(port: &Port) -> Value {
    json!({
        "mac": port.mac.map(|byte| format!("{byte:02x}")).join(":"),
        "pd_id": port.user.map(|(pd_id, _)| pd_id),
        "doorbell": port.user.map(|(_, doorbell)| doorbell),
        "rx_enabled": port.rx_enabled,
        "rss_enabled": port.rss_enabled,
        "default_wq": port.default_wq,
        "table": port.table,
        "hash_key": hex::encode(port.hash_key),
    })
}

impl Adapter {
    pub(super) fn show_stats(&self) -> Value {
        let stats = &self.stats;
        json!({
            "objects": object(self.object_counts()),
            "commands": object(stats.commands.iter()),
            "command_total": self.trace.next_seq - stats.periodic,
            "periodic": stats.periodic,
            "doorbells": all_of(&stats.doorbells, DOORBELLS),
            "frames": all_of(&stats.frames, FRAMES),
            "reachable_bytes": self.reachable().map(|(_, region)| region.length).sum::<u64>(),
            "next_seq": self.trace.next_seq,
            "findings": self.engine.findings.count(),
            "faults_fired": self.faults.fired,
            "established": stats.established,
            "resetting": self.resetting,
        })
    }

    pub(super) fn show_objects(&self) -> Value {
        let objects = &self.objects;
        let qps = objects
            .qpns
            .iter()
            .filter_map(|(handle, qpn)| Some(show_qp(*handle, objects.qps.get(qpn)?)));
        let cqs = self
            .engine
            .cqs
            .iter()
            .filter(|(_, cq)| cq.owner != CqOwner::Channel);
        let gids = objects.adapters.values().flat_map(|adapter| &adapter.gids);
        json!({
            "qps": qps.collect::<Value>(),
            "cqs": cqs.map(show_cq).collect::<Value>(),
            "wqs": objects.wqs.iter().map(show_wq).collect::<Value>(),
            "ports": self.ports.iter().map(show_port).collect::<Value>(),
            "gids": gids.map(ToString::to_string).collect::<Value>(),
            "doorbells": objects.doorbells,
        })
    }

    pub(super) fn show_trace(&self, index: usize, mut args: Args) -> Answer {
        let oldest = self.trace.oldest_seq();
        let since = args.number("since")?.unwrap_or(oldest);
        let named = args.text("name").map(schema::by_name).transpose()?;
        let periodic = args.switch("periodic")?.unwrap_or(false);
        let limit = args.number("limit")?.unwrap_or(usize::MAX);
        args.finish()?;
        if since < oldest {
            return Err(format!("since: the oldest command kept is {oldest}"));
        }
        let records = self.trace.since(since).filter(|record| {
            let command = Request::new(&record.request).command;
            match named {
                Some(named) => named.code == command.code,
                None => periodic || !command.is_periodic(),
            }
        });
        let commands: Value = records
            .take(limit)
            .map(|record| record.to_json(index))
            .collect();
        Ok(json!({"commands": commands, "next_seq": self.trace.next_seq}))
    }
}
