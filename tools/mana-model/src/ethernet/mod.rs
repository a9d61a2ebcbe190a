// SPDX-License-Identifier: MIT OR Apache-2.0

//! Ethernet ports and their queues, for the netdev and for raw QPs.

mod offload;
mod rss;

pub use rss::ALL_HASH_TYPES;

use crate::adapter::Adapter;
use crate::bytes::{be16, bit, le32, slice};
use crate::command::ETHERNET_DEVICE;
use crate::engine::{Counters, Engine, Frame, Stall};
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::net::{ETHERNET_HEADER, Headers, Mac, VLAN};
use crate::queue::{Source, WorkQueue, Wqe, total_length};

pub const MAX_FRAME: usize = 9014;
const VLAN_TAG: usize = 4;
const MAX_SEGMENTED: u64 = 1 << 17;
/// WQEs sent before the wire and other queues get a turn.
const BATCH: usize = 16;

// Completion types. The client type sits above them.
const RX_OKAY: u32 = 1;
const RX_FENCE: u32 = 3;
const RX_TRUNCATED: u32 = 4;
const TX_OKAY: u32 = 32;
const TX_BAD_LENGTH: u32 = 34;
const TX_BAD_BUFFER: u32 = 37;
const CLIENT: u32 = 1 << 6;

#[derive(Clone)]
pub struct Port {
    pub mac: Mac,
    /// The PD number and doorbell page that new queues inherit.
    pub user: Option<(u32, u32)>,
    pub rx_enabled: bool,
    pub rss_enabled: bool,
    pub default_wq: u64,
    pub table: Vec<u64>,
    pub hash_key: [u8; 40],
    pub hash_types: u32,
}

impl Port {
    pub fn new(mac: Mac) -> Self {
        Self {
            mac,
            user: None,
            rx_enabled: false,
            rss_enabled: false,
            default_wq: 0,
            table: Vec::new(),
            hash_key: [0; 40],
            hash_types: 0,
        }
    }

    /// The handles of the RQs that a frame could reach.
    pub fn targets(&self) -> impl Iterator<Item = u64> {
        let table = self.table.iter().filter(|_| self.rss_enabled);
        table
            .chain([&self.default_wq])
            .copied()
            .filter(|_| self.rx_enabled)
    }
}

pub struct WqObject {
    pub queue: WorkQueue,
    pub cq: u32,
    pub port: usize,
    pub pd_id: u32,
    pub doorbell: u32,
    pub packets: u64,
}

/// `names` are those of the packet and byte counters for unicast, broadcast and multicast.
fn count(
    counters: &mut Counters,
    frame: &[u8],
    total: &'static str,
    names: [[&'static str; 2]; 3],
) {
    let [packets, bytes] = match frame {
        [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, ..] => names[1],
        [first, ..] if first & 1 == 1 => names[2],
        _ => names[0],
    };
    counters.bump(packets);
    counters.add(bytes, frame.len() as u64);
    counters.add(total, frame.len() as u64);
}

const SENT: [[&str; 2]; 3] = [
    ["tx_unicast", "tx_unicast_bytes"],
    ["tx_broadcast", "tx_broadcast_bytes"],
    ["tx_multicast", "tx_multicast_bytes"],
];

const RECEIVED: [[&str; 2]; 3] = [
    ["rx_unicast", "rx_unicast_bytes"],
    ["rx_broadcast", "rx_broadcast_bytes"],
    ["rx_multicast", "rx_multicast_bytes"],
];

impl WqObject {
    pub fn belongs_to_netdev(&self) -> bool {
        self.pd_id == ETHERNET_DEVICE
    }

    pub fn fence(&self, engine: &mut Engine) {
        engine.complete(self.cq, self.queue.source, &[CLIENT | RX_FENCE]);
    }

    /// Returns whether there may be more to send.
    pub fn transmit(&mut self, engine: &mut Engine) -> bool {
        if matches!(self.queue.source, Source::Rq(_)) || engine.stalls.contains(&Stall::Ethernet) {
            return false;
        }
        for _ in 0..BATCH {
            let Some(wqe) = self.queue.pop(engine) else {
                return false;
            };
            let status = self.send(engine, &wqe).err().unwrap_or(TX_OKAY);
            let suppressed = bit(le32(&wqe.oob, 0), 7);
            if status != TX_OKAY || !suppressed {
                let cqe = [CLIENT | status, 0, wqe.position];
                engine.complete(self.cq, self.queue.source, &cqe);
            }
        }
        true
    }

    fn send(&mut self, engine: &mut Engine, wqe: &Wqe) -> Result<(), u32> {
        let length = total_length(&wqe.sges);
        let limit = match wqe.oob_in_sgl {
            true => MAX_SEGMENTED,
            false => (MAX_FRAME + VLAN_TAG) as u64,
        };
        if !(ETHERNET_HEADER as u64..=limit).contains(&length) {
            return Err(TX_BAD_LENGTH);
        }
        let frame = engine.gather(self.pd_id, &wqe.sges, 0, length as usize, LOCAL_READ);
        let frames = offload::apply(wqe, frame.or(Err(TX_BAD_BUFFER))?);
        for bytes in frames.ok_or(TX_BAD_BUFFER)? {
            self.packets += 1;
            count(&mut engine.ethernet_counters, &bytes, "tx_bytes", SENT);
            let port = Some(self.port);
            engine.outbox.push_back(Frame { bytes, port });
        }
        Ok(())
    }
}

impl Adapter {
    /// Returns whether the frame reached a receive buffer.
    pub fn receive_ethernet(&mut self, port: usize, tagged: &[u8]) -> bool {
        let (port, engine) = (&self.ports[port], &mut self.engine);
        let untagged;
        let (frame, vlan) = if be16(tagged, 12) == VLAN {
            untagged = [slice(tagged, 0, 12), slice(tagged, 16, usize::MAX)].concat();
            (&untagged[..], 1 << 12 | u32::from(be16(tagged, 14) & 0xfff))
        } else {
            (tagged, 0)
        };
        let headers = Headers::parse(frame);
        let hashed = headers
            .as_ref()
            .and_then(|headers| rss::steer(port, headers, frame));
        let (handle, hash_type, hash) = hashed.unwrap_or((port.default_wq, 0, 0));
        let Some(wq) = self
            .objects
            .wqs
            .get_mut(&handle)
            .filter(|_| port.rx_enabled)
        else {
            engine.ethernet_counters.bump("rx_port_disabled");
            return false;
        };
        let Some(wqe) = wq.queue.pop(engine) else {
            engine.ethernet_counters.bump("rx_no_wqe");
            return false;
        };
        let written = engine
            .scatter(wq.pd_id, &wqe.sges, 0, frame, LOCAL_WRITE)
            .is_ok();
        let checksums = headers.map_or(0, |headers| offload::verify(&headers, frame));
        let mut cqe = [0; 15];
        cqe[0] = CLIENT | if written { RX_OKAY } else { RX_TRUNCATED };
        cqe[1] = vlan | hash_type << 16 | checksums;
        cqe[2] = frame.len() as u32;
        cqe[4] = hash;
        cqe[14] = wqe.position;
        engine.complete(wq.cq, wq.queue.source, &cqe);
        if written {
            wq.packets += 1;
            count(&mut engine.ethernet_counters, frame, "rx_bytes", RECEIVED);
        }
        written
    }
}
