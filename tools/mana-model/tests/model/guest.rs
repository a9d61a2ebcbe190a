// SPDX-License-Identifier: MIT OR Apache-2.0

//! A minimal driver for one adapter, which reaches itself. It spells out its own layouts.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use mana_model::Model;
use serde_json::Value;

pub const PAGE: u64 = 4096;
pub const RAM: u64 = 16 << 20;
pub const MAC: [u8; 6] = [2, 0x4d, 0x41, 0x4e, 0, 1];
pub const IP: [u8; 4] = [192, 0, 2, 1];
pub const MTU: u32 = 256;
/// Close to where PSNs wrap.
pub const FIRST_PSN: u32 = 0xff_fffa;
pub const QKEY: u32 = 0x1234;
pub const BUFFER_SIZE: u64 = 64 * PAGE;
const DOORBELL: u32 = 3;

/// The code of a command, and the type of the device that it goes to.
pub type Opcode = (u32, u32);

pub const REGISTER_ETHERNET: Opcode = (4, 2);
pub const REGISTER_RDMA: Opcode = (4, 3);
pub const GENERATE_TEST_EQE: Opcode = (10, 3);
pub const CREATE_QUEUE: Opcode = (12, 3);
pub const DISABLE_QUEUE: Opcode = (13, 3);
pub const ALLOCATE_RESOURCE_RANGE: Opcode = (22, 0);
pub const DESTROY_RESOURCE_RANGE: Opcode = (24, 0);
pub const CREATE_DMA_REGION: Opcode = (25, 0);
pub const DMA_REGION_ADD_PAGES: Opcode = (26, 0);
pub const DESTROY_DMA_REGION: Opcode = (27, 0);
pub const CREATE_PD: Opcode = (29, 0);
pub const DESTROY_PD: Opcode = (30, 0);
pub const CREATE_MR: Opcode = (31, 0);
pub const DESTROY_MR: Opcode = (32, 0);
pub const ALLOC_DM: Opcode = (96, 0);
pub const DESTROY_DM: Opcode = (97, 0);
pub const QUERY_GF_STAT: Opcode = (0x20002, 2);
pub const CONFIG_VPORT_TX: Opcode = (0x20003, 2);
pub const CREATE_WQ_OBJ: Opcode = (0x20004, 2);
pub const DESTROY_WQ_OBJ: Opcode = (0x20005, 2);
pub const FENCE_RQ: Opcode = (0x20006, 2);
pub const CONFIG_VPORT_RX: Opcode = (0x20007, 2);
pub const QUERY_VPORT_CONFIG: Opcode = (0x20008, 2);
pub const CREATE_ADAPTER: Opcode = (0x30002, 3);
pub const DESTROY_ADAPTER: Opcode = (0x30003, 3);
pub const CONFIG_IP_ADDR: Opcode = (0x30004, 3);
pub const CREATE_UD_QP: Opcode = (0x30006, 3);
pub const DESTROY_UD_QP: Opcode = (0x30007, 3);
pub const CREATE_CQ: Opcode = (0x30008, 3);
pub const DESTROY_CQ: Opcode = (0x30009, 3);
pub const CREATE_RC_QP: Opcode = (0x3000a, 3);
pub const DESTROY_QP: Opcode = (0x3000b, 3);
pub const SET_QP_STATE: Opcode = (0x3000d, 3);
pub const CREATE_UC_QP: Opcode = (0x30020, 3);
pub const QUERY_VF_COUNTERS: Opcode = (0x30022, 3);

/// Joins numbers into a little-endian message.
#[macro_export]
macro_rules! le {
    ($($value:expr),* $(,)?) => { [$(&$value.to_le_bytes()[..]),*].concat() };
}

pub fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes[4 * index..][..4].try_into().unwrap())
}

pub fn quad(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes[8 * index..][..8].try_into().unwrap())
}

/// Address, key and length.
pub type Sge = (u64, u32, u32);

pub fn wqe(flags: u32, oob: &[u8], sges: &[Sge]) -> Vec<u8> {
    let code = (oob.len() as u32 / 4).min(7);
    let mut wqe = le![0u32, flags | code << 8 | sges.len() as u32];
    wqe.extend(oob);
    wqe.extend(sges.iter().flat_map(|(a, key, len)| le![a, key, len]));
    wqe.resize(wqe.len().next_multiple_of(32), 0);
    wqe
}

/// A one-page work queue.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub id: u32,
    pub ring: u64,
    pub position: u32,
    /// The offset of its doorbell from the first page.
    pub doorbell: u64,
}

/// A one-page CQ or EQ.
#[derive(Clone, Copy, Default)]
pub struct Ring {
    pub id: u32,
    pub handle: u64,
    pub ring: u64,
    pub read: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Qp {
    pub handle: u64,
    pub sq: Queue,
    pub rq: Queue,
    pub reads: Queue,
    pub cq: Ring,
    pub psn: u32,
}

pub struct Guest {
    pub model: Model,
    ram: File,
    free: u64,
    now: Instant,
    requests: Queue,
    replies: Queue,
    channel_cq: Ring,
    pub channel_eq: Ring,
    message: u64,
    /// Every command so far.
    pub sent: Vec<Vec<u8>>,
    pub eq: Ring,
    pub adapter: u64,
    pub pd: u64,
    /// An MR with all rights, whose virtual addresses are its bus addresses.
    pub buffer: u64,
    pub lkey: u32,
    pub rkey: u32,
}

impl Guest {
    pub fn new(settings: &str) -> Self {
        let ram = tempfile::tempfile().unwrap();
        ram.set_len(RAM).unwrap();
        let spec = format!("socket=unused,ports=2,{settings}").parse().unwrap();
        let mut model = Model::new(&[spec]);
        model.map(0, 0, RAM, ram.try_clone().unwrap(), 0).unwrap();
        let queue = |id, page, doorbell| Queue {
            id,
            ring: page * PAGE,
            position: 0,
            doorbell,
        };
        let ring = |id, page| Ring {
            id,
            ring: page * PAGE,
            ..Ring::default()
        };
        let mut guest = Self {
            model,
            ram,
            free: 8 * PAGE,
            now: Instant::now(),
            channel_eq: ring(1, 1),
            channel_cq: ring(2, 2),
            replies: queue(12, 3, PAGE + 0x400),
            requests: queue(8, 4, PAGE),
            message: 5 * PAGE,
            sent: Vec::new(),
            eq: Ring::default(),
            adapter: 0,
            pd: 0,
            buffer: 0,
            lkey: 0,
            rkey: 0,
        };
        guest.wait(0);
        let frames = [1, 2, 3, 4].map(|frame| [frame, 0, 0, 0, 0, 0]).concat();
        guest
            .model
            .write_bar0(0, 0x1000, &[frames, le![0u32, 1u32]].concat());
        guest.post_reply_buffer();
        guest.probe();
        guest
    }

    fn probe(&mut self) {
        self.ok(REGISTER_ETHERNET, &[]);
        self.ok(REGISTER_RDMA, &[]);
        let (ring, region) = self.ring();
        let body = le![
            4u64, 3u32, DOORBELL, region, 0u32, 4096u32, 0u64, 0u64, 0u64
        ];
        let id = word(&self.ok(CREATE_QUEUE, &body), 0);
        self.eq = Ring {
            id,
            ring,
            ..Ring::default()
        };
        self.adapter = quad(&self.ok(CREATE_ADAPTER, &le![u64::from(id), 2u64]), 0);
        let ip = u128::from(u32::from_be_bytes(IP));
        self.ok(CONFIG_IP_ADDR, &le![self.adapter, 1u32, 1u32, ip]);
        self.pd = quad(&self.ok(CREATE_PD, &le![1u64]), 0);
        self.buffer = self.allocate(BUFFER_SIZE);
        let reply = self.register(self.buffer, BUFFER_SIZE, 0xf).unwrap();
        (self.lkey, self.rkey) = (word(&reply, 2), word(&reply, 3));
    }

    pub fn allocate(&mut self, size: u64) -> u64 {
        self.free += size;
        self.free - size
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        self.ram.write_all_at(data, address).unwrap();
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        self.ram.read_exact_at(&mut data, address).unwrap();
        data
    }

    pub fn wait(&mut self, ms: u64) {
        self.now += Duration::from_millis(ms);
        self.model.tick(self.now);
    }

    pub fn ask(&mut self, request: &str) -> Value {
        let reply = self.model.control(&format!("t {request}"));
        assert!(reply["ok"].is_object(), "{request}: {reply}");
        reply["ok"].clone()
    }

    /// Takes the findings, and returns their kinds.
    pub fn findings(&mut self) -> Vec<Value> {
        let findings = self.ask("findings")["findings"].as_array().unwrap().clone();
        findings.iter().map(|found| found["kind"].clone()).collect()
    }

    pub fn ring_doorbell(&mut self, offset: u64, id: u32, value: u32) {
        self.model.write_bar0(0, 0x1_0000 + offset, &le![id, value]);
    }

    pub fn post(&mut self, queue: &mut Queue, wqe: &[u8]) {
        for unit in wqe.chunks(32) {
            self.write(queue.ring + u64::from(queue.position) % PAGE, unit);
            queue.position += 32;
        }
        self.ring_doorbell(queue.doorbell, queue.id, queue.position);
    }

    fn next_entry(&self, ring: &mut Ring, size: u64) -> Option<Vec<u8>> {
        let (lap, at) = (ring.read * size / PAGE, ring.read * size % PAGE);
        let entry = self.read(ring.ring + at, size as usize);
        let owned = u64::from(entry.last()? >> 5) == (lap + 1) % 8;
        ring.read += u64::from(owned);
        owned.then_some(entry)
    }

    pub fn poll(&self, cq: &mut Ring) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.next_entry(cq, 64))
            .take(64)
            .collect()
    }

    /// The type and first word of each new event.
    pub fn events(&self, eq: &mut Ring) -> Vec<(u8, u32)> {
        let entries = std::iter::from_fn(|| self.next_entry(eq, 16));
        entries.map(|entry| (entry[12], word(&entry, 0))).collect()
    }

    fn post_reply_buffer(&mut self) {
        let mut queue = self.replies;
        self.post(
            &mut queue,
            &wqe(0, &[0; 8], &[(self.message + PAGE, 0x110, 4096)]),
        );
        self.replies = queue;
    }

    /// The next whole reply, if one has come.
    pub fn reply(&mut self) -> Option<Vec<u8>> {
        let mut cq = self.channel_cq;
        let entry = self.next_entry(&mut cq, 64)?;
        self.channel_cq = cq;
        let reply = self.read(self.message + PAGE, word(&entry, 6) as usize % 4097);
        self.post_reply_buffer();
        Some(reply)
    }

    pub fn send_message(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        self.write(self.message, message);
        let (mut queue, sge) = (self.requests, (self.message, 0x110, message.len() as u32));
        self.post(&mut queue, &wqe(0, &[0; 24], &[sge]));
        self.requests = queue;
        self.reply()
    }

    pub fn send(&mut self, (code, device): Opcode, body: &[u8]) -> Option<Vec<u8>> {
        let device = device | u32::from(device != 0) << 16;
        let size = 40 + body.len() as u32;
        let header = le![
            0u32, code, 1u32, size, 0u32, code, 1u32, 512u32, device, 7u32
        ];
        let message = [&header, body].concat();
        self.sent.push(message.clone());
        self.send_message(&message)
    }

    /// The body of the reply, or its status.
    pub fn command(&mut self, opcode: Opcode, body: &[u8]) -> Result<Vec<u8>, u32> {
        let reply = self.send(opcode, body).expect("a reply");
        match word(&reply, 6) {
            0 => Ok(reply[32..].to_vec()),
            status => Err(status),
        }
    }

    #[track_caller]
    pub fn ok(&mut self, opcode: Opcode, body: &[u8]) -> Vec<u8> {
        self.command(opcode, body).unwrap()
    }

    pub fn region(&mut self, address: u64, size: u64) -> u64 {
        let count = (size / PAGE) as u32;
        let mut body = le![size, 0u64, count, count];
        body.extend((0..size / PAGE).flat_map(|page| le![address + page * PAGE]));
        quad(&self.ok(CREATE_DMA_REGION, &body), 0)
    }

    /// A new page, and its region.
    pub fn ring(&mut self) -> (u64, u64) {
        let address = self.allocate(PAGE);
        (address, self.region(address, PAGE))
    }

    pub fn register(&mut self, address: u64, size: u64, access: u64) -> Result<Vec<u8>, u32> {
        let region = self.region(address, size);
        self.command(
            CREATE_MR,
            &le![self.pd, 2u64, region, address, access, 0u64],
        )
    }

    pub fn cq(&mut self) -> Ring {
        let (ring, region) = self.ring();
        let reply = self.ok(CREATE_CQ, &le![self.adapter, region, self.eq.id, DOORBELL]);
        Ring {
            id: word(&reply, 2),
            handle: quad(&reply, 0),
            ring,
            read: 0,
        }
    }

    /// `slots` places the SQ, the RQ and the read queue among the command's `count` regions.
    fn qp(&mut self, opcode: Opcode, count: usize, slots: [usize; 3], rest: &[u8]) -> Qp {
        let cq = self.cq();
        let rings: Vec<_> = (0..count).map(|_| self.ring()).collect();
        let mut body = le![self.adapter, self.pd, cq.handle, cq.handle];
        body.extend(rings.iter().flat_map(|(_, region)| le![region]));
        body.extend(rest);
        let reply = self.ok(opcode, &body);
        let [sq, rq, reads] = [0, 1, 2].map(|role| Queue {
            id: word(&reply, 2 + slots[role]),
            ring: rings[slots[role]].0,
            position: 0,
            doorbell: u64::from(DOORBELL) * PAGE + if role == 0 { 0 } else { 0x400 },
        });
        Qp {
            handle: quad(&reply, 0),
            sq,
            rq,
            reads,
            cq,
            psn: FIRST_PSN,
        }
    }

    /// With WQEs of a fixed number of `units`, unless that is 0.
    pub fn rc_qp(&mut self, units: u32) -> Qp {
        let flags: u64 = if units == 0 { 0 } else { 8 };
        self.qp(
            CREATE_RC_QP,
            5,
            [0, 4, 3],
            &le![0u128, flags, DOORBELL, 0u128, units],
        )
    }

    pub fn uc_qp(&mut self) -> Qp {
        self.qp(
            CREATE_UC_QP,
            3,
            [0, 1, 1],
            &le![0u64, DOORBELL, 0u128, 0u32],
        )
    }

    pub fn ud_qp(&mut self) -> Qp {
        let qp = self.qp(CREATE_UD_QP, 2, [0, 1, 1], &le![4u32, DOORBELL, 0u128]);
        self.start(&qp, 0);
        qp
    }

    /// Sets every attribute: 3 retries of each kind, and a 1 ms wait for the receiver.
    pub fn modify(&mut self, qp: &Qp, state: u32, peer: u32) -> Result<Vec<u8>, u32> {
        let ip = u128::from(u32::from_be_bytes(IP));
        let mut body = le![self.adapter, qp.handle, 0x13_bfc9u64, state, 1u32];
        body.extend(le![
            FIRST_PSN, FIRST_PSN, peer, 4u32, 3u32, 3u32, 1u64, ip, ip
        ]);
        body.extend(MAC.iter().rev().chain(MAC.iter().rev()));
        body.extend(le![
            0x40_0101u32,
            0xc000u16,
            4791u16,
            0u32,
            0u64,
            QKEY,
            6u32,
            0x40eu64
        ]);
        self.command(SET_QP_STATE, &body)
    }

    pub fn start(&mut self, qp: &Qp, peer: u32) {
        for state in 1..=3 {
            self.modify(qp, state, peer).unwrap();
        }
    }

    pub fn connect(&mut self, make: impl Fn(&mut Self) -> Qp) -> (Qp, Qp) {
        let (a, b) = (make(self), make(self));
        self.start(&a, b.rq.id);
        self.start(&b, a.rq.id);
        (a, b)
    }

    pub fn local(&self, offset: u64, len: u32) -> Sge {
        (self.buffer + offset, self.lkey, len)
    }

    /// A signalled request of WQE type `kind`, whose remote side is at `offset` in the buffer.
    pub fn request(&mut self, qp: &mut Qp, kind: u32, sges: &[Sge], offset: u64) -> Vec<u8> {
        let length: u32 = sges.iter().map(|sge| sge.2).sum();
        let address = (self.buffer + offset).rotate_left(32);
        let mut oob = le![kind | 0x40 | qp.psn << 8, 0u32, address, self.rkey, length];
        match kind {
            3 => oob[8..12].copy_from_slice(&le![0xfeedu32]),
            6 => oob.extend(le![0xfeedu128]),
            7 => self.post(&mut qp.reads, &wqe(0, &le![u64::from(qp.psn)], sges)),
            _ => {}
        }
        qp.psn = (qp.psn + length.div_ceil(MTU).max(1)) & 0xff_ffff;
        wqe(MTU << 16, &oob, if kind == 7 { &[(1, 0, 0)] } else { sges })
    }

    pub fn post_send(&mut self, qp: &mut Qp, kind: u32, sges: &[Sge], offset: u64) {
        let wqe = self.request(qp, kind, sges, offset);
        self.post(&mut qp.sq, &wqe);
    }

    pub fn post_receive(&mut self, rq: &mut Queue, sges: &[Sge]) {
        self.post(rq, &wqe(0, &[0; 8], sges));
    }

    pub fn arm_psn(&mut self, qp: &Qp, psn: u32) {
        self.ring_doorbell(qp.reads.doorbell + 8, qp.reads.id | 1 << 24, psn);
    }

    /// A datagram to this adapter. Its address vector takes the end of the buffer.
    pub fn datagram(&mut self, qpn: u32, qkey: u32, data: Sge) -> Vec<u8> {
        let ip = u128::from(u32::from_be_bytes(IP)) << 96;
        let mut vector = le![ip];
        vector.extend(MAC.iter().rev());
        vector.extend(le![0xc000u16, ip, 64u64]);
        let at = self.local(BUFFER_SIZE - 48, 48);
        self.write(at.0, &vector);
        wqe(
            MTU << 16 | 1 << 11,
            &le![0u32, qpn, qkey, 0u32, 0u64],
            &[at, data],
        )
    }

    /// A queue of the netdev on `port`, and its CQ, whose handle is the object's.
    pub fn ethernet_queue(&mut self, port: u64, receive: bool) -> (Queue, Ring) {
        let vport = quad(&self.ok(QUERY_VPORT_CONFIG, &le![port as u32]), 3);
        self.ok(CONFIG_VPORT_TX, &le![vport, 2u32, 2u32]);
        let ((ring, wq), (cq_ring, cq)) = (self.ring(), self.ring());
        let kind = 1 + u64::from(receive);
        let body = le![vport, kind, wq, cq, 4096u32, 4096u32, 0u32, 0xffffu32, 0u64];
        let reply = self.ok(CREATE_WQ_OBJ, &body);
        let doorbell = 2 * PAGE + 0x400 * u64::from(receive);
        let queue = Queue {
            id: word(&reply, 0),
            ring,
            position: 0,
            doorbell,
        };
        (
            queue,
            Ring {
                id: word(&reply, 1),
                handle: quad(&reply, 1),
                ring: cq_ring,
                read: 0,
            },
        )
    }

    /// Enables receiving, spread over the WQ objects in `table`.
    pub fn steer(&mut self, port: u32, key: &[u8], table: &[u64]) {
        let vport = quad(&self.ok(QUERY_VPORT_CONFIG, &le![port]), 3);
        let mut body = le![
            vport,
            table.len() as u16,
            120u16,
            1u32,
            1u32,
            0x01_0101u32,
            table[0]
        ];
        body.extend(key);
        body.extend([0; 8]);
        body.extend(table.iter().flat_map(|handle| le![handle]));
        self.ok(CONFIG_VPORT_RX, &body);
    }
}

/// Memory as the netdev names it.
pub fn physical(address: u64, len: usize) -> Sge {
    (address, 0x210, len as u32)
}

/// An IPv4 frame from 66.9.149.187 to port 1 of the adapter, with no checksums.
pub fn frame(protocol: u8, segment: &[u8]) -> Vec<u8> {
    let mut frame = [&MAC[..5], &[2], &MAC, &[8, 0, 0x45, 0]].concat();
    frame.extend((20 + segment.len() as u16).to_be_bytes());
    frame.extend([
        0, 0, 0x40, 0, 64, protocol, 0, 0, 66, 9, 149, 187, 161, 142, 100, 80,
    ]);
    frame.extend(segment);
    frame
}
